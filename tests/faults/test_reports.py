"""What the operator is told."""

import json
import os
import re
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest

from relight import LLM, StartupError
from relight.errors import RelightError
from relight.front.processes.postmortem import examine
from relight.front.recovery import crash_report
from tests.support.checkpoints import write_tiny_model
from tests.support.engine import bytes_for
from tests.support.faults import LONG, POISON, Faults, FaultyServer
from tests.support.server import Server, run_relight, wait_until

pytestmark = pytest.mark.slow

VERSION_1 = Path(__file__).parent / "crash-report-v1.json"


def first_report(server):
    return wait_until(lambda: sorted(server.reports.glob("*.json"), key=os.path.getmtime), "a report")[0]


@pytest.mark.quick
def test_an_incident_is_one_short_entry_and_a_private_report_without_the_prompt(server):
    server.call(
        "/v1/completions", {"prompt": "a", "guided_regex": "b"}
    )  # leaves idle threads, with stacks of their own
    server.faults.set("segfault", position=30, once=True)
    reply = server.call("/v1/completions", LONG | {"prompt": "my secret fox"})[1]
    path = first_report(server)
    entry = server.wait_for_log(r"ERROR (.*\n(  .*\n)+)")[1].splitlines()
    assert entry[0] == "Engine 1 failed: SIGSEGV (Segmentation fault)"
    assert re.match(r"  Where:  string_at \(ctypes/__init__.py:\d+\) < _act", entry[1])
    assert entry[2:] == [
        f"  Batch:  {reply['id']} (tokens 29 to 30)",
        "  Action: restarting, 1 sequence(s) will go on",
        f"  Report: {path}",
    ]
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    (item,) = json.loads(path.read_text())["batch"]
    assert set(item) == {"request_id", "choice", "prompt_length", "output_length", "start", "end"}
    assert "secret" not in path.read_text() + server.log
    assert "--crash-report-tokens" in run_relight("replay", path).stderr


def test_a_crash_in_a_kernel_names_the_operation(real_model):
    with FaultyServer(real_model, "--max-num-batched-tokens", 2048) as server:
        held = Path(f"/proc/{server.process.pid}/fd").iterdir()
        progress = next(path for path in held if "relight-progress" in str(path.readlink()))
        reply = server.start("/v1/completions", {"prompt": list(range(1000, 2000)), "max_tokens": 1})
        engine = server.engine()

        def caught_in_a_layer():
            engine.suspend()
            wait_until(lambda: engine.status() == "stopped", "it to stop")
            caught = 3 < int.from_bytes(progress.read_bytes(), "little", signed=True) < 200
            if caught:
                engine.send_signal(signal.SIGILL)
            engine.resume()
            return caught

        wait_until(caught_in_a_layer, "a forward pass")
        server.wait_for_log(r"Where:  .*layer.* < forward \(native/backend.py")
        assert reply.result()["status"] == 200


def test_replay_runs_the_failing_batch_again(tiny_model):
    with FaultyServer(tiny_model, "--crash-report-tokens") as server:
        server.faults.set("segfault", prompts=[POISON, 20], position=200)
        server.start("/v1/completions", LONG | {"prompt": [[POISON] * 100, [20] * 90], "n": 2})
        path = shutil.copy(first_report(server), server.faults.folder)
    again = run_relight("replay", path, env=server.faults.environment)
    assert (again.returncode, "Now: SIGSEGV" in again.stdout) == (1, True), again.stderr
    repaired = run_relight("replay", path)
    assert (repaired.returncode, "passed" in repaired.stdout) == (0, True), repaired.stderr


