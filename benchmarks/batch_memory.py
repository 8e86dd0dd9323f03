"""Measures the peak memory of `relight run-batch` on a short file and on one ten times as long.

python benchmarks/batch_memory.py [MODEL]
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

MB = 1e6


def write_requests(path: Path, count: int) -> None:
    """Padding that the model never sees makes the file large, so that holding it would show."""
    with path.open("w") as file:
        for number in range(count):
            body = {"prompt": f"{number} and", "max_tokens": 2, "user": "x" * 4000}
            print(json.dumps({"custom_id": f"line-{number}", "url": "/v1/completions", "body": body}), file=file)


def beyond_weights_and_cache(job: psutil.Process) -> int:
    maps = (each for process in (job, *job.children()) for each in process.memory_maps())
    return sum(each.pss for each in maps if "relight-weights" not in each.path and "relight-kv" not in each.path)


def measure(model: str, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        write_requests(source, count)
        command = [sys.executable, "-m", "relight", "run-batch", "-i", source, "-o", target, "--model", model]
        job, started, peak = psutil.Popen(command, stderr=subprocess.DEVNULL), time.perf_counter(), 0
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                if target.exists() and target.stat().st_size:  # loading has a peak of its own
                    peak = max(peak, beyond_weights_and_cache(job))
            time.sleep(0.5)
        if sum(json.loads(line)["error"] is None for line in target.read_text().splitlines()) != count:
            raise SystemExit("The job failed.")
        print(
            f"{count:,} lines ({source.stat().st_size / MB:.0f} MB) in {time.perf_counter() - started:.0f} s: "
            f"peak PSS {peak / MB:.0f} MB beyond the weights and the KV cache"
        )


if __name__ == "__main__":
    for lines in (2_000, 20_000):
        measure(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct", lines)
