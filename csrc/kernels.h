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

enum class Dtype { kFloat32, kFloat16, kBfloat16 };

// One step's batch. A sequence's tokens are adjacent, and their positions consecutive.
struct Step {
  int tokens, sequences, logit_count;
  const std::int32_t* token_ids;     // [tokens]
  const std::int32_t* positions;     // [tokens]
  const std::int32_t* slots;         // [tokens] block * block_size + offset, where a token's key and value go
  const std::int32_t* token_starts;  // [sequences + 1]
  const std::int32_t* table_starts;  // [sequences + 1] into block_tables
  const std::int32_t* block_tables;
  const std::int32_t* logit_rows;  // [logit_count]
};

// Float32 activations. Rows are padded to whole vectors; the padding may hold anything.
struct Rows {
  float* data;
  int width;
  bool logit_rows_only;

  float* row(int index) const { return data + std::size_t(index) * padded(width); }
  int count(const Step& step) const { return logit_rows_only ? step.logit_count : step.tokens; }
};

// Weights as [panel][input][16 outputs]. A gated matrix has all its gate panels, and then as many up panels.
struct Matrix {
  void* data;
  Dtype dtype;
  int panels, inputs;
};

// One layer's part of the KV pool. In a block, each KV head has block_size / 16 tiles of 16 positions: keys as
// [dimension][16 positions], then values as [dimension / 16][position][16 dimensions].
struct KvLayer {
  void* data;
  Dtype dtype;
  std::size_t block_stride;  // in elements
  int block_size, kv_heads, head_dim;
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

struct Kernels {
  // Copies a row-major [rows][inputs] tensor into the matrix, from its output first_row on.
  void (*pack)(ThreadPool&, const Matrix&, int first_row, const void* source, int rows);
  void (*embed)(ThreadPool&, const Step&, const Matrix& table, Rows out);
  // sum = x + residual, out = norm(sum) * weight. Without a residual (null data), sum is not written.
  void (*rms_norm)(ThreadPool&, const Step&, Rows x, Rows residual, const float* weight, float eps, Rows out, Rows sum);
  // The bias is null, or laid out like the matrix's outputs.
  void (*linear)(ThreadPool&, const Step&, Rows x, const Matrix&, const float* bias, bool gated, Rows out);
  void (*select_logit_rows)(ThreadPool&, const Step&, Rows x, Rows out);
  void (*rotary_angles)(ThreadPool&, const Step&, const float* frequencies, Rows out);
  void (*rotary_kv_write)(ThreadPool&, const Step&, Rows qkv, Rows angles, const KvLayer&, Rows queries);
  void (*attention)(ThreadPool&, const Step&, Rows queries, const KvLayer&, float scale, Rows out);
  // Gives -1 for a row whose logits are not finite.
  void (*sample)(ThreadPool&, Rows logits, const Sampling*, int count, std::int32_t* token_ids);
  void (*score)(ThreadPool&, Rows logits, const Scoring*, int count);
};

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}

}  // namespace relight
