"""What a model takes of memory on a back end. Start-up and `relight plan` both work from this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from relight.backends.interface import Backend, CacheLayout, LayerCache
from relight.backends.ops import Cache, Latent, State
from relight.checkpoints.weights.adapters import adaptable_parts
from relight.checkpoints.weights.packing import WeightLayout
from relight.encoding import BITS, FLOATS, Dtype, Encoding
from relight.errors import StartupError
from relight.models.cache_groups import CacheGroups
from relight.models.network import Network
from relight.settings import EngineSettings

_KV_DTYPES: dict[str, Dtype] = {"half": "float16", "float": "float32", "fp8": "float8", "fp8_e4m3": "float8"}
_KV_DTYPES |= {name: name for name in FLOATS.values()}
_FLOAT8_HEAD_DIM = 8  # a key's scale is encoded in this many of its bytes
_BLOCK_ALIGNMENT = 32


@dataclass(frozen=True)
class Sizes:
    """The sizes for one rank. Only `groups` is the same on all ranks."""

    layout: WeightLayout
    groups: CacheGroups
    cache: CacheLayout
    adapter_bytes: int  # for --max-loras float32 adapters of the highest rank, on every module

    @property
    def fixed_bytes(self) -> int:
        return self.layout.size + self.adapter_bytes

    @property
    def block_bytes(self) -> int:
        return self.cache.block_bytes

    @property
    def bytes_per_position(self) -> float:
        """Of a token's keys and values, in every layer."""
        layers = self.cache.layers.values()
        return sum(at.end - at.start for at in layers if not isinstance(at.holds, State)) / self.cache.block_size

    @property
    def state_bytes(self) -> int:
        return sum(at.end - at.start for at in self.cache.layers.values() if isinstance(at.holds, State))


def measure(
    settings: EngineSettings,
    whole: Network,
    own: Network,
    encodings: Sequence[Sequence[Encoding]],
    backend: Backend,
    *,
    is_draft: bool = False,
) -> Sizes:
    """`own` is this rank's share of the model."""
    dtype = _KV_DTYPES.get(settings.kv_cache_dtype) or _KV_DTYPES.get(settings.dtype) or _usual_kv(whole, backend)
    if dtype == "float8" and whole.config.head_dim < _FLOAT8_HEAD_DIM:
        raise StartupError(f"--kv-cache-dtype fp8 needs a head_dim of {_FLOAT8_HEAD_DIM} or more.")
    if is_draft:
        groups = CacheGroups.as_one(whole.caches, settings.block_size)
    else:
        groups = CacheGroups.of(whole.caches, settings.block_size, BITS[dtype] / 8)
    edges = sum(part.outputs + inputs for part, inputs in adaptable_parts(own.weights)) if settings.enable_lora else 0
    adapter_bytes = 4 * edges * settings.max_lora_rank * settings.max_loras
    cache = lay_out_cache(groups, own.caches, dtype, backend)
    return Sizes(WeightLayout(own.weights, encodings, backend), groups, cache, adapter_bytes)


def _usual_kv(whole: Network, backend: Backend) -> Dtype:
    """Attention gains from int16 as products do, but there is no such kernel for a latent cache."""
    has_latents = any(isinstance(holds, Latent) for holds in whole.caches.values())
    return "int16" if "int16" in backend.roundings and not has_latents else backend.kv_dtype


def lay_out_cache(groups: CacheGroups, own: Mapping[int, Cache], dtype: Dtype, backend: Backend) -> CacheLayout:
    """In a block, the layers that a rank has of one group follow each other."""
    layers, fullest = {}, 0
    for index, group in enumerate(groups.groups):
        end = 0
        for layer in filter(own.__contains__, group.layers):
            start, end = end, end + backend.cache_bytes(own[layer], groups.block_size, dtype)
            layers[layer] = LayerCache(own[layer], index, start, end)
        fullest = max(fullest, end)
    block_bytes = -(-fullest // _BLOCK_ALIGNMENT) * _BLOCK_ALIGNMENT
    return CacheLayout(layers, len(groups.groups), block_bytes, groups.block_size, dtype)
