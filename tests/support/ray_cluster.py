"""A real Ray cluster behind a token. Its nodes are `ray start` processes, each with a loopback address."""

import contextlib
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.faults import Faults
from tests.support.server import is_gone, wait_until

# Ray's head would ask the clouds' metadata addresses where it is, and report that reporting is off.
_OFFLINE = {"http_proxy": "off://off", "https_proxy": "off://off", "no_proxy": "localhost,127.0.0.1"}
_OFFLINE |= {"RAY_USAGE_STATS_ENABLED": "0"}
_QUICK_HEALTH_CHECKS = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "500"}


def free_port():
    with socket.create_server(("127.0.0.2", 0)) as probe:
        return probe.getsockname()[1]


class Ray:
    """Servers that get `faults` find the cluster, once it has a node, and otherwise start their own."""

    def __init__(self):
        self._scratch, self.nodes, self.faults = tempfile.TemporaryDirectory(dir="/tmp"), [], Faults()
        self.folder = Path(self._scratch.name)  # short, because it holds sockets
        self.faults.environment.pop("RAY_ADDRESS", None)
        self.faults.environment |= {"RAY_TMPDIR": str(self.folder), "RAY_AUTH_TOKEN": secrets.token_hex()}
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            self.lose(node)
        for process in self._started:
            process.wait()
        self._scratch.cleanup()

    def add_node(self, cpus):
        environment = self.faults.environment
        if self.nodes:
            role = [f"--address={environment['RAY_ADDRESS']}"]
        else:
            role = ["--head", f"--port={(port := free_port())}", "--include-dashboard=false"]
            environment |= _OFFLINE | _QUICK_HEALTH_CHECKS | {"RAY_ADDRESS": f"127.0.0.2:{port}"}
        options = [f"--num-cpus={cpus}", "--object-store-memory=80000000", "--min-worker-port=0", "--max-worker-port=0"]
        address = f"--node-ip-address=127.0.0.{2 + len(self.nodes)}"
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *role, address, *options]
        with (log := self.folder / f"node-{len(self.nodes)}.log").open("w") as output:
            own = {name: value for name, value in environment.items() if name != "RAY_ADDRESS"}
            own["PYTHONUNBUFFERED"] = "1"
            self._started.append(subprocess.Popen(command, env=own, stdout=output, stderr=output))
        self.nodes.append(node := psutil.Process(self._started[-1].pid))
        wait_until(lambda: is_gone(node) or "Ray runtime started" in log.read_text(), "a Ray node")
        assert not is_gone(node), log.read_text()
        return node

    def processes(self, node):
        return [] if is_gone(node) else [node, *node.children(recursive=True)]

    def engines(self, node):
        with contextlib.suppress(psutil.Error):
            return [each for each in self.processes(node) if "relight.engine" in each.cmdline()]
        return self.engines(node)

    def lose(self, node):
        """Everything on it stops at the same moment, as in a power cut."""
        processes = self.processes(node)
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    act(process)
