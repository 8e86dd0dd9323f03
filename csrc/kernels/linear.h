// Matrix products over packed weights, and the packing.
#pragma once

#include "tile.h"

namespace relight::RELIGHT_ISA {

template <class Format>
typename Format::Stored* panel_of(const Matrix& matrix, int panel) {
  return static_cast<typename Format::Stored*>(matrix.data) + std::size_t(panel) * matrix.inputs * kLanes;
}

inline void pack(ThreadPool& pool, const Matrix& matrix, int first_row, const void* source, int rows) {
  with_format(matrix.dtype, [&]<class Format>(Format) {
    using Stored = typename Format::Stored;
    const int first_panel = first_row / kLanes, inputs = matrix.inputs;
    pool.for_each(ceil_div(first_row + rows, kLanes) - first_panel, [&](int task, Scratch&) {
      const int panel = first_panel + task;
      const int begin = greater(panel * kLanes, first_row), end = lesser((panel + 1) * kLanes, first_row + rows);
      constexpr int kRun = 256;  // inputs at a time, so that the scattered writes stay in the first-level cache
      for (int start = 0; start < inputs; start += kRun) {
        const int run = lesser(kRun, inputs - start);
        for (int row = begin; row < end; ++row) {
          // A file need not align its tensors, so they are read as bytes.
          const char* from =
              static_cast<const char*>(source) + (std::size_t(row - first_row) * inputs + start) * sizeof(Stored);
          Stored* to = panel_of<Format>(matrix, panel) + start * kLanes + Format::slot(row % kLanes);
          RELIGHT_UNROLL for (int k = 0; k < run; ++k) to[k * kLanes] = read<Stored>(from + k * sizeof(Stored));
        }
      }
    });
  });
}

// Reads rows back out of the panels, so that a tied output matrix is stored only once.
inline void embed(ThreadPool& pool, const Step& step, const Matrix& table, Rows out) {
  with_format(table.dtype, [&]<class Format>(Format) {
    pool.for_each(step.tokens, [&](int token, Scratch&) {
      const int id = step.token_ids[token];
      const auto* from = panel_of<Format>(table, id / kLanes) + Format::slot(id % kLanes);
      for (int start = 0; start < table.inputs; start += kLanes) {
        typename Format::Stored gathered[kLanes] = {};
        for (int lane = 0; lane < lesser(kLanes, table.inputs - start); ++lane) {
          gathered[Format::slot(lane)] = from[(start + lane) * kLanes];
        }
        store(out.row(token) + start, Format::widen(gathered));
      }
    });
  });
}

template <class Format>
class Product {
 public:
  Product(Rows x, const Matrix& matrix, const float* bias, bool gated, Rows out)
      : x_(x), matrix_(matrix), bias_(bias), gated_(gated), out_(out) {}

  // One token is bound by memory, and several streams of it arrive faster than one. So a task takes a panel from each
  // quarter of the matrix, and the next task carries on where those four end.
  void one_token(ThreadPool& pool) const {
    const int half = ceil_div(matrix_.panels, 2), quarter = ceil_div(half, 2);
    pool.for_each(quarter, [&](int task, Scratch&) {
      const int panels[kStreams] = {task, quarter + task, half + task, half + quarter + task};
      const int ends[kStreams] = {half, half, matrix_.panels, matrix_.panels};
      const Stored* streams[kStreams];
      for (int i = 0; i < kStreams; ++i) streams[i] = panel_of<Format>(matrix_, panels[i] < ends[i] ? panels[i] : task);
      Vec sums[kStreams];
      stream_panels(streams, sums);
      for (int i = 0; i < kStreams; ++i) {
        if (panels[i] < ends[i]) finish(0, panels[i], sums[i]);
      }
    });
  }

