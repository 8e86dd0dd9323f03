// Products in float32. Each output is the sum over its inputs from first to last, of the input times the weight.
#pragma once

#include "band.h"
#include "panels.h"

namespace relight::RELIGHT_ISA {

class FloatProduct {
 public:
  static void cut(BandPlan& band) {
    const Matrix& matrix = band.matrix();
    band.cut(kTileRows, matrix.inputs * sizeof(float), matrix.group ? kLeastDecodedPassRows : kLeastPassRows);
  }

  // Lays a tile's inputs out as [input][row], the order in which they are used.
  static void prepare(const BandPlan& band, int tile) {
    const int first = band.tile_start(tile), inputs = band.matrix().inputs;
    with_height(band.height(tile), [&](auto height) {
      constexpr int kHeight = height();
      float* __restrict to = band.tile_inputs<float>(tile);
      const float* from[kHeight];
      for (int row = 0; row < kHeight; ++row) from[row] = band.input_row(first + row);
      const auto copy = [&](std::size_t k, std::size_t source) {
        RELIGHT_UNROLL for (int row = 0; row < kHeight; ++row) to[k * kHeight + row] = from[row][source];
      };
      if (const std::int32_t* order = band.matrix().order) {
        for (int k = 0; k < inputs; ++k) copy(k, order[k]);
      } else {
        for (int k = 0; k < inputs; ++k) copy(k, k);
      }
    });
  }

  static void run(const BandPlan& band, const Task& task, Scratch& scratch) {
    if (band.matrix().group) return run_decoded(band, task, scratch);
    const Prefetching prefetching = band.prefetching(task, band.matrix().inputs / kUnroll);
    Totals totals;
    for (int tile = task.first_tile; tile < task.end_tile; ++tile) {
      with_format(band.matrix().dtype, [&]<class Format>(Format) {
        with_height(band.height(tile), [&](auto height) {
          for (int stream = 0; stream < task.streams; stream += tile_width(height())) {
            stored_tile<Format, height()>(band, task, prefetching, stream, tile, totals);
          }
        });
      });
      band.finish(task, tile, totals);
    }
  }

 private:
  static constexpr int kLeastPassRows = 48, kLeastDecodedPassRows = 96;
  // Inputs of a quantized panel that are decoded at a time. They stay in the first-level cache.
  static constexpr int kDecodedInputs = 256;

  // Not inlined: the loop needs every register.
  template <class Format, int Height>
  __attribute__((noinline)) static void stored_tile(const BandPlan& band, const Task& task, Prefetching prefetching,
                                                    int stream, int tile, Totals& totals) {
    constexpr int kWidth = tile_width(Height);
    const Matrix& matrix = band.matrix();
    const typename Format::Stored* panels[kWidth];
    RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) {
      panels[i] = reinterpret_cast<const typename Format::Stored*>(matrix.panel(task.panels[stream + i]));
    }
    const auto ahead = band.ahead<kWidth>(task, prefetching, stream, tile);
    Vec sums[Height][kWidth] = {};
    accumulate<Format, 1, Height, true>(sums, band.tile_inputs<float>(tile), panels, matrix.inputs, ahead);
    RELIGHT_UNROLL for (int i = 0; i < kWidth; ++i) {
      RELIGHT_UNROLL for (int row = 0; row < Height; ++row) store(totals.of[stream + i] + row * kLanes, sums[row][i]);
    }
  }

  static void run_decoded(const BandPlan& band, const Task& task, Scratch& scratch) {
    const Matrix& matrix = band.matrix();
    const int tiles = task.end_tile - task.first_tile;
    Totals* totals = scratch.take<Totals>(tiles);
    alignas(kCacheLine) float weights[kDecodedInputs * kLanes];
    for (int stream = 0; stream < task.streams; ++stream) {
      if (!task.wanted[stream]) continue;
      if (tiles == 1 && band.height(task.first_tile) == 1) {
        store(totals->of[stream], decoded_dot(matrix, task.panels[stream], band.tile_inputs<float>(task.first_tile)));
        continue;
      }
      for (int begin = 0; begin < matrix.inputs; begin += kDecodedInputs) {
        const int depth = lesser(kDecodedInputs, matrix.inputs - begin);
        decode(matrix, task.panels[stream], begin, begin + depth, weights);
        for (int tile = task.first_tile; tile < task.end_tile; ++tile) {
          with_height(band.height(tile), [&](auto height) {
            const float* x = band.tile_inputs<float>(tile) + begin * height();
            decoded_tile<height()>(x, weights, depth, begin == 0, totals[tile - task.first_tile].of[stream]);
          });
        }
      }
    }
    for (int tile = 0; tile < tiles; ++tile) band.finish(task, task.first_tile + tile, totals[tile]);
  }

  template <int Height>
  __attribute__((noinline)) static void decoded_tile(const float* x, const float* weights, int depth, bool first,
                                                     float* totals) {
    Vec sums[Height][1];
    RELIGHT_UNROLL for (int row = 0; row < Height; ++row) sums[row][0] = first ? Vec{} : load(totals + row * kLanes);
    accumulate<Float32, 1, Height, false>(sums, x, {weights}, depth, {});
    RELIGHT_UNROLL for (int row = 0; row < Height; ++row) store(totals + row * kLanes, sums[row][0]);
  }
};

}  // namespace relight::RELIGHT_ISA
