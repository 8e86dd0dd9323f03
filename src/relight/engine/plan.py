"""Works out from a config alone what start-up would decide, and what to change if the model doesn't fit."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from relight import machine
from relight.backends.choose import open_backend, place
from relight.backends.interface import DeviceMemory
from relight.config.model.gguf import is_gguf
from relight.config.model.shape import ModelConfig
from relight.config.settings import EngineSettings
from relight.engine.capacity import device_room, plan_capacity, working_bytes
from relight.engine.segments import Keeper
from relight.engine.sizing import Sizes, measure
from relight.engine.speculation.startup import DraftModel
from relight.errors import StartupError
from relight.messages import Capacity, Draft
from relight.models import build_model
from relight.weights.choose import choose_encodings, read_sources

_MOST_RANKS = 64


@dataclass(frozen=True)
class MemoryPlan:
    """For one device."""

    sizes: Sizes
    working_bytes: int
    available: int
    capacity: Capacity | None  # None if start-up would refuse
    notes: list[str]  # start-up's notes, or its refusal
    draft_bytes: int

    @property
    def fits_whole(self) -> bool:
        return self.capacity is not None and not self.notes


@dataclass(frozen=True)
class Remedy:
    changes: dict[str, Any]  # settings, and tensor_parallel_size
    context: int


class Planner:
    def __init__(
        self, settings: EngineSettings, path: Path, config: ModelConfig, memory: int | None, draft: Draft | None = None
    ) -> None:
        self._settings, self._path, self._config = settings, path, config
        self._backend = open_backend(place(settings)[0], settings, config.dtype, 1)
        self._on_device = (device := self._backend.device_memory()) is not None
        if device:
            self._available = device_room(settings, DeviceMemory(memory, memory) if memory else device)[0]
        else:
            self._available = memory or machine.available_memory()
        self._sources = read_sources(build_model(config), path, config, dummy=True)
        unread = replace(settings, load_format="dummy")
        self._draft_bytes = DraftModel(draft, unread, self._backend, Keeper({}, None)).bytes if draft else 0

    def plan(self, tensor_parallel_size: int = 1, **changes: Any) -> MemoryPlan:
        settings, config = replace(self._settings, **changes), _share(self._config, tensor_parallel_size)
        model = build_model(config)
        if is_gguf(self._path):  # its encodings don't depend on a tensor's size
            sources = dict(zip(model.weights, self._sources.values(), strict=True))
        else:
            sources = (
                self._sources if tensor_parallel_size == 1 else read_sources(model, self._path, config, dummy=True)
            )
        encodings = choose_encodings(sources, settings.quantization, settings.roundings & self._backend.roundings)
        sizes = measure(settings, config, model, encodings, self._backend)
        capacity: Capacity | None = None
        try:
            capacity, notes = plan_capacity(
                settings,
                config,
                weight_bytes=sizes.fixed_bytes + self._draft_bytes,
                block_bytes=sizes.block_bytes,
                available=self._available,
                on_device=self._on_device,
            )
        except StartupError as refusal:
            notes = str(refusal).splitlines()[:1]
        working = working_bytes(settings, config, self._on_device)
        return MemoryPlan(sizes, working, self._available, capacity, notes, self._draft_bytes)

    def remedies(self, ranks: int) -> list[Remedy]:
        """Changes that give a longer context than the present settings do, the gentlest first."""
        settings, present = self._settings, self.plan(ranks).capacity
        smaller_cache = {} if "fp8" in settings.kv_cache_dtype else {"kv_cache_dtype": "fp8"}
        options: list[dict[str, Any]] = [{}, smaller_cache]
        if not (self._config.quantization or is_gguf(self._path)):
            widths = {None: ["int8", "int4"], "int4": []}.get(settings.quantization, ["int4"])
            options += [{"quantization": width} | cache for width in widths for cache in ({}, smaller_cache)]
        found, longest = [], present.max_model_len if present else 0
        for changes in options:
            if not (capacity := self.plan(ranks, **changes).capacity) and settings.max_model_len:
                capacity = self.plan(ranks, **changes, max_model_len=None).capacity
                changes = changes | {"max_model_len": capacity and capacity.max_model_len}
            if capacity and capacity.max_model_len > longest:
                found.append(Remedy(changes, longest := capacity.max_model_len))
        for more in range(ranks + 1, _MOST_RANKS + 1):
            if _divides(self._config, more) and (plan := self.plan(more)).capacity and plan.fits_whole:
                return [*found, Remedy({"tensor_parallel_size": more}, plan.capacity.max_model_len)]
        return found


def _divides(config: ModelConfig, ranks: int) -> bool:
    kv_heads = config.num_key_value_heads
    return config.num_attention_heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)


def _share(config: ModelConfig, ranks: int) -> ModelConfig:
    """One rank's part under tensor parallelism. With more ranks than KV heads, each holds a copy of one."""
    if not _divides(config, ranks):
        raise StartupError(
            f"--tensor-parallel-size {ranks} doesn't divide the model's {config.num_attention_heads} attention heads "
            f"and {config.num_key_value_heads} KV heads."
        )
    split = ("vocab_size", "num_attention_heads", "num_key_value_heads", "intermediate_size", "moe_intermediate_size")
    return replace(config, **{name: -(-getattr(config, name) // ranks) for name in split})
