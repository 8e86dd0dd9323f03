"""Builds an engine: plans its memory, finds or packs the weights, and opens the KV pool."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import msgspec
import numpy as np

from relight import machine
from relight.backends.choose import open_backend, place
from relight.backends.interface import Backend, Limits, Packed
from relight.config.model.work import Work
from relight.config.settings import EngineSettings
from relight.config.speculation import Speculation
from relight.engine.adapters import Adapters
from relight.engine.block_pool import BlockPool
from relight.engine.capacity import device_room, plan_capacity, shrink_capacity
from relight.engine.costs import StepCosts
from relight.engine.kv_store import HEADER_BYTES, BlockStore, DeviceKvStore, SharedKvStore
from relight.engine.loading import Report, Weights
from relight.engine.runner import Runner
from relight.engine.scheduler import Scheduler, SchedulerConfig
from relight.engine.segments import Keeper
from relight.engine.sizing import Sizes
from relight.engine.speculation.bargain import Guesser
from relight.engine.speculation.ngram import NgramGuesser
from relight.engine.speculation.speculator import Speculator
from relight.engine.speculation.startup import DraftModel
from relight.errors import StartupError
from relight.messages import KV_KEY, PROGRESS_KEY, Capacity, Launch, Precedent, Ready
from relight.models import build_model
from relight.weights.adapters import adaptable_parts, pack_adapter

_WEIGHTS_KEY = "weights"


class Engine(NamedTuple):
    scheduler: Scheduler
    runner: Runner
    speculator: Speculator | None
    ready: Ready
    overlap: bool  # whether a step should be launched before the one before it is read


def build_engine(launch: Launch, keeper: Keeper, report: Report) -> Engine:
    settings, config, precedent = launch.settings, launch.model, launch.precedent
    threads = settings.threads or machine.usable_cores()
    placement, notes = (precedent.placement, []) if precedent and precedent.placement else place(settings)
    backend = open_backend(placement, settings, config.dtype, threads)
    kept, kept_draft = (precedent.encodings, precedent.draft_encodings) if precedent else (None, None)
    weights = Weights(_WEIGHTS_KEY, launch.path, config, settings, backend, keeper, kept)
    draft = DraftModel(launch.draft, settings, backend, keeper, kept_draft) if launch.draft else None
    layout, block_bytes, on_device = weights.sizes.layout, weights.sizes.block_bytes, bool(backend.device_memory())
    load_weights = cache(partial(weights.load, report, threads))

    kv_segment = None if on_device else keeper.find_or_create(KV_KEY)
    if precedent is None:
        capacity, more_notes = _first_capacity(
            launch, backend, weights.sizes, draft.bytes if draft else 0, load_weights
        )
    elif launch.shrink:
        taken = kv_segment.size // (HEADER_BYTES + block_bytes) if kv_segment else precedent.capacity.blocks
        capacity, more_notes = shrink_capacity(precedent.capacity, settings, taken)
    else:
        capacity, more_notes = precedent.capacity, []

    shared = SharedKvStore(kv_segment, capacity.blocks, block_bytes, weights.sizes.kv.dtype) if kv_segment else None
    store: BlockStore = shared or DeviceKvStore()
    limits, views = _limits(settings, capacity), load_weights()
    model = build_model(msgspec.structs.replace(config, context=capacity.max_model_len))
    executor = backend.load(model, views, weights.sizes.kv, shared.data if shared else None, limits)
    adapters = Adapters(executor, partial(pack_adapter, weights=list(views), backend=backend))
    progress = keeper.find_or_create(PROGRESS_KEY)
    progress.grow(8)

    scheduling = SchedulerConfig(
        max_sequences=capacity.max_sequences,
        max_tokens=limits.tokens,
        max_logit_rows=limits.logit_rows,
        block_size=settings.block_size,
        prefix_caching=settings.enable_prefix_caching,
        chunked_prefill=settings.enable_chunked_prefill,
        adapter_slots=limits.adapters,
    )
    running_operation = progress.map(8, writable=True).view(np.int64)
    running_operation[0] = -1
    ready = Ready(
        kernels=backend.description,
        precedent=Precedent(capacity, weights.encodings, draft.weights.encodings if draft else [], placement),
        weight_bytes=layout.size,
        kv_cache_bytes=limits.blocks * block_bytes,
        operations=executor.report_progress(running_operation),
        notes=notes + more_notes,
        adaptable={
            part.module: (part.of or part.outputs, inputs)
            for part, inputs in adaptable_parts(list(views) if limits.adapters else [])
        },
        on_device=on_device,
    )
    costs = StepCosts(Work(config), layout.size, block_bytes / settings.block_size)
    scheduler = Scheduler(scheduling, BlockPool(limits.blocks, store), costs)
    # Unasked, it guesses only where checking several tokens at once gives the same bits as one at a time, and where
    # that costs no overlap: a guess needs the last token read.
    free = backend.batch_invariant and not backend.runs_ahead
    speculation = settings.speculation or Speculation(method="ngram" if free else "none")
    guesser: Guesser = NgramGuesser(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
    if draft:
        guesser = drafting = draft.load(capacity, config.vocab_size, report, threads, rehearse=not precedent)
        drafting.report_progress(running_operation, len(ready.operations))
        ready.operations.append("the draft model")
    depth = speculation.num_speculative_tokens
    speculator = None if speculation.method == "none" else Speculator(guesser, scheduler, costs, depth)
    runner = Runner(executor, settings.block_size, adapters)
    return Engine(scheduler, runner, speculator, ready, overlap=backend.runs_ahead and not speculator)


def _first_capacity(
    launch: Launch, backend: Backend, sizes: Sizes, draft_bytes: int, load_weights: Callable[[], Packed]
) -> tuple[Capacity, list[str]]:
    """What can't fit is refused before any weight is read. On a device, a rehearsal then measures the buffers."""
    settings, config, memory = launch.settings, launch.model, backend.device_memory()
    room, notes = device_room(settings, memory) if memory else (machine.available_memory(), [])
    plan = partial(plan_capacity, block_bytes=sizes.block_bytes, available=room, on_device=bool(memory))
    if not memory:
        return plan(settings, config, weight_bytes=sizes.fixed_bytes + draft_bytes)
    try:
        capacity, _ = plan(settings, config, weight_bytes=sizes.layout.size + draft_bytes, measured=0)
    except StartupError:
        return plan(settings, config, weight_bytes=sizes.fixed_bytes + draft_bytes)  # its advice allows for buffers
    model = build_model(msgspec.structs.replace(config, context=capacity.max_model_len))
    peak = backend.rehearse(model, load_weights(), sizes.kv, _limits(settings, capacity))
    fixed = sizes.fixed_bytes if peak is None else sizes.layout.size  # a peak includes the adapters
    final, more_notes = plan(settings, config, weight_bytes=fixed + draft_bytes, measured=peak)
    return final, notes + more_notes


def _limits(settings: EngineSettings, capacity: Capacity) -> Limits:
    slots = settings.max_loras if settings.enable_lora else 0
    return Limits(capacity.step_tokens, capacity.logit_rows, capacity.blocks, slots, settings.max_lora_rank)
