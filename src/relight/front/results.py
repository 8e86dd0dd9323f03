"""What `LLM` returns, with vLLM's names."""

from dataclasses import dataclass

from relight.config.sampling import SamplingParams
from relight.front.generation import Delta, Prompt
from relight.messages import Score
from relight.text.tokenizer import Tokenizer


@dataclass
class Logprob:
    logprob: float
    rank: int  # from 1
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


def logprobs_by_id(tokenizer: Tokenizer, token_id: int, score: Score, top: int | None = None) -> dict[int, Logprob]:
    """The token itself first, and then the most likely ones."""
    table = {token_id: Logprob(score.logprob, score.rank, tokenizer.token_text(token_id))}
    for rank, (other, logprob) in enumerate(zip(score.top_ids[:top], score.top_logprobs, strict=False), 1):
        table[other] = Logprob(logprob, rank, tokenizer.token_text(other))
    return table


def prompt_logprobs(tokenizer: Tokenizer, prompt: Prompt, top: int | None = None) -> list[dict[int, Logprob] | None]:
    """Nothing predicts the first token, so its entry is None."""
    scored = zip(prompt.token_ids[1:], prompt.scores, strict=True)
    return [None, *(logprobs_by_id(tokenizer, token_id, score, top) for token_id, score in scored)]


def request_output(
    tokenizer: Tokenizer,
    request_id: str,
    prompt: Prompt,
    params: SamplingParams,
    choices: list[Delta],
    failure: str | None,
) -> RequestOutput:
    """After a failure, an unfinished choice keeps what it had, with the finish reason "error" and the cause."""
    outputs = []
    for choice in choices:
        total, tables = None, None
        if params.logprobs is not None:
            total = sum((score.logprob for score in choice.scores), 0.0)
            tables = [logprobs_by_id(tokenizer, *pair) for pair in zip(choice.token_ids, choice.scores, strict=True)]
        ending = (choice.finish_reason, choice.stop_reason) if choice.finish_reason else ("error", failure)
        outputs.append(CompletionOutput(choice.index, choice.text, choice.token_ids, total, tables, *ending))
    scored = params.prompt_logprobs is not None and len(prompt.scores) == len(prompt.token_ids) - 1
    return RequestOutput(
        request_id=request_id,
        prompt=prompt.text,
        prompt_token_ids=prompt.token_ids,
        prompt_logprobs=prompt_logprobs(tokenizer, prompt) if scored else None,
        outputs=outputs,
        finished=True,
        num_cached_tokens=prompt.cached_tokens,
    )
