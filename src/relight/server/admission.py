"""Whether the server takes new work. Every dialect starts its generations through this."""

from relight.config.sampling import SamplingParams
from relight.errors import EngineError, OverloadedError, UnavailableError
from relight.front.core import Front
from relight.front.generation import Generation, Prompt


class Admission:
    def __init__(self, front: Front, max_waiting: int) -> None:
        self.front, self._max_waiting = front, max_waiting
        self.draining = False

    def refusal(self) -> EngineError | None:
        """A recovery is no reason to refuse: requests wait it out."""
        supervisor = self.front.supervisor
        if supervisor.failure:
            return UnavailableError(str(supervisor.failure))
        if self.draining:
            return UnavailableError("The server is shutting down, and takes no new requests.")
        if supervisor.queued >= self._max_waiting:
            return OverloadedError(f"The queue is full (--max-waiting-seqs is {self._max_waiting}). Try again soon.")
        return None

    def check(self) -> None:
        if refusal := self.refusal():
            raise refusal

    def generate(self, request_id: str, prompts: list[Prompt], params: SamplingParams) -> Generation:
        self.check()
        return self.front.generate(request_id, prompts, params)
