// Matrix products over packed weights: plain ones, each expert's over its tokens, and each adapter's over its own.
//
// Each output is the sum over its inputs from first to last, of the input times the weight as a float32.
#pragma once

#include "panels.h"
#include "rowwise.h"

namespace relight::RELIGHT_ISA {

// One band's product over the rows that it applies to.
class BandProduct {
 public:
  BandProduct() = default;
  // `rows` lists them, or is null for the first `count`.
  BandProduct(const Product& product, const Band& band, const std::int32_t* rows, int count, Rows x, Rows out)
      : product_(&product),
        band_(&band),
        matrix_(&band.matrix),
        rows_(rows),
        count_(count),
        x_(x),
        out_(out),
        tiles_(ceil_div(count, kTileRows)),
        columns_(product.gated ? matrix_->panels / 2 : matrix_->panels) {
    const int tile_bytes = kTileRows * matrix_->inputs * int(sizeof(float));
    passes_ = ceil_div(tiles_, greater(matrix_->group ? kMinDecodedPassTiles : kMinPassTiles, kPassBytes / tile_bytes));
  }

  int first_tile = 0, first_task = 0;  // among those of all bands

  // One row in its own order can be read where it is.
  int tiles_to_interleave() const { return count_ == 1 && !matrix_->order ? 0 : tiles_; }
  std::size_t interleaved_floats() const { return tiles_to_interleave() ? std::size_t(count_) * matrix_->inputs : 0; }
  void interleave_into(float* memory) { inputs_ = tiles_to_interleave() ? memory : input_row(0); }
  int tasks() const { return count_ == 1 && !matrix_->group ? quarter() : passes_ * columns_; }

  // Lays a tile's inputs out as [input][row], the order in which they are used.
  void interleave(int tile) const {
    const int first = tile_start(tile), inputs = matrix_->inputs;
    with_height(tile_start(tile + 1) - first, [&](auto height) {
      constexpr int kHeight = height();
      float* __restrict to = tile_inputs(tile);
      const float* from[kHeight];
      for (int row = 0; row < kHeight; ++row) from[row] = input_row(first + row);
      const auto copy = [&](std::size_t k, std::size_t source) {
        RELIGHT_UNROLL for (int row = 0; row < kHeight; ++row) to[k * kHeight + row] = from[row][source];
      };
      if (const std::int32_t* order = matrix_->order) {
        for (int k = 0; k < inputs; ++k) copy(k, order[k]);
      } else {
        for (int k = 0; k < inputs; ++k) copy(k, k);
      }
    });
  }

  void run(int task, Scratch& scratch) const {
    if (count_ == 1 && !matrix_->group) return one_row(task);
    const int pass = task / columns_, first = pass * tiles_ / passes_, end = (pass + 1) * tiles_ / passes_;
    for (int panel = task % columns_; panel < matrix_->panels; panel += columns_) {
      if (count_ == 1) {
        finish(panel, decoded_dot(*matrix_, panel, inputs_));
      } else if (matrix_->group) {
        decoded_tiles(panel, first, end, scratch);
      } else {
        with_format(matrix_->dtype, [&]<class Format>(Format) { float_tiles<Format>(panel, first, end); });
      }
    }
  }

 private:
  static constexpr int kStreams = 4;
  static constexpr int kStreamAheadBytes = 1024;
  // The tiles of a pass stay in the second-level cache while the weights go by, unless that would make the pass too
  // small to pay for reading, or decoding, the weights again.
  static constexpr int kPassBytes = 320 * 1024, kMinPassTiles = 8, kMinDecodedPassTiles = 16;
  // Inputs of a quantized panel that are decoded at a time. They stay in the first-level cache.
  static constexpr int kDecodedInputs = 256;

  int out_row(int index) const { return rows_ ? rows_[index] : index; }
  float* input_row(int index) const { return x_.row(out_row(index) / (out_.copies / x_.copies)) + band_->x_column; }
  int tile_start(int tile) const { return int(std::int64_t(tile) * count_ / tiles_); }
  float* tile_inputs(int tile) const { return inputs_ + std::size_t(tile_start(tile)) * matrix_->inputs; }
  int half() const { return ceil_div(matrix_->panels, 2); }
  int quarter() const { return ceil_div(half(), 2); }

