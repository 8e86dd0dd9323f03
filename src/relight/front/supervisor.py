"""Hands journal entries to the engine, and its outputs back. It does no I/O."""

from collections.abc import Callable
from itertools import count

from relight.errors import EngineError
from relight.front.journal import Entry
from relight.messages import Abort, StepDone, ToEngine


class Supervisor:
    def __init__(self, send: Callable[[ToEngine], None]) -> None:
        self._send = send
        self._ids = count()
        self._live: dict[int, Entry] = {}
        self._id_of: dict[Entry, int] = {}
        self.failure: EngineError | None = None

    def submit(self, entry: Entry) -> None:
        if self.failure:
            entry.listener.on_error(self.failure)
            return
        sequence_id = self._id_of[entry] = next(self._ids)
        self._live[sequence_id] = entry
        self._send(entry.admission(sequence_id))

    def cancel(self, entry: Entry) -> None:
        if (sequence_id := self._id_of.pop(entry, None)) is not None:
            del self._live[sequence_id]
            self._send(Abort(sequence_id))

    def on_step(self, step: StepDone) -> None:
        for output in step.outputs:
            if (entry := self._live.get(output.sequence_id)) is None:
                continue
            if output.error is not None:
                self.cancel(entry)
                entry.listener.on_error(EngineError(output.error))
            elif entry.record(output):
                if output.finish_reason:
                    del self._live[self._id_of.pop(entry)]
                entry.listener.on_output(output)

    def fail(self, error: EngineError) -> None:
        self.failure = error
        for entry in list(self._id_of):
            self.cancel(entry)
            entry.listener.on_error(error)
