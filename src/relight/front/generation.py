"""One request as it runs: its prompts, its choices, and the stream of deltas that every API renders."""

import asyncio
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import msgspec

from relight.config.sampling import SamplingParams
from relight.errors import EngineError
from relight.front.recovery.journal import Entry
from relight.front.recovery.quarantine import fingerprint
from relight.front.recovery.supervisor import Supervisor
from relight.messages import Decoding, FinishReason, Score, SequenceOutput
from relight.text.detokenizer import Detokenizer
from relight.text.stop_strings import StopStrings
from relight.text.tokenizer import Tokenizer

log = logging.getLogger("relight")
# A reader this far behind has its request paused, which bounds its memory and frees its seats for others.
_MOST_UNREAD = 4096


class CancelledError(Exception):
    """The request's owner no longer wants it."""


@dataclass(slots=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None  # None if it came as token ids
    scores: list[Score] = field(default_factory=list)  # from the second token on; whole before its first delta
    cached_tokens: int = 0


@dataclass(slots=True)
class Delta:
    """What one token adds to a choice. The choice's index is the prompt's index times n, plus the sample's."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None


class Generation:
    def __init__(
        self,
        request_id: str,
        supervisor: Supervisor,
        tokenizer: Tokenizer,
        prompts: list[tuple[Prompt, Decoding]],
        params: SamplingParams,
    ) -> None:
        self.request_id, self.supervisor, self.tokenizer, self.params = request_id, supervisor, tokenizer, params
        self.prompts = [prompt for prompt, _ in prompts]
        self._unread: list[Delta] = []
        self._unfinished = len(prompts) * params.n
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._paused = False
        self._choices: list[_Choice] = []
        for prompt, decoding in prompts:
            key = fingerprint(prompt.token_ids, decoding)
            supervisor.quarantine.check(key)
            first = _Choice(self, len(self._choices), prompt, decoding, key)
            self._choices.append(first)
            for sample in range(1, params.n):
                sibling = msgspec.structs.replace(decoding, choice=sample, prompt_logprobs=None)
                self._choices.append(_Choice(self, len(self._choices), prompt, sibling, key))
                first.followers.append(self._choices[-1].entry)
        for first in self._choices[:: params.n]:
            first.start()

    def prompt_of(self, delta: Delta) -> Prompt:
        return self.prompts[delta.index // self.params.n]

    async def batches(self) -> AsyncIterator[list[Delta]]:
        """The deltas in order, as many at a time as are waiting. Raises EngineError or CancelledError."""
        while self._unread or self._unfinished:
            if self._unread:
                batch, self._unread = self._unread, []
                self._set_paused(False)
                yield batch
            elif self._error:
                raise self._error.with_traceback(None)
            else:
                self._changed.clear()
                await self._changed.wait()

    async def collect(self, wholes: list[Delta] | None = None) -> list[Delta]:
        """The same stream, joined into one delta for each choice. A caller that brings them keeps them on an error."""
        wholes = wholes or [Delta(choice.index) for choice in self._choices]
        async for batch in self.batches():
            for delta in batch:
                whole = wholes[delta.index]
                whole.text += delta.text
                whole.token_ids += delta.token_ids
                whole.scores += delta.scores
                whole.finish_reason, whole.stop_reason = delta.finish_reason, delta.stop_reason
        return wholes

    def cancel(self) -> None:
        """Frees what the request holds in the engine. Harmless once it has ended."""
        self.fail(CancelledError())

    def fail(self, error: Exception) -> None:
        if self._unfinished and not self._error:
            self._error = error
            self._changed.set()
            self.supervisor.cancel(choice.entry for choice in self._choices)

    def emit(self, delta: Delta) -> None:
        self._unread.append(delta)
        self._unfinished -= delta.finish_reason is not None
        self._changed.set()
        if len(self._unread) >= _MOST_UNREAD:
            self._set_paused(True)

    def _set_paused(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self.supervisor.set_paused([choice.entry for choice in self._choices], paused)


class _Choice:
    """Turns one sequence's tokens into deltas. Its state stays in the front, so a new engine changes nothing here."""

    def __init__(self, generation: Generation, index: int, prompt: Prompt, decoding: Decoding, key: bytes) -> None:
        params = generation.params
        self.index, self._generation, self._prompt = index, generation, prompt
        self.entry = Entry(generation.request_id, prompt.token_ids, decoding, self, key)
        self.followers: list[Entry] = []  # the prompt's other choices
        self._detokenizer = Detokenizer(
            generation.tokenizer, prompt.token_ids, skip_special_tokens=params.skip_special_tokens
        )
        self._stops = StopStrings(params.stop or [], keep_stop=params.include_stop_str_in_output)
        self._started = False

    def start(self) -> None:
        self._generation.supervisor.submit(self.entry)
        # Only this choice scores the prompt. The others wait for that, and then find the prompt in the cache.
        if self.entry.decoding.prompt_logprobs is None:
            self._start_followers()

    def on_error(self, error: EngineError) -> None:
        self._generation.fail(error)

    def on_output(self, output: SequenceOutput) -> None:
        try:
            self._take(output)
        except Exception as error:  # it must not keep the rest of the step's outputs from their requests
            log.exception("Request %s failed, and the others go on.", self.entry.request_id)
            self._generation.fail(EngineError(f"This request's output could not be turned into text: {error}"))

    def _take(self, output: SequenceOutput) -> None:
        self._prompt.scores += output.prompt_scores
        if not self._started and (output.token_ids or output.finish_reason):
            self._started = True
            self._start_followers()
            if self.entry.decoding.choice == 0:
                self._prompt.cached_tokens = self.entry.cached_tokens or 0
        if output.finish_reason and not output.token_ids:
            self._generation.emit(Delta(self.index, finish_reason=output.finish_reason))
        for at, token_id in enumerate(output.token_ids):
            reason = output.finish_reason if at == len(output.token_ids) - 1 else None
            self._generation.emit(self._delta(token_id, output.scores[at : at + 1], reason))
            if self._stops.matched is not None:
                self._generation.supervisor.cancel([self.entry])
                return

    def _delta(self, token_id: int, scores: list[Score], reason: FinishReason | None) -> Delta:
        params = self._generation.params
        text = "" if reason == "stop" and not params.include_stop_str_in_output else self._detokenizer.add(token_id)
        text = self._stops.add(text + self._detokenizer.flush() if reason else text)
        if self._stops.matched is not None:
            return Delta(self.index, text, [token_id], scores, "stop", self._stops.matched)
        if reason is None:
            return Delta(self.index, text, [token_id], scores)
        named = reason == "stop" and token_id in (params.stop_token_ids or ())
        return Delta(self.index, text + self._stops.flush(), [token_id], scores, reason, token_id if named else None)

    def _start_followers(self) -> None:
        followers, self.followers = self.followers, []
        for entry in followers:
            self._generation.supervisor.submit(entry)
