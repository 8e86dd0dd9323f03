"""Have a running server continue prompts."""

import argparse
from collections.abc import Mapping
from typing import Any

from relight.cli.flags import add_client_flags, at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_client_flags(parser, "continue this one prompt, and leave")
    parser.add_argument("--max-tokens", type=at_least(1), default=16, metavar="N", help="(default: %(default)s)")


def run(values: Mapping[str, Any]) -> int:
    from relight.cli.terminal import Terminal

    terminal = Terminal(values)
    for prompt in terminal.inputs():
        terminal.show("/completions", {"prompt": prompt, "max_tokens": values["max_tokens"]})
    return 0