def test_replay_catches_up_in_a_cache_that_holds_little_more_than_a_window(tmp_path):
    model = write_tiny_model(tmp_path, family="mistral", sliding_window=32)
    with FaultyServer(model, "--crash-report-tokens") as server:
        server.faults.set("segfault", position=200, once=True)
        server.call("/v1/completions", LONG | {"prompt": [20] * 190})
        report = json.loads(first_report(server).read_text())
    report["capacity"]["blocks"] = 5
    (path := tmp_path / "report.json").write_text(json.dumps(report))
    done = run_relight("replay", path)
    assert (done.returncode, "passed" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.quick
def test_a_report_of_format_1_still_runs(tiny_model):
    done = run_relight("replay", VERSION_1, "--model", tiny_model)
    assert (done.returncode, "2 sequence(s) passed" in done.stdout) == (0, True), done.stderr


@pytest.mark.quick
@pytest.mark.parametrize(
    ("changes", "words"),
    [({"format": "x"}, "not a relight"), ({"format_version": 2}, "version 2"), ({"batch": 1}, "damaged")],
)
def test_a_file_that_is_no_usable_report(tmp_path, changes, words):
    (path := tmp_path / "report.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | changes))
    with pytest.raises(RelightError, match=words):
        crash_report.read_report(path)


@pytest.mark.quick
@pytest.mark.parametrize(("limit", "value"), [("MAX_FILES", 3), ("MAX_FOLDER_BYTES", 3.5)])
def test_the_folder_is_capped_and_other_files_are_left(tmp_path, monkeypatch, limit, value):
    report = crash_report.read_report(VERSION_1)
    (tmp_path / "notes.json").touch()
    for index in range(6):
        crash_report.write_report(report, path := tmp_path / f"relight-crash-{index}.json")
        os.utime(path, (index, index))
        monkeypatch.setattr(crash_report, limit, value * (path.stat().st_size if "BYTES" in limit else 1))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["notes", *(f"relight-crash-{at}" for at in (3, 4, 5))]


def test_a_report_that_cannot_be_written_does_not_hinder_recovery(tiny_model, undisturbed):
    with FaultyServer(tiny_model, "--crash-report-dir", "/dev/null/reports") as server:
        assert server.signal_mid_stream(signal.SIGKILL)() == undisturbed
        server.wait_for_log("could not be written")


@pytest.mark.quick
def test_a_sigkill_is_put_down_to_memory_only_if_the_kernel_has_killed_something():
    deaths = [examine(-9, "", kernel_killed_something=seen, operation=None) for seen in (True, False)]
    assert [(death.out_of_memory, death.killed) for death in deaths] == [(True, False), (False, True)]


@pytest.mark.parametrize(
    ("action", "cause", "remedy"),
    [("SIGKILL", "SIGKILL", "Something else killed it"), ("allocate", "MemoryError", "Free some memory")],
)
def test_a_death_at_start_up_ends_with_the_cause_and_the_remedy(tiny_model, action, cause, remedy):
    (faults := Faults()).set(action, "start")
    done = run_relight("serve", tiny_model, "--port", 0, env=faults.environment)
    lines = done.stderr.splitlines()
    assert (done.returncode, len(lines) <= 3) == (1, True)
    assert lines[0].startswith(f"relight: error: The engine died while starting: {cause}")
    assert lines[-1].startswith(remedy)
    report = crash_report.read_report(Path(lines[-1].partition(" Report: ")[2]))
    assert (report.format_version, report.cause.startswith(cause), report.actions) == (1, True, ["giving up"])


@pytest.mark.parametrize(
    ("action", "place", "cause", "batch"),
    [
        ("print and abort", "start", "SIGABRT", 0),
        ("abort", "forward", "SIGABRT", 1),
        ("exception", "sample", "test", 0),
    ],
)
def test_a_failed_start_has_its_report_by_the_time_that_llm_raises(
    tiny_model, tmp_path, monkeypatch, action, place, cause, batch
):
    (faults := Faults()).set(action, place)
    monkeypatch.setenv("TEST_FAULTS", str(faults.folder))
    monkeypatch.setattr(sys, "path", [faults.injector, *sys.path])
    with pytest.raises(StartupError) as raised:
        LLM(tiny_model, crash_report_dir=str(tmp_path))
    (path,) = tmp_path.iterdir()
    report = crash_report.read_report(path)
    assert (str(path) in str(raised.value), cause in report.cause, len(report.batch)) == (True, True, batch)
    assert report.engine_output.startswith("last words\nFatal Python error") == (place == "start")


def test_a_limit_on_address_space_is_named(real_model):
    done = run_relight(
        "serve", real_model, "--port", 0, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    )
    assert (done.returncode, "ulimit -v" in done.stderr.splitlines()[-1]) == (1, True), done.stderr


def test_a_default_context_is_fitted_to_the_cache_and_an_oversized_request_blocks_nothing(tiny_model):
    with Server(tiny_model, "--kv-cache-memory-bytes", bytes_for(10, tiny_model)) as server:
        assert "so the context is 160 tokens" in server.log
        assert server.call("/v1/completions", {"prompt": [5] * 160, "max_tokens": 1})[0] == 400
        body = {"prompt": [[5] * 150, [6] * 150], "max_tokens": 32000, "ignore_eos": True}
        assert server.call("/v1/completions", body)[1]["usage"]["completion_tokens"] == 20
