// Weights and inputs as 16-bit integers, which x86 multiplies at twice the rate of floats. The weights may be stored in
// 12 or 8 bits, because one stream is as fast as its weights can be read.
//
// The scales keep a group of weights shorter than 2^15, as a vector, and a group of inputs shorter than 2^16. So their
// dot product can't overflow 32 bits. The weights' scales are powers of two, which leaves most bfloat16 weights exact.
#pragma once

#include "tile.h"

namespace relight::RELIGHT_ISA {

// The inputs of one pass through the inner loop in kernels/tile.h.
constexpr int kRunInputs = 2 * kUnroll;
constexpr int kMostGroup = 256;  // inputs that share a scale

enum class Rounded { kInputs, kInt16Weights, kInt12Weights, kInt8Weights, kKeys, kValues };

// A format for kernels/tile.h. Each lane holds two neighbouring inputs, or a sum in 32 bits, in the bits of a float.
struct Int16Pairs {
  using Stored = float;
  static constexpr Rounded kRounded = Rounded::kInt16Weights;
  static constexpr int kRunVectors = kUnroll;

  static RELIGHT_INLINE Vec widen(const Stored* run, int pair) { return load(run + pair * kLanes); }

  // One output's codes for two runs. `to` points at its lane.
  static RELIGHT_INLINE void put(Stored* to, const std::int16_t* codes) {
    RELIGHT_UNROLL for (int i = 0; i < kRunInputs; ++i) std::memcpy(to + i * kLanes, codes + 2 * i, 4);
  }

  static RELIGHT_INLINE void add(Vec& sum, Vec inputs, Vec weights) {
    RELIGHT_UNROLL for (int i = 0; i < kRegs; ++i) {
      Reg total = sum.reg[i];
#if defined(RELIGHT_VNNI)
      asm(RELIGHT_VNNI "vpdpwssd %2, %1, %0" : "+v"(total) : "v"(inputs.reg[i]), "v"(weights.reg[i]));
#elif defined(__AVX2__)
      Reg products;
      asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
          : "+v"(total), "=v"(products)
          : "v"(inputs.reg[i]), "v"(weights.reg[i]));
#else
      const auto a = bits_as<RegInts>(inputs.reg[i]), b = bits_as<RegInts>(weights.reg[i]);
      const auto low = [](RegInts pairs) { return RegInts(RegBits(pairs) << 16) >> 16; };
      total = bits_as<Reg>(bits_as<RegBits>(total) + RegBits(low(a) * low(b)) + RegBits((a >> 16) * (b >> 16)));
#endif
      sum.reg[i] = total;
    }
  }

  static RELIGHT_INLINE Vec to_floats(Vec sums) {
    return per_reg([&](int i) { return __builtin_convertvector(bits_as<RegInts>(sums.reg[i]), Reg); });
  }
};

// Four vectors of pairs in the room of three. Each 16-bit word has a code in its upper 12 bits, and the lower four bits
// of three words make up the fourth code. Those are chosen so that the words can be shifted and combined without masks.
struct Int12Pairs : Int16Pairs {
  static constexpr Rounded kRounded = Rounded::kInt12Weights;
  static constexpr int kRunVectors = 3;

  static RELIGHT_INLINE Vec widen(const Stored* run, int pair) {
    using Words = std::uint16_t __attribute__((vector_size(kRegLanes * 4)));
    using Signed = std::int16_t __attribute__((vector_size(kRegLanes * 4)));
    if (pair == kRunVectors) pin(run);  // or GCC would hold the three words in registers, which a full tile lacks
    return per_reg([&](int i) {
      const auto words = [&](int vector) { return read<Words>(run + vector * kLanes + i * kRegLanes); };
      return Reg(Signed(pair < kRunVectors ? words(pair) : ((words(0) << 4 ^ words(1)) << 4 ^ words(2)) << 4) >> 4);
    });
  }

  static RELIGHT_INLINE void put(Stored* to, const std::int16_t* codes) {
    using Pairs = std::uint32_t __attribute__((vector_size(8)));
    using Words = std::uint16_t __attribute__((vector_size(8)));
    const auto both_runs = [&](int pair) {
      return Words(Pairs{read<std::uint32_t>(codes + 2 * pair), read<std::uint32_t>(codes + kRunInputs + 2 * pair)});
    };
    Words missing = both_runs(kRunVectors);
    RELIGHT_UNROLL for (int vector = kRunVectors - 1; vector >= 0; --vector) {
      const Words words = both_runs(vector) << 4 | (missing & 15);
      missing = (missing ^ words) >> 4;
      write(to + vector * kLanes, Pairs(words)[0]);
      write(to + (kRunVectors + vector) * kLanes, Pairs(words)[1]);
    }
  }
};

// Four vectors of pairs in the room of two. Each 16-bit word has one code in its high byte, and in its low byte one of
// the next vector's, plus 128. That takes one shift for both, and some processors shift in only one of their units.
struct Int8Pairs : Int16Pairs {
  static constexpr Rounded kRounded = Rounded::kInt8Weights;
  static constexpr int kRunVectors = 2;

  static RELIGHT_INLINE Vec widen(const Stored* run, int pair) {
    using Signed = std::int16_t __attribute__((vector_size(kRegLanes * 4)));
    if (pair % 2) pin(run);  // as for 12 bits
    return per_reg([&](int i) {
      const auto words = read<Signed>(run + pair / 2 * kLanes + i * kRegLanes);
      return Reg(pair % 2 ? (words & 0xFF) - 128 : words >> 8);
    });
  }

