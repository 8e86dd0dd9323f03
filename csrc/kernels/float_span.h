// Attention's arithmetic for one span of a cache of floats, in float32.
#pragma once

#include "span.h"

namespace relight::RELIGHT_ISA {

template <class Format>
class FloatSpan : public SpanTiles<Format> {
  using Tiles = SpanTiles<Format>;
  using Keys = KeysFor<Format>;
  using Tiles::bytes, Tiles::dim_, Tiles::first_tile_, Tiles::kVectorBytes, Tiles::tiles_, Tiles::width_;
  using typename Tiles::Stored;

 public:
  using Tiles::Tiles;

  // The queries of kTileRows rows lie as [dimension][row].
  void put_query(const float* query, float scale, int row, float* queries) const {
    for (int i = 0; i < dim_; ++i) queries[i * kTileRows + row] = query[i] * scale;
  }

  // Gives each row's scores as [row][kSpan], at least up to `count`.
  template <int Height, bool Prefetches>
  __attribute__((noinline)) void score(const float* queries, int count, float* scores) const {
    constexpr int kWidth = tile_width(Height);
    for (int first = first_tile_ / kWidth * kWidth; first * kLanes < count; first += kWidth) {
      const Stored* keys[kWidth];
      Ahead<kWidth> values{{}, kUnroll * kVectorBytes};
      RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) {
        keys[i] = tiles_[first + i];
        values.from[i] = bytes(keys[i] + dim_ * kLanes);
      }
      Vec sums[Height][kWidth] = {};
      accumulate<Keys, Strides{1, kTileRows, kUnroll * kTileRows}, Prefetches>(sums, queries, keys, dim_, values);
      float* const to = scores + first * kLanes;
      RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) {
        if constexpr (std::is_same_v<Keys, ScaledKeys>) {
          const Vec scales = Keys::scales(keys[i]);
          RELIGHT_UNROLL for (int row = 0; row < Height; ++row) sums[row][i] = sums[row][i] * scales;
        }
        RELIGHT_UNROLL for (int row = 0; row < Height; ++row) store(to + row * kSpan + i * kLanes, sums[row][i]);
      }
    }
  }

  // Turns a row's first `count` scores into weights relative to their peak.
  void softmax(float* scores, int, int count, float& peak, float& mass) const {
    const Vec offset = splat(peak = this->peak_of(scores, count));
    Vec total = {};
    for (int i = first_tile_ * kLanes; i < count; i += kLanes) {
      const Vec weight = exp(load(scores + i) - offset);
      store(scores + i, weight);
      total = total + weight;
    }
    mass = lane_sum(total);
  }

  // Positions that the first row sees are summed for all rows together, and the rest for each row alone. Masking with a
  // zero weight would not do, because zero times a NaN at a later position is still a NaN.
  template <int Height, bool Prefetches>
  void weigh_values(const float* weights, const int* counts, float* sums) const {
    weigh_shared<Height, Prefetches>(weights, counts[0], sums);
    for (int row = 1; row < Height; ++row) {
      float* sum = sums + row * width_;
      for (int position = counts[0]; position < counts[row]; ++position) {
        const Vec weight = splat(weights[row * kSpan + position]);
        for (int i = 0; i < width_; i += kLanes) {
          store(sum + i, multiply_add(weight, Format::widen(values_at(position, i)), load(sum + i)));
        }
      }
    }
  }

 private:
  const Stored* values_at(int position, int dimension) const {
    return tiles_[position / kLanes] + (dim_ + dimension + position % kLanes) * kLanes;
  }

  // Where too few dimensions are left for a whole tile, its last vector is repeated.
  template <int Height, bool Prefetches>
  __attribute__((noinline)) void weigh_shared(const float* weights, int count, float* out) const {
    constexpr int kWidth = tile_width(Height);
    typename Tiles::Place next;
    for (int first = 0; first < width_; first += kWidth * kLanes) {
      int dimensions[kWidth];
      RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) dimensions[i] = lesser(first + i * kLanes, width_ - kLanes);
      Vec sums[Height][kWidth] = {};
      for (int position = first_tile_ * kLanes; position < count; position += kLanes) {
        const Stored* values[kWidth];
        RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) values[i] = values_at(position, dimensions[i]);
        const auto keys = this->template next_keys<kWidth>(next, 0, kUnroll * kVectorBytes);
        accumulate<Format, Strides{kSpan, 1, kUnroll}, Prefetches>(sums, weights + position, values,
                                                                   lesser(kLanes, count - position), keys);
      }
      RELIGHT_UNROLL for (int row = 0; row < Height; ++row) {
        RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) store(out + row * width_ + dimensions[i], sums[row][i]);
      }
    }
  }
};

}  // namespace relight::RELIGHT_ISA
