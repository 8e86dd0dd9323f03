// Dot products of bytes. In each lane, four unsigned codes meet the same four signed inputs. They are exact, so every
// instruction set gets the same sums.
#pragma once

#include "simd.h"

namespace relight::RELIGHT_ISA {

// A sum starts from `start`, takes in at most 32 inputs, and ends as the dot product with the codes less their
// midpoint. `excess` is the inputs' sum times minus that midpoint.
template <int Bits>
struct Dots {
#if defined(RELIGHT_AVX512)
  using Codes = RegBits;
  static RELIGHT_INLINE Codes ready(RegBits codes) { return codes; }
  static RELIGHT_INLINE RegInts start(std::int32_t excess) { return RegInts{} + excess; }
  static RELIGHT_INLINE void add(RegInts& sum, Codes codes, RegInts inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));  // with the intrinsic, GCC copies each sum
  }
  static RELIGHT_INLINE RegInts end(RegInts sum, std::int32_t) { return sum; }

#elif defined(RELIGHT_AVX2)
  // maddubs saturates at 16 bits. So 8-bit codes are centred and give their signs to the inputs, while the products of
  // 4-bit ones are small enough to stay in 16 bits to the end.
  struct Codes {
    __m256i sizes, signs;
  };
  static RELIGHT_INLINE Codes ready(RegBits codes) {
    const auto centred = __m256i(codes ^ 0x80808080u);
    return {Bits == 8 ? _mm256_abs_epi8(centred) : __m256i(codes), centred};
  }
  static RELIGHT_INLINE RegInts start(std::int32_t excess) { return RegInts{} + (Bits == 4 || Bits == 8 ? 0 : excess); }
  static RELIGHT_INLINE void add(RegInts& sum, Codes codes, RegInts inputs) {
    const __m256i pairs =
        _mm256_maddubs_epi16(codes.sizes, Bits == 8 ? _mm256_sign_epi8(__m256i(inputs), codes.signs) : __m256i(inputs));
    // Left to choose, GCC does all the multiplying first and spills the products.
    if constexpr (Bits == 4) {
      asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(pairs));
    } else {
      asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(widen_pairs(pairs)));
    }
  }
  static RELIGHT_INLINE RegInts end(RegInts sum, std::int32_t excess) {
    return Bits == 4 ? widen_pairs(__m256i(sum)) + excess : sum;
  }
  static RELIGHT_INLINE RegInts widen_pairs(__m256i pairs) {
    return RegInts(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }

#else
  // Both sides are signed here, so 8-bit codes are centred.
  using Codes = RegBits;
  static RELIGHT_INLINE Codes ready(RegBits codes) { return Bits == 8 ? codes ^ 0x80808080u : codes; }
  static RELIGHT_INLINE RegInts start(std::int32_t excess) { return RegInts{} + (Bits == 8 ? 0 : excess); }
  static RELIGHT_INLINE void add(RegInts& sum, Codes codes, RegInts inputs) {
#if defined(RELIGHT_NEON)
    sum = vdotq_s32(sum, int8x16_t(codes), int8x16_t(inputs));
#else
    using Shorts = std::int16_t __attribute__((vector_size(kRegLanes * 4)));
    using ShortBits = std::uint16_t __attribute__((vector_size(kRegLanes * 4)));
    const auto low = [](auto bytes) { return Shorts(ShortBits(bytes) << 8) >> 8; };
    const auto pairs = RegInts(low(codes) * low(inputs) + (Shorts(codes) >> 8) * (Shorts(inputs) >> 8));
    sum += (RegInts(RegBits(pairs) << 16) >> 16) + (pairs >> 16);
#endif
  }
  static RELIGHT_INLINE RegInts end(RegInts sum, std::int32_t) { return sum; }
#endif
};

}  // namespace relight::RELIGHT_ISA
