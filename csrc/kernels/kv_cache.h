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

// Keys in a cache of 8 bits. As e4m3, which does for values, they would cost three times the accuracy, and even steps
// would leave nothing for the other dimensions where one is far larger. So a byte is a dimension's signed square root,
// in steps that each key chooses. The lowest bits of its first eight bytes spell that step, as a float with five bits
// of exponent and three of fraction, so it takes no room.
struct ScaledKeys {
  using Stored = std::uint8_t;
  static constexpr int kScaleBits = 8;
  static constexpr std::uint32_t kSmallest = (127 - 20) << 3, kNotFinite = 255;
  static constexpr float kLargestCode = 125;  // so that rounding to either parity never gives Float8::kNan

  // Leaves out the keys' scales.
  static RELIGHT_INLINE Vec widen(const Stored* from) {
    return per_reg([&](int i) {
      const Reg root = __builtin_convertvector(extend(reinterpret_cast<const std::int8_t*>(from) + i * kRegLanes), Reg);
      return root * bits_as<Reg>(bits_as<RegBits>(root) & 0x7FFFFFFFu);
    });
  }

  static void write(const float* key, int dim, bool finite, Stored* to) {
    Vec sizes = {};
    for (int i = 0; i < dim; i += kLanes) {
      const Vec value = load_first(key + i, dim - i, 0);
      sizes = max(sizes, max(value, splat(0) - value));
    }
    const int rounded_up = int((bits_as<std::uint32_t>(sqrtf(lane_max(sizes)) / kLargestCode) + 0xFFFFF) >> 20);
    const int spelled = greater(0, lesser(rounded_up - int(kSmallest), kNotFinite - 1));
    const float step = bits_as<float>((spelled + kSmallest) << 20);
    for (int i = 0; i < dim; ++i) {
      float code = copysignf(sqrtf(fabsf(key[i])), key[i]) / step;
      code = code < kLargestCode ? code > -kLargestCode ? code : -kLargestCode : kLargestCode;
      const float bit = i < kScaleBits ? float(spelled >> i & 1) : 0;
      code = i < kScaleBits ? 2 * nearest((code - bit) / 2) + bit : nearest(code);
      to[i * kLanes] = finite ? Stored(int(code)) : Float8::kNan;
    }
  }

  static RELIGHT_INLINE Vec scales(const Stored* tile) {
    using Bytes = Stored __attribute__((vector_size(kLanes)));
    Bytes spelled = {};
    RELIGHT_UNROLL for (int i = kScaleBits - 1; i >= 0; --i) {
      spelled = (spelled + spelled) | (read<Bytes>(tile + i * kLanes) & 1);
    }
    return per_reg([&](int i) {
      const RegBits codes = RegBits(extend(reinterpret_cast<const std::int8_t*>(&spelled) + i * kRegLanes)) & 0xFFu;
      const Reg step = bits_as<Reg>((codes + kSmallest) << 20);
      return codes == kNotFinite ? fill(__builtin_nanf("")) : step * step;
    });
  }

 private:
  static float nearest(float value) { return value + 0x1.8p23f - 0x1.8p23f; }
};

template <class Values>
using KeysFor = std::conditional_t<std::is_same_v<Values, Float8>, ScaledKeys, Values>;

// Calls use(format) with the format of the cache's values.
template <class Use>
void with_cache_format(const KvLayer& cache, const Use& use) {
  if (cache.dtype == Dtype::kFloat8) return use(Float8{});
  with_format(cache.dtype, use);
}

// Copies a head to `to`, which is padded. There it applies the norm, and rotates dimensions i and i + pairs together.
inline void prepare_head(const float* head, int dim, const Norm& how, const float* angles, int pairs,
                         float* __restrict to) {
  std::memcpy(to, head, dim * sizeof(float));
  if (how.weight) normalize(to, dim, how, to);
  for (int i = 0; i < pairs; ++i) {
    const float cosine = angles[i], sine = angles[pairs + i], first = to[i], second = to[pairs + i];
    to[i] = first * cosine - second * sine;
    to[pairs + i] = second * cosine + first * sine;
  }
}

template <class Format>
void write_head(const float* key, const float* value, int dim, int lane, typename Format::Stored* tile) {
  if constexpr (std::is_same_v<Format, Float8>) {
    // Codes are always finite, so the key's scale must speak for the key and the value.
    bool finite = true;
    for (int i = 0; i < dim; ++i) finite &= key[i] * 0 + value[i] * 0 == 0;
    ScaledKeys::write(key, dim, finite, tile + lane);
  } else {
    for (int i = 0; i < dim; ++i) tile[i * kLanes + Format::slot(lane)] = Format::narrow(key[i]);
  }
  for (int start = 0; start < dim; start += kLanes) {
    auto* values = tile + (dim + start + lane) * kLanes;
    RELIGHT_UNROLL for (int i = 0; i < kLanes; ++i) {
      values[Format::slot(i)] = Format::narrow(start + i < dim ? value[start + i] : 0.0f);
    }
  }
}

inline void rotary_kv_write(ThreadPool& pool, const Step& step, Rows qkv, Rows angles, Norm query_norm, Norm key_norm,
                            const KvLayer& cache, Rows queries) {
  const int dim = cache.head_dim, pairs = angles.width / 2;
  for_each_row_with_scratch(pool, step.tokens, [&](int token, Scratch& scratch) {
    float* head = scratch.take<float>(padded(dim));
    for (int start = 0; start < queries.width; start += dim) {
      prepare_head(qkv.row(token) + start, dim, query_norm, angles.row(token), pairs, head);
      std::memcpy(queries.row(token) + start, head, dim * sizeof(float));
    }
    const int block = step.slots[token] / cache.block_size, offset = step.slots[token] % cache.block_size;
    for (int kv_head = 0; kv_head < cache.kv_heads; ++kv_head) {
      const float* key = qkv.row(token) + queries.width + kv_head * dim;
      prepare_head(key, dim, key_norm, angles.row(token), pairs, head);
      with_cache_format(cache, [&]<class Format>(Format) {
        write_head<Format>(head, key + cache.kv_heads * dim, dim, offset % kLanes,
                           kv_tile<Format>(cache, block, kv_head, offset));
      });
    }
  });
}

}  // namespace relight::RELIGHT_ISA
