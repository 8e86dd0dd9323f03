// Finding and writing keys and values in the pool. KvLayer describes the layout.
#pragma once

#include "rowwise.h"

namespace relight::RELIGHT_ISA {

// The keys of the tile that holds `offset` in a block. Its values follow them, after head_dim vectors.
template <class Format>
typename Format::Stored* kv_tile(const KvLayer& cache, int block, int head, int offset) {
  const int tile = head * (cache.block_size / kLanes) + offset / kLanes;
  return static_cast<typename Format::Stored*>(cache.data) + block * cache.block_stride +
         std::size_t(tile) * (cache.head_dim + padded(cache.head_dim)) * kLanes;
}

// Rotates dimensions i and i + pairs together, and hands each result to put(dimension, value).
template <class Put>
RELIGHT_INLINE void rotate(const float* head, const float* angles, int pairs, const Put& put) {
  for (int i = 0; i < pairs; ++i) {
    const float cosine = angles[i], sine = angles[pairs + i], first = head[i], second = head[pairs + i];
    put(i, first * cosine - second * sine);
    put(pairs + i, second * cosine + first * sine);
  }
}

inline void rotary_kv_write(ThreadPool& pool, const Step& step, Rows qkv, Rows angles, const KvLayer& cache,
                            Rows queries) {
  const int dim = cache.head_dim;
  with_format(cache.dtype, [&]<class Format>(Format) {
    for_each_row(pool, step.tokens, [&](int token) {
      for (int start = 0; start < queries.width; start += dim) {
        float* to = queries.row(token) + start;
        rotate(qkv.row(token) + start, angles.row(token), dim / 2, [&](int i, float value) { to[i] = value; });
      }
      const int block = step.slots[token] / cache.block_size, offset = step.slots[token] % cache.block_size;
      const int lane = offset % kLanes;
      for (int head = 0; head < cache.kv_heads; ++head) {
        const float* key = qkv.row(token) + queries.width + head * dim;
        const float* value = key + cache.kv_heads * dim;
        auto* keys = kv_tile<Format>(cache, block, head, offset);
        rotate(key, angles.row(token), dim / 2,
               [&](int i, float rotated) { keys[i * kLanes + Format::slot(lane)] = Format::narrow(rotated); });
        for (int start = 0; start < dim; start += kLanes) {
          auto* values = keys + (dim + start + lane) * kLanes;
          RELIGHT_UNROLL for (int i = 0; i < kLanes; ++i) {
            values[Format::slot(i)] = Format::narrow(start + i < dim ? value[start + i] : 0.0f);
          }
        }
      }
    });
  });
}

}  // namespace relight::RELIGHT_ISA
