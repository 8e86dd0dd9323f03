// What the kernels take, and the table of them that each instruction set provides.
//
// Every kernel computes a token's result with the same operations in the same order, whatever else is in the step
// and whichever thread runs it. Tiles may vary over tokens and outputs, never over the order of a sum.
#pragma once

#include <cstddef>
#include <cstdint>

#include "thread_pool.h"

namespace relight {

// The width of a weight panel, of a tile of cached positions, and of the kernels' vector type.
constexpr int kLanes = 16;

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int padded(int width) { return ceil_div(width, kLanes) * kLanes; }

// How values are stored. The integers are codes, unsigned up to 8 bits. They and float8 (e4m3) come with scales.
enum class Dtype { kFloat32, kFloat16, kBfloat16, kFloat8, kInt4, kInt5, kInt6, kInt8, kInt12, kInt16 };
// What an integer code stands for: (code - half its range) * scale, (code - zero) * scale, or code * scale + minimum.
enum class Shift { kMidpoint, kZeros, kMinimums };
// How a product treats its inputs: as they are, or rounded to 8 bits, perhaps after kernels/mixing.h. The weights have
// then been mixed too. Weights of 12 and 16 bits always take kInt16, which rounds the inputs to 16 bits.
// kInt16Inputs is kIntegers with 16 bits for the inputs, and is only for weights of kInt8. So is kMixedInt16, which is
// kInt16 after mixing.
enum class Arithmetic { kFloats, kIntegers, kMixedIntegers, kInt16, kInt16Inputs, kMixedInt16 };
constexpr bool is_mixed(Arithmetic how) { return how == Arithmetic::kMixedIntegers || how == Arithmetic::kMixedInt16; }
constexpr bool is_in_pairs(Arithmetic how) { return how == Arithmetic::kInt16 || how == Arithmetic::kMixedInt16; }
// kClampedSwiglu is gpt-oss's, and is always gated.
enum class Activation { kNone, kSilu, kGeluTanh, kSigmoid, kTanh, kClampedSwiglu, kSquaredRelu, kGelu, kRelu };
// What picks a token's row of an embedding table.
enum class Lookup { kToken, kPosition, kType };
// PoolingMode in backends/ops.py says what these mean.
enum class Pooling { kFirst, kLast, kMax, kMean, kMeanSqrtLength, kWeightedMean };

// One step's batch. A sequence's tokens are adjacent, and their positions consecutive. backends/step.py says what the
// slots and the block tables of each kind of cache group hold.
struct Step {
  int tokens, sequences, logit_count;
  const std::int32_t* token_ids;     // [tokens]
  const std::int32_t* positions;     // [tokens]
  const std::int32_t* slots;         // [groups][tokens]
  const std::int32_t* adapters;      // [tokens] the slot of a token's LoRA adapter, or -1
  const std::int32_t* token_starts;  // [sequences + 1]
  const std::int32_t* table_starts;  // [groups][sequences] into block_tables
  const std::int32_t* block_tables;
  const std::int32_t* logit_rows;  // [logit_count]
  // Only for a model that pools.
  const std::int32_t* token_types = nullptr;  // [tokens]
  const std::int32_t* pool_starts = nullptr;  // [logit_count]
  // Null unless the step has to do with images.
  const std::int32_t* coordinates = nullptr;  // [3][tokens]
  const std::int32_t* horizons = nullptr;     // [tokens]

  const std::int32_t* slots_of(int group) const { return slots + group * tokens; }
  const std::int32_t* table_of(int group, int sequence) const {
    return block_tables + table_starts[group * sequences + sequence];
  }
};

// Float32 activations. Rows are padded to whole vectors; the padding may hold anything.
struct Rows {
  float* data;
  int width;
  bool logit_rows_only;
  int copies = 1;  // rows for each token: it has one for each of its experts

  float* row(int index) const { return data + std::size_t(index) * padded(width); }
  int count(const Step& step) const { return (logit_rows_only ? step.logit_count : step.tokens) * copies; }
};

// What 4-bit codes stand for, where the levels are not evenly spaced. Integer products need whole numbers within 127.
struct LookupTable {
  static constexpr int kLevels = 16, kSmall = 16;

