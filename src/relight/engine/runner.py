"""Turns a plan into calls on an executor, and their results into one output for each chunk."""

from array import array

import numpy as np

from relight.backends.interface import Executor
from relight.backends.sampling import NO_IDS, NOT_FINITE, SampleRow, ScoreRow
from relight.backends.step import BASE_MODEL, Step
from relight.engine.adapters import Adapters
from relight.engine.sample_rows import sample_row
from relight.engine.sequence import Chunk, Plan
from relight.errors import ConstraintError
from relight.messages import Score, SequenceOutput

_NOT_FINITE_ERROR = "The model produced a NaN or an infinity."
_GREEDY = SampleRow(0, 0.0, 0, 1.0, 0.0, 0, 1.0, 0.0, 0.0, NO_IDS, NO_IDS)
_Pick = tuple[Chunk, SequenceOutput, SampleRow]
_Scoring = tuple[SequenceOutput, list[Score], ScoreRow]


def request_error(error: Exception) -> str:
    """Words for an exception in code that served one request only. Running out of memory is no request's fault."""
    if isinstance(error, MemoryError):
        raise error
    if isinstance(error, ConstraintError):
        return f"The output can't go on within this request's constraints: {error}"
    return f"The engine failed on this request with {type(error).__name__}: {error}"


def describe_step(plan: Plan, block_size: int) -> Step:
    token_ids, positions, slots, adapters, tables, logit_rows = (array("i") for _ in range(6))
    token_starts, table_starts = array("i", [0]), array("i", [0])
    for chunk in plan:
        token_ids += chunk.token_ids
        tables += chunk.blocks
        adapters += array("i", [chunk.adapter_slot]) * (chunk.end - chunk.start)
        for position in range(chunk.start, chunk.end):
            positions.append(position)
            slots.append(chunk.blocks[position // block_size] * block_size + position % block_size)
        logit_rows.extend(range(len(token_ids) - (chunk.end - chunk.logits_start), len(token_ids)))
        token_starts.append(len(token_ids))
        table_starts.append(len(tables))
    columns = (token_ids, positions, slots, adapters, token_starts, table_starts, tables, logit_rows)
    return Step(*(np.frombuffer(column, np.int32) for column in columns))


class Runner:
    def __init__(self, executor: Executor, block_size: int, adapters: Adapters) -> None:
        self.executor, self._block_size, self.adapters = executor, block_size, adapters

    def forward(self, plan: Plan) -> None:
        """May run before the previous step is committed."""
        for chunk in plan:
            if chunk.adapter_slot != BASE_MODEL:
                self.adapters.install(chunk.adapter_slot, chunk.sequence.decoding.adapter)
        self.executor.forward(describe_step(plan, self._block_size))

    def sample(self, plan: Plan) -> list[SequenceOutput]:
        """Needs the previous step committed, because penalties and grammars depend on its tokens."""
        results = []
        to_sample: list[_Pick] = []
        to_score: list[_Scoring] = []
        row = 0
        for chunk in plan:
            sequence = chunk.sequence
            result = SequenceOutput(sequence.id, sequence.output_length, prompt_offset=sequence.prompt_scores_done)
            results.append(result)
            for position in range(chunk.logits_start, min(chunk.end, sequence.prompt_length - 1)):
                top = sequence.decoding.prompt_logprobs or 0
                what = ScoreRow(row + position - chunk.logits_start, sequence.tokens[position + 1], top)
                to_score.append((result, result.prompt_scores, what))
            row += chunk.end - chunk.logits_start
            if chunk.samples:
                first_row = row - 1 - chunk.guessed
                try:
                    how = sample_row(sequence, first_row, chunk.end - chunk.guessed, [])
                except Exception as error:
                    result.error, result.dead_end = request_error(error), isinstance(error, ConstraintError)
                    how = _GREEDY._replace(row=first_row)  # the next step may refer to later samples by their number
                to_sample.append((chunk, result, how))

        self._pick(to_sample, to_score)
        while to_sample := [after for each in to_sample if each[0].guessed and (after := _after_right_guess(*each))]:
            self._pick(to_sample, to_score)

        if to_score:
            scores = self.executor.score([what for _, _, what in to_score])
            for (result, destination, _), score in zip(to_score, scores, strict=True):
                if score is None:
                    result.error = _NOT_FINITE_ERROR
                else:
                    destination.append(score)
        return results

    def _pick(self, picks: list[_Pick], to_score: list[_Scoring]) -> None:
        """Drops the picks that fail. After a guess, a failure waits for the next step, behind the tokens."""
        token_ids = self.executor.sample([how for _, _, how in picks])
        for (chunk, result, how), token_id in zip(picks, token_ids, strict=True):
            if token_id == NOT_FINITE:
                if not result.token_ids:
                    result.error = _NOT_FINITE_ERROR
                continue
            result.token_ids.append(token_id)
            decoding = chunk.sequence.decoding
            if decoding.logprob_token_ids:
                self._score_named(result, how.row, decoding.logprob_token_ids)
            elif decoding.logprobs is not None:
                to_score.append((result, result.scores, ScoreRow(how.row, token_id, decoding.logprobs)))
        if NOT_FINITE in token_ids:
            picks[:] = (pick for pick, token_id in zip(picks, token_ids, strict=True) if token_id != NOT_FINITE)

    def _score_named(self, result: SequenceOutput, row: int, named_ids: list[int]) -> None:
        """The row has been sampled, so it is finite."""
        rows = [ScoreRow(row, token_id, 0) for token_id in (result.token_ids[-1], *named_ids)]
        own, *named = filter(None, self.executor.score(rows))
        logprobs, ranks = [each.logprob for each in named], [each.rank for each in named]
        result.scores.append(Score(own.logprob, own.rank, named_ids, logprobs, ranks))


def _after_right_guess(chunk: Chunk, result: SequenceOutput, how: SampleRow) -> _Pick | None:
    """If the token just sampled is the guessed one, the next row is what a step of its own would have given."""
    unchecked, token_id = chunk.guessed - len(result.token_ids) + 1, result.token_ids[-1]
    if not unchecked or token_id != chunk.token_ids[-unchecked] or result.error is not None:
        return None
    if token_id in chunk.sequence.decoding.stop_token_ids:
        return None
    try:
        return chunk, result, sample_row(chunk.sequence, how.row + 1, chunk.end - unchecked + 1, result.token_ids)
    except Exception:  # the next step meets it again
        return None
