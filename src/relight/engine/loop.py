"""The engine's main loop."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from relight.engine.channel import Channel
from relight.engine.costs import Load
from relight.engine.grammars import Grammars
from relight.engine.rerun import rerun
from relight.engine.runner import Runner, request_error
from relight.engine.scheduler import Scheduler
from relight.engine.segments import Segment
from relight.engine.sequence import Plan
from relight.engine.speculation.speculator import Speculator
from relight.messages import (
    IDLE_SECONDS,
    Abort,
    AddAdapter,
    Admit,
    DropAdapter,
    Idle,
    Refused,
    Rerun,
    StepDone,
    StepStarted,
    ToEngine,
    Vocabulary,
)

if TYPE_CHECKING:
    from llguidance import LLMatcher

_COMPILING_SECONDS = 0.01  # how long new messages may wait while there is only a grammar to wait for


class EngineLoop:
    def __init__(
        self,
        channel: Channel,
        scheduler: Scheduler,
        runner: Runner,
        clock: Callable[[], float] = time.monotonic,
        speculator: Speculator | None = None,
    ) -> None:
        self._channel, self._scheduler, self._runner, self._clock = channel, scheduler, runner, clock
        self._grammars, self._speculator = Grammars(), speculator

    def turn(self) -> None:
        """Takes in what the front has sent, and runs one step if there is work."""
        scheduler, grammars = self._scheduler, self._grammars
        if not scheduler.has_work:
            self._channel.send(Idle(compiling=grammars.busy))
        for message in self._channel.receive(timeout=0 if scheduler.has_work or grammars.busy else IDLE_SECONDS):
            self._handle(message)
        if grammars.busy:
            for request, compiled in grammars.finished(timeout=0 if scheduler.has_work else _COMPILING_SECONDS):
                self._admit(request, compiled)
        if plan := scheduler.plan():
            self._channel.send(StepStarted([(chunk.sequence.id, chunk.start, chunk.end) for chunk in plan]))
            self._channel.hold(self._step(plan))

    def _step(self, plan: Plan) -> StepDone:
        named = load = Load.of(plan)
        if self._speculator and self._speculator.extend(plan):
            load = Load.of(plan)
        started = self._clock()
        self._runner.forward(plan)
        outputs = self._scheduler.commit(plan, self._runner.sample(plan))
        seconds = self._clock() - started
        if costs := self._scheduler.costs:
            costs.observe(load, seconds)
            if load != named:  # or the front would take guessing for a slowdown
                seconds *= costs.seconds(named) / costs.seconds(load)
        return StepDone(outputs, seconds)

    def _handle(self, message: ToEngine) -> None:
        match message:
            case Admit() if message.decoding.grammar:
                self._grammars.start(message)
            case Admit():
                self._admit(message)
            case Abort():
                self._grammars.abort(message.sequence_id)
                self._scheduler.abort(message.sequence_id)
            case Vocabulary():
                self._grammars.load(message)
            case AddAdapter():
                self._runner.adapters.add(message, Segment(self._channel.descriptors.popleft()))
            case DropAdapter():
                self._runner.adapters.drop(message.digest)
            case Rerun():
                rerun(message, self._channel, self._scheduler, self._runner, self._grammars)
                raise SystemExit

    def _admit(self, request: Admit, compiled: "Future[LLMatcher] | None" = None) -> None:
        self._channel.flush()  # should this crash, the front must not blame the step before
        try:
            self._scheduler.add(request, compiled.result(timeout=0) if compiled else None)
        except Exception as error:
            self._channel.hold(Refused(request.sequence_id, request_error(error)))
