"""Each native operation against the torch back end, on every instruction set that this machine runs."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from relight.backends.interface import KvShape, Limits, Packed
from relight.backends.native import _kernels
from relight.backends.native.backend import NativeBackend
from relight.backends.native.recorder import Handle, Recorder
from relight.backends.ops import Weight
from relight.backends.torch.backend import TorchBackend
from relight.config.model import read_model_config
from relight.engine.runner import describe_step
from relight.engine.sequence import Chunk
from relight.models import build_model

DTYPES = ["bfloat16", "float16", "float32"]
VOCAB = 700
LIMITS = Limits(tokens=700, logit_rows=700, blocks=130)
SMALL_KV = KvShape(1, 1, 2, 16, "float32")


@pytest.fixture(params=_kernels.instruction_sets())
def native(request):
    return NativeBackend(3, request.param)


def matrix(name, outputs, inputs):
    return Weight(((name, outputs),), inputs)


def pack(backend, weights, dtype, scale=1.0):
    """The same random values for every back end."""
    generator, packed = torch.Generator().manual_seed(0), {}
    for weight in weights:
        stored = dtype if weight.inputs else "float32"
        tensors = [scale * torch.randn(rows * (weight.inputs or 1), generator=generator) for _, rows in weight.parts]
        packed[weight] = Packed(np.zeros(backend.packed_bytes(weight, stored), np.uint8), stored)
        backend.pack(weight, [t.to(getattr(torch, stored)).view(torch.uint8).numpy() for t in tensors], packed[weight])
    return packed


def dirty_pool(backend, kv):
    """All ones is a NaN in every format, so a read of a slot that was never written shows."""
    return np.full((LIMITS.blocks, backend.kv_block_bytes(kv)), 0xFF, np.uint8)


def step(*spans, logits=None):
    """One chunk for each (start, end). Each sequence's blocks are scattered over the pool."""
    chunks = []
    for index, (start, end) in enumerate(spans):
        ids = array("i", [(37 * at + 101 * index) % VOCAB for at in range(start, end)])
        blocks = array("i", [(7 * at) % 40 * 3 + index for at in range(40)])
        chunks.append(Chunk(None, start, end, start if logits is None else end - logits, ids, blocks, True))
    return chunks


def run(backend, forward, weights, plans, dtype="float32", kv=SMALL_KV, scale=1.0):
    model = SimpleNamespace(forward=forward)
    executor = backend.load(model, pack(backend, weights, dtype, scale), kv, dirty_pool(backend, kv), LIMITS)
    results = []
    for plan in plans:
        executor.forward(describe_step(plan, kv.block_size))
        results.append(executor.logits())
    return np.concatenate(results)


def assert_agrees(native, *arguments, tolerance=1e-5, **options):
    expected = run(TorchBackend("cpu", 1), *arguments, **options)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(
        run(native, *arguments, **options), expected, atol=tolerance * abs(expected).max(), rtol=0
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1.0, 1e-5])  # the smaller is subnormal in float16
def test_embed_is_exact(native, dtype, scale):
    table = matrix("table", VOCAB, 37)
    assert_agrees(native, lambda ops: ops.embed(table), [table], [step((0, 600))], dtype, scale=scale, tolerance=0)


@pytest.mark.parametrize("width", [1, 15, 16, 67])
@pytest.mark.parametrize("output", ["plain", "added", "sum"])
def test_rms_norm(native, width, output):
    first, second, scale = matrix("a", VOCAB, width), matrix("b", VOCAB, width), Weight((("scale", width),))

    def forward(ops):
        if output == "plain":
            return ops.rms_norm(ops.embed(first), scale, 0.1)
        return ops.add_rms_norm(ops.embed(first), ops.embed(second), scale, 0.1)[output == "sum"]

    assert_agrees(native, forward, [first, second, scale], [step((0, 1)), step((0, 29))])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 3), (16, 64), (21, 33), (40, 19), (83, 1901)])
def test_linear(native, dtype, gated, outputs, inputs):
    parts = (("a", outputs), ("b", outputs if gated else 5))
    table, weight, bias = matrix("table", VOCAB, inputs), Weight(parts, inputs, gated), Weight(parts, gated=gated)
    plans = [step((0, tokens)) for tokens in (1, 2, 3, 4, 5, 6, 7, 13, 131)]
    for used in (bias, None):
        assert_agrees(
            native,
            lambda ops, used=used: ops.linear(ops.embed(table), weight, used),
            [table, weight, bias],
            plans,
            dtype,
        )


