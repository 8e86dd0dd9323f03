// Runs each kernel on random data. Every buffer has its exact size, so that a sanitizer sees any step beyond it.
#pragma once

#include <list>
#include <numeric>
#include <random>
#include <vector>

#include "kernels.h"

using namespace relight;
using Floats = std::vector<float>;
using Ints = std::vector<std::int32_t>;

struct Encoding {
  Dtype dtype;
  int bits, group = 0;
  Dtype scales = Dtype::kFloat16;
  Shift shift = Shift::kMidpoint;
  Arithmetic arithmetic = Arithmetic::kFloats;
  bool reordered = false;
  const LookupTable* table = nullptr;
};

// One sequence, run `chunk` tokens at a time. It gives the same data for any kernels, pool and chunk.
class Scene {
 public:
  Scene(const Kernels& kernels, ThreadPool& pool, int tokens, int chunk)
      : kernels_(kernels), pool_(pool), tokens_(tokens), chunk_(chunk) {}

  Floats product(Encoding encoding, int outputs, int inputs, bool gated) {
    const Band band{
        matrix(encoding, padded(outputs) * (1 + gated), inputs), 0, 0, 0, outputs, 1, values(2 * padded(outputs))};
    // Random codes give sums in the thousands. Clamping those would leave their rounding as large as the tolerance.
    const Activation gate = encoding.group ? Activation::kSilu : Activation::kClampedSwiglu;
    const Product product{&band, 1, {}, gated ? gate : Activation::kNone, gated, false};
    const Rows x = rows(inputs), out = rows(outputs);
    return run(out,
               [&](const Step& step, auto at) { kernels_.products.multiply(pool_, step, at(x), product, at(out)); });
  }

  Floats embedding(Encoding encoding, int width) {
    const Matrix table = matrix(encoding, padded(tokens_), width);
    const Rows out = rows(width);
    return run(out, [&](const Step& step, auto at) {
      kernels_.embed(pool_, step, table, Lookup::kPosition, 0, INT32_MAX, at(out));
    });
  }

  Floats experts(Encoding encoding, int count, int top, int width, bool sigmoid) {
    std::vector<Band> bands;
    for (int i = 0; i < count; ++i) bands.push_back({matrix(encoding, padded(width), width), i, 0, 0, width, 1});
    Ints memory(count + 1 + chunk_ * top);
    const Grouping grouping{memory.data(), memory.data() + count + 1, count};
    const Product product{bands.data(), count, grouping, Activation::kGeluTanh, false, false};
    const Router router{sigmoid, false, 2, 2 - sigmoid, 1.5f, values(padded(count)), values(count), 0};
    const Rows x = rows(width), logits = rows(count), shares = rows(top), each = rows(width, top), out = rows(width);
    return run(out, [&](const Step& step, auto at) {
      kernels_.route(pool_, step, at(logits), router, at(shares), grouping);
      kernels_.products.multiply(pool_, step, at(x), product, at(each));
      kernels_.mix(pool_, step, at(each), at(shares), at(out));
    });
  }

  // Tokens take turns: none, and then each of two adapters, which have their own embeddings and experts.
  Floats adapters(int experts, int top, int width) {
    const Encoding floats{Dtype::kFloat32, 32};
    std::vector<Band> tables, bands;
    for (int i = 0; i < 2; ++i) tables.push_back({matrix(floats, padded(tokens_), width), i, 0, 0, width, 1});
    for (int i = 0; i < 2 * experts; ++i) bands.push_back({matrix(floats, padded(width), width), i, 0, 0, width, 0.5f});
    Ints slots(tokens_), routed(experts + 1 + chunk_ * top), split(2 * experts + 1 + chunk_ * top);
    for (int i = 0; i < tokens_; ++i) slots[i] = i % 3 - 1;
    const Grouping by_expert{routed.data(), routed.data() + experts + 1, experts};
    const Grouping by_both{split.data(), split.data() + 2 * experts + 1, 2 * experts};
    const Product product{bands.data(), 2 * experts, by_both, Activation::kNone, false, true};
    const Router router{false, true, 1, 1, 1, nullptr, nullptr, 0};
    const Rows x = rows(width), logits = rows(experts), shares = rows(top), each = rows(width, top), out = rows(width);
    return run(out, [&](Step step, auto at) {
      step.adapters = &slots[step.positions[0]];
      kernels_.embed_by_adapter(pool_, step, tables.data(), 2, Lookup::kPosition, 0, tokens_, at(x));
      kernels_.route(pool_, step, at(logits), router, at(shares), by_expert);
      kernels_.split_by_adapter(pool_, step, at(shares), by_expert, by_both);
      kernels_.products.multiply(pool_, step, at(x), product, at(each));
      kernels_.mix(pool_, step, at(each), at(shares), at(out));
    });
  }

