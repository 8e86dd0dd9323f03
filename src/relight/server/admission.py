"""Whether the server takes new work. Every dialect starts its generations through this."""

from relight.config.sampling import SamplingParams
from relight.errors import EngineError, InvalidRequestError, OverloadedError, UnavailableError
from relight.front.core import Front
from relight.front.generation import Generation, Prompt

# Each choice repeats its prompt's, so a small request could ask for gigabytes at almost no cost to the engine.
MAX_PROMPT_LOGPROBS = 2_000_000


def prompt_logprob_count(prompts: list[Prompt], params: SamplingParams) -> int:
    if params.prompt_logprobs is None:
        return 0
    return sum(len(prompt.token_ids) for prompt in prompts) * params.n * (params.prompt_logprobs + 1)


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
        if prompt_logprob_count(prompts, params) > MAX_PROMPT_LOGPROBS:
            raise InvalidRequestError(
                f"The reply would hold more than {MAX_PROMPT_LOGPROBS:,} prompt log-probabilities (prompt tokens times "
                "n times one more than the alternatives). Ask for fewer, or split the request.",
                "prompt_logprobs",
            )
        return self.front.generate(request_id, prompts, params)
