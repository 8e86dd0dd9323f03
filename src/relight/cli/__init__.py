"""The `relight` command. Each subcommand is one module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from relight.cli import bench, plan, replay, serve
from relight.cli.flags import normalize
from relight.errors import RelightError
from relight.version import __version__

_COMMANDS = {"serve": serve, "plan": plan, "replay": replay, "bench": bench}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="relight", description="An LLM inference engine and OpenAI-compatible server."
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        # An abbreviation that works today could become ambiguous with the next flag.
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    values = vars(parser.parse_args(normalize(sys.argv[1:] if arguments is None else arguments)))
    try:
        status: int = _COMMANDS[values.pop("command")].run(values)
    except RelightError as error:
        print(f"relight: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