  static RELIGHT_INLINE void put(Stored* to, const std::int16_t* codes) {
    RELIGHT_UNROLL for (int vector = 0; vector < 2 * kRunVectors; ++vector, codes += 4) {
      const auto word = [&](int i) { return std::uint16_t(codes[i] * 256 + (codes[i + 2] + 128)); };
      write(to + vector * kLanes, word(0) | std::uint32_t(word(1)) << 16);
    }
  }
};

template <class Use>
RELIGHT_INLINE void with_pairs(const Matrix& matrix, const Use& use) {
  if (matrix.dtype == Dtype::kInt8) return use(Int8Pairs{});
  if (matrix.dtype == Dtype::kInt12) return use(Int12Pairs{});
  use(Int16Pairs{});
}

// Calls put(first value, its 16 codes) for each vector of a group, and returns the scale. That isn't finite if a value
// isn't, or is beyond 10^18. backends/torch/rounding.py does the same arithmetic.
template <Rounded What, class Put>
RELIGHT_INLINE float round_to_int16s(const float* values, int count, const Put& put) {
  constexpr float kMargin = 1.01f, kSmallest = 0x1p-50f;  // rounding lengthens a group, and tiny squares vanish
  // With a coarse scale, the last bit of a sum of squares hardly ever matters, and instruction sets pick the same
  // codes. The scale of 8-bit codes follows from their largest, and can't spare the precision.
  constexpr bool kIsPowerOfTwo = What == Rounded::kInt16Weights || What == Rounded::kInt12Weights;
  constexpr std::uint32_t kDroppedBits = kIsPowerOfTwo ? 0x7FFFFF : What == Rounded::kInt8Weights ? 0 : 0xFFFFF;
  Vec squares = {}, largest = {};
  for (int i = 0; i < count; i += kLanes) {
    const Vec value = load_first(values + i, count - i, 0);
    squares = multiply_add(value, value, squares), largest = max(largest, magnitude(value));
  }
  const float length = __builtin_sqrtf(lane_sum(squares));
  // The size is what must stay below 2^15. In groups of at most 256, codes of 12 bits or fewer are short enough by
  // themselves. Values have 13 bits, and are not multiplied along their length.
  constexpr int kBits = What == Rounded::kValues         ? 13
                        : What == Rounded::kInt12Weights ? 12
                        : What == Rounded::kInt8Weights  ? 8
                                                         : 16;
  const float size = What == Rounded::kInputs ? lane_max(max(largest, splat(length / 2)))
                     : kBits == 16            ? length
                                              : lane_max(largest) * (1 << (16 - kBits));
  const auto bits = bits_as<std::uint32_t>(size * kMargin + kSmallest);
  const float scale = bits_as<float>((bits | kDroppedBits) + 1) * 0x1p-15f;
  const Vec factor = splat(1 / scale);
  for (int i = 0; i < count; i += kLanes) {
    std::int16_t codes[kLanes];
    store_int16s(codes, load_first(values + i, count - i, 0) * factor);
    put(i, codes);
  }
  return scale + length * 0;
}

// One panel: [group][16 scales], and then its runs of inputs. In 16 bits, a run is [pair][16 outputs][2 codes].
template <class Pairs>
class Int16Panel {
 public:
  static constexpr int bytes_of(int inputs) { return inputs / kRunInputs * Pairs::kRunVectors * kLanes * 4; }

  Int16Panel() = default;
  Int16Panel(const Matrix& matrix, int index)
      : scales_(reinterpret_cast<float*>(matrix.panel(index))),
        runs_(scales_ + ceil_div(matrix.inputs, matrix.group) * kLanes) {}

  float* scales(int group) const { return scales_ + group * kLanes; }
  float* run(int input) const { return runs_ + input / kRunInputs * Pairs::kRunVectors * kLanes; }

  void put_row(const Matrix& matrix, int lane, const float* values) const {
    for (int begin = 0, group = 0; begin < matrix.inputs; begin += matrix.group, ++group) {
      const auto put = [to = run(begin) + lane](int first, const std::int16_t* codes) {
        Pairs::put(to + bytes_of(first) / 4, codes);
      };
      const int count = lesser(matrix.group, matrix.inputs - begin);
      scales(group)[lane] = round_to_int16s<Pairs::kRounded>(values + begin, count, put);
    }
  }

  // `to` is padded.
  void get_row(const Matrix& matrix, int lane, float* to) const {
    for (int input = 0; input < matrix.inputs; input += kRunInputs) {
      float pairs[kUnroll * kLanes];
      RELIGHT_UNROLL for (int i = 0; i < kUnroll; ++i) store(pairs + i * kLanes, Pairs::widen(run(input), i));
      const float scale = scales(input / matrix.group)[lane];
      RELIGHT_UNROLL for (int i = 0; i < kRunInputs; ++i) {
        to[input + i] =
            scale * read<std::int16_t>(reinterpret_cast<const char*>(pairs + i / 2 * kLanes + lane) + i % 2 * 2);
      }
    }
  }

 private:
  float *scales_, *runs_;
};

}  // namespace relight::RELIGHT_ISA
