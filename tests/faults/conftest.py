import pytest

from tests.support.faults import FaultyServer


@pytest.fixture
def server(tiny_model):
    with FaultyServer(tiny_model) as server:
        yield server


@pytest.fixture(scope="package")
def undisturbed(tiny_model):
    with FaultyServer(tiny_model) as server:
        transcripts = server.start_features()()
        assert server.incidents == 0
    for each in transcripts.values():
        assert (each["status"], each["usage"][1] % 150, "error" in each) == (200, 0, False)
    return transcripts