  Floats rowwise(int width) {
    const Norm norm{values(padded(width)), values(padded(width)), 0.1f};
    const Rows x = rows(2 * padded(width)), residual = rows(width), a = rows(width), b = rows(width), out = rows(width);
    return run(out, [&](const Step& step, auto at) {
      kernels_.activate(pool_, step, at(x), Activation::kSilu, true, at(a));
      kernels_.scale(pool_, step, at(a), 0.3f, nullptr, at(b));
      kernels_.norm(pool_, step, at(b), at(residual), norm, at(a), at(out));
      kernels_.select_logit_rows(pool_, step, at(a), at(out));
    });
  }

  Floats attention(Dtype dtype, int bits, int heads, int kv_heads, int dim, int window) {
    const std::size_t stride = kv_heads * kv_stride(dtype, dim);
    const KvLayer cache{
        bytes(ceil_div(tokens_, kBlock) * stride * bits / 8, 0xFF), dtype, stride, kBlock, kv_heads, dim, 0};
    const float *frequencies = values(dim / 2), *sinks = values(heads);
    const Rows qkv = rows((heads + 2 * kv_heads) * dim), angles = rows(dim), queries = rows(heads * dim),
               out = rows(heads * dim);
    return run(out, [&](const Step& step, auto at) {
      kernels_.rotary_angles(pool_, step, frequencies, nullptr, 1, 0.1f, 7, 1, at(angles));
      kernels_.prepare_heads(pool_, step, {at(qkv), 0, heads, dim, dim, {}, at(angles)}, at(queries));
      kernels_.write_kv(pool_, step, {at(qkv), heads * dim, kv_heads, dim, dim, {}, at(angles)},
                        {at(qkv), (heads + kv_heads) * dim, kv_heads, dim, dim, {}, {}}, cache);
      kernels_.attention_over(cache)(pool_, step, at(queries), cache, 0.2f, {window, heads == kv_heads && window},
                                     window ? sinks : nullptr, at(out));
    });
  }

  // Each run of three tokens sees all of itself, and turns by coordinates. A chunk may end inside one, so the keys of
  // all tokens are written first.
  Floats image_attention(Dtype dtype, int window) {
    constexpr int kDim = 18;
    const int bytes_each = dtype == Dtype::kInt16 ? 2 : 4;
    const std::size_t stride = kv_stride(dtype, kDim);
    const KvLayer cache{
        bytes(ceil_div(tokens_, kBlock) * stride * bytes_each, 0xFF), dtype, stride, kBlock, 1, kDim, 0};
    const float* frequencies = values(kDim / 2);
    const std::int32_t axes[] = {0, 1, 2, 0, 1, 2, 0, 1, 2};
    const Rows qkv = rows(3 * kDim), angles = rows(kDim), queries = rows(kDim), out = rows(kDim);
    run(out, [&](Step step, auto at) {
      Ints coordinates(3 * step.tokens);
      for (int i = 0; i < 3 * step.tokens; ++i)
        coordinates[i] = step.positions[i % step.tokens] / (1 + i / step.tokens);
      step.coordinates = coordinates.data();
      kernels_.clamp(pool_, step, at(qkv), -0.5f, 0.4f, at(qkv));
      kernels_.rotary_angles(pool_, step, frequencies, axes, 1, 0, 1, 0, at(angles));
      kernels_.prepare_heads(pool_, step, {at(qkv), 0, 1, kDim, kDim, {}, at(angles)}, at(queries));
      kernels_.write_kv(pool_, step, {at(qkv), kDim, 1, kDim, kDim, {}, at(angles)},
                        {at(qkv), 2 * kDim, 1, kDim, kDim, {}, {}}, cache);
    });
    return run(out, [&](Step step, auto at) {
      Ints horizons(step.tokens);
      for (int i = 0; i < step.tokens; ++i) horizons[i] = std::min(step.positions[i] / 3 * 3 + 2, tokens_ - 1);
      step.horizons = horizons.data();
      kernels_.attention_over(cache)(pool_, step, at(queries), cache, 0.2f, {window, false, true}, nullptr, at(out));
    });
  }

