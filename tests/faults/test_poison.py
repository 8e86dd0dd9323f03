"""One request is at fault, and only that one fails."""

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import copy_model
from tests.support.engine import bytes_for
from tests.support.faults import LONG, POISON, FaultyServer
from tests.support.marks import with_quick

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
BAD = {"prompt": [POISON, 5, 6], "max_tokens": 100, "ignore_eos": True}


@pytest.mark.parametrize(
    ("place", "position"), with_quick([("forward", 0), ("forward", 40), ("admit", 0)], ("forward", 40))
)
def test_a_request_that_crashes_the_engine_fails_alone_and_is_remembered(server, undisturbed, place, position):
    server.faults.set("segfault", place, prompts=[POISON], position=position)
    transcripts = server.start_features()
    failed = server.start(COMPLETIONS, BAD | {"stream": True}).result()
    assert (failed["error"]["code"], len(failed.get(0, []))) == (422, max(position - 3, 0))
    assert "crashes the engine, even when it runs alone: SIGSEGV" in failed["error"]["message"]
    assert transcripts() == undisturbed

    server.wait_for_log("crashes the engine by itself")
    assert place != "admit" or "none, but it held cmpl-" in server.log
    engine, retrying = server.engine(), server.client.with_options(max_retries=3)
    with pytest.raises(openai.UnprocessableEntityError) as refusal:
        retrying.completions.create(
            model=server.model, prompt=BAD["prompt"], max_tokens=100, extra_body={"ignore_eos": True}
        )
    assert refusal.value.response.request.headers["x-stainless-retry-count"] == "0"
    assert server.engine() == engine


def test_requests_that_only_crash_together_both_succeed(server):
    bodies = [LONG | {"prompt": [first]} for first in (POISON, 20)]
    expected = [server.start(COMPLETIONS, body).result()[0] for body in bodies]
    server.faults.set("abort", prompts=[POISON, 20])
    together = server.start(COMPLETIONS, LONG | {"prompt": [[POISON], [20]]}).result()
    assert [together[index][0]["text"] for index in (0, 1)] == [each[0]["text"] for each in expected]
    server.wait_for_log("together but not apart")
    assert server.incidents == 4


def test_nobody_is_blamed_when_the_engine_crashes_on_anything(tiny_model):
    with FaultyServer(tiny_model, "--max-restarts", 3) as server:
        server.faults.set("SIGILL")
        assert server.start(COMPLETIONS, BAD).result()["status"] == 503
        assert server.process.wait() == 1
        assert "wiping the prefix cache" in server.log


@pytest.mark.parametrize(("place", "position"), [("admit", 0), ("sample", 40)])
def test_an_exception_that_belongs_to_one_request_costs_no_restart(server, undisturbed, place, position):
    server.faults.set("exception", place, prompts=[POISON], position=position)
    transcripts = server.start_features()
    failed = server.start(COMPLETIONS, BAD).result()
    assert (failed["status"], "RuntimeError: injected" in failed["error"]["message"]) == (500, True)
    assert transcripts() == undisturbed
    assert server.incidents == 0


def test_a_nan_fails_its_request_and_taints_nothing(tiny_model, tmp_path):
    path = copy_model(tiny_model, tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.embed_tokens.weight"][POISON] = torch.nan
    save_file(tensors, path)
    prefix = list(range(20, 60))
    good = {"prompt": [*prefix, 7], "max_tokens": 8, "temperature": 0, "logprobs": 1}
    with FaultyServer(tiny_model) as clean:
        expected = clean.start(COMPLETIONS, good).result()
    # The pool is so small that the good request gets the blocks that held the NaNs.
    with FaultyServer(tmp_path, "--kv-cache-memory-bytes", bytes_for(16, tiny_model)) as server:
        for _ in range(2):
            failed = server.start(COMPLETIONS, {"prompt": [*prefix, POISON, *range(200)], "max_tokens": 4}).result()
            assert (failed["status"], "NaN" in failed["error"]["message"]) == (500, True)
            assert server.start(COMPLETIONS, good).result() == expected
        assert server.incidents == 0
