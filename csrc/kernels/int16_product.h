// Products of 8-, 12- or 16-bit integer weights with inputs that are rounded to 16 bits.
//
// A group's dot product is exact, and each output sums its groups from first to last in float32.
#pragma once

#include "band.h"
#include "int16.h"
#include "mixing.h"

namespace relight::RELIGHT_ISA {

class Int16Product {
 public:
  static void cut(BandPlan& band) {
    const Matrix& matrix = band.matrix();
    band.cut(kTileRows, (pairs_of(matrix) + ceil_div(matrix.inputs, matrix.group)) * sizeof(float), kLeastPassRows);
  }

  // Lays a tile's inputs out as [input / 8][row][8 codes], and then their scales as [group][row].
  static void prepare(const BandPlan& band, int tile) {
    const Matrix matrix = band.matrix();
    const int height = band.height(tile);
    const bool mixes = is_mixed(matrix.arithmetic);
    float* const pairs = band.tile_inputs<float>(tile);
    for (int row = 0; row < height; ++row) {
      const float* values = band.input_row(band.tile_start(tile) + row);
      float* scale = pairs + pairs_of(matrix) * height + row;
      for (int begin = 0; begin < matrix.inputs; begin += matrix.group, scale += height) {
        const auto put = [&](int first, const std::int16_t* codes) {
          float* to = pairs + (begin + first) / 2 * height + row * kUnroll;
          std::memcpy(to, codes, kUnroll * sizeof(float));
          std::memcpy(to + kUnroll * height, codes + 2 * kUnroll, kUnroll * sizeof(float));
        };
        const int count = lesser(matrix.group, matrix.inputs - begin);
        float mixed[kMostGroup];
        if (mixes) mix_row(values + begin, count, kMixInputs, mixed);
        *scale = round_to_int16s<Rounded::kInputs>(mixes ? mixed : values + begin, count, put);
      }
    }
  }

  static void run(const BandPlan& band, const Task& task, Scratch& scratch) {
    with_pairs(band.matrix(), [&]<class Pairs>(Pairs) { run_as<Pairs>(band, task, scratch); });
  }

 private:
  static constexpr int kLeastPassRows = 48, kStretchInputs = 1024;

  // The inputs from `begin` to `end` of each of a task's panels.
  struct Stretch {
    int begin, end;
    int offset;  // in bytes, from the start of a panel
    const float *runs[kMostStreams], *scales[kMostStreams];
    float* unpacked[kMostStreams];
  };

  static int pairs_of(const Matrix& matrix) { return padded(matrix.inputs) / 2; }

  // All tiles use one stretch of the panels while it is in the cache, and each fetches its share of the next. The first
  // widens narrower codes as it goes, and leaves them in 16 bits for the others.
  template <class Pairs>
  static void run_as(const BandPlan& band, const Task& task, Scratch& scratch) {
    const Matrix& matrix = band.matrix();
    const int inputs = padded(matrix.inputs), tiles = task.end_tile - task.first_tile;
    const int stretches = tiles == 1 ? 1 : ceil_div(inputs, kStretchInputs);
    const int length = lesser(inputs, ceil_div(inputs, stretches * matrix.group) * matrix.group);
    const Prefetching prefetching = band.prefetching(task, Int16Panel<Pairs>::bytes_of(length), length / kRunInputs);
    const bool unpacks = !std::is_same_v<Pairs, Int16Pairs> && tiles > 1;
    const int unpacked_floats = unpacks ? length / 2 * kLanes : 0;
    char* memory = scratch.take<char>(tiles * sizeof(Totals) + task.streams * unpacked_floats * sizeof(float));
    auto* const all_totals = reinterpret_cast<Totals*>(memory);
    for (int begin = 0; begin < inputs; begin += length) {
      Stretch stretch{begin, lesser(inputs, begin + length), 0, {}, {}, {}};
      for (int i = 0; i < task.streams; ++i) {
        const Int16Panel<Pairs> panel(matrix, task.panels[i]);
        stretch.unpacked[i] = reinterpret_cast<float*>(all_totals + tiles) + i * unpacked_floats;
        stretch.runs[i] = panel.run(begin), stretch.scales[i] = panel.scales(0);
        stretch.offset = int(panel.run(begin) - panel.scales(0)) * int(sizeof(float));
      }
      for (int tile = task.first_tile; tile < task.end_tile; ++tile) {
        Totals& totals = all_totals[tile - task.first_tile];
        if (stretch.end == inputs) band.prefetch_output(task, tile);
        with_height(band.height(tile), [&](auto height) {
          auto add = add_tile<Pairs, height()>;
          if constexpr (2 * height() >= kTileRows &&
                        !std::is_same_v<Pairs, Int16Pairs>) {  // as in any task of several tiles
            if (unpacks)
              add = tile == task.first_tile ? add_tile<Pairs, height(), true> : add_tile<Int16Pairs, height()>;
          }
          for (int stream = 0; stream < task.streams; stream += tile_width(height())) {
            add(band, task, prefetching, stream, tile, stretch, totals);
          }
        });
        for (int i = 0; i < task.streams && unpacks; ++i) stretch.runs[i] = stretch.unpacked[i];
        if (stretch.end == inputs) band.finish(task, tile, totals);
      }
    }
  }

  // Not inlined: the loop needs every register. The sums in float32 stay in memory, which each group touches once.
  template <class Pairs, int Height, bool Unpacks = false>
  __attribute__((noinline, flatten)) static void add_tile(const BandPlan& band, const Task& task,
                                                          Prefetching prefetching, int stream, int tile,
                                                          const Stretch& stretch, Totals& totals) {
    constexpr int kWidth = tile_width(Height);
    const Matrix matrix = band.matrix();
    auto ahead = band.ahead<kWidth>(task, prefetching, stream, tile, stretch.offset);
    const float* const x = band.tile_inputs<float>(tile);
    const float* weights[kWidth];
    float* unpacked[kWidth];
    RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) {
      weights[i] = stretch.runs[stream + i], unpacked[i] = stretch.unpacked[stream + i];
    }
    const int end = stretch.end;
    for (int begin = stretch.begin, group = begin / matrix.group; begin < end; begin += matrix.group, ++group) {
      const int depth = lesser(matrix.group, end - begin) / 2;
      Vec dots[Height][kWidth] = {};
      accumulate<Pairs, Strides{kUnroll, 1, kUnroll * Height}, true, Unpacks>(dots, x + begin / 2 * Height, weights,
                                                                              depth & -kUnroll, ahead, unpacked);
      const float* x_scales = x + (pairs_of(matrix) + group) * Height;
      RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) {
        ahead.from[i] += depth / kUnroll * ahead.step;
        if constexpr (Unpacks) unpacked[i] += depth * kLanes;
        weights[i] += depth / kUnroll * Pairs::kRunVectors * kLanes;
        const Vec scales = load(stretch.scales[stream + i] + group * kLanes);
        RELIGHT_UNROLL for (int row = 0; row < Height; ++row) {
          float* sum = totals.of[stream + i] + row * kLanes;
          const Vec dot = Int16Pairs::to_floats(dots[row][i]);
          store(sum, multiply_add(dot, scales * splat(x_scales[row]), group ? load(sum) : Vec{}));
        }
      }
    }
  }
};

}  // namespace relight::RELIGHT_ISA
