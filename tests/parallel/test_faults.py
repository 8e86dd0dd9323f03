"""Real signals to each rank of real servers."""

import json
import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_tiny_model
from tests.support.faults import LONG, POISON, Faults, FaultyServer
from tests.support.server import is_gone, run_relight, wait_until

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
GRID = ("-tp", 2, "-pp", 2)


def entries(server):
    return re.findall(r"ERROR (.*)\n  Where:  (.*)", server.log)


def reports(server, count):
    wait_until(lambda: len(list(server.reports.glob("*.json"))) == count, "the reports")
    return sorted(server.reports.glob("*.json"), key=os.path.getmtime)


def family_of(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def strike_mid_stream(server, victim, number):
    """The leader is held in the middle of a step until the signal is on its way."""
    server.faults.set("hold", position=60, prompts=[10], once=True, rank=server.leader)
    transcripts = server.start_features()
    server.faults.wait_until_fired()
    victim.send_signal(number)
    server.faults.clear()
    return transcripts()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "stop"])
def test_each_rank_in_turn(tiny_model, number):
    with FaultyServer(tiny_model, *GRID) as server:
        server.leader, undisturbed = 2, server.start_features()()
        assert {each["status"] for each in undisturbed.values()} == {200}
        descriptors = psutil.Process(server.process.pid).num_fds()
        for rank in range(4):
            group = [server.rank(each) for each in range(4)]
            assert strike_mid_stream(server, group[rank], number) == undisturbed
            assert all(map(is_gone, group))
        cause = "SIGKILL" if number == signal.SIGKILL else "it was stopped"
        assert [title[: title.index(cause)] for title, _ in entries(server)] == [
            f"Engine {rank + 1} (rank {rank}) failed: " for rank in range(4)
        ]
        assert [json.loads(path.read_text())["rank"] for path in reports(server, 4)] == [0, 1, 2, 3]
        assert "Traceback" not in server.log
        wait_until(lambda: psutil.Process(server.process.pid).num_fds() <= descriptors, "descriptors to be closed")


def test_the_front_keeps_none_of_the_ranks_own_descriptors(tiny_model):
    with FaultyServer(tiny_model, "-tp", 2) as server:
        server.rank(1).kill()
        server.wait_for_log("has taken over")
        held = [os.path.realpath(each) for each in Path(f"/proc/{server.process.pid}/fd").iterdir()]
        assert not [each for each in held if "relight-mailboxes" in each]


def test_over_gloo_the_others_errors_stay_out_of_the_log_and_only_loopback_is_bound(tiny_model):
    body = LONG | {"prompt": [10] * 5, "max_tokens": 70, "logprobs": 1, "stream": True}
    with FaultyServer(tiny_model, "-tp", 2, "--disable-custom-all-reduce") as server:
        undisturbed = server.start(COMPLETIONS, body).result()
        sockets = [each for rank in range(2) for each in server.rank(rank).net_connections()]
        assert {each.laddr.ip for each in sockets} <= {"127.0.0.1", "::ffff:127.0.0.1"}
        assert psutil.CONN_LISTEN in {each.status for each in sockets}
        for rank, action in ((1, "segfault"), (0, "SIGKILL"), (1, "SIGSTOP")):
            server.faults.set(action, position=40, rank=rank, once=True)
            assert server.start(COMPLETIONS, body).result() == undisturbed
        assert [title.split(",")[0] for title, _ in entries(server)] == [
            "Engine 1 (rank 1) failed: SIGSEGV (Segmentation fault)",
            "Engine 2 (rank 0) failed: SIGKILL (Killed)",
            "Engine 3 (rank 1) failed: it was stopped in a step",
        ]
        assert not re.search("gloo|LostRank|Connection", server.log)


def test_the_rank_that_hangs_is_told_from_those_that_wait_for_it(tiny_model):
    body = LONG | {"prompt": [10] * 5, "stream": True}
    with FaultyServer(tiny_model, *GRID) as server:
        undisturbed = server.start(COMPLETIONS, body).result()
        for engine, (action, rank) in enumerate([("spin", 3), ("deadlock", 1)], 1):
            server.faults.set(action, position=60, rank=rank, once=True)
            assert server.start(COMPLETIONS, body).result() == undisturbed
            ((title, where),) = entries(server)[engine - 1 :]
            assert title.startswith(f"Engine {engine} (rank {rank}) failed: it hung in a step")
            assert where.startswith("_act ")


