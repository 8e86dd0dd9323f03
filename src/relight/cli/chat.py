"""Chat with a running server."""

import argparse
from collections.abc import Mapping
from typing import Any

from relight.cli.flags import add_client_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_client_flags(parser, "send this one message, and leave")
    parser.add_argument("--system-prompt", metavar="TEXT", help="the conversation's first message")


def run(values: Mapping[str, Any]) -> int:
    from relight.cli.terminal import Terminal

    terminal = Terminal(values)
    messages = [{"role": "system", "content": values["system_prompt"]}] if values["system_prompt"] else []
    for text in terminal.inputs():
        question = {"role": "user", "content": text}
        if (reply := terminal.show("/chat/completions", {"messages": [*messages, question]})) is not None:
            messages += [question, {"role": "assistant", "content": reply}]
    return 0
