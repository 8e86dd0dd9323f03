"""The engine dies, and every request goes on unchanged."""

import contextlib
import json
import resource
import shutil
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest

from relight import LLM, EngineError, SamplingParams
from tests.support.engine import bytes_for
from tests.support.faults import LONG, POISON, Faults, FaultyServer
from tests.support.server import is_gone, run_relight, wait_until

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"


def test_each_signal_mid_stream(server, undisturbed):
    for engine, name in enumerate(["SIGKILL", "SIGSEGV", "SIGILL", "SIGABRT", "SIGBUS"], 1):
        assert server.signal_mid_stream(signal.Signals[name])() == undisturbed, name
        server.wait_for_log(f"Engine {engine} failed: {name}")
        assert server.incidents == engine


def test_each_fault_of_its_own(server, undisturbed):
    causes = {
        "segfault": "SIGSEGV",
        "abort": "SIGABRT",
        "exception": "RuntimeError: injected fault",
        "exit": "exit status 0",
    }
    for engine, (action, cause) in enumerate(causes.items(), 1):
        server.faults.set(action, position=100, once=True)
        assert server.start_features()() == undisturbed, action
        server.wait_for_log(f"Engine {engine} failed: {cause}")
    assert "Traceback" not in server.log


def test_a_crash_at_any_point_leaks_nothing(server, undisturbed):
    front, shared_memory = psutil.Process(server.process.pid), set(Path("/dev/shm").iterdir())
    server.client.close()

    def descriptors():
        wait_until(lambda: len(front.net_connections()) == 1, "the connections to close")
        return front.num_fds()

    server.call(COMPLETIONS, {"prompt": "a", "guided_regex": "b"})  # starts the grammar checker, the second child
    before = descriptors()
    # Around the end of a block and of the reply, and then within and around a prompt that is being scored.
    for first, position in [*((10, at) for at in (1, 15, 16, 17, 154)), *((15, at) for at in (1, 150, 285, 286, 434))]:
        server.faults.set("SIGKILL", prompts=[first], position=position, once=True)
        assert server.start_features()() == undisturbed
    wait_until(lambda: len(list(server.reports.glob("*.json"))) == 10, "the reports")
    wait_until(lambda: descriptors() == before, "the descriptors to be closed")
    assert (server.incidents, len(front.children())) == (10, 2)
    assert set(Path("/dev/shm").iterdir()) <= shared_memory


@pytest.mark.quick
def test_a_crash_during_recovery(server, undisturbed):
    server.faults.set("hold", position=60)
    transcripts, first = server.start_features(), server.engine()
    server.faults.wait_until_fired()
    first.suspend()
    server.faults.set("SIGKILL", "start", once=True)
    first.kill()
    assert transcripts() == undisturbed
    server.wait_for_log("Engine 2 failed")


def test_a_child_of_the_engine_dies_with_it(server, undisturbed):
    server.faults.set("segfault, leaving a child", position=60, once=True)
    assert server.start_features()() == undisturbed
    server.wait_for_log("Engine 1 failed: SIGSEGV")
    with contextlib.suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((server.faults.folder / "child").read_text()))
        wait_until(lambda: is_gone(child), "the child to die")


def test_during_a_long_recovery_requests_wait_and_streams_are_kept_alive(server, undisturbed):
    server.faults.set("hold", "start")
    server.engine().kill()
    server.faults.wait_until_fired()
    assert (server.call("/health")[0], server.call("/ready")[0]) == (200, 503)
    transcripts = server.start_features()
    response = server.send(COMPLETIONS, {"prompt": "a", "stream": True}).getresponse()
    assert response.readline() == b": keep-alive\n"
    server.faults.clear()
    assert response.read().endswith(b"data: [DONE]\n\n")
    assert transcripts() == undisturbed
    assert server.call("/ready")[0] == 200


@pytest.mark.quick
def test_weights_and_full_blocks_outlive_the_engine_and_a_damaged_block_is_recomputed(tiny_model, tmp_path):
    body = LONG | {"prompt": list(range(2, 102)), "logprobs": 1}
    with FaultyServer(shutil.copytree(tiny_model, tmp_path / "model")) as server:

        def cached_after_a_crash():
            server.engine().kill()
            reply = server.call(COMPLETIONS, body)[1]
            assert reply["choices"] == expected
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        expected = server.call(COMPLETIONS, body)[1]["choices"]
        shutil.rmtree(tmp_path / "model")
        assert cached_after_a_crash() == 96
        held = Path(f"/proc/{server.process.pid}/fd").iterdir()
        with next(path for path in held if "relight-kv" in str(path.readlink())).open("r+b") as pool:
            # The canary has the first block, so this is the fourth of the prompt.
            pool.seek(bytes_for(4, tiny_model) + 200)
            pool.write(b"\x55" * 100)
        assert cached_after_a_crash() == 48


