// How 16 numbers are stored. A format widens them to a vector, narrows one float, and says where each lane lies.
#pragma once

#include "simd.h"

namespace relight::RELIGHT_ISA {

struct Float32 {
  using Stored = float;
  static constexpr int slot(int lane) { return lane; }
  static RELIGHT_INLINE Vec widen(const Stored* from) { return load(from); }
  static Stored narrow(float value) { return value; }
};

struct Bfloat16 {
  using Stored = std::uint16_t;
  // Lanes i and i + 8 share a 32-bit word, so a shift and a mask widen both halves of the vector from one load.
  static constexpr int slot(int lane) { return lane % 8 * 2 + lane / 8; }

  static RELIGHT_INLINE Reg high_halves(RegBits words) {
    static constexpr RegBits kMask = RegBits{} + 0xFFFF0000u;
#if defined(RELIGHT_AVX2)
    Reg high;  // the mask is read from memory each time, because a full tile has no register to spare for it
    asm("vpand %2, %1, %0" : "=x"(high) : "x"(words), "m"(kMask));
    return high;
#else
    return bits_as<Reg>(words & kMask);
#endif
  }

  static RELIGHT_INLINE Vec widen(const Stored* from) {
    Vec out;
#if defined(RELIGHT_AVX512)
    // The load repeats the words for free, which leaves one shuffle.
    static constexpr RegBits kPicks = {0x01008080, 0x05048080, 0x09088080, 0x0D0C8080, 0x01008080, 0x05048080,
                                       0x09088080, 0x0D0C8080, 0x03028080, 0x07068080, 0x0B0A8080, 0x0F0E8080,
                                       0x03028080, 0x07068080, 0x0B0A8080, 0x0F0E8080};
    __m512i twice;
    asm("vbroadcasti64x4 %1, %0" : "=v"(twice) : "m"(*reinterpret_cast<const __m256i_u*>(from)));
    out.reg[0] = Reg(_mm512_shuffle_epi8(twice, __m512i(kPicks)));
#elif defined(RELIGHT_WIDE)
    for (int lane = 0; lane < kLanes; ++lane) out.reg[0][lane] = bits_as<float>(std::uint32_t(from[slot(lane)]) << 16);
#else
    RELIGHT_UNROLL for (int i = 0; i < kRegs / 2; ++i) {
      const auto words = read<RegBits>(from + 2 * i * kRegLanes);
      out.reg[i] = bits_as<Reg>(words << 16);
      out.reg[i + kRegs / 2] = high_halves(words);
    }
#endif
    return out;
  }