def test_idle_ranks_sleep_on_cores_of_their_own_and_a_stopped_one_is_replaced(tiny_model):
    with FaultyServer(tiny_model, "-tp", 2) as server:
        first, second = server.rank(0), server.rank(1)
        if psutil.cpu_count(logical=False) > 1 and len(os.sched_getaffinity(0)) == os.cpu_count():
            assert set(first.cpu_affinity()).isdisjoint(second.cpu_affinity())
        assert not first.net_connections() + second.net_connections()
        assert "torch" not in Path(f"/proc/{second.pid}/maps").read_text()
        states = [time.sleep(0.02) or second.status() for _ in range(20)]
        assert states.count(psutil.STATUS_SLEEPING) >= 10
        second.suspend()
        server.wait_for_log(r"Engine 1 \(rank 1\) failed: it was stopped between steps(.|\n)*Engine 2 has taken over")


def kv_pool_of(process):
    return next(path for path in Path(f"/proc/{process.pid}/fd").iterdir() if "relight-kv" in str(path.resolve()))


def test_a_block_is_reused_only_if_it_is_sound_on_every_rank(tiny_model):
    stride = 64 + 16 * (18 + 32) * 2  # a header, and one KV head of one layer

    def ask(first_token):
        reply = server.call(COMPLETIONS, LONG | {"prompt": [first_token] * 100, "max_tokens": 5, "logprobs": 1})[1]
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    def damage(rank, prefixes_before):
        """Spoils the third block of the latest prompt."""
        with kv_pool_of(server.rank(rank)).open("r+b") as pool:
            blocks = [pool.read(stride) for _ in range(40)]
            published = [index for index, block in enumerate(blocks) if any(block[:8])]
            new = [index for index in published if blocks[index][32:64] not in prefixes_before]
            pool.seek(sorted(new)[2] * stride + 200)
            pool.write(b"\x55" * 100)
        prefixes_before.update(blocks[index][32:64] for index in published)

    with FaultyServer(tiny_model, *GRID, "--kv-cache-dtype=float16") as server:
        with kv_pool_of(server.rank(0)).open("rb") as pool:
            prefixes = {pool.read(stride)[32:64] for _ in range(4)}  # the canary's
        expected, _ = ask(20)
        damage(1, prefixes)  # before its first reuse, in a living engine
        choices, cached = ask(20)
        assert (choices, cached < 96) == (expected, True)
        assert ask(20) == (expected, 96)

        server.rank(0).kill()
        server.wait_for_log("Engine 2 has taken over")
        assert ask(20) == (expected, 96)

        with kv_pool_of(server.rank(3)).open("r+b") as pool:
            pool.write(b"\x55" * 40 * stride)
        server.rank(0).kill()
        server.wait_for_log("Engine 3 has taken over")
        assert ask(20) == (expected, 0)


def test_the_blocks_of_a_request_that_failed_are_withdrawn_on_every_rank(tiny_model):
    def published():
        pools = [kv_pool_of(server.rank(rank)).read_bytes() for rank in range(2)]
        stride = 64 + 2 * 16 * (18 + 32) * 2  # a header, and one KV head of two layers
        return [sum(any(pool[block * stride :][:8]) for block in range(20)) for pool in pools]

    with FaultyServer(tiny_model, "-tp", 2, "--kv-cache-dtype=float16") as server:
        before = published()
        server.faults.set("exception", "sample", position=110)
        assert server.call(COMPLETIONS, LONG | {"prompt": [20] * 100})[0] == 500
        wait_until(lambda: published() == before, "the headers to be cleared")


def test_a_poison_request_in_a_deep_pipeline_fails_alone_and_its_report_can_be_run(tmp_path):
    model = write_tiny_model(tmp_path, num_hidden_layers=3)
    bodies = [LONG | {"prompt": [10 + index] * 150, "stream": True, "logit_bias": {POISON: -100}} for index in range(4)]
    with FaultyServer(model, "-pp", 3, "--crash-report-tokens") as server:
        server.faults.set("segfault", prompts=[POISON], rank=1)
        running = [server.start(COMPLETIONS, body) for body in bodies]
        assert server.call(COMPLETIONS, {"prompt": [POISON] * 190})[0] == 422
        got = [each.result() for each in running]
        assert got == [server.start(COMPLETIONS, body).result() for body in bodies]
        path = reports(server, server.incidents)[-1]
        assert json.loads(path.read_text())["batch"][0]["later_starts"] == [128]
        failing = run_relight("replay", path, env=server.faults.environment)
        assert (failing.returncode, "SIGSEGV" in failing.stdout + failing.stderr) == (1, True)
        assert run_relight("replay", path).returncode == 0