@pytest.mark.quick
def test_running_out_of_memory_shrinks_the_batch_and_the_pool(server, undisturbed):
    server.faults.set("allocate", position=100, once=True)
    assert server.start_features()() == undisturbed
    server.wait_for_log(r"MemoryError(.|\n)*smaller batch(.|\n)*64 sequences .* KV cache of [\d,]{5,6} tokens")


def test_when_the_budget_is_spent_every_request_gets_a_503_and_the_exit_is_not_zero(tiny_model):
    with FaultyServer(tiny_model, "--max-restarts", 2) as server:
        server.faults.set("hold", "start")
        server.engine().kill()
        server.faults.wait_until_fired()
        waiting = [server.start(COMPLETIONS, LONG | {"prompt": "a", "stream": stream}) for stream in (True, False)]
        server.call("/health")
        held = server.engine()
        held.suspend()
        server.faults.set("segfault", "start")
        held.kill()
        streamed, whole = (each.result() for each in waiting)
        assert (streamed["error"], whole["status"]) == (whole["error"], 503)
        assert "no progress" in whole["error"]["message"]
        assert server.process.wait() == 1
        assert "The last cause: SIGSEGV" in server.log.splitlines()[-1]
        assert "restarting in 0.25 s" in server.log


def test_crashes_with_progress_between_them_never_spend_the_budget(tiny_model):
    with FaultyServer(tiny_model, "--max-restarts", 1) as server:
        for _ in range(4):
            (engine := server.engine()).kill()
            wait_until(lambda engine=engine: not engine.is_running() and server.call("/ready")[0] == 200, "recovery")
        assert server.call(COMPLETIONS, {"prompt": "a"})[0] == 200


def test_it_recovers_when_descriptors_are_scarce(tiny_model, undisturbed):
    with FaultyServer(tiny_model, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))) as server:
        server.faults.set("hold", position=60, once=True)
        transcripts = server.start_features()
        server.faults.wait_until_fired()
        crowd = [socket.create_connection(("127.0.0.1", server.port)) for _ in range(300)]
        wait_until(lambda: psutil.Process(server.process.pid).num_fds() > 90, "the crowd to be let in")
        server.engine().kill()
        assert transcripts() == undisturbed
        assert crowd[0].recv(1) == b""  # a connection that never asks anything is closed
        for connection in crowd:
            connection.close()
        assert server.call("/ready")[0] == 200


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_llm_generate_recovers(tiny_model, monkeypatch, kernels):
    faults = Faults()
    monkeypatch.setenv("TEST_FAULTS", str(faults.folder))
    monkeypatch.setattr(sys, "path", [faults.injector, *sys.path])
    params = SamplingParams(max_tokens=100, ignore_eos=True, seed=3, n=2, frequency_penalty=0.3)
    with LLM(tiny_model, kernels=kernels, dtype="float32", max_restarts=1) as llm:
        expected = [result.outputs for result in llm.generate(["a", "the fox"], params)]
        faults.set("SIGILL", position=50, once=True)
        assert [result.outputs for result in llm.generate(["a", "the fox"], params)] == expected
        faults.wait_until_fired()

        faults.set("segfault", prompts=[POISON], position=4)
        for kept in (3, 0):  # the second time it is remembered
            *good, bad = llm.generate(["a", "the fox", {"prompt_token_ids": [POISON]}], params)
            assert [result.outputs for result in good] == expected
            assert [(each.finish_reason, len(each.token_ids)) for each in bad.outputs] == [("error", kept)] * 2
            assert "crashes the engine" in bad.outputs[0].stop_reason

        faults.set("abort")
        for _ in range(2):
            with pytest.raises(EngineError, match="no progress"):
                llm.generate("a")


def test_a_real_model_goes_on_byte_for_byte(real_model):
    body = {"messages": [{"role": "user", "content": "Tell a story."}], "stream": True, "logprobs": True} | LONG
    with FaultyServer(real_model) as server:
        expected = server.start("/v1/chat/completions", body).result()
        server.faults.set("SIGSEGV", position=100, once=True)
        assert server.start("/v1/chat/completions", body).result() == expected
        assert server.incidents == 1


def test_the_chaos_benchmark(tiny_model):
    done = run_relight("bench", "chaos", tiny_model, "--faults", 5, "--streams", 3, "--no-enable-prefix-caching")
    assert done.returncode == 0, done.stderr
    assert done.stdout.split("\n")[0:4:2] == ["Faults         5", "Streams lost   0"]
    failing = run_relight("bench", "chaos", tiny_model, "--faults", 5, "--streams", 3, "--max-restarts", 0)
    assert (failing.returncode, "Streams lost   3" in failing.stdout) == (1, True)


def test_a_draft_model_changes_nothing_and_outlives_the_engine_and_its_files(tiny_model, undisturbed, tmp_path):
    draft = shutil.copytree(tiny_model, tmp_path / "draft")
    with FaultyServer(tiny_model, "--speculative-config", json.dumps({"model": str(draft)})) as server:
        shutil.rmtree(draft)
        assert server.signal_mid_stream(signal.SIGKILL)() == undisturbed
        assert server.incidents == 1
