"""Each native operation against the torch back end, on every instruction set that this machine runs."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from relight.backends.interface import Slab
from relight.backends.native import _kernels
from relight.backends.native.backend import NativeBackend
from relight.backends.native.buffers import Handle
from relight.backends.native.recorder import Recorder
from relight.backends.ops import Ops, Part, Weight
from relight.checkpoints.config import read_model_config
from relight.checkpoints.weights.packing import WeightLayout
from relight.checkpoints.weights.source import Source
from relight.encoding import INT8_FOR_INT16, INT12, INT16, Encoding
from relight.models.families import build_model
from tests.support.operations import (
    LIMITS,
    QUANTIZED,
    SMALL_KV,
    VOCAB,
    KvShape,
    assert_agrees,
    assert_blocks_behind_a_window_are_not_read,
    assert_convolves_as_torch,
    attention_case,
    described,
    dirty_pool,
    experts_case,
    linear_case,
    matrix,
    norm_case,
    pack,
    run,
    step,
    unrotated_attention_case,
)

DTYPES = ["bfloat16", "float16", "float32"]
ROUNDING = [replace(each, arithmetic="integers") for each in (*QUANTIZED[:-1], Encoding("int8", 32, "float16"))]
ROUNDING.insert(-1, replace(QUANTIZED[5], arithmetic="int16_inputs"))
ROUNDING.insert(-1, replace(ROUNDING[-1], arithmetic="int16_inputs"))
MIXING = [Encoding(dtype, 32, "float16", arithmetic="mixed_integers") for dtype in ("int4", "int8")]


@pytest.fixture(params=_kernels.instruction_sets())
def native(request):
    return NativeBackend(3, request.param)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1.0, 1e-5])  # the smaller is subnormal in float16
def test_embed_is_exact(native, dtype, scale):
    table = matrix("table", VOCAB, 37)
    assert_agrees(native, lambda ops: ops.embed(table), [table], [step((0, 600))], dtype, scale=scale, tolerance=0)


@pytest.mark.parametrize("encoding", QUANTIZED, ids=str)
def test_embed_from_quantized_weights(native, encoding):
    table = matrix("table", VOCAB, 137)
    assert_agrees(native, lambda ops: ops.embed(table, "position"), [table], [step((0, 600))], encoding, tolerance=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "encoding", [Encoding("int4", 32, "float16"), Encoding("int8", 32, "float16"), Encoding("float8", 144)], ids=str
)
@pytest.mark.parametrize("scale", [0, 1e-4, 1.0])
def test_quantizing_while_packing_picks_the_same_codes(native, dtype, encoding, scale):
    table = matrix("table", VOCAB, 137)
    arguments = (lambda ops: ops.embed(table), [table], [step((0, 600))], dtype)
    assert_agrees(native, *arguments, scale=scale, quantize_to=encoding, tolerance=0)
    original, rounded = run(native, *arguments, scale=scale), run(native, *arguments, scale=scale, quantize_to=encoding)
    assert abs(rounded - original).mean() <= scale * {"int4": 0.09, "int8": 0.02, "float8": 0.02}[encoding.dtype]


@pytest.mark.parametrize("width", [1, 15, 16, 67])
@pytest.mark.parametrize("output", ["plain", "added", "sum"])
@pytest.mark.parametrize("centred", [False, True])
def test_norm(native, width, output, centred):
    assert_agrees(native, *norm_case(width, output, centred), [step((0, 1)), step((0, 29))])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*DTYPES, *QUANTIZED, ["bfloat16", QUANTIZED[4]]], ids=str)
@pytest.mark.parametrize(
    ("gated", "activation"), [(False, None), (False, "gelu_tanh"), pytest.param(True, "silu", marks=pytest.mark.quick)]
)
def test_linear(native, dtype, gated, activation):
    plans = [step((0, tokens)) for tokens in (*range(1, 14), 131)]
    for outputs, inputs in [(1, 1), (7, 3), (16, 64), (21, 33), (40, 19), (83, 1901)]:
        for biased in (True, False):
            assert_agrees(native, *linear_case(outputs, inputs, gated, activation, biased), plans, dtype)


def rounding_case(outputs, inputs, gated=False):
    """The inputs are plain floats, so that both back ends round the very same ones."""
    table, weight = matrix("table", VOCAB, inputs), Weight((Part("a", outputs), Part("b", outputs)), inputs, gated)
    return table, weight, lambda ops: ops.linear(ops.embed(table), weight, None, "silu" if gated else None)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ROUNDING, ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_linear_in_integers(native, encoding, gated):
    plans = [step((0, tokens)) for tokens in (*range(1, 10), 13, 131)]
    for outputs, inputs in [(1, 1), (7, 3), (16, 64), (21, 33), (40, 96), (83, 1901), (83, 7680)]:
        table, weight, forward = rounding_case(outputs, inputs, gated)
        assert_agrees(native, forward, [table, weight], plans, encoding, floats=[table])


@pytest.mark.slow
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("encoding", [INT12, INT16], ids=str)
def test_linear_in_int16(native, encoding, gated):
    plans = [step((0, tokens)) for tokens in (*range(1, 14), 131)]
    for outputs, inputs in [(1, 1), (7, 3), (16, 256), (21, 257), (83, 1901), (83, 7680)]:
        table, weight, forward = rounding_case(outputs, inputs, gated)
        assert_agrees(native, forward, [table, weight], plans, "bfloat16", quantize_to=encoding, floats=[table])


@pytest.mark.parametrize("gated", [False, True])
def test_linear_of_int8_with_inputs_in_int16(native, gated):
    plans = [step((0, tokens)) for tokens in (*range(1, 8), 31)]
    for outputs, inputs in [(7, 32), (21, 160), (83, 2080)]:
        table, weight, forward = rounding_case(outputs, inputs, gated)
        assert_agrees(native, forward, [table, weight], plans, quantize_to=INT8_FOR_INT16, floats=[table])


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e7])
def test_int16_stays_near_the_floats(native, scale):
    table, weight, forward = rounding_case(83, 1000)
    arguments = ([table, weight], [step((0, 1)), step((0, 29))], "bfloat16")
    for each in (forward, lambda ops: ops.embed(table)):
        exact, rounded = (run(native, each, *arguments, scale=scale, quantize_to=to) for to in (None, INT16))
        assert 0 < ((rounded - exact) / exact.max()).std() < (exact / exact.max()).std() * 3e-4


def test_int12_moves_weights_less_than_rounding_them_to_bfloat16_does(native):
    table, _, _ = rounding_case(83, 1000)
    arguments = (lambda ops: ops.embed(table), [table], [step((0, 29))])
    exact, halved = (run(native, *arguments, dtype) for dtype in ("float32", "bfloat16"))
    narrowed = run(native, *arguments, "bfloat16", quantize_to=INT12)
    assert 0 < (narrowed - halved).std() < (halved - exact).std() / 2 < exact.std() * 0.002


@pytest.mark.parametrize("encoding", [INT12, INT16], ids=str)
@pytest.mark.parametrize("value", [1.0, 0.99, -0.989, 0.7])
@pytest.mark.parametrize("count", [1, 4, 256, 700])
def test_int16_does_not_overflow_when_the_inputs_are_the_weights(native, encoding, value, count):
    table, values = matrix("table", VOCAB, 700), np.zeros((VOCAB, 700), np.float32)
    values[:, :count] = value
    layout = WeightLayout([table], [[encoding]], native)
    source = Source(Encoding("float32"), lambda start, end: Slab(values[start:end], "float32"))
    layout.fill(memory := np.zeros(layout.size, np.uint8), {table: [source]}, lambda end: None)
    model = SimpleNamespace(forward=lambda ops: ops.linear(ops.embed(table), table))
    executor = native.load(model, layout.views(memory), SMALL_KV.on(native), dirty_pool(native, SMALL_KV), LIMITS)
    executor.forward(described(step((0, 3))))
    np.testing.assert_allclose(executor.logits(), count * value**2, rtol=1e-3)


@pytest.mark.parametrize("code", [7, 15])
@pytest.mark.parametrize("signs", [(1, 1, 1, 1), (-1, -1, -1, -1), (1, 1, -1, -1)], ids=str)
def test_a_small_lookup_table_is_exact_at_the_largest_sums(native, code, signs):
    table, weight = matrix("table", VOCAB, 64), matrix("weight", 16, 64)
    encoding, inputs = Encoding("int4", 32, arithmetic="integers", table="odd"), np.tile(np.float32(signs), (VOCAB, 16))
    codes = np.tile(np.uint8([code, code, code, code ^ 8 * (signs[0] != signs[3])]), (16, 16))
    layout = WeightLayout([table, weight], [[Encoding("float32")], [encoding]], native)
    sources = {
        table: [Source(Encoding("float32"), lambda start, end: Slab(inputs[start:end], "float32"))],
        weight: [Source(encoding, lambda start, end: Slab(codes, "int4", np.ones((16, 2), np.float32)))],
    }
    layout.fill(memory := np.zeros(layout.size, np.uint8), sources, lambda end: None)
    model = SimpleNamespace(forward=lambda ops: ops.linear(ops.embed(table), weight))
    executor = native.load(model, layout.views(memory), SMALL_KV.on(native), dirty_pool(native, SMALL_KV), LIMITS)
    executor.forward(described(step((0, 3))))
    np.testing.assert_allclose(executor.logits(), inputs[:3] @ np.array(encoding.levels)[codes].T, rtol=1e-6)


@pytest.mark.parametrize("encoding", [*MIXING, INT8_FOR_INT16], ids=str)
def test_linear_in_mixed_integers_stays_near_the_product_of_floats(native, encoding):
    table, weight, forward = rounding_case(83, 224)
    arguments = (forward, [table, weight], [step((0, 1)), step((0, 29))])
    assert_agrees(native, *arguments, quantize_to=encoding, floats=[table])
    assert_agrees(native, lambda ops: ops.embed(table), *arguments[1:], quantize_to=encoding, tolerance=0)
    exact, rounded = run(native, *arguments), run(native, *arguments, quantize_to=encoding, floats=[table])
    one_by_one = [step((at, at + 1)) for at in (0, *range(29))]
    assert run(native, *arguments[:2], one_by_one, quantize_to=encoding, floats=[table]).tobytes() == rounded.tobytes()
    assert (rounded - exact).std() < exact.std() * {"int4": 0.09, "int8": 0.008}[encoding.dtype]


@pytest.mark.parametrize("encoding", [ROUNDING[0], ROUNDING[6], *ROUNDING[-2:], INT8_FOR_INT16, INT12, INT16], ids=str)
@pytest.mark.parametrize("factor", [0, 1e-42, np.inf, np.nan])
def test_rounded_inputs_are_finite_exactly_if_the_inputs_are(native, encoding, factor):
    table, weight, _ = rounding_case(16, 64)
    got = run(
        native,
        lambda ops: ops.linear(ops.scale(ops.embed(table), factor), weight),
        [table, weight],
        [step((0, 3))],
        **({"quantize_to": encoding} if encoding.group > 64 else {"dtype": encoding}),
    )
    assert (np.isfinite(got) == np.isfinite(factor)).all()


@pytest.mark.parametrize("dtype", ["bfloat16", QUANTIZED[0], QUANTIZED[2]], ids=str)
@pytest.mark.parametrize(("count", "top_k", "normalize"), [(1, 1, True), (5, 5, False), (37, 3, False), (37, 3, True)])
def test_experts(native, dtype, count, top_k, normalize):
    plans = [step((0, 1)), step((0, 9), logits=0), step((0, 7)), step((0, 200))]
    assert_agrees(native, *experts_case(count, top_k, normalize), plans, dtype)


def test_select_logit_rows(native):
    table, plans = matrix("table", VOCAB, 21), [step((0, 9), (4, 30), logits=count) for count in (0, 1, 6)]
    assert_agrees(native, lambda ops: ops.select_logit_rows(ops.embed(table)), [table], plans, tolerance=0)


def test_rotary_angles(native):
    assert_agrees(native, lambda ops: ops.rotary_angles((1.0, 0.3, 1e-4), 1.2), [], [step((0, 5), (600, 640))])


# A key that differs in float32's last bit can round to the neighbouring 16-bit value.
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 5e-4), ("bfloat16", 4e-3)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"), [(1, 1, 2, 16), (6, 2, 18, 48), (7, 1, 64, 16), (3, 3, 80, 32)]
)
def test_rotation_cache_write_and_attention(native, dtype, tolerance, heads, kv_heads, head_dim, block_size):
    kv = KvShape(2, kv_heads, head_dim, block_size, dtype)
    table, queries, attend = attention_case(heads, kv)
    plans = [step((0, 255), (0, 1), (0, 17)), step((255, 531), (1, 2), (17, 18)), step((531, 532), (2, 40), (18, 19))]
    assert_agrees(native, queries, [table], plans, kv=kv)
    assert_agrees(native, attend, [table], plans, kv=kv, tolerance=tolerance)


@pytest.mark.parametrize("window", [1, 16, 100, 256, 300])
def test_attention_within_a_window(native, window):
    table, _, attend = attention_case(6, kv := KvShape(1, 2, 18, 16, "float32", window))
    assert_agrees(native, attend, [table], [step((0, 255)), step((255, 611), (0, 40)), step((611, 612))], kv=kv)


@pytest.mark.parametrize(("taps", "channels", "biased"), [(2, 1, False), (3, 37, True), (8, 300, False)])
def test_convolution(native, taps, channels, biased):
    assert_convolves_as_torch(native, taps, channels, biased)


def test_blocks_behind_a_window_are_not_read(native):
    assert_blocks_behind_a_window_are_not_read(native)


@pytest.mark.parametrize("head_dim", [8, 18, 64])
@pytest.mark.parametrize("scale", [1e-7, 1.0, 300.0])
def test_attention_over_a_cache_of_8_bits(native, head_dim, scale):
    table, attend = unrotated_attention_case(4, kv := KvShape(1, 2, head_dim, 16, "float8"), scale)
    assert_agrees(native, attend, [table], [step((0, 270), (0, 1)), step((270, 271), (1, 18))], kv=kv, scale=scale)


@pytest.mark.parametrize("dtype", [*DTYPES, "float8"])
@pytest.mark.parametrize("scale", [1e-2, 1e-6, 1.0, 1e5])  # subnormal, normal and saturated in float16
def test_cached_values_are_rounded_as_torch_rounds_them(native, dtype, scale):
    kv = KvShape(1, 8, 64, 16, dtype)
    table, _, attend = attention_case(8, kv)
    only_itself = [step((0, 1), (0, 1), (0, 1))]
    assert_agrees(native, attend, [table], only_itself, kv=kv, scale=scale, tolerance=0)


class OneByOne(Recorder):
    """Runs each operation as soon as the model calls it, into memory of its own."""

    def run_with(self, descriptor):
        def call(name):
            def operation(*arguments):
                self.program = _kernels.Program()
                result = getattr(self, name)(*arguments)
                self.results.append(result)  # while a handle lives, its buffer is not reused
                columns = [getattr(descriptor, name) for name in descriptor.__slots__ if name != "features"]
                self.program.replay(*columns, np.zeros(1, np.int64))
                return result

            return operation

        self.results = []
        return SimpleNamespace(**{name: call(name) for name in vars(Ops) if not name.startswith("_")})


def test_replay_equals_running_the_operations_one_by_one(native, tiny_model):
    model = build_model(replace(read_model_config(tiny_model), vocab_size=VOCAB, num_hidden_layers=3))
    kv = KvShape(3, 2, 18, 16, "float16")
    plans = [step((0, 40), (0, 3), logits=2), step((40, 41), logits=1), step((41, 50), (3, 4), (0, 70), logits=1)]
    eager = OneByOne(native.cpu, pack(native, model.weights, "bfloat16"), kv.on(native), dirty_pool(native, kv), LIMITS)
    expected = []
    for plan in plans:
        descriptor = described(plan)
        expected.append(model.forward(eager.run_with(descriptor)).buffer[: len(descriptor.logit_rows), :VOCAB].copy())
    replayed = run(native, model.forward, model.weights, plans, "bfloat16", kv)
    assert np.isfinite(replayed).all()
    assert replayed.tobytes() == np.concatenate(expected).tobytes()


@pytest.mark.parametrize(
    "use", [lambda x: x + x, lambda x: x * 2, lambda x: x[0], bool, np.tanh, np.asarray, torch.tanh]
)
def test_an_operation_outside_ops_raises(use):
    with pytest.raises(TypeError):
        use(Handle(np.zeros((1, 16), np.float32), 16, False))