def test_select_logit_rows(native):
    table, plans = matrix("table", VOCAB, 21), [step((0, 9), (4, 30), logits=count) for count in (0, 1, 6)]
    assert_agrees(native, lambda ops: ops.select_logit_rows(ops.embed(table)), [table], plans, tolerance=0)


def test_rotary_angles(native):
    assert_agrees(native, lambda ops: ops.rotary_angles((1.0, 0.3, 1e-4)), [], [step((0, 5), (600, 640))])


def attention_case(heads, kv):
    table = matrix("qkv", VOCAB, (heads + 2 * kv.kv_heads) * kv.head_dim)
    frequencies = tuple(100 ** (-pair / kv.head_dim) for pair in range(0, kv.head_dim, 2))

    def queries(ops):
        return ops.rotary_kv_write(ops.embed(table), ops.rotary_angles(frequencies), kv.layers - 1)

    return table, queries, lambda ops: ops.attention(queries(ops), kv.layers - 1, kv.head_dim**-0.5)


# A key that differs in float32's last bit can round to the neighbouring 16-bit value.
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-4), ("bfloat16", 4e-3)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"), [(1, 1, 2, 16), (6, 2, 18, 48), (7, 1, 64, 16), (3, 3, 80, 32)]
)
def test_rotary_kv_write_and_attention(native, dtype, tolerance, heads, kv_heads, head_dim, block_size):
    kv = KvShape(2, kv_heads, head_dim, block_size, dtype)
    table, queries, attend = attention_case(heads, kv)
    plans = [step((0, 255), (0, 1), (0, 17)), step((255, 531), (1, 2), (17, 18)), step((531, 532), (2, 40), (18, 19))]
    assert_agrees(native, queries, [table], plans, kv=kv)
    assert_agrees(native, attend, [table], plans, kv=kv, tolerance=tolerance)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e5])  # subnormal, normal and saturated in float16
def test_cached_values_are_rounded_as_torch_rounds_them(native, dtype, scale):
    kv = KvShape(1, 8, 64, 16, dtype)
    table, _, attend = attention_case(8, kv)
    only_itself = [step((0, 1), (0, 1), (0, 1))]
    assert_agrees(native, attend, [table], only_itself, kv=kv, scale=scale, tolerance=0)


class OneByOne(Recorder):
    """Runs each operation as soon as the model calls it, into memory of its own."""

    def run_with(self, described):
        def call(name):
            def operation(*arguments):
                self.program = _kernels.Program()
                result = getattr(self, name)(*arguments)
                self.results.append(result)  # while a handle lives, its buffer is not reused
                columns = [getattr(described, name) for name in described.__slots__ if name != "adapters"]
                self.program.replay(*columns, np.zeros(1, np.int64))
                return result

            return operation

        self.results = []
        return SimpleNamespace(**{name: call(name) for name in vars(Recorder) if not name.startswith("_")})


def test_replay_equals_running_the_operations_one_by_one(native, tiny_model):
    model = build_model(replace(read_model_config(tiny_model), vocab_size=VOCAB, num_hidden_layers=3))
    kv = KvShape(3, 2, 18, 16, "float16")
    plans = [step((0, 40), (0, 3), logits=2), step((40, 41), logits=1), step((41, 50), (3, 4), (0, 70), logits=1)]
    eager = OneByOne(native.cpu, pack(native, model.weights, "bfloat16"), kv, dirty_pool(native, kv), LIMITS)
    expected = []
    for plan in plans:
        described = describe_step(plan, 16)
        expected.append(model.forward(eager.run_with(described)).buffer[: len(described.logit_rows), :VOCAB].copy())
    replayed = run(native, model.forward, model.weights, plans, "bfloat16", kv)
    assert np.isfinite(replayed).all()
    assert replayed.tobytes() == np.concatenate(expected).tobytes()


@pytest.mark.parametrize(
    "use", [lambda x: x + x, lambda x: x * 2, lambda x: x[0], bool, np.tanh, np.asarray, torch.tanh]
)
def test_an_operation_outside_ops_raises(use):
    with pytest.raises(TypeError):
        use(Handle(np.zeros((1, 16), np.float32), 16, False))
