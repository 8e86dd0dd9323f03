"""The files in deploy/, as far as they can be checked without a cluster or a running systemd."""

import json
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.cli.test_flags import read
from tests.support.programs import program

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def test_systemd_accepts_the_unit_and_waits_for_running_requests(tmp_path):
    unit = (DEPLOY / "relight.service").read_text()
    (path := tmp_path / "relight.service").write_text(
        unit.replace("/opt/relight/bin", str(Path(sys.executable).parent))
    )
    done = subprocess.run([program("systemd-analyze"), "verify", "--man=no", path], capture_output=True, text=True)
    assert done.returncode == 0 and "relight" not in done.stderr, done.stderr
    _, server, _, _ = read(f"--config {DEPLOY / 'config.yaml'}")
    assert int(re.search(r"TimeoutStopSec=(\d+)", unit)[1]) > server.shutdown_timeout


def test_the_pod_starts_the_image_probes_real_routes_and_is_given_time_to_drain(tiny_server):
    deployment, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    entrypoint = json.loads(re.search(r"^ENTRYPOINT (.*)", (ROOT / "Containerfile").read_text(), re.MULTILINE)[1])
    _, server, _, _ = read(" ".join(entrypoint[2:] + container["args"]))
    assert (server.host, server.port) == ("0.0.0.0", container["ports"][0]["containerPort"])
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + server.shutdown_timeout
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert tiny_server.call(container[probe]["httpGet"]["path"])[0] == 200
