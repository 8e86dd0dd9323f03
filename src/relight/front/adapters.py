"""Loads LoRA adapters, and hands each engine those that its sequences use."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Mapping

from relight.config.model.families import FAMILIES
from relight.config.model.shape import ModelConfig
from relight.config.settings import EngineSettings
from relight.errors import InvalidRequestError, StartupError
from relight.front.adapter_files import Adapter
from relight.front.launcher import Launcher
from relight.messages import DropAdapter


class Adapters:
    """It holds none itself. An adapter lives while a name, a request or a journal entry refers to it."""

    def __init__(self, settings: EngineSettings, config: ModelConfig, launcher: Launcher) -> None:
        self._settings, self._family, self._launcher = settings, FAMILIES[config.family], launcher
        self._loop = asyncio.get_running_loop()
        self._alive: weakref.WeakValueDictionary[str, Adapter] = weakref.WeakValueDictionary()
        self._adding = threading.Lock()
        self._in_engine: set[str] = set()
        self.adaptable: Mapping[str, tuple[int, int]] = {}  # as the engine reports it

    def load(self, name: str, location: str, param: str) -> Adapter:
        """Reads files, and is safe in any thread."""
        if not self._settings.enable_lora:
            raise InvalidRequestError("LoRA adapters need --enable-lora, or enable_lora=True.", param)
        try:
            adapter = Adapter(location, self._family, self._settings.max_lora_rank)
            adapter.check_fit(self.adaptable)
        except StartupError as error:
            raise InvalidRequestError(f"The adapter {name[:200]!r} can't be used. {error!s:.2000}", param) from None
        with self._adding:
            kept = self._alive.setdefault(adapter.digest, adapter)
        if kept is adapter:
            weakref.finalize(adapter, self._on_freed, adapter.digest).atexit = False
        return kept

    def on_new_engine(self) -> None:
        self._in_engine.clear()

    def provide(self, digest: str) -> None:
        if digest not in self._in_engine:
            adapter = self._alive[digest]
            self._launcher.send(adapter.message, adapter)
            self._in_engine.add(digest)

    def _on_freed(self, digest: str) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed, and so has the engine
            self._loop.call_soon_threadsafe(self._drop, digest)

    def _drop(self, digest: str) -> None:
        if digest in self._in_engine and digest not in self._alive:
            self._in_engine.remove(digest)
            self._launcher.send(DropAdapter(digest))
