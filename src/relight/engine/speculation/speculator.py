"""Adds guessed tokens to a step in which every sequence is decoding."""

from relight.engine.costs import StepCosts
from relight.engine.scheduler import Scheduler
from relight.engine.sequence import Plan
from relight.engine.speculation.bargain import Bargain, Guesser

_GOOD_CHANCE = 0.9


class Speculator:
    def __init__(self, guesser: Guesser, scheduler: Scheduler, costs: StepCosts, depth: int) -> None:
        self._guesser, self._scheduler, self._costs, self._depth = guesser, scheduler, costs, depth

    def extend(self, plan: Plan) -> None:
        """No other step may be in flight. One with a prompt in it has no arithmetic to spare."""
        if not all(chunk.samples and chunk.end - chunk.start == 1 for chunk in plan):
            return
        config = self._scheduler.config
        bargain = Bargain(plan, self._costs, min(config.max_tokens, config.max_logit_rows) - len(plan), self._depth)
        if not any(bargain.gain(chunk, _GOOD_CHANCE) > 0 for chunk in (plan[0], plan[-1])):
            return  # nor has a large batch
        self._guesser.guess(plan, bargain)
        for chunk in plan:
            if guesses := bargain.guesses.get(chunk.sequence.id):
                self._scheduler.add_guesses(chunk, guesses)
