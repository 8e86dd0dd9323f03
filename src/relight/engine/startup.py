"""Builds an engine: plans its memory, finds or packs the weights, and opens the KV pool."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

import numpy as np

from relight import machine
from relight.backends.choose import choose_backend
from relight.backends.interface import Dtype, KvShape, Limits
from relight.engine.block_pool import BlockPool
from relight.engine.capacity import plan_capacity, shrink_capacity
from relight.engine.kv_store import HEADER_BYTES, BlockStore, DeviceKvStore, SharedKvStore
from relight.engine.runner import Runner
from relight.engine.scheduler import Scheduler, SchedulerConfig
from relight.engine.segments import Keeper, Segment
from relight.messages import KV_KEY, PROGRESS_KEY, Launch, Loading, Precedent, Ready
from relight.models import build_model
from relight.weights.checkpoint import StoredTensor, read_checkpoint
from relight.weights.packing import WeightLayout, stored_dtypes

_WEIGHTS_KEY = "weights"
_KV_DTYPES: dict[str, Dtype] = {"bfloat16": "bfloat16", "float": "float32", "float32": "float32"}

Report = Callable[[Loading], None]


def build_engine(launch: Launch, keeper: Keeper, report: Report) -> tuple[Scheduler, Runner, Ready]:
    settings, config, precedent = launch.settings, launch.model, launch.precedent
    backend = choose_backend(settings.kernels, settings.device, settings.threads or machine.usable_cores())
    model = build_model(config)
    weights = keeper.find(_WEIGHTS_KEY)
    checkpoint = {} if weights and precedent else read_checkpoint(Path(launch.folder), tied=config.tie_word_embeddings)
    dtypes = cast(list[Dtype], precedent.weight_dtypes) if weights and precedent else stored_dtypes(model, checkpoint)
    layout = WeightLayout(model, dtypes, backend)

    kv_dtype = _KV_DTYPES.get(settings.dtype, "float16")
    kv = KvShape(config.num_hidden_layers, config.num_key_value_heads, config.head_dim, settings.block_size, kv_dtype)
    block_bytes, device_memory = backend.kv_block_bytes(kv), backend.device_memory()
    kv_segment = keeper.find_or_create(KV_KEY) if device_memory is None else None
    if precedent is None:
        room = machine.available_memory() if device_memory is None else device_memory
        capacity, notes = plan_capacity(
            settings, config, weight_bytes=layout.size, block_bytes=block_bytes, available=room
        )
    elif launch.shrink:
        taken = kv_segment.size // (HEADER_BYTES + block_bytes) if kv_segment else precedent.capacity.blocks
        capacity, notes = shrink_capacity(precedent.capacity, settings, taken)
    else:
        capacity, notes = precedent.capacity, []

    shared = SharedKvStore(kv_segment, capacity.blocks, block_bytes, kv_dtype) if kv_segment else None
    store: BlockStore = shared or DeviceKvStore()
    if weights is None:
        keeper.keep(_WEIGHTS_KEY, weights := _pack(layout, checkpoint, report))
    limits = Limits(capacity.step_tokens, capacity.logit_rows, capacity.blocks)
    views = layout.views(weights.map(layout.size, writable=False))
    executor = backend.load(model, views, kv, shared.data if shared else None, limits)
    progress = keeper.find_or_create(PROGRESS_KEY)
    progress.grow(8)

    scheduling = SchedulerConfig(
        max_sequences=capacity.max_sequences,
        max_tokens=limits.tokens,
        max_logit_rows=limits.logit_rows,
        block_size=settings.block_size,
        prefix_caching=settings.enable_prefix_caching,
        chunked_prefill=settings.enable_chunked_prefill,
    )
    running_operation = progress.map(8, writable=True).view(np.int64)
    running_operation[0] = -1
    ready = Ready(
        kernels=backend.description,
        precedent=Precedent(capacity, list(dtypes)),
        weight_bytes=layout.size,
        kv_cache_bytes=limits.blocks * block_bytes,
        operations=executor.report_progress(running_operation),
        notes=notes,
    )
    return Scheduler(scheduling, BlockPool(limits.blocks, store)), Runner(executor, settings.block_size), ready


def _pack(layout: WeightLayout, checkpoint: Mapping[str, StoredTensor], report: Report) -> Segment:
    """Returns the segment sealed, so that a half-written one is never kept."""
    segment = Segment.create(_WEIGHTS_KEY)
    _fill(segment, layout, checkpoint, report)
    segment.seal()
    report(Loading(layout.size, layout.size))
    return segment


def _fill(segment: Segment, layout: WeightLayout, checkpoint: Mapping[str, StoredTensor], report: Report) -> None:
    """The writable mapping ends with this call."""
    memory = segment.map(layout.size, writable=True)

    def make_room(end: int) -> None:
        report(Loading(min(segment.size, end), layout.size))
        segment.grow_in_huge_pages(end, memory)

    layout.fill(memory, checkpoint, make_room)
