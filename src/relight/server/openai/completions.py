"""Replies to /v1/completions."""

from collections.abc import Iterator, Sequence

from relight.front.generation import Delta, Generation
from relight.messages import Score
from relight.server.openai.reply import Json, Reply
from relight.server.openai.requests import CompletionRequest
from relight.text.detokenizer import Detokenizer


class _Offsets:
    """Where each token starts in the text. The tokens of one split character all start at that character."""

    def __init__(self, detokenizer: Detokenizer, start: int) -> None:
        self._detokenizer, self._next = detokenizer, start

    def of(self, token_ids: list[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._next)
            self._next += len(self._detokenizer.add(token_id))
        return offsets


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, generation: Generation, model_name: str) -> None:
        super().__init__(request, generation, model_name)
        self._begun: set[int] = set()
        self._offsets: dict[int, _Offsets] = {}

    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        yield self._choice(delta)

    def whole_choice(self, choice: Delta) -> Json:
        return self._choice(choice) | {"prompt_logprobs": self._prompt_logprobs(self._generation.prompt_of(choice))}

    def _choice(self, delta: Delta) -> Json:
        prompt, params = self._generation.prompt_of(delta), self._generation.params
        echoes = self._request.echo and delta.index not in self._begun
        self._begun.add(delta.index)
        echo = (prompt.text or self._tokenizer.decode(prompt.token_ids)) if echoes else None
        return {
            "index": delta.index,
            "text": (echo or "") + delta.text,
            "logprobs": None if params.logprobs is None else self._logprobs(delta, echo, params.logprobs),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }

    def _logprobs(self, delta: Delta, echo: str | None, top: int) -> Json:
        prompt = self._generation.prompt_of(delta)
        if delta.index not in self._offsets:
            skip = self._generation.params.skip_special_tokens
            output = Detokenizer(self._tokenizer, prompt.token_ids, skip_special_tokens=skip)
            self._offsets[delta.index] = _Offsets(output, len(echo or ""))
        token_ids, offsets = delta.token_ids, self._offsets[delta.index].of(delta.token_ids)
        scores: Sequence[Score | None] = delta.scores
        if echo is not None:
            token_ids, scores = prompt.token_ids + token_ids, [None, *prompt.scores, *scores]
            offsets = self._prompt_offsets(prompt.token_ids, echo) + offsets
        tokens = [self._tokenizer.token_text(token_id) for token_id in token_ids]
        return {
            "tokens": tokens,
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [
                score and self._top(token, score, top) for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets,
        }

    def _prompt_offsets(self, token_ids: list[int], text: str) -> list[int]:
        """A BOS that the tokenizer added is not in the text."""
        first = token_ids[0]
        added = first in self._tokenizer.special_ids and not text.startswith(self._tokenizer.token_text(first))
        return [0] * added + _Offsets(Detokenizer(self._tokenizer, [], skip_special_tokens=False), 0).of(
            token_ids[added:]
        )

    def _top(self, token: str, score: Score, top: int) -> dict[str, float]:
        """Parts of characters all read as U+FFFD, so tokens can share a key. The likeliest keeps it."""
        table: dict[str, float] = {}
        for token_id, logprob in zip(score.top_ids[:top], score.top_logprobs, strict=False):
            table.setdefault(self._tokenizer.token_text(token_id), logprob)
        table.setdefault(token, score.logprob)
        return table
