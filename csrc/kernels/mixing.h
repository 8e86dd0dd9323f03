// A Hadamard transform of 32 numbers. It spreads one that is far larger than the rest over all of them, so that it
// doesn't take the others' precision when they are rounded together.
#pragma once

#include "simd.h"

namespace relight::RELIGHT_ISA {

constexpr int kMixed = 2 * kLanes;

// Lanes this far apart become their sum and their difference.
template <int Distance>
RELIGHT_INLINE Vec butterfly(Vec v) {
  return per_reg([&](int i) {
    if constexpr (Distance >= kRegLanes) {
      const Reg other = v.reg[i ^ Distance / kRegLanes];
      return i & Distance / kRegLanes ? other - v.reg[i] : v.reg[i] + other;
    } else {
      return [&]<int... Lane>(std::integer_sequence<int, Lane...>) __attribute__((always_inline)) {
        const Reg own = v.reg[i], signs = {(Lane & Distance ? -1.0f : 1.0f)...};
        return multiply_add(own, signs, __builtin_shufflevector(own, own, Lane ^ Distance...));
      }(std::make_integer_sequence<int, kRegLanes>{});
    }
  });
}

// Weights are mixed with kMixWeights. Mixing their inputs with kMixInputs keeps the dot product, and mixing the
// weights again with that restores them, because the two factors multiply to 1 / 32.
constexpr float kMixWeights = 0.125f, kMixInputs = 0.25f;

RELIGHT_INLINE void mix_block(Vec& low, Vec& high, float factor) {
  const Vec first = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(low))));
  const Vec second = butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(high))));
  low = (first + second) * splat(factor), high = (first - second) * splat(factor);
}

inline void mix_row(const float* values, int count, float factor, float* to) {
  for (int i = 0; i < count; i += kMixed) {
    Vec low = load(values + i), high = load(values + i + kLanes);
    mix_block(low, high, factor);
    store(to + i, low), store(to + i + kLanes, high);
  }
}

}  // namespace relight::RELIGHT_ISA