  // Whole sequences of one length, `chunk` at a time. Each token then gets the pooling of its sequence up to itself.
  Floats encoder(int length, int heads, int kv_heads, int dim, int radius, Pooling mode) {
    const float* biases = radius ? nullptr : values(heads * (2 * length + kLanes));
    const Rows qkv = rows((heads + 2 * kv_heads) * dim), attended = rows(heads * dim), out = rows(heads * dim);
    for (int first = 0; first < tokens_; first += chunk_ * length) {
      const int count = std::min(chunk_ * length, tokens_ - first);
      Ints starts(count / length + 1), positions(count), logit_rows(count), pool_starts(count);
      for (int i = 0; i < count; ++i) {
        positions[i] = i % length, logit_rows[i] = i, pool_starts[i] = i - i % length, starts[i / length + 1] = i + 1;
      }
      const Step step{
          count,         count / length, count,   nullptr,           positions.data(), nullptr,           nullptr,
          starts.data(), nullptr,        nullptr, logit_rows.data(), nullptr,          pool_starts.data()};
      const auto at = [&](Rows all) { return Rows{all.row(first), all.width, false, 1}; };
      const auto part = [&](int before, int own) { return Heads{at(qkv), before * dim, own, dim, dim, {}, {}}; };
      const EncoderAttention how{
          part(0, heads), part(heads, kv_heads), part(heads + kv_heads, kv_heads), 0.2f, radius, biases, length};
      kernels_.encoder_attention(pool_, step, how, at(attended));
      kernels_.pool_rows(pool_, step, at(attended), mode, at(out));
    }
    return gathered(out);
  }

  // Each chunk writes its state to the block that it did not read.
  Floats convolution(int width, int taps) {
    const Filter filter{values(padded(width) * taps), values(padded(width)), taps};
    const StateLayer state{values(2 * (taps - 1) * padded(width)), std::size_t(taps - 1) * padded(width), 0};
    const Rows a = rows(width), b = rows(width), x = rows(width), out = rows(width);
    std::int32_t block = 0;
    return run(out, [&](Step step, auto at) {
      Ints slots(step.tokens, -1);
      slots.back() = 1 - block;
      step.slots = slots.data(), step.block_tables = &block;
      kernels_.multiply_elements(pool_, step, at(a), at(b), Activation::kSigmoid, at(x));
      kernels_.add(pool_, step, at(x), at(b), at(x));
      kernels_.convolve(pool_, step, at(x), filter, Activation::kTanh, state, at(out));
      block = slots.back();
    });
  }

  Floats latent_attention(Dtype dtype, int bits, int heads, int rank, int selected) {
    constexpr int kRotary = 6, kIndexDim = 18;
    const std::size_t stride = kBlock * (padded(rank) + padded(kRotary) + padded(kIndexDim));
    const LatentLayer cache{
        bytes(ceil_div(tokens_, kBlock) * stride * bits / 8, 0xFF), dtype, stride, kBlock, rank, kRotary, kIndexDim, 0};
    const Rows latent = rows(rank), key = rows(kRotary), index_key = rows(kIndexDim), queries = rows(heads * rank),
               rotated = rows(heads * kRotary), asking = rows(heads * kIndexDim), weights = rows(heads),
               chosen = rows(selected + 1), out = rows(heads * rank);
    return run(out, [&](const Step& step, auto at) {
      kernels_.write_latent(pool_, step, at(latent), at(key), at(index_key), cache);
      if (selected) kernels_.select_positions(pool_, step, at(asking), at(weights), cache, at(chosen));
      kernels_.latent_attention(pool_, step, at(queries), at(rotated), cache, 0.2f, selected ? at(chosen) : Rows{},
                                at(out));
    });
  }

  Floats recur(int key_heads, int key_dim, int value_dim, bool is_mamba) {
    const int heads = 2 * key_heads;
    const std::size_t size = std::size_t(heads) * key_dim * padded(value_dim);
    const StateLayer state{values(2 * size), size, 0};
    const float *rates = values(heads), *biases = values(heads);
    const Rows queries = rows(key_heads * key_dim), keys = rows(key_heads * key_dim), given = rows(heads * value_dim),
               strengths = rows(heads), pauses = rows(heads), out = rows(heads * value_dim);
    std::int32_t block = 0;
    return run(out, [&](Step step, auto at) {
      Ints slots(step.tokens, -1);
      slots.back() = 1 - block;
      step.slots = slots.data(), step.block_tables = &block;
      const Recurrence rule{at(queries),
                            at(keys),
                            at(given),
                            at(strengths),
                            at(pauses),
                            rates,
                            biases,
                            key_dim,
                            value_dim,
                            0,
                            2,
                            true,
                            is_mamba ? biases : nullptr};
      kernels_.recur(pool_, step, rule, state, at(out));
      block = slots.back();
    });
  }

