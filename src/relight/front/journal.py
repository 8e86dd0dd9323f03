"""The truth about every live sequence: enough for any engine to carry it on."""

from dataclasses import dataclass, field
from typing import Protocol

from relight.errors import EngineError
from relight.messages import Admit, Decoding, SequenceOutput


class Listener(Protocol):
    def on_output(self, output: SequenceOutput) -> None: ...

    def on_error(self, error: EngineError) -> None: ...


@dataclass(slots=True, eq=False)
class Entry:
    prompt_ids: list[int]
    decoding: Decoding
    listener: Listener
    output_ids: list[int] = field(default_factory=list)
    prompt_scores_done: int = 0

    def admission(self, sequence_id: int) -> Admit:
        return Admit(sequence_id, self.prompt_ids, self.decoding, self.output_ids[:], self.prompt_scores_done)

    def record(self, output: SequenceOutput) -> bool:
        """Takes the output only if it begins exactly where the record ends."""
        if output.output_offset != len(self.output_ids):
            return False
        if output.prompt_scores and output.prompt_offset != self.prompt_scores_done:
            return False
        self.output_ids += output.token_ids
        self.prompt_scores_done += len(output.prompt_scores)
        return True
