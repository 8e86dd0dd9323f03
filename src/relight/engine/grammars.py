"""Compiles the grammars of arriving sequences in threads, while the steps of the others go on."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import lru_cache
from typing import TYPE_CHECKING

from relight.messages import Admit, Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from relight.grammar.matchers import Compiler

_THREADS = 4
_CACHED_GRAMMARS = 16
_PATIENCE_SECONDS = 300  # the checker compiled it in seconds, so by now something is stuck


class Grammars:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._pending: dict[int, tuple[Admit, Future[LLMatcher], float]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def load(self, vocabulary: Vocabulary) -> None:
        self._compiler = self._threads.submit(_new_compiler, vocabulary)

    def start(self, request: Admit) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        self._pending[request.sequence_id] = (request, self._threads.submit(self.matcher, request), deadline)

    def abort(self, sequence_id: int) -> None:
        if pending := self._pending.pop(sequence_id, None):
            pending[1].cancel()

    def finished(self, timeout: float) -> "list[tuple[Admit, Future[LLMatcher]]]":
        """One that is overdue counts too, and asking for its result at once raises TimeoutError."""
        wait([future for _, future, _ in self._pending.values()], timeout, FIRST_COMPLETED)
        now = time.monotonic()
        ended = [key for key, (_, future, deadline) in self._pending.items() if future.done() or now > deadline]
        return [self._pending.pop(key)[:2] for key in ended]

    def matcher(self, request: Admit) -> "LLMatcher":
        """A matcher of its own, which has taken in what the sequence has already produced."""
        matcher = self._compiled(request.decoding.grammar).deep_copy()
        matcher.consume_tokens(request.output_ids)
        return matcher

    def _compile(self, grammar: str) -> "LLMatcher":
        return self._compiler.result().compile(grammar)


def _new_compiler(vocabulary: Vocabulary) -> "Compiler":
    from relight.grammar.matchers import Compiler

    return Compiler(vocabulary)