@pytest.mark.quick
def test_adapters_reach_every_rank_of_a_new_group_and_are_dropped_by_all(tiny_model, tmp_path):
    write_adapter(tiny_model, tmp_path)
    body = LONG | {"model": "a", "prompt": [10] * 5, "logprobs": 1, "stream": True}
    flags = ("--enable-lora", "--allow-runtime-lora-updating", "--lora-modules", f"a={tmp_path}")
    with FaultyServer(tiny_model, *GRID, *flags) as server:
        undisturbed = server.start(COMPLETIONS, body).result()
        server.faults.set("abort", position=60, rank=1, once=True)
        assert (server.start(COMPLETIONS, body).result(), server.incidents) == (undisturbed, 1)

        def holders():
            return sum("relight-adapter" in Path(f"/proc/{each.pid}/maps").read_text() for each in family_of(server))

        assert holders() == 4
        assert server.send("/v1/unload_lora_adapter", {"lora_name": "a"}).getresponse().status == 200
        wait_until(lambda: not holders(), "the adapter to be dropped")


def test_a_rank_that_runs_out_of_memory_shrinks_them_all(tiny_model):
    body = LONG | {"prompt": [10] * 5, "stream": True}
    with FaultyServer(tiny_model, *GRID) as server:
        undisturbed = server.start(COMPLETIONS, body).result()
        server.faults.set("allocate", position=60, rank=0, once=True)
        assert server.start(COMPLETIONS, body).result() == undisturbed
        assert server.log.count("To save memory") == 1


@pytest.mark.parametrize(("action", "cause"), [("exception", "RuntimeError: injected fault"), ("segfault", "SIGSEGV")])
def test_a_rank_that_fails_at_start_up_has_the_last_line(tiny_model, action, cause):
    (faults := Faults()).set(action, "start", rank=1)
    result = run_relight("serve", tiny_model, "--port", 0, *GRID, env=faults.environment)
    assert result.returncode == 1
    assert f"Rank 1 died while starting: {cause}" in result.stderr.splitlines()[-1]
    assert "LostRank" not in result.stderr


def test_nothing_is_left_when_the_front_is_killed(tiny_model):
    before = set(Path("/dev/shm").iterdir())
    with FaultyServer(tiny_model, *GRID, "-dp", 2) as server:
        family = family_of(server)
        assert len(family) == 8
        family[1].suspend()
        server.process.kill()
        wait_until(lambda: all(map(is_gone, family)), "the ranks to die")
    assert set(Path("/dev/shm").iterdir()) <= before


# Replicas.


def weights_of(process):
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "relight-weights" in line}


def test_replicas_share_their_weights_and_each_dies_alone(tiny_model):
    with FaultyServer(tiny_model, "-dp", 2, "-tp", 2) as server:
        server.leader, undisturbed = 0, server.start_features()()
        for replica, number in ((0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGSTOP)):
            other = server.rank(0, 1 - replica)
            assert strike_mid_stream(server, server.rank(1, replica), number) == undisturbed
            server.wait_for_log(rf"Engine {2 + (number == signal.SIGSTOP)} \(replica {replica}\) has taken over")
            assert not is_gone(other)
        assert [title.partition(" failed")[0] for title, _ in entries(server)] == [
            "Engine 1 (replica 0, rank 1)",
            "Engine 1 (replica 1, rank 1)",
            "Engine 2 (replica 1, rank 1)",
        ]
        held = [[weights_of(server.rank(rank, replica)) for rank in range(2)] for replica in range(2)]
        assert held[0] == held[1]
        assert held[0][0] != held[0][1]


def test_streams_leave_a_replica_that_does_not_come_back(tiny_model):
    with FaultyServer(tiny_model, "-dp", 2, "--max-restarts", 1) as server:
        undisturbed = server.start_features()()
        server.faults.set("dawdle")
        transcripts = server.start_features()
        server.faults.wait_until_fired()
        server.faults.set("segfault", "start")
        server.rank(0, 1).kill()
        assert transcripts() == undisturbed
        server.wait_for_log("restarting in 60 s")
        assert server.call("/ready")[0] == 200

        server.rank(0, 0).kill()
        assert server.process.wait(60) == 1
        assert "--max-restarts" in server.log.splitlines()[-1]


def test_a_prompt_goes_where_its_prefix_is(tiny_model):
    with FaultyServer(tiny_model, "-dp", 3) as server:

        def cached(first_token, last_token):
            body = {"prompt": [first_token] * 128 + [last_token], "max_tokens": 1}
            return server.call(COMPLETIONS, body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [cached(first, 5) for first in range(10, 15)] == [0] * 5
        assert [cached(first, 6) for first in (14, 10, 12, 11, 13)] == [128] * 5
