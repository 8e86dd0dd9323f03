// A vector of 16 floats, held in as many registers as the instruction set needs.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX512BW__)
#define RELIGHT_AVX512
#elif defined(__AVX2__)
#define RELIGHT_AVX2
#elif defined(__ARM_FEATURE_DOTPROD)
#define RELIGHT_NEON
#endif

// The prefix that picks VNNI's encoding. Without it, the assembler writes AVX-512's.
#if defined(__AVX512VNNI__)
#define RELIGHT_VNNI ""
#elif defined(__AVXVNNI__)
#define RELIGHT_VNNI "%{vex%} "
#endif

// The matrix unit that this build has products for, beside those on vectors.
#if defined(__AVX512VNNI__) || defined(RELIGHT_AMX_MODEL)
#define RELIGHT_AMX
#define RELIGHT_MATRIX_UNIT "amx.h"
#elif defined(RELIGHT_NEON)
#define RELIGHT_MATRIX_UNIT "i8mm.h"
#endif

#if defined(RELIGHT_NEON)
#include <arm_neon.h>
#elif defined(__AVX2__)
#pragma GCC diagnostic push  // GCC 12 warns of the undefined vectors in its own AVX-512 header
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "../kernels.h"

#define RELIGHT_INLINE inline __attribute__((always_inline))
#define RELIGHT_UNROLL _Pragma("GCC unroll 16")

namespace relight::RELIGHT_ISA {

// A tile's sums take three quarters of the registers, which leaves enough for the operands. RELIGHT_WIDE has
// AVX-512's shapes in generic vectors, so that any machine can check them.
#if defined(RELIGHT_AVX512) || defined(RELIGHT_WIDE)
constexpr int kRegLanes = 16, kTileRows = 12;
#elif defined(RELIGHT_AVX2)
constexpr int kRegLanes = 8, kTileRows = 6;
#elif defined(RELIGHT_NEON)
constexpr int kRegLanes = 4, kTileRows = 6;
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

template <class T>
RELIGHT_INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Hides a pointer's origin. GCC would work out each address that follows from it before the loop, and spill them.
template <class T>
RELIGHT_INLINE void pin(T*& pointer) {
  asm("" : "+r"(pointer));
}

template <class To, class From>
RELIGHT_INLINE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

// A register's worth of narrower integers, each extended to 32 bits.
template <class Narrow>
RELIGHT_INLINE RegInts extend(const Narrow* from) {
  constexpr bool kBytes = std::is_same_v<Narrow, std::int8_t>;
  static_assert(kBytes || std::is_same_v<Narrow, std::uint16_t>);
#if defined(RELIGHT_AVX512)
  if constexpr (kBytes) return RegInts(_mm512_cvtepi8_epi32(read<__m128i>(from)));
  return RegInts(_mm512_cvtepu16_epi32(read<__m256i>(from)));
#elif defined(RELIGHT_AVX2)
  if constexpr (kBytes) return RegInts(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<std::int64_t>(from))));
  return RegInts(_mm256_cvtepu16_epi32(read<__m128i>(from)));
#else
  RegInts out = {};
  RELIGHT_UNROLL for (int i = 0; i < kRegLanes; ++i) out[i] = read<Narrow>(from + i);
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
#if defined(RELIGHT_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(RELIGHT_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(RELIGHT_NEON)
  return vfmaq_f32(c, a, b);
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
    asm("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a.reg[i]), "v"(b.reg[i]));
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

RELIGHT_INLINE Vec magnitude(Vec v) {
  return per_reg([&](int i) { return bits_as<Reg>(bits_as<RegBits>(v.reg[i]) & 0x7FFFFFFFu); });
}

// Combines the lanes pairwise, in a fixed tree: those 8 apart, then 4, 2 and 1.
template <class Combine>
RELIGHT_INLINE float reduce(Vec v, const Combine& combine) {
  RELIGHT_UNROLL for (int half = kRegs / 2; half > 0; half /= 2) {
    RELIGHT_UNROLL for (int i = 0; i < half; ++i) v.reg[i] = combine(v.reg[i], v.reg[i + half]);
  }
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
    Reg r = v.reg[0];
    if constexpr (kRegLanes > 8) r = combine(r, __builtin_shufflevector(r, r, (Lane ^ 8) % kRegLanes...));
    if constexpr (kRegLanes > 4) r = combine(r, __builtin_shufflevector(r, r, (Lane ^ 4) % kRegLanes...));
    r = combine(r, __builtin_shufflevector(r, r, Lane ^ 2 ...));
    return combine(r, __builtin_shufflevector(r, r, Lane ^ 1 ...))[0];
  }(std::make_integer_sequence<int, kRegLanes>{});
}
RELIGHT_INLINE float lane_sum(Vec v) {
  return reduce(v, [](Reg a, Reg b) { return a + b; });
}
RELIGHT_INLINE float lane_max(Vec v) {
  return reduce(v, [](Reg a, Reg b) { return a > b ? a : b; });
}

