// Where the keys and values of one span of a context lie.
#pragma once

#include "kv_cache.h"

namespace relight::RELIGHT_ISA {

// Changing this changes results in their last bits. A row's scores for one span fill 1 KiB.
constexpr int kSpan = 256;

template <class Format>
class SpanTiles {
 public:
  using Stored = typename Format::Stored;

  explicit SpanTiles(int dim) : dim_(dim), width_(padded(dim)) {}

  // Blocks lie anywhere in the pool, so the hardware can't prefetch the next one. While a span's keys are used its
  // values are prefetched, and while those are used the next span's keys. Only the first span's keys are waited for.
  void find(const KvLayer& cache, const std::int32_t* blocks, int head, int start, int first_seen, int context,
            bool is_first) {
    first_tile_ = greater(0, first_seen - start) / kLanes;
    int block = (start + first_tile_ * kLanes) / cache.block_size;
    int offset = (start + first_tile_ * kLanes) % cache.block_size;
    for (int tile = first_tile_; tile < 2 * kTiles; ++tile) {
      if (start + tile * kLanes >= context) {
        tiles_[tile] = tiles_[tile - 1];
        continue;
      }
      tiles_[tile] = kv_tile<Format>(cache, blocks[block], head, offset);
      if ((offset += kLanes) == cache.block_size) ++block, offset = 0;
      if (!is_first || tile >= kTiles) continue;
      for (int byte = 0; byte < key_vectors<Format>(dim_) * kVectorBytes; byte += kCacheLine) {
        __builtin_prefetch(bytes(tiles_[tile]) + byte);
      }
    }
    // Blocks before the window may belong to another sequence by now. Whatever is scored in their place gets hidden.
    for (int tile = 0; tile < first_tile_; ++tile) tiles_[tile] = tiles_[first_tile_];
  }

 protected:
  static constexpr int kTiles = kSpan / kLanes, kVectorBytes = kLanes * sizeof(Stored);

  static const char* bytes(const Stored* values) { return reinterpret_cast<const char*>(values); }

  struct Place {
    int tile = 0, dimension = 0;
  };

  // The next 16 dimensions of the next span's keys, in `Width` tiles. They come in the order in which they lie, which
  // memory serves a tenth faster than the order in which values are used.
  template <int Width>
  RELIGHT_INLINE Ahead<Width> next_keys(Place& place, int first_vector, int step) const {
    Ahead<Width> ahead{{}, step};
    RELIGHT_UNROLL for (int i = 0; i < Width; ++i) {
      ahead.from[i] = bytes(tiles_[kTiles + place.tile + i] + (first_vector + place.dimension) * kLanes);
    }
    if ((place.dimension += kLanes) == width_) place = {lesser(place.tile + Width, kTiles - Width), 0};
    return ahead;
  }

  // The largest of a row's scores from the first tile on. Those from `count` to the end of its vector are hidden.
  float peak_of(float* scores, int count) const {
    if (const int whole = count / kLanes * kLanes; whole < count) {
      store(scores + whole, load_first(scores + whole, count - whole, -kInfinity));
    }
    Vec highest = splat(-kInfinity);
    for (int i = first_tile_ * kLanes; i < count; i += kLanes) highest = max(highest, load(scores + i));
    return lane_max(highest);
  }

  const int dim_, width_;
  int first_tile_ = 0;               // the first of this span that any row sees
  const Stored* tiles_[2 * kTiles];  // of this span and the next. The last one stands for any beyond it
};

}  // namespace relight::RELIGHT_ISA
