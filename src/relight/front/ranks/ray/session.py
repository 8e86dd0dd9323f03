"""This process's one connection to Ray, and the local cluster behind it if there was no other."""

import asyncio
import contextlib
import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray

from relight.errors import StartupError

log = logging.getLogger("relight")
_LEAST_OBJECT_STORE = 80 << 20  # nothing but adapters passes through it
# A local cluster dies with the thread that started it, so that one must last. Off the main thread, Ray also leaves the
# signal handlers alone.
_thread = ThreadPoolExecutor(1, "relight-ray")


class _Session:
    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._ours = False  # or else the user's program has connected
        self._local_files: Path | None = None

    def join(self) -> None:
        with self._lock:
            if not ray.is_initialized():
                self._connect()
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if self._ours and not self._users:
                self._ours = False
                ray.shutdown()
                if self._local_files:
                    shutil.rmtree(self._local_files, ignore_errors=True)

    def _connect(self) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        quiet: dict[str, Any] = {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR}
        self._local_files = None
        try:
            # Ray refuses this size if it finds a cluster to join, and has no other public way to say which it will do.
            with contextlib.suppress(ValueError):
                local: Any = ray.init(object_store_memory=_LEAST_OBJECT_STORE, **quiet)
                self._local_files = Path(local["session_dir"])
                log.info("No Ray cluster was found, so this host runs one of its own.")
            if not self._local_files:
                ray.init(**quiet)
        except Exception as error:
            reason = " ".join(str(error).split()) or type(error).__name__
            raise StartupError(f"Can't connect to Ray. Look at RAY_ADDRESS and `ray status`. {reason:.600}") from None
        self._ours = True


_session = _Session()
leave = _session.leave


async def join() -> None:
    await asyncio.wrap_future(_thread.submit(_session.join))
