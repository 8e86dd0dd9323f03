"""Runs a front on a thread of its own, so that plain code can use it, even under another event loop (Jupyter)."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from relight.config.settings import EngineSettings
from relight.errors import EngineError
from relight.front.core import Front
from relight.front.hub import locate_model

Result = TypeVar("Result")


class BackgroundFront:
    front: Front

    def __init__(self, settings: EngineSettings) -> None:
        files = locate_model(settings.model, settings.revision)
        self._owner = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="relight-front", daemon=True)
        self._thread.start()

        async def start() -> None:
            self.front = Front(settings, files)
            await self.front.wait_until_ready()

        try:
            self.run(start())
        except BaseException:
            self.close()
            raise

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        if not self._thread.is_alive():
            work.close()
            raise EngineError("This LLM has been closed, or belongs to the process that this one was forked from.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, the work must not go on

    def close(self) -> None:
        """Ends the engine and the thread, so that neither is still running while the interpreter exits."""
        if os.getpid() != self._owner or not self._thread.is_alive():
            return
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop)
        if threading.current_thread() is not self._thread:  # the garbage collector may call this from anywhere
            self._thread.join()
            self._loop.close()

    async def _shut_down(self) -> None:
        try:
            if hasattr(self, "front"):
                self.front.close()
            await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}), return_exceptions=True)
        finally:
            self._loop.stop()