// A bit for each lane that is at least `bar`.
RELIGHT_INLINE unsigned lanes_from(Vec v, float bar) {
  unsigned bits = 0;
  RELIGHT_UNROLL for (int i = 0; i < kRegs; ++i) {
#if defined(RELIGHT_AVX512)
    bits = _mm512_cmp_ps_mask(v.reg[i], fill(bar), _CMP_GE_OQ);
#elif defined(RELIGHT_AVX2)
    bits |= unsigned(_mm256_movemask_ps(Reg(v.reg[i] >= bar))) << i * kRegLanes;
#else
    RELIGHT_UNROLL for (int lane = 0; lane < kRegLanes; ++lane) bits |= unsigned(v.reg[i][lane] >= bar)
                                                                        << (i * kRegLanes + lane);
#endif
  }
  return bits;
}

// The lowest byte of each lane.
RELIGHT_INLINE void store_bytes(void* to, RegBits words) {
#if defined(RELIGHT_AVX512)
  const __m128i bytes = _mm512_cvtepi32_epi8(__m512i(words));
#elif defined(RELIGHT_AVX2)
  const __m256i low = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0C080400));
  const auto bytes =
      _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#else
  using RegBytes = std::uint8_t __attribute__((vector_size(kRegLanes)));
  const auto bytes = __builtin_convertvector(words, RegBytes);
#endif
  std::memcpy(to, &bytes, kRegLanes);
}

// The nearest integers, which must fit.
RELIGHT_INLINE void store_int16s(void* to, Vec v) {
#if defined(RELIGHT_AVX2)
  const __m256i halves = _mm256_packs_epi32(_mm256_cvtps_epi32(v.reg[0]), _mm256_cvtps_epi32(v.reg[1]));
  write(to, _mm256_permute4x64_epi64(halves, 0b11'01'10'00));
#else
  using RegInt16s = std::uint16_t __attribute__((vector_size(kRegLanes * 2)));
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  RELIGHT_UNROLL for (int i = 0; i < kRegs; ++i) {
    const auto codes = __builtin_convertvector(bits_as<RegBits>(v.reg[i] + kRounder), RegInt16s);
    write(static_cast<char*>(to) + i * sizeof codes, codes);
  }
#endif
}

// 16 bytes, repeated to fill a register.
RELIGHT_INLINE RegBits byte_table(const std::uint8_t* bytes) {
#if defined(RELIGHT_AVX512)
  return RegBits(_mm512_broadcast_i32x4(read<__m128i>(bytes)));
#elif defined(RELIGHT_AVX2)
  return RegBits(_mm256_broadcastsi128_si256(read<__m128i>(bytes)));
#else
  RegBits table = {};
  RELIGHT_UNROLL for (int i = 0; i < kRegLanes; ++i) table[i] = read<std::uint32_t>(bytes + i % 4 * 4);
  return table;
#endif
}

// Replaces each byte, which is below 16, with that entry of a byte_table.
RELIGHT_INLINE RegBits look_up_bytes(RegBits table, RegBits indices) {
#if defined(RELIGHT_AVX512)
  return RegBits(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(RELIGHT_AVX2)
  return RegBits(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(RELIGHT_NEON)
  return RegBits(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
#else
  std::uint8_t entries[sizeof table], bytes[sizeof indices];
  write(entries, table), write(bytes, indices);
  _Pragma("GCC unroll 1") for (std::uint8_t& byte : bytes) byte = entries[byte];
  return read<RegBits>(bytes);
#endif
}

// The entries of 16 floats that the lowest four bits of each lane name.
RELIGHT_INLINE Reg look_up_floats(const float* table, RegBits indices) {
#if defined(RELIGHT_AVX512)
  return _mm512_permutexvar_ps(__m512i(indices), read<Reg>(table));
#elif defined(RELIGHT_AVX2)
  const auto half = [&](int first) { return _mm256_permutevar8x32_ps(read<Reg>(table + first), __m256i(indices)); };
  return _mm256_blendv_ps(half(0), half(8), bits_as<Reg>(indices << 28));
#else
  Reg out = {};
  RELIGHT_UNROLL for (int i = 0; i < kRegLanes; ++i) out[i] = table[indices[i] & 15];
  return out;
#endif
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
