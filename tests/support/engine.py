"""An engine's parts in the test's own process."""

from types import SimpleNamespace

from relight.config.model import read_model_config
from relight.config.settings import EngineSettings
from relight.engine.segments import Keeper
from relight.engine.startup import build_engine
from relight.messages import Launch


def build(folder, keeper=None, **settings):
    launch = Launch(EngineSettings(model=str(folder), **settings), str(folder), read_model_config(folder), {})
    scheduler, runner, _ = build_engine(launch, keeper or Keeper({}, None), lambda progress: None)
    return scheduler, runner


def steps(scheduler, runner, *, overlap=False):
    """Runs until there is no work, and yields each commit's outputs. With overlap, a step is always in flight."""
    in_flight = None
    while scheduler.has_work or in_flight:
        plan = scheduler.plan()
        assert plan or in_flight, "there is work, but nothing was planned"
        if plan:
            runner.forward(plan)
        outputs = scheduler.commit(*in_flight) if in_flight else []
        in_flight = (plan, runner.sample(plan)) if plan else None
        if in_flight and not overlap:
            outputs, in_flight = scheduler.commit(*in_flight), None
        yield outputs


class Outputs(list):
    cached_tokens = None


def run_all(scheduler, runner, requests, **options):
    """Each request's outputs, by its id."""
    outputs = {request.sequence_id: Outputs() for request in requests}

    def forward(plan):
        for chunk in plan:
            if outputs[chunk.sequence.id].cached_tokens is None:
                outputs[chunk.sequence.id].cached_tokens = chunk.start
        runner.forward(plan)

    for request in requests:
        scheduler.add(request)
    for step in steps(scheduler, SimpleNamespace(forward=forward, sample=runner.sample), **options):
        for output in step:
            outputs[output.sequence_id].append(output)
    return outputs


def tokens_of(outputs):
    return [token_id for output in outputs for token_id in output.token_ids]
