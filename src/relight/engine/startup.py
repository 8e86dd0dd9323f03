"""Builds an engine: plans its memory, finds or packs the weights, and opens the KV pool."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from relight import machine
from relight.backends.choose import choose_backend
from relight.backends.interface import Limits
from relight.backends.ops import Weight
from relight.engine.adapters import Adapters
from relight.engine.block_pool import BlockPool
from relight.engine.capacity import plan_capacity, shrink_capacity
from relight.engine.kv_store import HEADER_BYTES, BlockStore, DeviceKvStore, SharedKvStore
from relight.engine.runner import Runner
from relight.engine.scheduler import Scheduler, SchedulerConfig
from relight.engine.segments import Keeper, Segment
from relight.engine.sizing import measure
from relight.messages import KV_KEY, PROGRESS_KEY, Launch, Loading, Precedent, Ready
from relight.models import build_model
from relight.weights.adapters import adaptable_parts, pack_adapter
from relight.weights.choose import choose_encodings, read_sources
from relight.weights.packing import WeightLayout
from relight.weights.source import Source

_WEIGHTS_KEY = "weights"

Report = Callable[[Loading], None]
Sources = Mapping[Weight, list[Source]]


def build_engine(launch: Launch, keeper: Keeper, report: Report) -> tuple[Scheduler, Runner, Ready]:
    settings, config, precedent = launch.settings, launch.model, launch.precedent
    threads = settings.threads or machine.usable_cores()
    backend = choose_backend(settings.kernels, settings.device, threads)
    model = build_model(config)
    weights = keeper.find(_WEIGHTS_KEY)
    if weights and precedent:
        sources, encodings = {}, precedent.encodings
    else:
        sources = read_sources(model, Path(launch.path), config, dummy=settings.load_format == "dummy")
        encodings = choose_encodings(sources, settings.quantization, round_inputs=settings.rounds_inputs)
    sizes = measure(settings, config, model, encodings, backend)
    layout, block_bytes, device_memory = sizes.layout, sizes.block_bytes, backend.device_memory()

    kv_segment = keeper.find_or_create(KV_KEY) if device_memory is None else None
    if precedent is None:
        room = machine.available_memory() if device_memory is None else device_memory
        capacity, notes = plan_capacity(
            settings, config, weight_bytes=sizes.fixed_bytes, block_bytes=block_bytes, available=room
        )
    elif launch.shrink:
        taken = kv_segment.size // (HEADER_BYTES + block_bytes) if kv_segment else precedent.capacity.blocks
        capacity, notes = shrink_capacity(precedent.capacity, settings, taken)
    else:
        capacity, notes = precedent.capacity, []

    shared = SharedKvStore(kv_segment, capacity.blocks, block_bytes, sizes.kv.dtype) if kv_segment else None
    store: BlockStore = shared or DeviceKvStore()
    if weights is None:
        keeper.keep(_WEIGHTS_KEY, weights := _pack(layout, sources, report, threads))
    slots = settings.max_loras if settings.enable_lora else 0
    limits = Limits(capacity.step_tokens, capacity.logit_rows, capacity.blocks, slots, settings.max_lora_rank)
    model = build_model(msgspec.structs.replace(config, context=capacity.max_model_len))
    views = layout.views(weights.map(layout.size, writable=False))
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
        precedent=Precedent(capacity, encodings),
        weight_bytes=layout.size,
        kv_cache_bytes=limits.blocks * block_bytes,
        operations=executor.report_progress(running_operation),
        notes=notes,
        adaptable={
            part.module: (part.of or part.outputs, inputs)
            for part, inputs in adaptable_parts(list(views) if slots else [])
        },
    )
    return (
        Scheduler(scheduling, BlockPool(limits.blocks, store)),
        Runner(executor, settings.block_size, adapters),
        ready,
    )


def _pack(layout: WeightLayout, sources: Sources, report: Report, threads: int) -> Segment:
    """Returns the segment sealed, so that a half-written one is never kept."""
    segment = Segment.create(_WEIGHTS_KEY)
    _fill(segment, layout, sources, report, threads)
    segment.seal()
    report(Loading(layout.size, layout.size))
    return segment


def _fill(segment: Segment, layout: WeightLayout, sources: Sources, report: Report, threads: int) -> None:
    """The writable mapping ends with this call."""
    memory = segment.map(layout.size, writable=True)

    def make_room(end: int) -> None:
        report(Loading(min(segment.size, end), layout.size))
        segment.grow_in_huge_pages(end, memory)

    layout.fill(memory, sources, make_room, threads)
