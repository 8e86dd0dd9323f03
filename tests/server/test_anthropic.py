import anthropic
import jsonschema
import pytest
from anthropic.types import Message

from tests.support.parrot import WEATHER, call, say

TOOLS = [{"name": "weather", "input_schema": WEATHER}]
THINK = {"type": "enabled", "budget_tokens": 1024}
INPUT = {"city": "Ås", "days": 2}


def reply(server, messages, **fields):
    """The SDK's accumulator must get the same from a stream."""
    asked = {"model": server.model, "messages": messages, "max_tokens": 4000, "extra_body": {"seed": 1}} | fields
    whole = Message.model_validate(server.anthropic.messages.with_raw_response.create(**asked).http_response.json())
    with server.anthropic.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    varying = {"id": True, "content": {"__all__": {"id", "parsed_output"}}}
    assert streamed.model_dump(exclude=varying) == whole.model_dump(exclude=varying)
    return whole


def test_text_and_why_it_stopped(parrot):
    message = reply(parrot, say("12345"))
    assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == ("12345", "end_turn", 6)
    message = reply(parrot, say("12345"), stop_sequences=["34"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("12", "stop_sequence", "34")
    assert reply(parrot, say("12345"), max_tokens=2).stop_reason == "max_tokens"
    assert reply(parrot, say("1" * 1500)).stop_reason == "model_context_window_exceeded"


def test_thinking_text_and_tools_make_a_round_trip(parrot):
    asked, messages = {"tools": TOOLS, "thinking": THINK}, say(f"<think>Hm</think>Wait.{call()}")
    first = reply(parrot, messages, **asked)
    thought, text, use = first.content
    assert (thought.thinking, text.text, use.name, use.input) == ("Hm", "Wait.", "weather", INPUT)
    assert first.stop_reason == "tool_use"
    result = {
        "type": "tool_result",
        "tool_use_id": use.id,
        "content": [{"type": "text", "text": "<say>Rain</say>"}],
    }
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = reply(parrot, messages, **asked)
    assert [block.text for block in second.content] == ["Rain"]
    counted = parrot.anthropic.messages.count_tokens(model=parrot.model, messages=messages, **asked)
    assert counted.input_tokens == second.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_tool_gets_valid_input(parrot, choice):
    message = reply(parrot, say("No"), tools=TOOLS, tool_choice=choice)
    jsonschema.validate(message.content[0].input, WEATHER)
    assert message.stop_reason == "tool_use"


def test_slips_in_arguments_are_mended_and_worse_ones_are_kept_as_text(parrot):
    assert reply(parrot, say(call(arguments='{"a": "\\d\n"}')), tools=TOOLS).content[0].input == {"a": "\\d\n"}
    asked = {"model": parrot.model, "messages": say(call(arguments='{"a": b}')), "tools": TOOLS, "max_tokens": 99}
    assert parrot.anthropic.messages.create(**asked).content[0].input == {"arguments": '{"a": b}'}


def test_a_call_cut_short_keeps_its_whole_values(parrot):
    message = reply(parrot, say(call()), tools=TOOLS, max_tokens=63)
    assert (message.content[0].input, message.stop_reason) == ({"city": "Ås"}, "max_tokens")


def test_a_system_prompt_and_a_prefill_reach_the_template(parrot):
    system = [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}]
    messages = [*say("ok"), {"role": "assistant", "content": "So"}]
    asked = {"model": parrot.model, "messages": messages, "system": system, "max_tokens": 9}
    usage = [parrot.anthropic.messages.create(**asked).usage for _ in range(2)][1]
    text = "<|system|>Be brief</s><|user|><say>ok</say></s><|assistant|>So"
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == parrot.call("/tokenize", {"prompt": text})[1]["count"]


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"model": "other"}, "not_found_error", "other"),
        ({"max_tokens": 0}, "invalid_request_error", "max_tokens"),
        ({"stop_sequences": [""]}, "invalid_request_error", "stop_sequences"),
        ({"messages": say("x" * 3000)}, "invalid_request_error", "prompt is too long"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "invalid_request_error", "image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "invalid_request_error", "web_search"),
    ],
)
def test_errors_have_anthropics_shape(parrot, fields, kind, words):
    with pytest.raises(anthropic.APIStatusError, match=words) as refusal:
        reply(parrot, **{"messages": say("Hi")} | fields)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)
