"""Serve a model over an OpenAI-compatible API."""

import argparse
import os
import signal
from collections.abc import Mapping

from relight.cli.flags import add_flags, add_inert_flags, settings_from
from relight.config.settings import AccessSettings, EngineSettings, ServerSettings
from relight.errors import StartupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    add_flags(parser, EngineSettings)
    add_flags(parser, ServerSettings)
    add_flags(parser, AccessSettings)
    add_inert_flags(parser)


def _access_settings(values: Mapping[str, object]) -> AccessSettings:
    from_environment: dict[str, object] = {"api_key": [key]} if (key := os.environ.get("VLLM_API_KEY")) else {}
    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        from_environment["allow_runtime_lora_updating"] = True
    access = settings_from(from_environment | dict(values), AccessSettings)
    if not all(key.strip() for key in access.api_key):
        raise StartupError("The API key is empty. Is its variable set?")
    return access


def _check_adapters(engine: EngineSettings, server: ServerSettings) -> None:
    """Catches slips before the weights load. Whether an adapter fits shows only after that."""
    from relight.config.lora import parse_lora_modules
    from relight.front.hub import local_path

    for location in parse_lora_modules(server.lora_modules).values():
        if not engine.enable_lora:
            raise StartupError("--lora-modules needs --enable-lora.")
        local_path(location)


def _exit_before_serving(*_: object) -> None:
    """There is nothing to finish yet, and a download's threads shouldn't be waited for."""
    try:
        from relight.front.hub import discard_partial_downloads

        discard_partial_downloads()
    finally:
        os._exit(0)


def run(values: Mapping[str, object]) -> int:
    for stop in (signal.SIGTERM, signal.SIGINT):  # as PID 1, a process without a handler would not stop at all
        signal.signal(stop, _exit_before_serving)

    import asyncio

    from relight.cli.stderr import detach_stderr, start_logging
    from relight.front.model_files import locate_model
    from relight.server.listener import Listener, listen, tls_context
    from relight.server.run import serve

    engine, server = settings_from(values, EngineSettings), settings_from(values, ServerSettings)
    access = _access_settings(values)
    _check_adapters(engine, server)
    tls = tls_context(access)
    detach_stderr()
    start_logging()
    with listen(server.host, server.port) as listener:
        files = locate_model(engine)
        try:
            return asyncio.run(serve(engine, server, access, files, Listener(listener, tls)))
        finally:
            for stop in (signal.SIGTERM, signal.SIGINT):  # a late one must not change the exit status
                signal.signal(stop, signal.SIG_IGN)
