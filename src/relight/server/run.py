"""A server's life, from starting the engine to the last stream."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Awaitable

from relight.config.lora import parse_lora_modules
from relight.config.parallel import describe_layout
from relight.config.settings import AccessSettings, EngineSettings, ServerSettings
from relight.front.core import Front
from relight.front.model_files import ModelFiles
from relight.server.listener import Listener
from relight.units import format_bytes

log = logging.getLogger("relight")
_FLUSH_SECONDS = 1.0  # for the last events and errors to reach their clients
_CLEANUP_SECONDS = 0.25
_INTERRUPTED_STATUS = 128 + signal.SIGINT


class _StopRequests:
    """Only Ctrl-C escalates, because wrappers that pass signals on often deliver SIGTERM twice."""

    def __init__(self) -> None:
        self.gently, self.at_once = asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.gently.set)
        loop.add_signal_handler(signal.SIGINT, lambda: (self.at_once if self.gently.is_set() else self.gently).set())


async def serve(
    engine: EngineSettings, settings: ServerSettings, access: AccessSettings, files: ModelFiles, listener: Listener
) -> int:
    """Returns the exit status, or raises what ended the server."""
    stop = _StopRequests()
    front = Front(engine, files)
    try:
        await _first_of(front.wait_until_ready(), stop.gently.wait())
        if stop.gently.is_set():
            return 0
        from relight.server import lora
        from relight.server.app import build_app
        from relight.server.connections import HttpServer
        from relight.server.service import Service

        service = Service(front, engine.model, settings, access)
        for name, location in parse_lora_modules(settings.lora_modules).items():
            await lora.load(service, name, location)
        http = HttpServer(build_app(service, access, on_loopback=listener.on_loopback), listener)
        gc.freeze()
        _log_summary(front, engine, listener.url)
        if not listener.on_loopback and not access.api_key and not access.ssl_cert_reqs:
            log.warning("Anyone who can reach this address can use the server. --api-key would limit that.")
        await _first_of(stop.gently.wait(), asyncio.shield(front.given_up))

        service.draining = True
        loop = asyncio.get_running_loop()
        deadline = loop.time()
        if not front.given_up.done():
            deadline += settings.shutdown_timeout
            log.info("Stopping. Running requests have %g s to finish; Ctrl-C stops at once.", settings.shutdown_timeout)
            ends = (http.requests_finished(), stop.at_once.wait(), asyncio.shield(front.given_up))
            await _first_of(*ends, timeout=settings.shutdown_timeout)
        failure = front.given_up.result() if front.given_up.done() else None
        if unfinished := front.router.live:
            log.warning("Ending %d unfinished sequence(s).", unfinished)
        front.close()
        patience = max(deadline - loop.time(), _FLUSH_SECONDS)
        await _first_of(http.stop_accepting_and_flush(), stop.at_once.wait(), timeout=patience)
        await _first_of(http.close(), timeout=_CLEANUP_SECONDS)
        if failure:
            raise failure
        status = _INTERRUPTED_STATUS if stop.at_once.is_set() else 0
        # The loop runs this long only if it must wait for a thread, such as one that tokenizes a huge prompt.
        loop.call_later(_CLEANUP_SECONDS, os._exit, status)
        return status
    finally:
        front.close()


async def _first_of(*waits: Awaitable[object], timeout: float | None = None) -> None:
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    done, pending = await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    await asyncio.gather(*pending, return_exceptions=True)
    for task in done:
        task.result()


def _log_summary(front: Front, settings: EngineSettings, url: str) -> None:
    ready, capacity = front.engine, front.engine.precedent.capacity
    log.info("Model: %s, %s of weights, on %s", settings.model, format_bytes(ready.weight_bytes), ready.kernels)
    if layout := describe_layout(settings):
        log.info("Ranks: %s", layout)
    log.info(
        f"Context: {capacity.max_model_len:,} tokens. "
        f"KV cache: up to {capacity.blocks * settings.block_size:,} tokens ({format_bytes(ready.kv_cache_bytes)})"
    )
    log.info("Serving at %s", url)
