"""Serve a model over an OpenAI-compatible API."""

import argparse
from collections.abc import Mapping

from relight.cli.flags import add_flags, settings_from
from relight.config.settings import EngineSettings, ServerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [flags]"
    add_flags(parser, EngineSettings)
    add_flags(parser, ServerSettings)


def run(values: Mapping[str, object]) -> None:
    import asyncio
    import logging

    from relight.front.hub import locate_model
    from relight.server.listener import listen
    from relight.server.run import serve

    engine, server = settings_from(values, EngineSettings), settings_from(values, ServerSettings)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("relight").setLevel(logging.INFO)
    with listen(server.host, server.port) as listener:
        asyncio.run(serve(engine, server, locate_model(engine.model, engine.revision), listener))
