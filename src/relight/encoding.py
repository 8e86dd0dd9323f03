"""The few ways in which a matrix is held in memory. Every checkpoint format maps onto one of them."""

from typing import Literal

from msgspec import Struct

Float = Literal["float32", "float16", "bfloat16"]
Dtype = Float | Literal["float8", "int4", "int5", "int6", "int8", "int12", "int16"]  # float8 is e4m3
Arithmetic = Literal["floats", "integers", "mixed_integers", "int16", "mixed_int16", "int16_inputs"]
INTEGER_ROUNDINGS: frozenset[Arithmetic] = frozenset(["integers", "mixed_integers"])
INT16_ROUNDINGS: frozenset[Arithmetic] = frozenset(["int16", "mixed_int16", "int16_inputs"])
ALL_ROUNDINGS = INTEGER_ROUNDINGS | INT16_ROUNDINGS
FLOATS: dict[str, Float] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}  # as files name them
BITS: dict[Dtype, int] = {"float32": 32, "float16": 16, "bfloat16": 16, "float8": 8}
BITS |= {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "int12": 12, "int16": 16}
BLOCK = 32  # inputs that are transformed and rounded together, or 16 if 32 doesn't divide the group

Table = Literal["e2m1", "nf4", "fp4", "iq4", "iq3", "odd", "iq2"]


def _signed(*sizes: float) -> tuple[float, ...]:
    """The highest bit of a code is its sign."""
    half = (*sizes, *[0] * (8 - len(sizes)))
    return (*half, *(-size for size in half))


_NF4: tuple[float, ...] = (-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0)
_NF4 += (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
# The levels that 4-bit codes stand for. Each table is scaled for integer products, which need whole numbers within 127.
TABLES: dict[Table, tuple[float, ...]] = {
    "e2m1": _signed(0, 1, 2, 3, 4, 6, 8, 12),  # twice the values of MXFP4 and NVFP4
    "nf4": tuple(127 * level for level in _NF4),  # those products have to round this one and the next
    "fp4": _signed(0, 0.625, 80, 120, 40, 60, 20, 30),  # bitsandbytes' own
    # The rest are for GGUF's IQ types.
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "iq3": _signed(4, 12, 20, 28, 36, 44, 52, 62),
    "odd": _signed(1, 3, 5, 7, 9, 11, 13, 15),
    "iq2": _signed(8, 25, 43),
}


class Encoding(Struct, frozen=True, array_like=True):
    """Plain floats, or codes in groups of neighbouring inputs. Each output has a scale for each group.

    A float8, int12 or int16 code stands for code * scale. Other integers are unsigned, and by their shift stand for:
      midpoint  (code - half its range) * scale
      zeros     (code - zero) * scale
      minimums  code * scale + minimum
    With a table, an int4 code stands for the table's level * scale instead.

    By its arithmetic, a product takes its inputs:
      floats          as they are
      integers        rounded to 8 bits, in blocks with a scale each
      mixed_integers  likewise, after a Hadamard transform of each block. The weights are stored transformed too
      int16           rounded to int16, in the weights' groups
      mixed_int16     likewise, after the transform. The weights are int8
      int16_inputs    as for integers, but rounded to 16 bits. The weights are int8
    """

    dtype: Dtype
    group: int = 0  # a multiple of 16, or 0 for plain floats
    scales: Float = "float32"  # the type of the scales, and of the zeros or minimums
    shift: Literal["midpoint", "zeros", "minimums"] = "midpoint"
    reordered: bool = False  # the inputs are stored in another order, which brings each group together
    arithmetic: Arithmetic = "floats"
    table: Table | None = None

    @property
    def levels(self) -> tuple[float, ...]:
        """The table as this arithmetic uses it, or nothing."""
        exact = TABLES[self.table] if self.table else ()
        return tuple(float(level if self.arithmetic == "floats" else round(level)) for level in exact)

    @property
    def is_mixed(self) -> bool:
        return self.arithmetic in ("mixed_integers", "mixed_int16")

    @property
    def numbers_per_group(self) -> int:
        return 1 if self.shift == "midpoint" else 2

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group) if self.group else 0


# What 16-bit floats are held as, where that is faster. csrc/kernels/int16.h says why it loses next to nothing.
INT16 = Encoding("int16", 256, arithmetic="int16")
# The same in three quarters of the bytes. It moves a weight less than rounding it to bfloat16 did.
INT12 = Encoding("int12", 256, arithmetic="int16")
# 8 bits, for x86 without VNNI, where inputs of 16 bits cost no more than those of 8. What they gain in precision pays
# for four times as many weights to a scale.
INT8_FOR_INT16 = Encoding("int8", 128, arithmetic="mixed_int16")
# bfloat16 holds MXFP4's powers of two exactly. NVFP4's two levels of scales are multiplied out, and rounded to float16.
MXFP4 = Encoding("int4", 32, "bfloat16", table="e2m1")
NVFP4 = Encoding("int4", 16, "float16", table="e2m1")


def whole_row(inputs: int) -> int:
    """The group size that covers a whole row, so that each output has one scale."""
    return -(-inputs // 16) * 16
