"""Serve a model over an OpenAI-compatible API."""

import argparse
import os
import signal
from collections.abc import Mapping

from relight.cli.flags import add_flags, settings_from
from relight.config.settings import EngineSettings, ServerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    add_flags(parser, EngineSettings)
    add_flags(parser, ServerSettings)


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
    import logging

    from relight.cli.stderr import detach_stderr
    from relight.front.hub import locate_model
    from relight.server.listener import listen
    from relight.server.run import serve

    engine, server = settings_from(values, EngineSettings), settings_from(values, ServerSettings)
    detach_stderr()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("relight").setLevel(logging.INFO)
    with listen(server.host, server.port) as listener:
        files = locate_model(engine.model, engine.revision)
        try:
            return asyncio.run(serve(engine, server, files, listener))
        finally:
            for stop in (signal.SIGTERM, signal.SIGINT):  # a late one must not change the exit status
                signal.signal(stop, signal.SIG_IGN)
