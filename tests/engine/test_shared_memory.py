import os

import pytest

from relight.backends.sampling import NOT_FINITE
from relight.protocol.messages import Admit, Decoding
from relight.system.segments import KeeperChannel
from tests.support.engine import build, bytes_for, run_all, tokens_of

REQUEST = Admit(0, list(range(2, 102)), Decoding(max_tokens=5))


class RecordingKeeper(KeeperChannel):
    def __init__(self):
        super().__init__({}, None)
        self.kept = {}

    def keep(self, key, segment):
        super().keep(key, segment)
        assert self.kept.setdefault(key, segment) is segment, "a segment was made twice"


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_new_engine_takes_over_the_weights_and_the_prefix_cache(tiny_model, kernels):
    keeper = RecordingKeeper()
    first = run_all(*build(tiny_model, keeper, kernels=kernels), [REQUEST])[0]
    second = run_all(*build(tiny_model, keeper, kernels=kernels), [REQUEST])[0]
    assert (first.cached_tokens, second.cached_tokens) == (0, 96)
    assert tokens_of(second) == tokens_of(first)


def test_a_damaged_block_is_computed_again(tiny_model):
    keeper = RecordingKeeper()
    first = run_all(*build(tiny_model, keeper), [REQUEST])[0]
    os.pwrite(keeper.kept["kv"].descriptor, b"\x55" * 500, bytes_for(2, tiny_model) + 1000)
    second = run_all(*build(tiny_model, keeper), [REQUEST])[0]
    assert second.cached_tokens == 32
    assert tokens_of(second) == tokens_of(first)


def test_the_blocks_of_a_request_that_failed_are_not_found_by_a_later_engine(tiny_model, monkeypatch):
    keeper = RecordingKeeper()
    scheduler, runner = build(tiny_model, keeper, max_num_batched_tokens=40)
    monkeypatch.setattr(runner.executor, "sample", lambda rows: [NOT_FINITE] * len(rows))
    assert "NaN" in run_all(scheduler, runner, [REQUEST])[0][-1].error
    assert run_all(*build(tiny_model, keeper), [REQUEST])[0].cached_tokens == 0


def test_the_weights_are_sealed(tiny_model):
    build(tiny_model, keeper := RecordingKeeper())
    with pytest.raises(PermissionError):
        os.pwrite(keeper.kept["weights"].descriptor, b"x", 0)


def test_the_pool_takes_memory_only_as_it_fills(tiny_model):
    keeper = RecordingKeeper()
    engine = build(tiny_model, keeper, kv_cache_memory_bytes=1 << 30)
    assert keeper.kept["kv"].size == 0
    run_all(*engine, [REQUEST])
    assert 0 < keeper.kept["kv"].size < 5 << 20
