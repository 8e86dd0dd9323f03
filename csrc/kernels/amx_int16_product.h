// The product of kernels/int16_product.h on AMX, with the same bits.
//
// AMX has no 16-bit integers. So each code is split into a signed high byte and an unsigned low one, and four products
// of bytes make up the exact dot product: high * high * 2^16 + (high * low + low * high) * 2^8 + low * low.
#pragma once

#include "amx.h"
#include "band.h"
#include "int16.h"

namespace relight::RELIGHT_ISA {

class AmxInt16Product {
 public:
  static bool takes(const Matrix& matrix) { return matrix.group % kDepth == 0 && matrix.group <= kMostGroup; }

  static void cut(BandPlan& band) {
    const Matrix& matrix = band.matrix();
    const int scale_bytes = padded(ceil_div(matrix.inputs, matrix.group)) * sizeof(float);
    band.cut(kRows, code_bytes(matrix) + scale_bytes, kLeastPassRows);
  }

  // Lays a tile's inputs out as [input / 64][high, low][row][64 bytes], and then their scales as [group][row].
  static void prepare(const BandPlan& band, int tile) {
    const Matrix matrix = band.matrix();
    const int height = band.height(tile), plane = height * kDepth;
    char* const bytes = band.tile_inputs<char>(tile);
    char* const scales = bytes + code_bytes(matrix) * height;
    if (padded(matrix.inputs) % kDepth) std::memset(scales - 2 * plane, 0, 2 * plane);
    for (int row = 0; row < height; ++row) {
      const float* values = band.input_row(band.tile_start(tile) + row);
      float* scale = reinterpret_cast<float*>(scales) + row;
      for (int begin = 0; begin < matrix.inputs; begin += matrix.group, scale += height) {
        const auto put = [&](int first, const std::int16_t* codes) {
          char* to = bytes + (begin + first) / kDepth * 2 * plane + row * kDepth + first % kDepth;
          split_inputs(codes, to, to + plane), split_inputs(codes + 8, to + 8, to + plane + 8);
        };
        *scale = round_to_int16s<Rounded::kInputs>(values + begin, lesser(matrix.group, matrix.inputs - begin), put);
      }
    }
  }

  static void run(const BandPlan& band, const Task& task, Scratch& scratch) {
    with_pairs(band.matrix(), [&]<class Pairs>(Pairs) { run_as<Pairs>(band, task, scratch); });
  }

 private:
  static constexpr int kRows = MatrixUnit::kRows, kDepth = MatrixUnit::kRowBytes;
  static constexpr int kLeastPassRows = 96, kPlaneBytes = kDepth * kLanes;

  // One group's dot products for one tile and one panel, and what is still to be done with them.
  struct Dots {
    alignas(kCacheLine) std::uint32_t parts[3][kRows][kLanes];  // worth 2^16, 2^8 and 1
    const float *scales, *x_scales;
    float* sums;
    int height = 0;
    bool is_first;

    // The parts may wrap around on the way, but their sum fits.
    RELIGHT_INLINE void add_to_sums() const {
      for (int row = 0; row < height; ++row) {
        const Vec dot = per_reg([&](int i) {
          const auto part = [&](int index) { return read<RegBits>(parts[index][row] + i * kRegLanes); };
          return __builtin_convertvector(RegInts((((part(0) << 8) + part(1)) << 8) + part(2)), Reg);
        });
        float* sum = sums + row * kLanes;
        store(sum, multiply_add(dot, load(scales) * splat(x_scales[row]), is_first ? Vec{} : load(sum)));
      }
    }
  };

  static int code_bytes(const Matrix& matrix) { return 2 * ceil_div(matrix.inputs, kDepth) * kDepth; }

  // Within a quad the inputs come as 0, 2, 1 and 3, which is what `split_weights` gives without a shuffle.
  static RELIGHT_INLINE void split_inputs(const std::int16_t* eight, char* high, char* low) {
    using Bytes = char __attribute__((vector_size(16)));
    const auto codes = read<Bytes>(eight);
    write(high, __builtin_shufflevector(codes, codes, 1, 5, 3, 7, 9, 13, 11, 15));
    write(low, __builtin_shufflevector(codes, codes, 0, 4, 2, 6, 8, 12, 10, 14));
  }

