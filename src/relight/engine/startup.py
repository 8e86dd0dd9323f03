"""Builds an engine: plans its memory, finds or packs the weights, and opens the KV pool."""

from collections.abc import Callable
from pathlib import Path

from relight.backends.choose import choose_backend
from relight.backends.interface import Bytes, Dtype, KvShape, Limits
from relight.engine import machine
from relight.engine.block_pool import BlockPool
from relight.engine.capacity import plan_capacity
from relight.engine.kv_store import HEADER_BYTES, BlockStore, DeviceKvStore, SharedKvStore
from relight.engine.runner import Runner
from relight.engine.scheduler import Scheduler, SchedulerConfig
from relight.engine.segments import Keeper, Segment
from relight.messages import Launch, Loading, Ready
from relight.models import build_model
from relight.weights.checkpoint import read_checkpoint
from relight.weights.packing import WeightLayout

_KV_DTYPES: dict[str, Dtype] = {"bfloat16": "bfloat16", "float": "float32", "float32": "float32"}


def build_engine(launch: Launch, keeper: Keeper, report: Callable[[Loading], None]) -> tuple[Scheduler, Runner, Ready]:
    settings, config = launch.settings, launch.model
    backend = choose_backend(settings.kernels, settings.device, settings.threads or machine.usable_cores())
    model = build_model(config)
    layout = WeightLayout(model, read_checkpoint(Path(launch.folder)), backend)
    dtype = _KV_DTYPES.get(settings.dtype, "float16")
    kv = KvShape(config.num_hidden_layers, config.num_key_value_heads, config.head_dim, settings.block_size, dtype)
    block_bytes, device_memory = backend.kv_block_bytes(kv), backend.device_memory()
    available = machine.available_memory() if device_memory is None else device_memory
    capacity = plan_capacity(settings, config, weight_bytes=layout.size, block_bytes=block_bytes, available=available)

    weights_key, kv_key = f"weights/{backend.layout}", f"kv/{backend.layout}/{dtype}/{HEADER_BYTES + block_bytes}"
    if (weights := keeper.find(weights_key)) is None:
        keeper.keep(weights_key, weights := _pack(layout, report))
    store: BlockStore = DeviceKvStore()
    pool: Bytes | None = None
    if device_memory is None:
        if (segment := keeper.find(kv_key)) is None:
            keeper.keep(kv_key, segment := Segment.create("kv"))
        store = SharedKvStore(segment, capacity.blocks, block_bytes, dtype)
        pool = store.data

    limits = Limits(capacity.step_tokens, capacity.logit_rows, capacity.blocks)
    executor = backend.load(model, layout.views(weights.map(layout.size, writable=False)), kv, pool, limits)
    scheduling = SchedulerConfig(
        max_sequences=settings.max_num_seqs,
        max_tokens=limits.tokens,
        max_logit_rows=limits.logit_rows,
        block_size=settings.block_size,
        prefix_caching=settings.enable_prefix_caching,
        chunked_prefill=settings.enable_chunked_prefill,
    )
    ready = Ready(
        kernels=backend.description,
        max_model_len=capacity.max_model_len,
        max_num_batched_tokens=limits.tokens,
        weight_bytes=layout.size,
        kv_cache_tokens=limits.blocks * settings.block_size,
        kv_cache_bytes=limits.blocks * block_bytes,
        notes=capacity.notes,
    )
    return Scheduler(scheduling, BlockPool(limits.blocks, store)), Runner(executor, settings.block_size), ready


def _pack(layout: WeightLayout, report: Callable[[Loading], None]) -> Segment:
    """Returns the segment sealed, so that a half-written one is never kept."""
    segment = Segment.create("weights")
    _fill(segment, layout, report)
    segment.seal()
    report(Loading(layout.size, layout.size))
    return segment


def _fill(segment: Segment, layout: WeightLayout, report: Callable[[Loading], None]) -> None:
    """The writable mapping ends with this call."""
    memory = segment.map(layout.size, writable=True)

    def make_room(end: int) -> None:
        report(Loading(min(segment.size, end), layout.size))
        segment.grow_in_huge_pages(end, memory)

    layout.fill(memory, make_room)