  // Each row's token, its rank and log-probability, and the most likely token.
  Floats sampling(int vocab) {
    const Rows logits = rows(vocab), out = rows(4);
    const Ints seen = {0, vocab - 1}, counts = {2, 0};
    const std::uint8_t* allowed = bytes(vocab / 8, 0xB7);
    return run(out, [&](const Step& step, auto) {
      std::vector<Sampling> how;
      for (int i = 0; i < step.tokens; ++i) {
        const int row = step.positions[i];
        how.push_back({row, float(row % 3), row % 4 * 5, row % 5 ? 0.8 : 1, 0, std::uint64_t(row), 1.2, 0.1, 0.1,
                       seen.data(), counts.data(), row % 2 * 2, nullptr, nullptr, 0, allowed, row % 7 ? 0 : vocab / 8});
      }
      Ints tokens(step.tokens);
      kernels_.sample(pool_, logits, how.data(), step.tokens, tokens.data());
      for (int i = 0; i < step.tokens; ++i) {
        float logprobs[2], *to = out.row(how[i].row);
        std::int32_t best, rank;
        const Scoring what{how[i].row, tokens[i], 1, logprobs, &best, &rank};
        kernels_.score(pool_, logits, &what, 1);
        to[0] = float(tokens[i]), to[1] = float(rank), to[2] = logprobs[0], to[3] = float(best);
      }
    });
  }

 private:
  static constexpr int kBlock = 32;

  static std::size_t kv_stride(Dtype dtype, int dim) {
    return kBlock * ((dtype == Dtype::kInt16 ? 2 + padded(dim) : dim) + padded(dim));
  }

  template <class Body>
  Floats run(Rows out, const Body& body) {
    Ints positions(tokens_), slots(tokens_), blocks(ceil_div(tokens_, kBlock));
    std::iota(positions.begin(), positions.end(), 0);
    std::iota(blocks.rbegin(), blocks.rend(), 0);
    for (int i = 0; i < tokens_; ++i) slots[i] = blocks[i / kBlock] * kBlock + i % kBlock;
    for (int first = 0; first < tokens_; first += chunk_) {
      const int count = std::min(chunk_, tokens_ - first);
      const std::int32_t token_starts[] = {0, count}, table_starts[] = {0, int(blocks.size())};
      body(Step{count, 1, count, nullptr, &positions[first], &slots[first], nullptr, token_starts, table_starts,
                blocks.data(), positions.data()},
           [&](Rows all) { return Rows{all.row(first * all.copies), all.width, false, all.copies}; });
    }
    return gathered(out);
  }

  Floats gathered(Rows out) const {
    Floats result;
    for (int row = 0; row < tokens_; ++row) result.insert(result.end(), out.row(row), out.row(row) + out.width);
    return result;
  }

  // Those without shifts or a table are quantized from floats, and the others get random codes.
  Matrix matrix(Encoding encoding, int outputs, int inputs) {
    const int groups = encoding.group ? ceil_div(inputs, encoding.group) : 0;
    const int scale_bits =
        groups * (encoding.shift == Shift::kMidpoint ? 1 : 2) * (encoding.scales == Dtype::kFloat32 ? 32 : 16);
    const std::size_t panel_bytes = kLanes * ((groups ? padded(inputs) : inputs) * encoding.bits + scale_bits) / 8;
    Ints& order = orders_.emplace_back(inputs);
    std::iota(order.rbegin(), order.rend(), 0);
    const Matrix matrix{bytes(outputs / kLanes * panel_bytes, 0),
                        encoding.dtype,
                        outputs / kLanes,
                        inputs,
                        encoding.group,
                        encoding.scales,
                        encoding.shift,
                        encoding.arithmetic,
                        panel_bytes,
                        encoding.reordered ? order.data() : nullptr,
                        encoding.table};
    Slab slab{values(outputs * inputs), Dtype::kFloat32, outputs, nullptr, nullptr};
    if (encoding.shift != Shift::kMidpoint || encoding.table || (!groups && encoding.bits == 16)) {
      const std::size_t size = std::size_t(outputs) * inputs * (groups ? 1 : 2);
      std::uint8_t* codes = bytes(size, 0);
      // These bits leave a 16-bit float of either kind below 2.
      for (std::size_t i = 0; i < size; ++i)
        codes[i] = std::uint8_t(random_() & (groups ? (1 << encoding.bits) - 1 : 0xBF));
      slab = {codes, encoding.dtype, outputs, groups ? values(outputs * groups) : nullptr,
              groups && !encoding.table ? values(outputs * groups) : nullptr};
    }
    kernels_.pack(pool_, matrix, 0, slab);
    return matrix;
  }

  Rows rows(int width, int copies = 1) {
    return {values(std::size_t(tokens_) * copies * padded(width)), width, false, copies};
  }

  float* values(std::size_t count) {
    Floats& made = floats_.emplace_back(count);
    for (float& value : made) value = float(int(random_() % 4001) - 2000) / 1000;
    return made.data();
  }

  std::uint8_t* bytes(std::size_t count, std::uint8_t fill) { return bytes_.emplace_back(count, fill).data(); }

  const Kernels& kernels_;
  ThreadPool& pool_;
  const int tokens_, chunk_;
  std::minstd_rand random_;
  std::list<Floats> floats_;
  std::list<Ints> orders_;
  std::list<std::vector<std::uint8_t>> bytes_;
};
