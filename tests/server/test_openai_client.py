"""A real server and the real `openai` client."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import relight
from tests.support.server import Server, wait_until

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"ignore_eos": True}


def complete(server, **fields):
    return server.client.completions.create(**{"model": server.model, "prompt": "the fox", "seed": 1} | fields)


def chat(server, **fields):
    return server.client.chat.completions.create(**{"model": server.model, "messages": HELLO, "seed": 1} | fields)


def assert_stream_equals_whole(server, **fields):
    whole = complete(server, **fields)
    *chunks, last = complete(server, **fields, stream=True, stream_options={"include_usage": True})
    parts = defaultdict(list)
    for chunk in chunks:
        parts[chunk.choices[0].index].append(chunk.choices[0])
    assert sorted(parts) == [choice.index for choice in whole.choices]
    for choice in whole.choices:
        mine = parts[choice.index]
        assert "".join(part.text for part in mine) == choice.text
        assert [part.finish_reason for part in mine] == [None] * (len(mine) - 1) + [choice.finish_reason]
        assert mine[-1].stop_reason == choice.stop_reason
        for name, values in choice.logprobs or ():
            assert [value for part in mine for value in getattr(part.logprobs, name)] == values
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    return whole


def test_a_real_model_answers(real_server):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    whole = chat(real_server, messages=question, temperature=0)
    assert "Paris" in whole.choices[0].message.content
    assert (whole.choices[0].finish_reason, whole.choices[0].stop_reason) == ("stop", None)
    assert "<|im_end|>" not in whole.choices[0].message.content
    with real_server.client.chat.completions.stream(
        model=real_server.model, messages=question, temperature=0
    ) as stream:
        assert stream.get_final_completion().choices[0].message.content == whole.choices[0].message.content


def test_characters_that_span_tokens_arrive_whole(real_server):
    fields = {"prompt": "🦩🦜 " * 6, "temperature": 0, "max_tokens": 14, "logprobs": 0}
    choice = assert_stream_equals_whole(real_server, **fields).choices[0]
    assert "\ufffd" in choice.logprobs.tokens
    assert "🦩🦜" in choice.text
    assert "\ufffd" not in choice.text.rstrip("\ufffd")


@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_string_that_spans_tokens(real_server, keep):
    fields = {"prompt": "one, two, three, four,", "temperature": 0, "max_tokens": 30, "logprobs": 1}
    extra = {"include_stop_str_in_output": keep}
    whole = assert_stream_equals_whole(real_server, **fields, stop=["ix, sev", "five!"], extra_body=extra)
    choice = whole.choices[0]
    assert (choice.text, choice.stop_reason) == (" five, six, sev" if keep else " five, s", "ix, sev")
    assert choice.logprobs.tokens == [" five", ",", " six", ",", " seven"]
    assert whole.usage.completion_tokens == 5


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 3, "logprobs": 3, "presence_penalty": 1.0, "top_p": 0.9},
        {"n": 2, "echo": True, "logprobs": 2, "prompt": ["the fox " * 90, "dog"]},
        {"prompt": [[5, 6, 7], [8]], "echo": True},
        {"stop": ["e", "\ufffd\ufffd"], "n": 4},
    ],
)
def test_streamed_equals_unstreamed_on_arbitrary_bytes(tiny_server, fields):
    assert_stream_equals_whole(tiny_server, max_tokens=120, **fields)


def test_chat_streams_open_with_the_role_and_carry_logprobs(tiny_server):
    fields = {"max_completion_tokens": 40, "n": 2, "logprobs": True, "top_logprobs": 2, "extra_body": ENDLESS}
    whole, chunks = chat(tiny_server, **fields), list(chat(tiny_server, **fields, stream=True))
    for choice in whole.choices:
        opening, *rest = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert (opening.delta.role, opening.delta.content) == ("assistant", "")
        assert "".join(part.delta.content for part in rest) == choice.message.content
        assert [entry for part in rest for entry in part.logprobs.content] == choice.logprobs.content
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 40
        raw = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content if entry.token not in ("<s>", "</s>"))
        assert raw.decode(errors="replace") == choice.message.content


def test_echo_scores_the_prompt_as_generation_scored_it(tiny_server):
    generated = complete(tiny_server, prompt=[5, 6], max_tokens=1, logprobs=0, temperature=0).choices[0].logprobs
    best = tiny_server.call("/v1/completions", {"prompt": [5, 6, 7], "max_tokens": 1, "prompt_logprobs": 1})[1]
    token = next(int(key) for key, entry in best["choices"][0]["prompt_logprobs"][2].items() if entry["rank"] == 1)
    echoed = complete(tiny_server, prompt=[5, 6, token], max_tokens=0, logprobs=0, echo=True)
    assert echoed.choices[0].logprobs.token_logprobs[::2] == [None, generated.token_logprobs[0]]
    assert echoed.usage.completion_tokens == 0


def test_text_offsets_point_into_the_text(tiny_server):
    choice = complete(
        tiny_server, prompt="a😀b the fox", echo=True, logprobs=0, max_tokens=40, extra_body=ENDLESS
    ).choices[0]
    assert choice.logprobs.text_offset[:7] == [0, 0, 1, 1, 1, 1, 2]  # BOS, a, four bytes, b
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        if "\ufffd" not in token and token not in (
            "<s>",
            "</s>",
        ):  # an unfinished character may come out just before it
            assert choice.text[offset:].lstrip("\ufffd").startswith(token)


def test_seeds(tiny_server):
    def texts(**fields):
        return [choice.text for choice in complete(tiny_server, extra_body=ENDLESS, **fields).choices]

    assert texts(seed=5) == texts(seed=5) == texts(seed=5, n=3)[:1] != texts(seed=6)
    assert len(set(texts(n=3))) == 3
    assert texts(seed=None) != texts(seed=None)


def test_stop_token_ids_and_ignore_eos(tiny_server):
    stopped = complete(tiny_server, max_tokens=500, extra_body={"stop_token_ids": list(range(2, 301))}).choices[0]
    assert (stopped.text, stopped.finish_reason, type(stopped.stop_reason)) == ("", "stop", int)
    assert "stop" in {choice.finish_reason for choice in complete(tiny_server, max_tokens=900, n=8).choices}
    assert complete(tiny_server, max_tokens=900, n=8, extra_body=ENDLESS).usage.completion_tokens == 7200


def test_chat_may_use_the_rest_of_the_context(tiny_server):
    assert chat(tiny_server, extra_body=ENDLESS).usage.total_tokens == 2048


def test_a_reply_is_the_same_alone_and_in_a_crowd(tiny_server):
    def ask(index):
        return complete(
            tiny_server, prompt="the lazy dog " * (index + 1), seed=index, max_tokens=60, logprobs=1
        ).choices

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, range(24))) == [ask(index) for index in range(24)]


def test_usage_reports_cached_tokens(tiny_server):
    usages = [complete(tiny_server, prompt=list(range(200, 250))).usage for _ in range(2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 48]


def test_models_health_and_version(tiny_server):
    assert [(model.id, model.max_model_len) for model in tiny_server.client.models.list()] == [
        ("tiny", 2048),
        ("alias", 2048),
    ]
    assert complete(tiny_server, model="alias").model == "tiny"
    with pytest.raises(openai.NotFoundError, match="Use: tiny, alias"):
        complete(tiny_server, model="other")
    assert tiny_server.call("/health") == (200, None)
    assert tiny_server.call("/version") == (200, {"version": relight.__version__})


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_aborts_running_and_queued_work(tiny_model, stream):
    # With one seat, this would keep the engine busy for a long time, and the queue full.
    body = {"prompt": ["a"] * 4, "n": 1024, "max_tokens": 2000, "ignore_eos": True, "stream": stream}
    with Server(tiny_model, "--max-num-seqs", 1, "--max-waiting-seqs", 1) as server:
        connection = server.send("/v1/completions", body)
        wait_until(lambda: server.call("/ready")[0] == 503, "the queue to fill")
        connection.close()
        wait_until(lambda: server.call("/ready")[0] == 200, "the queue to empty")
        assert complete(server, extra_body=ENDLESS).usage.completion_tokens == 16
        assert "Traceback" not in server.log
