// The inner loop of every matrix product: a few rows of floats times one panel of stored vectors.
#pragma once

#include <type_traits>

#include "formats.h"

namespace relight::RELIGHT_ISA {

// sums[row] += x[row * RowStride + k * Step] * panel[k], for k rising from 0 to depth.
// Meanwhile it prefetches AheadBytes for each k, from `ahead` on.
template <class Format, int RowStride, int Step, int AheadBytes, int Height>
RELIGHT_INLINE void accumulate(Vec (&sums)[Height], const float* x, const typename Format::Stored* panel, int depth,
                               const void* ahead) {
  const auto add = [&](int k) __attribute__((always_inline)) {
    const Vec weights = Format::widen(panel + k * kLanes);
    RELIGHT_UNROLL for (int row = 0; row < Height; ++row) {
      add_product(sums[row], splat(x[row * RowStride + k * Step]), weights);
    }
  };
  constexpr int kUnroll = 4;
  const char* wanted = static_cast<const char*>(ahead);
  for (; depth >= kUnroll; depth -= kUnroll) {
    RELIGHT_UNROLL for (int byte = 0; byte < kUnroll * AheadBytes; byte += kCacheLine) {
      __builtin_prefetch(wanted + byte);
    }
    RELIGHT_UNROLL for (int k = 0; k < kUnroll; ++k) add(k);
    x += kUnroll * Step, panel += kUnroll * kLanes, wanted += kUnroll * AheadBytes;
  }
  for (; depth > 0; --depth, x += Step, panel += kLanes) add(0);
}

// Calls use(height) with the height as a compile-time constant, so that a tile's sums stay in registers.
template <int Height = kTileRows, class Use>
RELIGHT_INLINE void with_height(int height, const Use& use) {
  if (height == Height) return use(std::integral_constant<int, Height>{});
  if constexpr (Height > 1) with_height<Height - 1>(height, use);
}

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }

}  // namespace relight::RELIGHT_ISA