  explicit LookupTable(const float* given) {
    for (int i = 0; i < kLevels; ++i) small &= given[i] >= -kSmall && given[i] <= kSmall;
    for (int i = 0; i < kLevels; ++i) {
      levels[i] = given[i];
      bytes[i] = std::uint8_t(int(given[i]) + (small ? kSmall : 128));
    }
  }

  float levels[kLevels];
  std::uint8_t bytes[kLevels];  // the levels as codes of 5 bits if they are small, and otherwise of 8
  bool small = true;
};

// Weights in panels of 16 outputs. A gated matrix has all its gate panels, and then as many up panels.
//
// A panel of floats is [input][16 outputs]. A quantized panel starts with [group][16 scales, and perhaps 16 shifts],
// and then has its codes in units of 16 inputs, which kernels/panels.h describes, or kernels/int16.h if it
// `is_in_pairs`.
struct Matrix {
  void* data;
  Dtype dtype;
  int panels, inputs;
  int group;  // inputs that share a scale: a multiple of 16, or 0 for floats
  Dtype scales;
  Shift shift;
  Arithmetic arithmetic;
  std::size_t panel_bytes;
  const std::int32_t* order;           // null, or the input that each stored column stands for
  const LookupTable* table = nullptr;  // for kInt4, in place of a shift

  char* panel(int index) const { return static_cast<char*>(data) + index * panel_bytes; }
};

// Some rows of a tensor, on their way into a matrix. A file need not align them.
struct Slab {
  const void* values;  // [rows][inputs]; a code takes a byte
  Dtype dtype;
  int rows;
  const float *scales, *shifts;  // [rows][groups], or null
};

// Rows sorted by their expert or their adapter.
struct Grouping {
  std::int32_t* starts;  // [groups + 1] into rows
  std::int32_t* rows;
  int groups;
};

// One matrix of a product: the rows that it applies to, and the columns that it reads and writes.
struct Band {
  Matrix matrix;
  int group;
  int x_column, out_column, outputs;
  float scale;                  // for a product that adds
  const float* bias = nullptr;  // null, or laid out like the product's columns before the activation
};

struct Product {
  const Band* bands;
  int band_count;
  Grouping grouping;  // with no groups, each band applies to all rows
  Activation activation;
  bool gated;
  bool adds;  // to what the output holds
};

// An RMS norm, or with a bias a layer norm.
struct Norm {
  const float *weight, *bias;
  float eps;
};

// Evenly spaced heads in each row, and what is still to be done to each of them: a norm, and then a rotation.
struct Heads {
  Rows rows;
  int first_column, count, dim, stride;
  Norm norm;    // left out if its weight is null
  Rows angles;  // they may cover only the first dimensions of a head, or none
  bool adjacent_pairs = false;
};

// Attention in both directions. A query sees the keys up to `radius` positions away, or all if that is 0.
struct EncoderAttention {
  Heads queries, keys, values;
  float scale;
  int radius;
  // Null, or [head][2 * longest + 16]. A score gets the entry at longest + the query's position - the key's.
  const float* biases = nullptr;
  int longest = 0;  // no sequence has more tokens
};

constexpr int kMostTaps = 8;

// The weights of a convolution are float32 panels with one input for each tap, the oldest first.
struct Filter {
  const float *weights, *bias;
  int taps;
};

// What a recurrence reads. Head h uses the queries and keys of head (first_head + h) / group, counted round.
struct Recurrence {
  Rows queries, keys, values;
  Rows strengths, pauses;             // a number for each head
  const float *rates, *pause_biases;  // likewise
  int key_dim, value_dim, first_head, group;
  bool rates_are_logs;
  const float* skips = nullptr;  // null for the delta rule. For Mamba 2, how much of its value each head passes on
};

// How tokens choose their experts. TopK in backends/ops.py says what these mean.
struct Router {
  bool sigmoid, normalize;
  int groups, chosen_groups;
  float scale;
  const float *biases, *scales;  // null, or one for each expert
  int first;                     // of this rank's experts
};

// One layer's part of the blocks that hold sequences' state.
struct StateLayer {
  float* data;
  std::size_t block_stride;  // in floats
  int group;

