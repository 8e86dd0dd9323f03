// A vector of 16 floats, held in as many registers as the instruction set needs.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "../kernels.h"

#define RELIGHT_INLINE inline __attribute__((always_inline))
#define RELIGHT_UNROLL _Pragma("GCC unroll 16")

namespace relight::RELIGHT_ISA {

// kTileRows vectors of sums take 12 of x86's 16 registers, which leaves enough for the operands.
#if defined(__AVX2__)
constexpr int kRegLanes = 8, kTileRows = 6;
#else
constexpr int kRegLanes = 4, kTileRows = 3;
#endif
constexpr int kRegs = kLanes / kRegLanes;
constexpr float kInfinity = __builtin_huge_valf();

using Reg = float __attribute__((vector_size(kRegLanes * 4)));
using RegBits = std::uint32_t __attribute__((vector_size(kRegLanes * 4)));
using RegInts = std::int32_t __attribute__((vector_size(kRegLanes * 4)));

struct Vec {
  Reg reg[kRegs];
};

template <class T>
RELIGHT_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class To, class From>
RELIGHT_INLINE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

// A register's worth of narrower integers, each extended to 32 bits.
template <class Narrow>
RELIGHT_INLINE RegInts extend(const Narrow* from) {
#if defined(__AVX2__)
  if constexpr (std::is_same_v<Narrow, std::int8_t>) {
    return RegInts(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<std::int64_t>(from))));
  } else {
    static_assert(std::is_same_v<Narrow, std::uint16_t>);
    return RegInts(_mm256_cvtepu16_epi32(read<__m128i>(from)));
  }
#else
  RegInts out;
  RELIGHT_UNROLL for (int i = 0; i < kRegLanes; ++i) out[i] = from[i];
  return out;
#endif
}

// Builds a vector from make(register index).
template <class Make>
RELIGHT_INLINE Vec per_reg(const Make& make) {
  Vec out;
  RELIGHT_UNROLL for (int i = 0; i < kRegs; ++i) out.reg[i] = make(i);
  return out;
}

RELIGHT_INLINE Reg fill(float value) { return value - Reg{}; }

RELIGHT_INLINE Reg multiply_add(Reg a, Reg b, Reg c) {
#if defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

RELIGHT_INLINE Vec splat(float value) {
  return per_reg([&](int) { return fill(value); });
}
RELIGHT_INLINE Vec load(const float* from) {
  return per_reg([&](int i) { return read<Reg>(from + i * kRegLanes); });
}
RELIGHT_INLINE void store(float* to, Vec v) {
  RELIGHT_UNROLL for (int i = 0; i < kRegs; ++i) std::memcpy(to + i * kRegLanes, &v.reg[i], sizeof(Reg));
}
// Leaves the memory beyond `count` floats alone.
RELIGHT_INLINE void store_first(float* to, int count, Vec v) {
  if (count >= kLanes) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}
RELIGHT_INLINE Vec operator+(Vec a, Vec b) {
  return per_reg([&](int i) { return a.reg[i] + b.reg[i]; });
}
RELIGHT_INLINE Vec operator-(Vec a, Vec b) {
  return per_reg([&](int i) { return a.reg[i] - b.reg[i]; });
}
RELIGHT_INLINE Vec operator*(Vec a, Vec b) {
  return per_reg([&](int i) { return a.reg[i] * b.reg[i]; });
}
RELIGHT_INLINE Vec operator/(Vec a, Vec b) {
  return per_reg([&](int i) { return a.reg[i] / b.reg[i]; });
}
RELIGHT_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
  return per_reg([&](int i) { return multiply_add(a.reg[i], b.reg[i], c.reg[i]); });
}
// sum += a * b, in sum's own registers. Left to choose, GCC moves sums around an unrolled loop and spills some.
RELIGHT_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__)
  RELIGHT_UNROLL for (int i = 0; i < kRegs; ++i) {
    Reg total = sum.reg[i];
    asm("vfmadd231ps %2, %1, %0" : "+x"(total) : "x"(a.reg[i]), "x"(b.reg[i]));
    sum.reg[i] = total;
  }
#else
  sum = multiply_add(a, b, sum);
#endif
}
RELIGHT_INLINE Vec max(Vec a, Vec b) {
  return per_reg([&](int i) { return a.reg[i] > b.reg[i] ? a.reg[i] : b.reg[i]; });
}

// Loads a vector and sets its lanes from `count` on to `rest`, whatever they held, NaN included.
RELIGHT_INLINE Vec load_first(const float* from, int count, float rest) {
  static constexpr float kLaneIndex[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Vec v = load(from);
  if (count >= kLanes) return v;
  const Vec lane = load(kLaneIndex);
  return per_reg([&](int i) { return lane.reg[i] < float(count) ? v.reg[i] : fill(rest); });
}

// Combines the lanes pairwise, in a fixed tree.
template <class Combine>
RELIGHT_INLINE float reduce(Vec v, const Combine& combine) {
  float lanes[kLanes];
  store(lanes, v);
  RELIGHT_UNROLL for (int i = 0; i < 8; ++i) lanes[i] = combine(lanes[i], lanes[i + 8]);
  RELIGHT_UNROLL for (int i = 0; i < 4; ++i) lanes[i] = combine(lanes[i], lanes[i + 4]);
  return combine(combine(lanes[0], lanes[2]), combine(lanes[1], lanes[3]));
}
RELIGHT_INLINE float lane_sum(Vec v) {
  return reduce(v, [](float a, float b) { return a + b; });
}
RELIGHT_INLINE float lane_max(Vec v) {
  return reduce(v, [](float a, float b) { return a > b ? a : b; });
}

// e^x to a relative error of about 2e-7. It is exactly 1 at 0 and exactly 0 below -87, and NaN stays NaN.
RELIGHT_INLINE Reg exp(Reg x) {
  constexpr float kLowest = -87.0f, kHighest = 88.0f;  // the result is a normal float in between
  constexpr float kRounder = 12583039.0f;  // 1.5 * 2^23 + 127: adding it leaves a biased exponent in the low bits
  constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;  // the first times n is exact
  x = fill(kHighest) < x ? fill(kHighest) : x;
  const Reg rounded = multiply_add(x, fill(1.44269504f), fill(kRounder));
  const Reg n = rounded - kRounder;
  const Reg r = multiply_add(n, fill(-kLn2Low), multiply_add(n, fill(-kLn2High), x));
  Reg series = fill(1.0f / 720);
  constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  RELIGHT_UNROLL for (float term : kTaylor) series = multiply_add(series, r, fill(term));
  return x < kLowest ? Reg{} : series * bits_as<Reg>(bits_as<RegBits>(rounded) << 23);
}
RELIGHT_INLINE Vec exp(Vec x) {
  Vec out;
  RELIGHT_UNROLL for (int i = 0; i < kRegs; ++i) out.reg[i] = exp(x.reg[i]);
  return out;
}
RELIGHT_INLINE float exp(float x) { return exp(fill(x))[0]; }

}  // namespace relight::RELIGHT_ISA
