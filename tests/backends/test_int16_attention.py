"""Attention over a cache of 16-bit integers, against the torch back end over one of float32."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from relight.backends.interface import Slab
from relight.backends.native import _kernels
from relight.backends.native.backend import NativeBackend
from relight.backends.torch.backend import TorchBackend
from relight.checkpoints.weights.packing import WeightLayout
from relight.checkpoints.weights.source import Source
from relight.encoding import Encoding
from relight.engine.cache.block_store import is_finite
from tests.support.operations import LIMITS, VOCAB, KvShape, described, dirty_pool, matrix, step, written

QUERY, KEY, VALUE = range(3)


@pytest.fixture(params=_kernels.instruction_sets())
def native(request):
    return NativeBackend(3, request.param)


def attend(backend, rows, kv, plans):
    """`rows` is [token id, head, dimension], with the query heads first. Gives the results, and the pool."""
    rows = rows.reshape(VOCAB, -1).astype(np.float32)
    table = matrix("qkv", *rows.shape)
    layout = WeightLayout([table], [[Encoding("float32")]], backend)
    source = Source(Encoding("float32"), lambda start, end: Slab(rows[start:end], "float32"))
    layout.fill(memory := np.zeros(layout.size, np.uint8), {table: [source]}, lambda end: None)
    model = SimpleNamespace(forward=lambda ops: ops.attention(written(ops, table, kv, 0), 0, kv.head_dim**-0.5))
    executor = backend.load(model, layout.views(memory), kv.on(backend), pool := dirty_pool(backend, kv), LIMITS)
    results = []
    for plan in plans:
        executor.forward(described(plan, kv.block_size))
        results.append(executor.logits())
    return np.concatenate(results), pool


def error(backend, rows, kv, plans):
    exact, _ = attend(TorchBackend("cpu", 1), rows, kv._replace(dtype="float32"), plans)
    return np.linalg.norm(attend(backend, rows, kv, plans)[0] - exact) / np.linalg.norm(exact)


def normal(heads, dim):
    return np.random.default_rng(0).standard_normal((VOCAB, heads, dim))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size", "window"),
    [(1, 1, 2, 16, 0), (6, 2, 18, 48, 0), (7, 1, 64, 16, 0), (3, 3, 80, 32, 100), (2, 1, 512, 16, 300)],
)
def test_it_is_as_near_to_floats_as_float16_is(native, heads, kv_heads, dim, block_size, window):
    rows, kv = normal(heads + 2 * kv_heads, dim), KvShape(1, kv_heads, dim, block_size, "int16", window)
    plans = [step((0, 255), (0, 1), (0, 17)), step((255, 531), (1, 2), (17, 18)), step((531, 532), (2, 40), (18, 19))]
    assert error(native, rows, kv, plans) < 1.2 * error(native, rows, kv._replace(dtype="float16"), plans)


@pytest.mark.parametrize("window", [0, 270])
def test_a_token_has_the_same_bits_in_any_step(native, window):
    rows, kv = normal(7, 24), KvShape(1, 1, 24, 16, "int16", window)
    ends = [0, 1, 3, 250, 257, 258, 530, 531, 533, 600]
    pieces = [step(span) for span in pairwise(ends)]
    assert attend(native, rows, kv, pieces)[0].tobytes() == attend(native, rows, kv, [step((0, 600))])[0].tobytes()


@pytest.mark.parametrize("scale", [1e-12, 1e-3, 1e12])
def test_keys_and_values_may_have_any_size(native, scale):
    rows = normal(3, 64) * np.array([1 / scale, scale, scale])[:, None]
    assert error(native, rows, KvShape(1, 1, 64, 16, "int16"), [step((0, 300))]) < 4e-4


def test_a_very_large_dimension_of_the_keys_costs_less_than_bfloat16_does(native):
    rows, kv, plans = normal(3, 128), KvShape(1, 1, 128, 16, "int16"), [step((0, 300))]
    rows[:, KEY, 5] *= 100
    rows[:, QUERY, 5] /= 100
    assert error(native, rows, kv, plans) < error(native, rows, kv._replace(dtype="bfloat16"), plans) / 2


@pytest.mark.parametrize("value", [1.0, 0.99, -0.989, 0.7])
def test_sums_do_not_overflow_when_everything_is_alike(native, value):
    got, _ = attend(native, np.full((VOCAB, 3, 256), value), KvShape(1, 1, 256, 16, "int16"), [step((0, 600))])
    np.testing.assert_allclose(got, value, rtol=5e-4)


@pytest.mark.parametrize("part", [KEY, VALUE])
@pytest.mark.parametrize("damage", [np.nan, np.inf])
def test_damage_shows_in_its_block_and_in_later_tokens_only(native, part, damage):
    rows, [chunk] = normal(3, 18), step((0, 48))
    rows[chunk.token_ids[21], part, 17] = damage
    got, pool = attend(native, rows, KvShape(1, 1, 18, 16, "int16"), [[chunk]])
    assert np.isfinite(got).all(axis=1).tolist() == [True] * 21 + [False] * 27
    assert [is_finite(pool[block], "int16") for block in chunk.addresses[0][:3]] == [True, False, True]
