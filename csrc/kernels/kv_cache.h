// Finding and writing keys and values in the pool. KvLayer describes the layout.
#pragma once

#include "int16.h"
#include "rowwise.h"

namespace relight::RELIGHT_ISA {

// Keys and values as 16-bit integers, each with a scale of its own. A tile has
//   scales  [position][the key's, the value's], as bfloat16
//   keys    [dimension / 2][position][2 codes]
//   values  [dimension / 16][position / 2][16 dimensions][2 codes]
struct Int16Kv {
  using Stored = std::int16_t;
  static constexpr int kScaleVectors = 2;
  static constexpr Stored kNotFinite = -32768;  // no finite key gives this code, and no scale has these bits

  static RELIGHT_INLINE Vec key_scales(const Stored* tile) {
    return per_reg([&](int i) { return bits_as<Reg>(read<RegBits>(tile + 2 * i * kRegLanes) << 16); });
  }
  static RELIGHT_INLINE Vec value_scales(const Stored* tile) {
    return per_reg([&](int i) { return Bfloat16::high_halves(read<RegBits>(tile + 2 * i * kRegLanes)); });
  }

  // The key and the value are padded.
  static void write(const float* key, const float* value, int dim, int lane, Stored* tile) {
    Stored* const keys = tile + kScaleVectors * kLanes + 2 * lane;
    Stored* const values = tile + (kScaleVectors + padded(dim) + lane / 2 * 2) * kLanes + lane % 2;
    const float key_scale = round_to_int16s<Rounded::kKeys>(key, dim, [&](int first, const Stored* codes) {
      RELIGHT_UNROLL for (int i = 0; i < kLanes; i += 2) std::memcpy(keys + (first + i) * kLanes, codes + i, 4);
    });
    const float value_scale = round_to_int16s<Rounded::kValues>(value, dim, [&](int first, const Stored* codes) {
      RELIGHT_UNROLL for (int i = 0; i < kLanes; ++i) values[first * kLanes + 2 * i] = codes[i];
    });
    const float damage = key_scale * 0 + value_scale * 0;
    tile[2 * lane] = Stored(Bfloat16::narrow(key_scale + damage));
    tile[2 * lane + 1] = Stored(Bfloat16::narrow(value_scale));
    if (damage != 0) keys[0] = kNotFinite;
  }
};

// The vectors that a tile has before its values.
template <class Format>
constexpr int key_vectors(int dim) {
  return std::is_same_v<Format, Int16Kv> ? Int16Kv::kScaleVectors + padded(dim) : dim;
}

// The tile that holds `offset` in a block.
template <class Format>
typename Format::Stored* kv_tile(const KvLayer& cache, int block, int head, int offset) {
  const int tile = head * (cache.block_size / kLanes) + offset / kLanes;
  return static_cast<typename Format::Stored*>(cache.data) + block * cache.block_stride +
         std::size_t(tile) * (key_vectors<Format>(cache.head_dim) + padded(cache.head_dim)) * kLanes;
}

// Keys in an 8-bit cache. Values are stored as e4m3, but for keys that would lose three times as much accuracy. Evenly
// spaced steps don't work either: one very large dimension would leave no precision for the others. So each byte is a
// dimension's signed square root, in units of a step that is chosen for each key. That step is a float with five bits
// of exponent and three of fraction. It is stored in the lowest bits of the key's first eight bytes, so it takes no
// extra room.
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

// Calls use(format) with the format of the values in a cache of floats.
template <class Use>
void with_cache_format(Dtype dtype, const Use& use) {
  if (dtype == Dtype::kFloat8) return use(Float8{});
  with_format(dtype, use);
}

inline const float* head_of(const Heads& heads, int row, int head) {
  return heads.rows.row(row) + heads.first_column + head * heads.stride;
}

// Copies a head to `to`, which is padded. There it applies the norm and the rotation.
inline void prepare_head(const Heads& heads, int row, int head, float* __restrict to) {
  std::memcpy(to, head_of(heads, row, head), heads.dim * sizeof(float));
  if (heads.norm.weight) normalize(to, heads.dim, heads.norm, to);
  const float* angles = heads.angles.row(row);
  const int pairs = heads.angles.width / 2;
  const auto turn = [&](int pair, float& first, float& second) {
    const float cosine = angles[pair], sine = angles[pairs + pair], x = first, y = second;
    first = x * cosine - y * sine;
    second = y * cosine + x * sine;
  };
  if (heads.adjacent_pairs) {
    for (int i = 0; i < pairs; ++i) turn(i, to[2 * i], to[2 * i + 1]);
  } else {
    for (int i = 0; i < pairs; ++i) turn(i, to[i], to[pairs + i]);
  }
}

inline void prepare_heads(ThreadPool& pool, const Step& step, const Heads& heads, Rows out) {
  for_each_row_with_scratch(pool, out.count(step), [&](int row, Scratch& scratch) {
    float* prepared = scratch.take<float>(padded(heads.dim));
    for (int head = 0; head < heads.count; ++head) {
      prepare_head(heads, row, head, prepared);
      std::memcpy(out.row(row) + head * heads.dim, prepared, heads.dim * sizeof(float));
    }
  });
}

template <class Format>
void write_head(const float* key, const float* value, int dim, int lane, typename Format::Stored* tile) {
  if constexpr (std::is_same_v<Format, Float8>) {
    // Codes are always finite, so a NaN or an infinity in the key or the value is recorded in the key's scale.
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

inline void write_kv(ThreadPool& pool, const Step& step, const Heads& keys, const Heads& values, const KvLayer& cache) {
  for_each_row_with_scratch(pool, step.tokens, [&](int token, Scratch& scratch) {
    float *key = scratch.take<float>(2 * padded(keys.dim)), *value = key + padded(keys.dim);
    const int slot = step.slots_of(cache.group)[token], block = slot / cache.block_size,
              offset = slot % cache.block_size;
    for (int head = 0; head < cache.kv_heads; ++head) {
      prepare_head(keys, token, head, key);
      std::memcpy(value, head_of(values, token, head), keys.dim * sizeof(float));
      if (cache.dtype == Dtype::kInt16) {
        Int16Kv::write(key, value, keys.dim, offset % kLanes, kv_tile<Int16Kv>(cache, block, head, offset));
        continue;
      }
      with_cache_format(cache.dtype, [&]<class Format>(Format) {
        write_head<Format>(key, value, keys.dim, offset % kLanes, kv_tile<Format>(cache, block, head, offset));
      });
    }
  });
}

}  // namespace relight::RELIGHT_ISA