  void many_tokens(ThreadPool& pool, int tokens) const {
    const int inputs = matrix_.inputs, tiles = ceil_div(tokens, kTileRows);
    const auto tile_start = [&](int tile) { return int(std::int64_t(tile) * tokens / tiles); };
    float* interleaved = pool.shared_scratch().take<float>(std::size_t(tokens) * inputs);
    const auto tile_inputs = [&](int tile) { return interleaved + std::size_t(tile_start(tile)) * inputs; };
    pool.for_each(tiles, [&](int tile, Scratch&) {
      with_height(tile_start(tile + 1) - tile_start(tile),
                  [&](auto height) { interleave<height()>(tile_start(tile), tile_inputs(tile)); });
    });

    const int groups =
        ceil_div(tiles, greater(kMinGroupTiles, kGroupBytes / (kTileRows * inputs * int(sizeof(float)))));
    const int columns = gated_ ? matrix_.panels / 2 : matrix_.panels;
    pool.for_each(groups * columns, [&](int task, Scratch&) {
      const int group = task / columns, first_tile = group * tiles / groups, end_tile = (group + 1) * tiles / groups;
      for (int panel = task % columns; panel < matrix_.panels; panel += columns) {
        const char* next = reinterpret_cast<const char*>(panel_of<Format>(matrix_, panel + 1));
        for (int tile = first_tile; tile < end_tile; ++tile) {
          const int first = tile_start(tile), turn = tile - first_tile;
          with_height(tile_start(tile + 1) - first, [&](auto height) {
            // The first two tiles each prefetch half of the next panel, so memory and arithmetic overlap.
            if (end_tile - first_tile == 1) {
              multiply_tile<height(), kVectorBytes>(first, tile_inputs(tile), panel, next);
            } else if (turn < 2) {
              const char* ahead = next + turn * inputs * (kVectorBytes / 2);
              multiply_tile<height(), kVectorBytes / 2>(first, tile_inputs(tile), panel, ahead);
            } else {
              multiply_tile<height(), 0>(first, tile_inputs(tile), panel, nullptr);
            }
          });
        }
      }
    });
  }

 private:
  using Stored = typename Format::Stored;
  static constexpr int kVectorBytes = kLanes * sizeof(Stored);
  static constexpr int kStreams = 4;
  static constexpr int kStreamAheadBytes = 1024;
  // A group of token tiles stays in the second-level cache while the weights pass by, unless that would make it too
  // small to pay for reading them again.
  static constexpr int kGroupBytes = 320 * 1024, kMinGroupTiles = 8;

  void stream_panels(const Stored* const (&streams)[kStreams], Vec (&out)[kStreams]) const {
    Vec sums[kStreams] = {};
    const float* x = x_.data;
    for (int k = 0; k < matrix_.inputs; ++k) {
      const Vec input = splat(x[k]);
      RELIGHT_UNROLL for (int i = 0; i < kStreams; ++i) {
        const Stored* weights = streams[i] + std::size_t(k) * kLanes;
        __builtin_prefetch(reinterpret_cast<const char*>(weights) + kStreamAheadBytes);
        sums[i] = multiply_add(input, Format::widen(weights), sums[i]);
      }
    }
    RELIGHT_UNROLL for (int i = 0; i < kStreams; ++i) out[i] = sums[i];
  }

  // Lays a tile's inputs out as [input][token], the order in which they are used.
  template <int Height>
  void interleave(int first_token, float* __restrict to) const {
    const float* from = x_.row(first_token);
    const std::size_t inputs = matrix_.inputs, stride = padded(x_.width);
    for (std::size_t k = 0; k < inputs; ++k) {
      RELIGHT_UNROLL for (int row = 0; row < Height; ++row) to[k * Height + row] = from[row * stride + k];
    }
  }

  // Not inlined: the loop needs every register.
  template <int Height, int AheadBytes>
  __attribute__((noinline)) void multiply_tile(int first_token, const float* x, int panel, const void* ahead) const {
    Vec sums[Height] = {};
    accumulate<Format, 1, Height, AheadBytes>(sums, x, panel_of<Format>(matrix_, panel), matrix_.inputs, ahead);
    RELIGHT_UNROLL for (int row = 0; row < Height; ++row) finish(first_token + row, panel, sums[row]);
  }

  // A gate panel parks its sums in the output, where the matching up panel of the same task finds them.
  RELIGHT_INLINE void finish(int token, int panel, Vec sum) const {
    if (bias_) sum = sum + load(bias_ + panel * kLanes);
    if (gated_ && panel >= matrix_.panels / 2) {
      panel -= matrix_.panels / 2;
      const Vec gate = load(out_.row(token) + panel * kLanes);
      sum = gate / (splat(1) + exp(splat(0) - gate)) * sum;
    }
    store(out_.row(token) + panel * kLanes, sum);
  }

  Rows x_;
  Matrix matrix_;
  const float* bias_;
  bool gated_;
  Rows out_;
};

inline void linear(ThreadPool& pool, const Step& step, Rows x, const Matrix& matrix, const float* bias, bool gated,
                   Rows out) {
  with_format(matrix.dtype, [&]<class Format>(Format) {
    const Product<Format> product(x, matrix, bias, gated, out);
    const int tokens = x.count(step);
    if (tokens == 1) product.one_token(pool);
    if (tokens > 1) product.many_tokens(pool, tokens);
  });
}

}  // namespace relight::RELIGHT_ISA
