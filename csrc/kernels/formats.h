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
#if defined(__AVX2__)
    Reg high;  // the mask is read from memory each time, because a full tile has no register to spare for it
    asm("vpand %2, %1, %0" : "=x"(high) : "x"(words), "m"(kMask));
    return high;
#else
    return bits_as<Reg>(words & kMask);
#endif
  }

  static RELIGHT_INLINE Vec widen(const Stored* from) {
    Vec out;
    RELIGHT_UNROLL for (int i = 0; i < kRegs / 2; ++i) {
      const auto words = read<RegBits>(from + 2 * i * kRegLanes);
      out.reg[i] = bits_as<Reg>(words << 16);
      out.reg[i + kRegs / 2] = high_halves(words);
    }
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
#if defined(__AVX2__)
      return _mm256_cvtph_ps(read<__m128i>(from + i * kRegLanes));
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

// Calls use(format) with the format type that stands for dtype.
template <class Use>
void with_format(Dtype dtype, const Use& use) {
  switch (dtype) {
    case Dtype::kFloat32:
      return use(Float32{});
    case Dtype::kFloat16:
      return use(Float16{});
    case Dtype::kBfloat16:
      return use(Bfloat16{});
  }
}

}  // namespace relight::RELIGHT_ISA
