// Attention's arithmetic for one span of a cache of 16-bit integers. It has the members of kernels/float_span.h.
//
// Queries and weights are rounded to 16 bits too, each row by itself, so both products are exact and nothing in the
// cache has to be widened.
#pragma once

#include "span.h"

namespace relight::RELIGHT_ISA {

class Int16Span : public SpanTiles<Int16Kv> {
 public:
  using SpanTiles::SpanTiles;

  // The queries of kTileRows rows lie as [dimension / 8][row][8 codes], and then come their scales.
  void put_query(const float* query, float scale, int row, float* queries) const {
    const auto put = [&](int first, const std::int16_t* codes) {
      float* to = queries + first / 2 * kTileRows + row * kUnroll;
      std::memcpy(to, codes, kUnroll * sizeof(float));
      std::memcpy(to + kUnroll * kTileRows, codes + kRunInputs, kUnroll * sizeof(float));
    };
    queries[width_ / 2 * kTileRows + row] = round_to_int16s<Rounded::kInputs>(query, dim_, put) * scale;
  }

  template <int Height, bool Prefetches>
  __attribute__((noinline, flatten)) void score(const float* queries, int count, float* scores) {
    constexpr int kWidth = tile_width(Height);
    const int pairs = width_ / 2;
    for (int first = first_tile_ / kWidth * kWidth; first * kLanes < count; first += kWidth) {
      const float* keys[kWidth];
      Ahead<kWidth> values{{}, kUnroll * kPairBytes};
      RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) {
        keys[i] = as_pairs(tiles_[first + i] + Int16Kv::kScaleVectors * kLanes);
        values.from[i] = bytes(values_of(first + i, 0));
      }
      Vec dots[Height][kWidth] = {};
      accumulate<Int16Pairs, Strides{kUnroll, 1, kUnroll * kTileRows}, Prefetches>(dots, queries, keys,
                                                                                   pairs & -kUnroll, values);
      RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) {
        const int position = (first + i) * kLanes;
        const Vec key_scales = Int16Kv::key_scales(tiles_[first + i]);
        RELIGHT_UNROLL for (int row = 0; row < Height; ++row) {
          const Vec dot = Int16Pairs::to_floats(dots[row][i]);
          store(scores + row * kSpan + position, dot * key_scales * splat(queries[pairs * kTileRows + row]));
        }
        store(value_scales_ + position, Int16Kv::value_scales(tiles_[first + i]));
      }
    }
  }

  // Each weight takes in its value's scale. The codes stay below 2^15 and their sum below 2^19, so that their product
  // with values below 2^12 fits in 32 bits.
  void softmax(float* scores, int row, int count, float& peak, float& mass) {
    constexpr float kLargestCode = 32000, kMostLargestCodes = 16;
    const Vec offset = splat(peak = peak_of(scores, count));
    Vec total = {}, scaled_total = {}, largest = {};
    for (int i = first_tile_ * kLanes; i < count; i += kLanes) {
      const Vec weight = rough_exp(load(scores + i) - offset),
                scaled = weight * load_first(value_scales_ + i, count - i, 0);
      store(scores + i, scaled);
      total = total + weight, scaled_total = scaled_total + scaled, largest = max(largest, scaled);
    }
    mass = lane_sum(total);
    const float size = lane_max(max(largest, splat(lane_sum(scaled_total) / kMostLargestCodes)));
    weight_scales_[row] = size / kLargestCode;
    const Vec factor = splat(kLargestCode / size);
    for (int i = first_tile_ * kLanes; i < count; i += kLanes) {
      store_int16s(weights_[row] + i / 2, load(scores + i) * factor);
    }
  }

  // A weight of zero hides any codes, so all rows go as far as the last one sees.
  template <int Height, bool Prefetches>
  __attribute__((noinline, flatten)) void weigh_values(const float*, const int* counts, float* out) {
    constexpr int kWidth = tile_width(Height);
    const int tiles = ceil_div(counts[Height - 1], kLanes);
    for (int row = 0; row < Height - 1; ++row) {
      for (int tile = ceil_div(counts[row], kLanes); tile < tiles; ++tile) {
        store_int16s(weights_[row] + tile * kLanes / 2, Vec{});
      }
    }
    Place next;
    for (int first = 0; first < width_; first += kWidth * kLanes) {
      int dimensions[kWidth];  // where too few are left for a whole tile, its last vector is repeated
      RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) dimensions[i] = lesser(first + i * kLanes, width_ - kLanes);
      Vec dots[Height][kWidth] = {};
      for (int tile = first_tile_; tile < tiles; ++tile) {
        const float* values[kWidth];
        RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) values[i] = as_pairs(values_of(tile, dimensions[i]));
        if (Prefetches && first == 0) __builtin_prefetch(tiles_[kTiles + tile]);  // its scales
        const auto keys = next_keys<kWidth>(next, Int16Kv::kScaleVectors, kUnroll * kPairBytes);
        accumulate<Int16Pairs, Strides{kSpan / 2, 1, kUnroll}, Prefetches>(dots, weights_[0] + tile * kLanes / 2,
                                                                           values, kLanes / 2, keys);
      }
      RELIGHT_UNROLL for (int row = 0; row < Height; ++row) {
        RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) {
          store(out + row * width_ + dimensions[i], Int16Pairs::to_floats(dots[row][i]) * splat(weight_scales_[row]));
        }
      }
    }
  }

 private:
  static constexpr int kPairBytes = 2 * kVectorBytes;

  // e^x to a relative error of 3e-6, which is less than a weight's rounding. It is 0 below -88, and NaN stays NaN.
  static RELIGHT_INLINE Vec rough_exp(Vec x) {
    constexpr float kRounder = 12583039.0f;  // 1.5 * 2^23 + 127: adding it leaves a biased exponent in the low bits
    constexpr float kSeries[] = {0.05590646f, 0.24024099f, 0.69312419f, 1};  // of 2^x from -0.5 to 0.5
    return per_reg([&](int i) {
      const Reg scaled = x.reg[i] * 1.44269504f, power = fill(-127) > scaled ? fill(-127) : scaled;
      const Reg rounded = power + kRounder, rest = power - (rounded - kRounder);
      Reg series = fill(0.00958287f);
      RELIGHT_UNROLL for (float term : kSeries) series = multiply_add(series, rest, fill(term));
      return series * bits_as<Reg>(bits_as<RegBits>(rounded) << 23);
    });
  }

  static const float* as_pairs(const Stored* codes) { return reinterpret_cast<const float*>(codes); }
  const Stored* values_of(int tile, int dimension) const {
    return tiles_[tile] + (key_vectors<Int16Kv>(width_) + dimension) * kLanes;
  }

  alignas(kCacheLine) float value_scales_[kSpan];
  float weights_[kTileRows][kSpan / 2];  // pairs of codes
  float weight_scales_[kTileRows];
};

}  // namespace relight::RELIGHT_ISA
