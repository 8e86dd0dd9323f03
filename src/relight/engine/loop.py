"""The engine's main loop."""

from typing import NoReturn

from relight.engine.channel import Channel
from relight.engine.runner import Runner
from relight.engine.scheduler import Scheduler
from relight.messages import Abort, Admit, StepDone


def run_forever(generation: int, channel: Channel, scheduler: Scheduler, runner: Runner) -> NoReturn:
    while True:
        for message in channel.receive(timeout=0 if scheduler.has_work else None):
            if isinstance(message, Admit):
                scheduler.add(message)
            elif isinstance(message, Abort):
                scheduler.abort(message.sequence_id)
        if plan := scheduler.plan():
            runner.forward(plan)
            if outputs := scheduler.commit(plan, runner.sample(plan)):
                channel.send(StepDone(generation, outputs))
