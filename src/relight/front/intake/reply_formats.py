"""Works out, from the chat template and the request, what a reply will be made of."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from relight.api.parameters.sampling import SamplingParams
from relight.errors import InvalidRequestError
from relight.front.intake.request import Chat
from relight.text.replies.pair_grammar import fits_pairs
from relight.text.replies.reply_format import Beginning, Calling, ReplyFormat
from relight.text.replies.syntax import TAG, ReplySyntax
from relight.text.syntaxes.choosing import Syntaxes
from relight.text.syntaxes.named import HERMES
from relight.text.templates.chat_template import ChatTemplate
from relight.text.templates.conversation import text_of
from relight.text.tokens.tokenizer import Tokenizer

log = logging.getLogger("relight")
MAX_TOOLS = 1024
_LONGEST_NAME = 256
_ENDING_CHARACTERS = 400
# vLLM's parsers of these names take a reply to begin in its reasoning, even if nothing has opened that.
_BEGIN_IN_REASONING = ("deepseek_r1", "qwen3")


class ReplyFormats:
    def __init__(self, syntaxes: Syntaxes, tokenizer: Tokenizer) -> None:
        self._syntaxes, self._tokenizer = syntaxes, tokenizer

    def of_chat(self, chat: Chat, template: ChatTemplate, prompt: str, params: SamplingParams) -> ReplyFormat:
        known = self._syntaxes.of(template, chat.variables)
        thinks = chat.variables.get("enable_thinking") is not False
        if not chat.parsed:
            return replace(self.of_prompt(prompt, template, params, thinks=thinks), end_ids=known.end_ids)
        syntax, calling = known.syntax, _calling(chat, restricted=not known.gaps.knows_calls)
        if calling and not known.gaps.knows_calls:
            _log_unknown_calls()
        if calling and syntax.calls[0].pairs:
            checked = (schema for name, schema in calling.schemas.items() if calling.checks(name))
            if not all(map(fits_pairs, checked)):
                syntax = replace(syntax, calls=(HERMES, *syntax.calls))
        tags = self._syntaxes.special_tokens(syntax, bool(calling)) | self._structure_tags(params)
        formed = params.structured_outputs is not None
        reply = ReplyFormat(syntax, calling=calling, formed=formed, tags=tags, end_ids=known.end_ids)
        if chat.continue_final_message:
            return replace(reply, begins=_continued(syntax, text_of(chat.messages[-1].get("content"), "content")))
        return replace(reply, begins=self._beginning(syntax, prompt, thinks=thinks, enforced=reply.enforced))

    def of_prompt(
        self, ending: str, template: ChatTemplate | None, params: SamplingParams, *, thinks: bool = True
    ) -> ReplyFormat:
        """The format of a raw-text reply.

        Reasoning is not split off from raw text, so it would spoil a structured output. It is allowed only if a
        reasoning parser or a thinking budget was asked for.
        """
        formed, tags = params.structured_outputs is not None, self._structure_tags(params)
        if params.thinking_token_budget is None and not (formed and self._syntaxes.reasoning_parser != "auto"):
            return ReplyFormat(formed=formed, raw=True, tags=tags)
        whole = self._syntaxes.of(template).syntax if template else self._syntaxes.without_template()
        syntax = replace(whole, calls=(), ending="")
        begins = self._beginning(syntax, ending, thinks=thinks, enforced=formed)
        return ReplyFormat(
            syntax, begins, formed=formed, raw=True, tags=tags | self._syntaxes.special_tokens(syntax, False)
        )

    def _beginning(self, syntax: ReplySyntax, prompt: str, *, thinks: bool, enforced: bool) -> Beginning:
        """A model may reason although it was told not to. Only a grammar keeps it from that."""
        ending, reasoning = prompt[-_ENDING_CHARACTERS:].rstrip(), syntax.reasoning
        if reasoning and ending.endswith(reasoning.open.strip()):
            return "reasoning"
        if syntax.wraps_content and ending.endswith(syntax.content[0].open.strip()):
            return "content"
        # Where a part ends with the header of the next, as gpt-oss's do, every prompt ends like the reasoning.
        if reasoning and ending.endswith(reasoning.close.strip()) and not syntax.wraps_content:
            return "closed"
        if not reasoning or (enforced and not thinks and not syntax.wraps_content):
            return "answer"
        # Some models have a reasoning template but never reason. Unless the prompt opens the reasoning, the model
        # must open it itself, or its whole answer would be taken for reasoning.
        return "reasoning" if thinks and self._syntaxes.reasoning_parser in _BEGIN_IN_REASONING else "start"

    def _structure_tags(self, params: SamplingParams) -> frozenset[str]:
        """The special tokens that a structural tag spells, which the model may then write as tokens."""
        if not params.structured_outputs or (tag := params.structured_outputs.structural_tag) is None:
            return frozenset()
        text = tag if isinstance(tag, str) else json.dumps(tag, ensure_ascii=False, default=str)
        return frozenset(each for each in set(TAG.findall(text)) if self._tokenizer.special_id(each) is not None)


def _continued(syntax: ReplySyntax, written: str) -> Beginning:
    markers = syntax.reasoning
    if markers and written.rfind(markers.open.strip()) > written.rfind(markers.close.strip()):
        return "reasoning"
    return "content"


def _calling(chat: Chat, *, restricted: bool) -> Calling | None:
    functions = {each["name"]: each for each in functions_of(chat)}
    chosen = chat.allowed_tools if chat.named_tool is None else {chat.named_tool}
    if chosen is not None:
        if unknown := sorted(chosen - functions.keys()):
            raise InvalidRequestError(
                f"tool_choice names {unknown[0][:_LONGEST_NAME]!r}, which is not among the tools.", "tool_choice"
            )
        restricted |= len(chosen) < len(functions)
        functions = {name: function for name, function in functions.items() if name in chosen}
    required = chat.tool_choice == "required" or chat.named_tool is not None
    if required and not functions:
        raise InvalidRequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
    if not functions or chat.tool_choice == "none":
        return None
    return Calling(
        {name: function.get("parameters") or {} for name, function in functions.items()},
        parallel=chat.parallel_tool_calls and chat.named_tool is None,
        required=required,
        restricted=restricted,
        strict=frozenset(name for name, function in functions.items() if function.get("strict")),
        input_grammars=chat.input_grammars,
        earlier_calls=sum(len(message.get("tool_calls") or ()) for message in chat.messages),
    )


@cache
def _log_unknown_calls() -> None:
    log.warning(
        "The chat template doesn't show how this model calls tools. relight asks it for <tool_call> tags with JSON, "
        "and enforces those. If the model has a format of its own, name it with --tool-call-parser."
    )


def functions_of(chat: Chat) -> list[Mapping[str, Any]]:
    if len(chat.tools or ()) > MAX_TOOLS:
        raise InvalidRequestError(f"tools may list at most {MAX_TOOLS} tools.", "tools")
    return [_function(tool, f"tools[{index}]") for index, tool in enumerate(chat.tools or ())]


def _function(tool: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    if (kind := tool.get("type") or "function") != "function":
        raise InvalidRequestError(f"{where} has the type {kind!r:.60}, which relight does not support.", "tools")
    function = tool.get("function")
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME:
        raise InvalidRequestError(f"{where} needs a function with a name of 1 to {_LONGEST_NAME} characters.", "tools")
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise InvalidRequestError(f"{where} has parameters that are not a JSON schema.", "tools")
    return function
