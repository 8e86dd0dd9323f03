"""Replies to /v1/chat/completions."""

from collections.abc import Iterator

from relight.front.generation import Delta, Generation
from relight.server.openai.reply import Json, Reply
from relight.server.openai.requests import ChatRequest


class ChatReply(Reply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, generation: Generation, model_name: str) -> None:
        super().__init__(request, generation, model_name)
        self._opened: set[int] = set()
        last = request.messages[-1]
        echoes = request.echo and last["role"] == "assistant" and isinstance(last.get("content"), str)
        self._echo: str = last["content"] if echoes else ""

    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        if delta.index not in self._opened:
            self._opened.add(delta.index)
            opening = {"role": "assistant", "content": self._echo}
            yield {"index": delta.index, "delta": opening, "logprobs": None, "finish_reason": None}
        yield self._choice(delta, "delta", {"content": delta.text})

    def whole_choice(self, choice: Delta) -> Json:
        return self._choice(
            choice, "message", {"role": "assistant", "content": self._echo + choice.text, "refusal": None}
        )

    def whole_extras(self) -> Json:
        return {"prompt_logprobs": self._prompt_logprobs(self._generation.prompts[0])}

    def _choice(self, delta: Delta, key: str, message: Json) -> Json:
        return {
            "index": delta.index,
            key: message,
            "logprobs": None if self._generation.params.logprobs is None else {"content": self._logprobs(delta)},
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }

    def _logprobs(self, delta: Delta) -> list[Json]:
        return [
            self._token(token_id, score.logprob)
            | {"top_logprobs": [self._token(*pair) for pair in zip(score.top_ids, score.top_logprobs, strict=True)]}
            for token_id, score in zip(delta.token_ids, delta.scores, strict=True)
        ]

    def _token(self, token_id: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token_id)
        return {"token": raw.decode(errors="replace"), "logprob": logprob, "bytes": list(raw)}