  // One row of floats is bound by memory, and several streams of it arrive faster than one. So a task takes a panel
  // from each quarter of the matrix, and the next task carries on where those four end.
  void one_row(int task) const {
    const int wanted[kStreams] = {task, quarter() + task, half() + task, half() + quarter() + task};
    const int ends[kStreams] = {half(), half(), matrix_->panels, matrix_->panels};
    int panels[kStreams];
    for (int i = 0; i < kStreams; ++i) panels[i] = wanted[i] < ends[i] ? wanted[i] : task;
    Vec sums[kStreams];
    with_format(matrix_->dtype, [&]<class Format>(Format) { stream<Format>(panels, sums); });
    for (int i = 0; i < kStreams; ++i) {
      if (wanted[i] < ends[i]) finish(panels[i], sums[i]);
    }
  }

  template <class Format>
  __attribute__((noinline)) void stream(const int (&panels)[kStreams], Vec (&totals)[kStreams]) const {
    const typename Format::Stored* streams[kStreams];
    for (int i = 0; i < kStreams; ++i) streams[i] = floats_of<Format>(panels[i]);
    Vec sums[kStreams] = {};
    for (int k = 0; k < matrix_->inputs; ++k) {
      const Vec input = splat(inputs_[k]);
      RELIGHT_UNROLL for (int i = 0; i < kStreams; ++i) {
        const auto* weights = streams[i] + std::size_t(k) * kLanes;
        __builtin_prefetch(reinterpret_cast<const char*>(weights) + kStreamAheadBytes);
        sums[i] = multiply_add(input, Format::widen(weights), sums[i]);
      }
    }
    RELIGHT_UNROLL for (int i = 0; i < kStreams; ++i) totals[i] = sums[i];
  }

  template <class Format>
  const typename Format::Stored* floats_of(int panel) const {
    return reinterpret_cast<const typename Format::Stored*>(matrix_->panel(panel));
  }

  template <class Format>
  void float_tiles(int panel, int first, int end) const {
    constexpr int kVectorBytes = kLanes * sizeof(typename Format::Stored);
    const char* next = matrix_->panel(panel + 1);
    for (int tile = first; tile < end; ++tile) {
      const int row = tile_start(tile), turn = tile - first;
      with_height(tile_start(tile + 1) - row, [&](auto height) {
        // The first two tiles each prefetch half of the next panel, so memory and arithmetic overlap.
        if (end - first == 1) {
          float_tile<Format, height(), kVectorBytes>(row, panel, next);
        } else if (turn < 2) {
          float_tile<Format, height(), kVectorBytes / 2>(row, panel, next + turn * matrix_->panel_bytes / 2);
        } else {
          float_tile<Format, height(), 0>(row, panel, nullptr);
        }
      });
    }
  }

  // Not inlined: the loop needs every register.
  template <class Format, int Height, int AheadBytes>
  __attribute__((noinline)) void float_tile(int first_row, int panel, const void* ahead) const {
    const int inputs = matrix_->inputs;
    Vec sums[Height] = {};
    accumulate<Format, 1, Height, AheadBytes>(sums, inputs_ + std::size_t(first_row) * inputs, floats_of<Format>(panel),
                                              inputs, ahead);
    float totals[Height * kLanes];
    RELIGHT_UNROLL for (int row = 0; row < Height; ++row) store(totals + row * kLanes, sums[row]);
    finish_rows(first_row, Height, panel, totals);
  }

  void decoded_tiles(int panel, int first, int end, Scratch& scratch) const {
    const int first_row = tile_start(first), rows = tile_start(end) - first_row;
    float* weights = scratch.take<float>((kDecodedInputs + rows) * kLanes);
    float* totals = weights + kDecodedInputs * kLanes;
    std::memset(totals, 0, sizeof(float) * rows * kLanes);
    for (int begin = 0; begin < matrix_->inputs; begin += kDecodedInputs) {
      const int depth = lesser(kDecodedInputs, matrix_->inputs - begin);
      decode(*matrix_, panel, begin, begin + depth, weights);
      for (int tile = first, row = first_row, next; tile < end; ++tile, row = next) {
        next = tile_start(tile + 1);
        with_height(next - row, [&](auto height) {
          const float* x = inputs_ + std::size_t(row) * matrix_->inputs + begin * height();
          add_tile<height()>(x, weights, depth, totals + (row - first_row) * kLanes);
        });
      }
    }
    finish_rows(first_row, rows, panel, totals);
  }

