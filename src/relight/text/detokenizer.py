"""Turns tokens into text one at a time, never giving out part of a character."""

from collections.abc import Sequence

from relight.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_CHARACTER_TOKENS = 4  # a character has at most four bytes
_MOST_PENDING = 64  # a run of invalid bytes this long is given out as it is, to bound the work for each token


class Detokenizer:
    """Decodes each token together with those just before it, since its text can depend on them (a leading space)."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        recent = [token_id for token_id in prompt_ids[-4 * _CHARACTER_TOKENS :] if token_id not in self._skipped]
        self._context: list[int] = []
        self._pending: list[int] = []
        self._given = 0  # characters of the decoded context and pending tokens that are not to be given out again
        for count in range(1, _CHARACTER_TOKENS + 1):
            if _UNFINISHED not in tokenizer.decode(recent[-count:]):
                self._start_after(recent[-count:])
                break

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        self._pending.append(token_id)
        text = self._tokenizer.decode(self._context + self._pending)
        if text.endswith(_UNFINISHED) and len(self._pending) < _MOST_PENDING:
            new = text.rstrip(_UNFINISHED)[self._given :]
            self._given += len(new)
            return new
        new = text[self._given :]
        if new or len(self._pending) >= _MOST_PENDING:  # a token without text would be no context for the next
            self._start_after(self._pending)
        return new

    def flush(self) -> str:
        """At the end, an unfinished character becomes U+FFFD."""
        return self._tokenizer.decode(self._context + self._pending)[self._given :] if self._pending else ""

    def _start_after(self, context: list[int]) -> None:
        self._context, self._pending = context, []
        self._given = len(self._tokenizer.decode(context))
