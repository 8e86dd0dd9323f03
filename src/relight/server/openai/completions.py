"""Replies to /v1/completions."""

from collections.abc import Iterator, Sequence

from relight.front.generation import Delta, Generation
from relight.messages import Score
from relight.server.openai.reply import Json, Reply
from relight.server.openai.requests import CompletionRequest


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: CompletionRequest, generation: Generation, model_name: str) -> None:
        super().__init__(request, generation, model_name)
        self._offsets: dict[int, int] = {}  # for each choice that has begun, the text_offset of its next token

    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        yield self._choice(delta)

    def whole_choice(self, choice: Delta) -> Json:
        return self._choice(choice) | {"prompt_logprobs": self._prompt_logprobs(self._generation.prompt_of(choice))}

    def _choice(self, delta: Delta) -> Json:
        text, token_ids = delta.text, delta.token_ids
        scores: Sequence[Score | None] = delta.scores
        if delta.index not in self._offsets:
            self._offsets[delta.index] = 0
            if self._request.echo:
                prompt = self._generation.prompt_of(delta)
                text = (prompt.text or self._tokenizer.decode(prompt.token_ids)) + text
                token_ids, scores = prompt.token_ids + token_ids, [None, *prompt.scores, *scores]
        top = self._generation.params.logprobs
        return {
            "index": delta.index,
            "text": text,
            "logprobs": None if top is None else self._logprobs(delta.index, token_ids, scores, top),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }

    def _logprobs(self, index: int, token_ids: list[int], scores: Sequence[Score | None], top: int) -> Json:
        tokens, offsets = [self._tokenizer.token_text(token_id) for token_id in token_ids], []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [
                score and self._top(token, score, top) for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets,
        }

    def _top(self, token: str, score: Score, top: int) -> dict[str, float]:
        """Parts of characters all read as U+FFFD, so tokens can share a key. The likeliest keeps it."""
        table: dict[str, float] = {}
        for token_id, logprob in zip(score.top_ids[:top], score.top_logprobs, strict=False):
            table.setdefault(self._tokenizer.token_text(token_id), logprob)
        table.setdefault(token, score.logprob)
        return table
