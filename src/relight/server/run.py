"""A server's life, from starting the engine to the last stream."""

import asyncio
import gc
import logging
import socket

from relight.config.settings import EngineSettings, ServerSettings
from relight.front.core import Front
from relight.front.hub import ModelFiles
from relight.server.listener import BACKLOG, url_of
from relight.units import format_bytes

log = logging.getLogger("relight")


async def serve(engine: EngineSettings, settings: ServerSettings, files: ModelFiles, listener: socket.socket) -> None:
    front = Front(engine, files)
    try:
        await front.wait_until_ready()
        import uvicorn

        from relight.server.app import build_app

        app = build_app(front, engine.model, settings.served_model_name or [engine.model])
        config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", backlog=BACKLOG)
        server = uvicorn.Server(config)
        gc.freeze()
        ready = front.engine
        log.info("Model: %s, %s of weights, on %s", engine.model, format_bytes(ready.weight_bytes), ready.kernels)
        log.info(
            f"Context: {ready.max_model_len:,} tokens. "
            f"KV cache: up to {ready.kv_cache_tokens:,} tokens ({format_bytes(ready.kv_cache_bytes)})"
        )
        log.info("Serving at %s", url_of(listener))
        failed = asyncio.create_task(front.failed.wait())
        failed.add_done_callback(lambda _: setattr(server, "should_exit", True))
        await server.serve([listener])
        if front.supervisor.failure:
            raise front.supervisor.failure
    finally:
        front.close()