  static Stored narrow(float value) {
    if (value != value) return 0x7FC0;
    const auto bits = bits_as<std::uint32_t>(value);
    return Stored((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);  // to nearest, ties to even
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  static constexpr int slot(int lane) { return lane; }
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static RELIGHT_INLINE Vec widen(const Stored* from) {
    return per_reg([&](int i) -> Reg {
#if defined(RELIGHT_AVX512)
      return _mm512_cvtph_ps(read<__m256i>(from + i * kRegLanes));
#elif defined(RELIGHT_AVX2)
      return _mm256_cvtph_ps(read<__m128i>(from + i * kRegLanes));
#elif defined(RELIGHT_NEON)
      return vcvt_f32_f16(read<float16x4_t>(from + i * kRegLanes));
#else
      using Halves = Stored __attribute__((vector_size(kRegLanes * 2)));
      const RegBits half = __builtin_convertvector(read<Halves>(from + i * kRegLanes), RegBits);
      const RegBits shifted = (half & 0x7FFFu) << 13, exponent = half & 0x7C00u;
      const auto subnormal = bits_as<RegBits>(bits_as<Reg>(shifted + kRebias + (1u << 23)) - 0x1p-14f);
      const RegBits large = exponent == 0x7C00u ? shifted | 0x7F800000u : shifted + kRebias;
      return bits_as<Reg>((exponent == 0u ? subnormal : large) | (half & 0x8000u) << 16);
#endif
    });
  }

  // Saturates: a large activation must not become an infinity in the cache.
  static Stored narrow(float value) {
    constexpr float kLargest = 65504.0f;
    value = value > kLargest ? kLargest : value < -kLargest ? -kLargest : value;
#if defined(__AVX2__)
    return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(RELIGHT_NEON)
    return bits_as<Stored>(__fp16(value));
#else
    if (value != value) return 0x7E00;
    const auto bits = bits_as<std::uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
    const float size = bits_as<float>(magnitude);
    // Floats just above 0.5 are spaced like subnormal halves, so the addition does the rounding.
    const std::uint32_t half = size < 0x1p-14f ? bits_as<std::uint32_t>(size + 0.5f) - bits_as<std::uint32_t>(0.5f)
                                               : (magnitude - kRebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    return Stored(half | (bits >> 16 & 0x8000));
#endif
  }
};

// e4m3: four bits of exponent, three of fraction, and no infinity.
struct Float8 {
  using Stored = std::uint8_t;
  static constexpr int slot(int lane) { return lane; }
  static constexpr Stored kNan = 0x7F;
  static constexpr float kLargest = 448.0f;

  // Moved one bit down, a code is a float16 that is 256 times too small. Going straight to float32 would pass through
  // subnormals, which some processors handle in microcode.
  static RELIGHT_INLINE Vec widen(const Stored* from) {
    std::uint16_t halves[kLanes];
#if defined(__AVX2__)
    const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(from)), 7);
    const __m256i masked = _mm256_and_si256(moved, _mm256_set1_epi16(std::int16_t(0xBF80)));
    std::memcpy(halves, &masked, sizeof halves);
#else
    for (int i = 0; i < kLanes; ++i) halves[i] = std::uint16_t(std::int8_t(from[i]) * 128) & 0xBF80;
#endif
    return Float16::widen(halves) * splat(256);
  }

  // Saturates, and rounds to nearest with ties to even.
  static RELIGHT_INLINE RegBits narrow(Reg value) {
    const auto bits = bits_as<RegBits>(value);
    Reg size = bits_as<Reg>(bits & 0x7FFFFFFFu);
    size = size > kLargest ? fill(kLargest) : size;
    const auto magnitude = bits_as<RegBits>(size);
    // Floats just above 2^14 are spaced like subnormal codes, so the addition does the rounding.
    const RegBits subnormal = bits_as<RegBits>(size + 0x1p14f) - bits_as<std::uint32_t>(0x1p14f);
    const RegBits normal = (magnitude - ((127u - 7) << 23) + 0x7FFFFu + (magnitude >> 20 & 1u)) >> 20;
    return value != value ? RegBits{} + kNan : (size < 0x1p-6f ? subnormal : normal) | (bits >> 24 & 0x80u);
  }
  static Stored narrow(float value) { return Stored(narrow(fill(value))[0]); }
};

// Calls use(format) with the format type that stands for a dtype of 16 or 32 bits.
template <class Use>
RELIGHT_INLINE auto with_format(Dtype dtype, const Use& use) {
  if (dtype == Dtype::kFloat16) return use(Float16{});
  if (dtype == Dtype::kBfloat16) return use(Bfloat16{});
  return use(Float32{});
}

RELIGHT_INLINE Vec widen_as(Dtype dtype, const void* from) {
  return with_format(dtype, [&]<class Format>(Format) __attribute__((always_inline)) {
    return Format::widen(static_cast<const typename Format::Stored*>(from));
  });
}

// Widens `count` values that lie in order, perhaps unaligned. The other lanes are zero.
template <class Format>
RELIGHT_INLINE Vec widen_run(const void* from, int count) {
  typename Format::Stored run[kLanes] = {}, placed[kLanes];
  if (count >= kLanes) {
    std::memcpy(run, from, sizeof run);
  } else {
    std::memcpy(run, from, count * sizeof run[0]);
  }
  RELIGHT_UNROLL for (int lane = 0; lane < kLanes; ++lane) placed[Format::slot(lane)] = run[lane];
  return Format::widen(placed);
}

}  // namespace relight::RELIGHT_ISA
