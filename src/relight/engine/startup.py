"""Builds an engine: plans its memory, finds or packs the weights, and opens the KV pool."""

from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from relight import machine
from relight.backends.choose import choose_backend
from relight.backends.interface import Limits
from relight.config.model.work import Work
from relight.config.speculation import Speculation
from relight.engine.adapters import Adapters
from relight.engine.block_pool import BlockPool
from relight.engine.capacity import plan_capacity, shrink_capacity
from relight.engine.costs import StepCosts
from relight.engine.kv_store import HEADER_BYTES, BlockStore, DeviceKvStore, SharedKvStore
from relight.engine.loading import Report, Weights
from relight.engine.runner import Runner
from relight.engine.scheduler import Scheduler, SchedulerConfig
from relight.engine.segments import Keeper
from relight.engine.speculation.bargain import Guesser
from relight.engine.speculation.ngram import NgramGuesser
from relight.engine.speculation.speculator import Speculator
from relight.engine.speculation.startup import DraftModel
from relight.messages import KV_KEY, PROGRESS_KEY, Launch, Precedent, Ready
from relight.models import build_model
from relight.weights.adapters import adaptable_parts, pack_adapter

_WEIGHTS_KEY = "weights"


class Engine(NamedTuple):
    scheduler: Scheduler
    runner: Runner
    speculator: Speculator | None
    ready: Ready


def build_engine(launch: Launch, keeper: Keeper, report: Report) -> Engine:
    settings, config, precedent = launch.settings, launch.model, launch.precedent
    threads = settings.threads or machine.usable_cores()
    backend = choose_backend(settings.kernels, settings.device, threads)
    kept, kept_draft = (precedent.encodings, precedent.draft_encodings) if precedent else (None, None)
    weights = Weights(_WEIGHTS_KEY, launch.path, config, settings, backend, keeper, kept)
    draft = DraftModel(launch.draft, settings, backend, keeper, kept_draft) if launch.draft else None
    sizes, device_memory = weights.sizes, backend.device_memory()
    layout, block_bytes, fixed_bytes = (
        sizes.layout,
        sizes.block_bytes,
        sizes.fixed_bytes + (draft.bytes if draft else 0),
    )

    kv_segment = keeper.find_or_create(KV_KEY) if device_memory is None else None
    if precedent is None:
        room = machine.available_memory() if device_memory is None else device_memory
        capacity, notes = plan_capacity(
            settings, config, weight_bytes=fixed_bytes, block_bytes=block_bytes, available=room
        )
    elif launch.shrink:
        taken = kv_segment.size // (HEADER_BYTES + block_bytes) if kv_segment else precedent.capacity.blocks
        capacity, notes = shrink_capacity(precedent.capacity, settings, taken)
    else:
        capacity, notes = precedent.capacity, []

    shared = SharedKvStore(kv_segment, capacity.blocks, block_bytes, sizes.kv.dtype) if kv_segment else None
    store: BlockStore = shared or DeviceKvStore()
    slots = settings.max_loras if settings.enable_lora else 0
    limits = Limits(capacity.step_tokens, capacity.logit_rows, capacity.blocks, slots, settings.max_lora_rank)
    model = build_model(msgspec.structs.replace(config, context=capacity.max_model_len))
    views = weights.load(report, threads)
    executor = backend.load(model, views, sizes.kv, shared.data if shared else None, limits)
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
        adapter_slots=slots,
    )
    running_operation = progress.map(8, writable=True).view(np.int64)
    running_operation[0] = -1
    ready = Ready(
        kernels=backend.description,
        precedent=Precedent(capacity, weights.encodings, draft.weights.encodings if draft else []),
        weight_bytes=layout.size,
        kv_cache_bytes=limits.blocks * block_bytes,
        operations=executor.report_progress(running_operation),
        notes=notes,
        adaptable={
            part.module: (part.of or part.outputs, inputs)
            for part, inputs in adaptable_parts(list(views) if slots else [])
        },
    )
    costs = StepCosts(Work(config), layout.size, block_bytes / settings.block_size)
    scheduler = Scheduler(scheduling, BlockPool(limits.blocks, store), costs)
    # Unasked, it guesses only where checking several tokens at once gives the same bits as one at a time.
    speculation = settings.speculation or Speculation(method="ngram" if backend.batch_invariant else "none")
    guesser: Guesser = NgramGuesser(speculation.prompt_lookup_min, speculation.prompt_lookup_max)
    if draft:
        guesser = drafting = draft.load(capacity, config.vocab_size, report, threads)
        drafting.report_progress(running_operation, len(ready.operations))
        ready.operations.append("the draft model")
    depth = speculation.num_speculative_tokens
    speculator = None if speculation.method == "none" else Speculator(guesser, scheduler, costs, depth)
    return Engine(scheduler, Runner(executor, settings.block_size, adapters), speculator, ready)