  // Writes [input / 64][high, low][quad][16 outputs][4 bytes]. What it leaves unwritten meets inputs that are zero.
  template <class Pairs>
  static void split_weights(const Int16Panel<Pairs>& panel, int begin, int end, char* planes) {
    for (int input = 0; input < end - begin; input += kRunInputs) {
      const float* run = panel.run(begin + input);
      char* to = planes + input / kDepth * 2 * kPlaneBytes + input % kDepth * kLanes;
      RELIGHT_UNROLL for (int pair = 0; pair < kUnroll; pair += 2, to += 4 * kLanes) {
        const Vec first = Pairs::widen(run, pair), second = Pairs::widen(run, pair + 1);
        RELIGHT_UNROLL for (int i = 0; i < kRegs; ++i) {
          const auto a = RegBits(first.reg[i]), b = RegBits(second.reg[i]);
          write(to + i * sizeof a, (a >> 8 & 0x00FF00FFu) | (b & 0xFF00FF00u));
          write(to + kPlaneBytes + i * sizeof a, (a & 0x00FF00FFu) | (b << 8 & 0xFF00FF00u));
        }
      }
    }
  }

  static RELIGHT_INLINE void multiply(const char* x, int height, const char* planes, int inputs) {
    using High = std::int8_t;
    using Low = std::uint8_t;
    constexpr int kSums = MatrixUnit::kSums, kX = MatrixUnit::kX, kWeights = MatrixUnit::kWeights;
    tiles::zero<kSums>(), tiles::zero<kSums + 1>(), tiles::zero<kSums + 2>();
    for (; inputs > 0; inputs -= kDepth, x += 2 * height * kDepth, planes += 2 * kPlaneBytes) {
      tiles::load<kX>(x, kDepth), tiles::load<kWeights + 1>(planes + kPlaneBytes, kDepth);
      tiles::multiply<kSums + 1, kX, High, kWeights + 1, Low>();
      tiles::load<kWeights>(planes, kDepth);
      tiles::multiply<kSums, kX, High, kWeights, High>();
      tiles::load<kX + 1>(x + height * kDepth, kDepth);
      tiles::multiply<kSums + 2, kX + 1, Low, kWeights + 1, Low>();
      tiles::multiply<kSums + 1, kX + 1, Low, kWeights, High>();
    }
  }

  // A group's weights are split once for all tiles. The vectors scale one result while the tiles work on the next.
  template <class Pairs>
  __attribute__((noinline, flatten)) static void run_as(const BandPlan& band, const Task& task, Scratch& scratch) {
    const Matrix matrix = band.matrix();
    const int inputs = padded(matrix.inputs), count = task.end_tile - task.first_tile;
    Totals* const totals = scratch.take<Totals>(count);
    alignas(kCacheLine) char planes[kMostStreams][2 * kMostGroup * kLanes];
    Int16Panel<Pairs> panels[kMostStreams];
    for (int i = 0; i < task.streams; ++i) panels[i] = Int16Panel<Pairs>(matrix, task.panels[i]);
    MatrixUnit unit(kDepth);
    Dots dots;
    for (int begin = 0, group = 0; begin < inputs; begin += matrix.group, ++group) {
      const int end = lesser(inputs, begin + matrix.group);
      for (int i = 0; i < task.streams; ++i) split_weights(panels[i], begin, end, planes[i]);
      for (int tile = 0; tile < count; ++tile) {
        const int height = band.height(task.first_tile + tile);
        const char* x = band.tile_inputs<char>(task.first_tile + tile);
        if (end == inputs) band.prefetch_output(task, task.first_tile + tile);
        unit.use_rows(height);
        for (int i = 0; i < task.streams; ++i) {
          multiply(x + 2 * begin * height, height, planes[i], end - begin);
          prefetch_share(panels[i].run(end), Int16Panel<Pairs>::bytes_of(matrix.group), tile, count);
          dots.add_to_sums();
          tiles::store<MatrixUnit::kSums>(dots.parts[0], kDepth);
          tiles::store<MatrixUnit::kSums + 1>(dots.parts[1], kDepth);
          tiles::store<MatrixUnit::kSums + 2>(dots.parts[2], kDepth);
          dots.x_scales = reinterpret_cast<const float*>(x + code_bytes(matrix) * height) + group * height;
          dots.scales = panels[i].scales(group), dots.sums = totals[tile].of[i];
          dots.height = height, dots.is_first = group == 0;
        }
      }
    }
    dots.add_to_sums();
    for (int tile = 0; tile < count; ++tile) band.finish(task, task.first_tile + tile, totals[tile]);
  }
};

}  // namespace relight::RELIGHT_ISA
