"""This process's one connection to Ray, and the local cluster behind it if there was no other."""

import asyncio
import contextlib
import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray._private import ray_constants, services

from relight.errors import StartupError

log = logging.getLogger("relight")
_LEAST_OBJECT_STORE = 80 << 20  # nothing but adapters passes through it
# A local cluster dies with the thread that started it, so that one must last. Off the main thread, Ray also leaves the
# signal handlers alone.
_thread = ThreadPoolExecutor(1, "relight-ray")
Result = TypeVar("Result")


class _Session:
    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._ours = False  # False if the user's program connected to Ray itself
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
                    if not (latest := self._local_files.with_name("session_latest")).exists():
                        latest.unlink(missing_ok=True)

    def _connect(self) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        # Ray's native handler would print a stack for SIGTERM, as if an orderly stop were a crash.
        ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
        quiet: dict[str, Any] = {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR}
        self._local_files = None
        try:
            if services.canonicalize_bootstrap_address(None):  # type: ignore[arg-type]
                ray.init(**quiet)
            else:
                log.info("No Ray cluster was found, so this host starts one of its own, on loopback.")
                with _kept_to_this_host():
                    local: Any = ray.init("local", object_store_memory=_LEAST_OBJECT_STORE, **quiet)
                self._local_files = Path(local["session_dir"])
        except Exception as error:
            reason = " ".join(str(error).split()) or type(error).__name__
            raise StartupError(f"Can't connect to Ray. Look at RAY_ADDRESS and `ray status`. {reason:.600}") from None
        self._ours = True


@contextlib.contextmanager
def _kept_to_this_host() -> Iterator[None]:
    """Sets the environment so that Ray's processes started in this block stay on this host."""
    ray_constants.ENABLE_RAY_CLUSTER = False  # read from the variable below, when Ray was imported
    # Even with reporting off, Ray's head asks the clouds' metadata addresses where it runs. No setting stops that, but
    # with a proxy of no known kind, its requests fail before they open a socket.
    changes = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "http_proxy": "off://off", "no_proxy": "localhost,127.0.0.1"}
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


_session = _Session()


def call(blocking: Callable[[], Result]) -> asyncio.Future[Result]:
    """For calls that wait for Ray's head, which may be slow or gone. They run in order, off the event loop."""
    try:
        return asyncio.wrap_future(_thread.submit(blocking))
    except RuntimeError:  # the interpreter is exiting, and has ended the thread
        done: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        done.set_result(blocking())
        return done


def give_back(release: Callable[[], object]) -> None:
    """Releases a resource without waiting. Errors are ignored, because Ray cleans up anyway when this process exits."""

    def attempt() -> None:
        if ray.is_initialized():  # or Ray would start a cluster for the call
            with contextlib.suppress(Exception):
                release()

    call(attempt)


async def join() -> None:
    await call(_session.join)


async def leave() -> None:
    await call(_session.leave)
