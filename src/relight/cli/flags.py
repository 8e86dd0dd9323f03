"""Derives command-line flags from a settings struct."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args, get_origin

import msgspec

from relight.config import inert
from relight.config.settings import Settings, build_settings, flag

_SHORT = {
    "quantization": ["-q"],
    "speculative_config": ["-sc"],
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "enable_expert_parallel": ["-ep"],
}


def normalize(arguments: Sequence[str]) -> list[str]:
    """Underscores in a flag's name count as dashes."""
    result = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        result.append(name.replace("_", "-") + equals + value if name.startswith("--") else argument)
    return result


def add_flags(parser: argparse.ArgumentParser, kind: type[msgspec.Struct]) -> None:
    """Values stay text here; build_settings converts and checks them."""
    group = parser.add_argument_group(kind.__doc__)
    for field in msgspec.structs.fields(kind):
        base, *_, meta = get_args(field.type)
        options: dict[str, Any] = {"help": meta.description, "default": argparse.SUPPRESS}
        if field.required:
            group.add_argument(field.name, metavar=field.name.upper(), help=meta.description)
            continue
        if field.default not in (None, msgspec.NODEFAULT):
            options["help"] += f" (default: {field.default})"
        if base is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif get_origin(base) is Literal:
            options["choices"] = get_args(base)
        elif get_origin(base) is list:
            options |= {"nargs": "+", "metavar": "TEXT"}
        elif get_origin(base) is dict:
            options["metavar"] = "JSON"
        else:
            options["metavar"] = "TEXT" if str in (base, *get_args(base)) else "N"
        group.add_argument(*_SHORT.get(field.name, ()), flag(field.name), **options)


def add_inert_flags(parser: argparse.ArgumentParser) -> None:
    for name in inert.SWITCHES:
        parser.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    for name in inert.VALUES:
        parser.add_argument(flag(name), help=argparse.SUPPRESS)


def settings_from(values: Mapping[str, object], kind: type[Settings]) -> Settings:
    wanted = {*kind.__struct_fields__, *inert.VALUES}
    return build_settings(kind, {name: value for name, value in values.items() if name in wanted})


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be a whole number, {least} or more")
        return int(text)

    return whole_number
