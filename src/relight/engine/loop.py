"""The engine's main loop."""

import time
from collections.abc import Callable

from relight.engine.channel import Channel
from relight.engine.rerun import rerun
from relight.engine.runner import Runner, request_error
from relight.engine.scheduler import Scheduler
from relight.messages import IDLE_SECONDS, Abort, Admit, Idle, Refused, Rerun, StepDone, StepStarted, ToEngine


class EngineLoop:
    def __init__(
        self, channel: Channel, scheduler: Scheduler, runner: Runner, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._channel, self._scheduler, self._runner, self._clock = channel, scheduler, runner, clock

    def turn(self) -> None:
        """Takes in what the front has sent, and runs one step if there is work."""
        if not self._scheduler.has_work:
            self._channel.send(Idle())
        for message in self._channel.receive(timeout=0 if self._scheduler.has_work else IDLE_SECONDS):
            self._handle(message)
        if plan := self._scheduler.plan():
            self._channel.send(StepStarted([(chunk.sequence.id, chunk.start, chunk.end) for chunk in plan]))
            started = self._clock()
            self._runner.forward(plan)
            outputs = self._scheduler.commit(plan, self._runner.sample(plan))
            self._channel.hold(StepDone(outputs, self._clock() - started))

    def _handle(self, message: ToEngine) -> None:
        if isinstance(message, Admit):
            self._channel.flush()  # should this crash, the front must not blame the step before
            try:
                self._scheduler.add(message)
            except Exception as error:
                self._channel.hold(Refused(message.sequence_id, request_error(error)))
        elif isinstance(message, Abort):
            self._scheduler.abort(message.sequence_id)
        elif isinstance(message, Rerun):
            rerun(message, self._channel, self._scheduler, self._runner)
            raise SystemExit
