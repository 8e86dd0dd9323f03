"""Flags that several benchmarks share."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relight.cli.flags import add_flags, add_inert_flags, at_least, settings_from
from relight.config.settings import EngineSettings
from relight.errors import RelightError


def add_count(parser: argparse.ArgumentParser, name: str, default: int, text: str, least: int = 1) -> None:
    parser.add_argument(name, type=at_least(least), default=default, metavar="N", help=f"{text} (default: {default})")


def add_local_flags(parser: argparse.ArgumentParser) -> None:
    """For the benchmarks that run an engine of their own."""
    parser.usage = "%(prog)s MODEL [flags]"
    parser.add_argument("--output-json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--profile", action="store_true", help="show the time that each operation takes")
    parser.add_argument("--model", dest="model_flag", metavar="MODEL", help="another way to give MODEL")
    add_flags(parser, EngineSettings)
    add_inert_flags(parser)
    positional = next(action for action in parser._actions if action.dest == "model")
    positional.nargs, positional.required = "?", False


def local_settings(values: Mapping[str, Any]) -> EngineSettings:
    models = {values["model"], values["model_flag"]} - {None}
    if len(models) != 1:
        raise RelightError("Name one model, as MODEL or with --model.")
    return settings_from({**values, "model": models.pop()}, EngineSettings)