  template <int Height>
  __attribute__((noinline)) static void add_tile(const float* x, const float* weights, int depth, float* totals) {
    Vec sums[Height];
    RELIGHT_UNROLL for (int row = 0; row < Height; ++row) sums[row] = load(totals + row * kLanes);
    accumulate<Float32, 1, Height, 0>(sums, x, weights, depth, nullptr);
    RELIGHT_UNROLL for (int row = 0; row < Height; ++row) store(totals + row * kLanes, sums[row]);
  }

  void finish(int panel, Vec sum) const {
    float totals[kLanes];
    store(totals, sum);
    finish_rows(0, 1, panel, totals);
  }

  // A gate panel parks its sums in the output, where the matching up panel of the same task finds them.
  __attribute__((noinline)) void finish_rows(int first_row, int rows, int panel, const float* totals) const {
    const Product product = *product_;
    const bool is_up = panel >= columns_;
    const int column = (is_up ? panel - columns_ : panel) * kLanes, count = lesser(kLanes, band_->outputs - column);
    const Vec bias = product.bias ? load_only(product.bias + band_->out_column + panel * kLanes, count) : Vec{};
    float* const origin = out_.data + band_->out_column + column;
    const std::size_t stride = padded(out_.width);
    for (int row = 0; row < rows; ++row) {
      float* to = origin + out_row(first_row + row) * stride;
      Vec sum = load(totals + row * kLanes) + bias;
      if (product.adds) sum = multiply_add(sum, splat(band_->scale), load_only(to, count));
      if (is_up) {
        sum = activated(product.activation, load(to)) * sum;
      } else if (!product.gated) {
        sum = activated(product.activation, sum);
      }
      store_first(to, count, sum);
    }
  }

  // A band may end within a vector, and what follows is then another band's, or beyond the buffer.
  static RELIGHT_INLINE Vec load_only(const float* from, int count) {
    return count == kLanes ? load(from) : widen_run<Float32>(from, count);
  }

  const Product* product_;
  const Band* band_;
  const Matrix* matrix_;
  const std::int32_t* rows_;
  int count_;
  Rows x_, out_;
  int tiles_, columns_, passes_;
  float* inputs_;
};

// The last of the bands whose `first` is at most `index`.
inline const BandProduct& band_with(const BandProduct* bands, int count, int BandProduct::* first, int index) {
  while (count > 1) {
    const int half = count / 2;
    if (bands[half].*first <= index) bands += half;
    count -= half;
  }
  return *bands;
}

// All bands share two jobs of the pool, so that many small experts keep its threads as busy as one large matrix.
inline void multiply(ThreadPool& pool, const Step& step, Rows x, const Product& product, Rows out) {
  const auto for_each_band = [&](const auto& use) {
    const Grouping& grouping = product.grouping;
    for (int i = 0; i < product.band_count; ++i) {
      const Band& band = product.bands[i];
      const std::int32_t* rows = grouping.groups ? grouping.rows + grouping.starts[band.group] : nullptr;
      const int count = rows ? grouping.starts[band.group + 1] - grouping.starts[band.group] : out.count(step);
      if (count) use(BandProduct(product, band, rows, count, x, out));
    }
  };
  std::size_t floats = 0;
  for_each_band([&](const BandProduct& band) { floats += padded_size(band.interleaved_floats()); });
  float* memory = pool.shared_scratch().take<float>(floats + product.band_count * sizeof(BandProduct) / sizeof(float));
  auto* bands = reinterpret_cast<BandProduct*>(memory + floats);
  int count = 0, tiles = 0, tasks = 0;
  for_each_band([&](BandProduct band) {
    band.interleave_into(memory);
    band.first_tile = tiles, band.first_task = tasks;
    memory += padded_size(band.interleaved_floats()), tiles += band.tiles_to_interleave(), tasks += band.tasks();
    bands[count++] = band;
  });
  pool.for_each(tiles, [&](int tile, Scratch&) {
    const BandProduct& band = band_with(bands, count, &BandProduct::first_tile, tile);
    band.interleave(tile - band.first_tile);
  });
  pool.for_each(tasks, [&](int task, Scratch& scratch) {
    const BandProduct& band = band_with(bands, count, &BandProduct::first_task, task);
    band.run(task - band.first_task, scratch);
  });
}

}  // namespace relight::RELIGHT_ISA
