"""Servers on real Ray clusters."""

import signal
from pathlib import Path

import psutil
import pytest

from relight import StartupError
from relight.checkpoints.locating import locate_copy
from relight.front.processes.ray.cluster import cpus_for_each
from relight.front.recovery.crash_report import read_report
from relight.settings import EngineSettings
from tests.parallel.test_faults import COMPLETIONS, entries, weights_of
from tests.support.adapters import write_adapter
from tests.support.checkpoints import files_of
from tests.support.faults import LONG, FaultyServer
from tests.support.ray_cluster import Ray
from tests.support.server import is_gone, run_relight, wait_until

pytestmark = pytest.mark.slow

RAY = ("--distributed-executor-backend", "ray")
BODIES = [LONG | {"prompt": [10 + index] * 5, "max_tokens": 70, "logprobs": 1, "stream": True} for index in range(4)]


def transcripts(server, bodies=BODIES):
    running = [server.start(COMPLETIONS, body) for body in bodies]
    return lambda: [each.result() for each in running]


def held_mid_stream(server):
    server.faults.set("hold", position=40)
    running = transcripts(server)
    server.faults.wait_until_fired()
    return running


def test_a_model_is_split_across_two_nodes_and_outlives_a_rank_and_a_node(tiny_model, tmp_path):
    write_adapter(tiny_model, tmp_path)
    flags = ("-tp", 2, "--enable-lora", "--lora-modules", f"a={tmp_path}")
    bodies = [*BODIES, BODIES[0] | {"model": "a"}]
    with FaultyServer(tiny_model, *flags) as local:
        expected = transcripts(local, bodies)()
    with Ray() as ray:
        head, worker = ray.add_node(cpus=1), ray.add_node(cpus=1)
        with FaultyServer(tiny_model, *RAY, *flags, faults=ray.faults) as server:
            assert [len(ray.engines(node)) for node in (head, worker)] == [1, 1]
            assert transcripts(server, bodies)() == expected

            server.faults.set("segfault", position=40, rank=1, once=True)
            assert transcripts(server, bodies)() == expected

            running, rank = held_mid_stream(server), ray.engines(worker)[0].cmdline()[4][-1]
            ray.lose(worker)
            server.faults.clear()
            spare = ray.add_node(cpus=1)
            assert running() == expected[:4]
            titles = [title for title, _ in entries(server)]
            assert titles[0] == "Engine 1 (rank 1) failed: SIGSEGV (Segmentation fault)"
            assert titles[1].startswith(f"Engine 2 (rank {rank}) failed: its Ray actor on 127.0.0.3 was lost"), titles

            server.process.kill()
            wait_until(lambda: not ray.engines(head) + ray.engines(spare), "the ranks to end with the front")


def test_no_stream_is_lost_with_a_replicas_node_and_the_replica_returns_with_a_new_one(tiny_model):
    with Ray() as ray:
        head, worker = ray.add_node(cpus=1), ray.add_node(cpus=1)
        with FaultyServer(tiny_model, *RAY, "-dp", 2, faults=ray.faults) as server:
            expected = transcripts(server)()
            assert [len(ray.engines(node)) for node in (head, worker)] == [1, 1]
            running = held_mid_stream(server)
            ray.lose(worker)
            server.faults.clear()
            assert running() == expected
            assert "2 sequence(s) will go on" in server.log
            assert server.call("/ready")[0] == 200

            spare = ray.add_node(cpus=1)
            server.wait_for_log("has taken over")
            assert (len(ray.engines(spare)), transcripts(server)()) == (1, expected)

            # A node that is cut off closes no connection.
            running = held_mid_stream(server)
            for process in ray.processes(spare):
                process.suspend()
            server.faults.clear()
            assert running() == expected
            server.wait_for_log(r"its Ray actor on 127.0.0.4 was lost")


def test_without_a_cluster_it_starts_its_own_on_loopback_and_leaves_nothing(tiny_model):
    before = set(Path("/dev/shm").iterdir())
    with Ray() as ray, FaultyServer(tiny_model, *RAY, "-tp", 2, "-dp", 2, faults=ray.faults) as server:
        expected = transcripts(server)()
        family = psutil.Process(server.process.pid).children(recursive=True)
        listening = [each for process in family for each in process.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::ffff:127.0.0.1"}
        (dashboard,) = [each for each in family if "dashboard.py" in " ".join(each.cmdline())]
        assert dashboard.environ().items() >= {("RAY_USAGE_STATS_ENABLED", "0"), ("http_proxy", "off://off")}
        assert weights_of(server.rank(1, 0)) == weights_of(server.rank(1, 1))
        assert "relight-mailboxes" in Path(f"/proc/{server.rank(1).pid}/maps").read_text()

        running = held_mid_stream(server)
        server.rank(1, 1).suspend()
        server.faults.clear()
        assert running() == expected
        server.wait_for_log(r"Engine 1 \(replica 1, rank 1\) failed: it was stopped")

        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
        assert "SIGTERM received" not in server.log
        wait_until(lambda: all(map(is_gone, family)), "Ray to end")
        assert not list(ray.folder.glob("ray/*"))
    assert set(Path("/dev/shm").iterdir()) <= before


def test_a_rank_that_fails_to_start_on_ray_has_the_last_line(tiny_model):
    with Ray() as ray:
        ray.faults.set("print and abort", "start", rank=1)
        result = run_relight("serve", tiny_model, "--port", 0, *RAY, "-tp", 2, env=ray.faults.environment)
    assert result.returncode == 1
    assert "Engine 1 (rank 1) printed: last words" in result.stderr
    failure, _, report = result.stderr.splitlines()[-1].partition(" Report: ")
    assert "Rank 1 died while starting: SIGABRT" in failure
    assert read_report(Path(report)).rank == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ranks", "nodes", "each"), [(2, [2, 64, 64], 64), (3, [8, 8], 4), (3, [8, 3], 3), (4, [2], 0.5)]
)
def test_ranks_take_as_many_cpus_as_they_all_can(ranks, nodes, each):
    assert cpus_for_each(ranks, nodes) == each


@pytest.mark.quick
def test_another_node_gets_the_fronts_own_commit_or_nothing(real_model, tmp_path):
    snapshot = files_of(real_model).path
    (repository := tmp_path / snapshot.parents[1].name).mkdir()
    (repository / "snapshots").symlink_to(snapshot.parent)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    settings, on_the_front = EngineSettings(model=real_model, download_dir=str(tmp_path)), f"/elsewhere{snapshot}"
    assert locate_copy(settings, real_model, on_the_front) == str(repository / "snapshots" / snapshot.name)
    with pytest.raises(StartupError, match="Put them in"):
        locate_copy(settings, real_model, f"/elsewhere/{real_model}")