  float* block(int index) const { return data + index * block_stride; }
};

// One layer's part of the KV pool. In a block, each KV head has block_size / 16 tiles of 16 positions: keys as
// [dimension][16 positions], then values as [dimension / 16][position][16 dimensions]. kernels/kv_cache.h says more
// about float8 and int16.
struct KvLayer {
  void* data;
  Dtype dtype;
  std::size_t block_stride;  // in elements
  int block_size, kv_heads, head_dim;
  int group;
};

// One layer's part of a latent cache. A position's row has the latent, the rotated key and the indexer's key, each
// padded to whole vectors.
struct LatentLayer {
  void* data;
  Dtype dtype;
  std::size_t block_stride;  // in elements
  int block_size, rank, rotary_dim, index_dim;
  int group;

  std::size_t offset(int block, int position) const {
    return block * block_stride + position * (padded(rank) + padded(rotary_dim) + padded(index_dim));
  }
};

// A token sees `size` positions, counting its own, or all if that is 0. If `chunked`, it sees back to a multiple of it.
struct Window {
  int size;
  bool chunked = false;
  bool both_ways = false;  // a token sees as far as its horizon, which may lie after it
};

struct Sampling {
  int row;
  float temperature;  // 0 is greedy
  int top_k;          // 0 keeps all
  double top_p;
  float min_p;
  std::uint64_t noise_key;
  double repetition_penalty, frequency_penalty, presence_penalty;
  // Distinct tokens seen in the prompt or the output, and how often each is in the output.
  const std::int32_t *seen_ids, *output_counts;
  int seen;
  const std::int32_t* biased_ids;
  const float* biases;  // minus infinity rules a token out
  int biased;
  const std::uint8_t* allowed;  // a bit for each token; tokens beyond its end are ruled out
  int allowed_bytes;            // 0 allows all
};

struct Scoring {
  int row, token_id, top;
  float* logprobs;        // [1 + top]: the token's own, then the most likely tokens'
  std::int32_t* top_ids;  // [top]
  std::int32_t* rank;     // from 1; 0 if the logits are not finite
};

// No block before the window is read.
// `sinks` is null, or for each head the score of one more position, whose value is zero.
using Attention = void (*)(ThreadPool&, const Step&, Rows queries, const KvLayer&, float scale, Window,
                           const float* sinks, Rows out);

// All that an extension of an instruction set, such as VNNI, makes faster.
struct Products {
  // Where out has more copies than x, a token's copies all read its one row.
  void (*multiply)(ThreadPool&, const Step&, Rows x, const Product&, Rows out);
  Attention int16_attention;
  // Measures the machine, and returns the operations that it has done.
  double (*compute)(ThreadPool&, Arithmetic);
};

struct Kernels {
  Products products;
  // Copies a slab into the matrix, from its output first_row on. Floats are quantized if the matrix is.
  void (*pack)(ThreadPool&, const Matrix&, int first_row, const Slab&);
  // The table has the rows for `count` ids from `first` on. Any other id gives zeros.
  void (*embed)(ThreadPool&, const Step&, const Matrix& table, Lookup by, int first, int count, Rows out);
  // Likewise, from the band whose group is the token's adapter. A token that has none is left alone.
  void (*embed_by_adapter)(ThreadPool&, const Step&, const Band* tables, int table_count, Lookup by, int first,
                           int count, Rows out);
  // sum = x + residual, out = norm(sum). Without a residual (null data), sum is not written.
  void (*norm)(ThreadPool&, const Step&, Rows x, Rows residual, Norm, Rows out, Rows sum);
  // `factors` is null, or has a further one for each column.
  void (*scale)(ThreadPool&, const Step&, Rows x, float factor, const float* factors, Rows out);
  void (*clamp)(ThreadPool&, const Step&, Rows x, float low, float high, Rows out);
  void (*add)(ThreadPool&, const Step&, Rows a, Rows b, Rows out);
  void (*join)(ThreadPool&, const Step&, Rows a, Rows b, Rows out);
  // out = a * activation(b). A row of b may be one number for all of a's.
  void (*multiply_elements)(ThreadPool&, const Step&, Rows a, Rows b, Activation, Rows out);
  // For a product that couldn't apply it itself. Gated, x has the gate and then, from a whole vector on, the up half.
  void (*activate)(ThreadPool&, const Step&, Rows x, Activation, bool gated, Rows out);
  // Chooses shares.width experts for each token, and groups the copies of the tokens by them. The groups are the
  // experts from `first` on. Any other is another rank's, and gets a share of zero.
  void (*route)(ThreadPool&, const Step&, Rows logits, Router, Rows shares, Grouping);
  // Sums each token's copies, weighted by its shares. A copy whose share is zero may hold anything.
  void (*mix)(ThreadPool&, const Step&, Rows x, Rows shares, Rows out);
  void (*group_by_adapter)(ThreadPool&, const Step&, bool logit_rows_only, Grouping);
  // Groups the copies that `route` has grouped again, by adapter * experts + expert.
  void (*split_by_adapter)(ThreadPool&, const Step&, Rows shares, Grouping experts, Grouping);
  void (*select_logit_rows)(ThreadPool&, const Step&, Rows x, Rows out);
  void (*rotary_angles)(ThreadPool&, const Step&, const float* frequencies, const std::int32_t* axes, float magnitude,
                        float growth, int period, int lead, Rows out);
  void (*prepare_heads)(ThreadPool&, const Step&, const Heads&, Rows out);
  // The keys are prepared on their way into the cache. The values must need no preparing.
  void (*write_kv)(ThreadPool&, const Step&, const Heads& keys, const Heads& values, const KvLayer&);
  void (*convolve)(ThreadPool&, const Step&, Rows x, Filter, Activation, const StateLayer&, Rows out);
  void (*recur)(ThreadPool&, const Step&, const Recurrence&, const StateLayer&, Rows out);
  Attention float_attention;
  void (*encoder_attention)(ThreadPool&, const Step&, const EncoderAttention&, Rows out);
  void (*pool_rows)(ThreadPool&, const Step&, Rows x, Pooling, Rows out);
  void (*write_latent)(ThreadPool&, const Step&, Rows latent, Rows rotated, Rows index_keys, const LatentLayer&);
  // Gives each token the bits of up to out.width positions, as 32-bit integers in rising order.
  void (*select_positions)(ThreadPool&, const Step&, Rows queries, Rows weights, const LatentLayer&, Rows out);
  // Without `selected` (null data), a token sees all positions up to its own.
  void (*latent_attention)(ThreadPool&, const Step&, Rows queries, Rows rotated, const LatentLayer&, float scale,
                           Rows selected, Rows out);
  // Gives -1 for a row whose logits are not finite.
  void (*sample)(ThreadPool&, Rows logits, const Sampling*, int count, std::int32_t* token_ids);
  void (*score)(ThreadPool&, Rows logits, const Scoring*, int count);
  // Measures the machine, and returns the bytes that it has read.
  double (*read_memory)(ThreadPool&, const char* memory, std::size_t bytes);

  Attention attention_over(const KvLayer& cache) const {
    return cache.dtype == Dtype::kInt16 ? products.int16_attention : float_attention;
  }
};

// Each build defines only some of these.
#define RELIGHT_DECLARE_KERNELS(name)             \
  namespace name {                                \
  extern const Kernels kKernels;                  \
  extern const Products kProducts, kUnitProducts; \
  }
RELIGHT_DECLARE_KERNELS(portable)
RELIGHT_DECLARE_KERNELS(avx2)
RELIGHT_DECLARE_KERNELS(avx_vnni)
RELIGHT_DECLARE_KERNELS(avx512)
RELIGHT_DECLARE_KERNELS(avx512_vnni)
RELIGHT_DECLARE_KERNELS(neon)
RELIGHT_DECLARE_KERNELS(wide)

}  // namespace relight
