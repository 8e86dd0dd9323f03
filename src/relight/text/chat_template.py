"""Renders a conversation with the model's Jinja template, in a sandbox, to the text that Transformers gives."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from relight.config.files import read_text
from relight.errors import InvalidRequestError, StartupError
from relight.text.tokenizer import Tokenizer


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it only has to render."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, and models were trained on neither."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], origin: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        try:
            self._template = environment.from_string(source, globals={**special_tokens, **helpers})
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template in {origin} is broken at line {error.lineno}: {error.message}"
            ) from None

    def render(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        if not messages:
            raise InvalidRequestError("messages must not be empty.", "messages")
        given = {"messages": [_plain_message(message, index) for index, message in enumerate(messages)]}
        try:
            return self._template.render(
                {"tools": None, "documents": None, **variables, **given, "add_generation_prompt": add_generation_prompt}
            )
        except (
            Exception
        ) as error:  # a template is a program, and may fail in any way on messages that it doesn't expect
            raise InvalidRequestError(f"The chat template can't render these messages: {error}", "messages") from None


def _plain_message(message: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Templates expect the content as one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str) or not message["role"]:
        raise InvalidRequestError(f"messages[{index}] must be an object with a role.", "messages")
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_part_text(part, index) for part in content)
    elif content is not None and not isinstance(content, str):
        raise InvalidRequestError(f"messages[{index}].content must be a string or a list of text parts.", "messages")
    return {key: value for key, value in message.items() if value is not None} | {"content": content or ""}


def _part_text(part: object, index: int) -> str:
    if isinstance(part, Mapping) and part.get("type", "text") == "text" and isinstance(text := part.get("text"), str):
        return text
    kind = str(part.get("type") if isinstance(part, Mapping) else type(part).__name__)
    raise InvalidRequestError(
        f"messages[{index}].content has a part of type {kind[:40]!r} with no text. relight takes only text.", "messages"
    )


def load_chat_template(folder: Path, tokenizer: Tokenizer, override: str | None) -> ChatTemplate | None:
    """`override` is a file's name or a template's text. A base model has no template."""
    if override is not None and not os.path.exists(override):  # noqa: PTH110 (Path raises on an overlong name)
        if "{{" not in override and "{%" not in override:
            raise StartupError(f"--chat-template {override!r} is neither a file nor a Jinja template.")
        return ChatTemplate(override, tokenizer.special_tokens, "--chat-template")
    path = Path(override) if override else folder / "chat_template.jinja"
    if path.exists():
        if not (text := read_text(path)).strip():
            raise StartupError(f"The chat template {path} is empty.")
        return ChatTemplate(text, tokenizer.special_tokens, str(path))
    source = tokenizer.config.get("chat_template")
    if isinstance(source, list):  # several templates, by name
        source = {str(each.get("name")): each.get("template") for each in source if isinstance(each, dict)}.get(
            "default"
        )
    if not isinstance(source, str):
        return None
    return ChatTemplate(source, tokenizer.special_tokens, str(folder / "tokenizer_config.json"))
