// Dot products of two bfloat16s at a time, which AMD's Zen 4 and later do at twice the rate of float32 products.
//
// The instructions are written out, so that they need no instruction set of their own. They run only for
// Arithmetic::kBfloat16, which is chosen only where has_bfloat16_dots().
#pragma once

#include "formats.h"

namespace relight::RELIGHT_ISA {

#if defined(__AVX512VNNI__)
#define RELIGHT_PAIRS

// A format whose every lane holds two neighbouring inputs, over the same panels as Bfloat16.
struct Bfloat16Pairs {
  using Stored = std::uint32_t;

  static RELIGHT_INLINE Vec widen(const Stored* from) {
    const auto picks = []<int... Lane>(std::integer_sequence<int, Lane...>) {
      return RegBits{std::uint32_t(Bfloat16::slot(Lane) * 0x10001 + (kLanes << 16))...};
    }(std::make_integer_sequence<int, kLanes>{});
    return {Reg(_mm512_permutexvar_epi16(__m512i(picks), read<__m512i>(from)))};
  }

  static RELIGHT_INLINE void add(Vec& sum, Vec inputs, Vec weights) {
    Reg total = sum.reg[0];
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(inputs.reg[0]), "v"(weights.reg[0]));
    sum.reg[0] = total;
  }

  // Rounds eight floats to four pairs.
  static RELIGHT_INLINE void narrow(const float* from, float* to) {
    __m128 pairs;
    asm("vcvtneps2bf16 %1, %0" : "=v"(pairs) : "v"(read<__m256>(from)));
    write(to, pairs);
  }
};
#endif

}  // namespace relight::RELIGHT_ISA
