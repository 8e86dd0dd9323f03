"""Runs the step from a crash report again, with exactly the chunks that it had."""

import time
from functools import partial

from relight.engine.channel import Channel
from relight.engine.grammars import Grammars
from relight.engine.runner import Runner
from relight.engine.scheduler import Scheduler
from relight.engine.sequence import Chunk, Plan, Sequence
from relight.messages import Rerun, StepDone, StepStarted


def rerun(request: Rerun, channel: Channel, scheduler: Scheduler, runner: Runner, grammars: Grammars) -> None:
    def run(plan: Plan) -> None:
        channel.send(StepStarted([(chunk.sequence.id, chunk.start, chunk.end) for chunk in plan]))
        started = time.monotonic()
        runner.forward(plan)
        channel.send(StepDone(runner.sample(plan), time.monotonic() - started))

    config, pool = scheduler.config, scheduler.pool
    block_of: dict[bytes, int] = {}  # prefixes are shared as they were then, or the batch might not fit
    batch = []
    for admission, start, end in request.chunks:
        sequence = Sequence(admission, grammars.matcher(admission) if admission.decoding.grammar else None)
        if adapter := admission.decoding.adapter:
            scheduler.slots.claim(adapter, {each.decoding.adapter for each, _, _ in request.chunks})
        chunk = partial(Chunk, sequence, blocks=sequence.blocks, adapter_slot=scheduler.slots.of(adapter))
        prefixes = sequence.prefixes(config.block_size)[: start // config.block_size]
        sequence.blocks.extend(block_of[prefix] for prefix in prefixes if prefix in block_of)
        cached = len(sequence.blocks) * config.block_size
        while len(sequence.blocks) * config.block_size < end:
            sequence.blocks.append(pool.allocate())
        block_of.update(zip(prefixes, sequence.blocks, strict=False))
        for first in range(cached, start, config.max_tokens):
            last = min(first + config.max_tokens, start)
            run([chunk(first, last, last, sequence.tokens[first:last], completes=False)])
        logits_start = min(max(start, sequence.first_logit_position), end)
        completes = end == len(sequence.tokens)
        batch.append(chunk(start, end, logits_start, sequence.tokens[start:end], completes=completes))
    run(batch)
