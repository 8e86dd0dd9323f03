// Causal attention over the paged cache, the same for prefill and decode.
//
// The context is cut into spans at fixed absolute positions. Each span gets a softmax of its own, and the spans are
// merged in order, so a query's result does not depend on the queries that are computed beside it.
#pragma once

#include "float_span.h"
#include "int16_span.h"

namespace relight::RELIGHT_ISA {

// Query rows that share one pass over a span's keys and values.
constexpr int kRowsPerPass = 96;

// A run of at most so many rows may have its spans shared out, so that one long sequence can use many threads.
constexpr int kMostSplitRows = 32, kLeastPartSpans = 2, kPartsPerThread = 4;

// Neighbouring tokens of one sequence.
struct QueryRun {
  int sequence, first_token, tokens;
  int first_span = 0, spans = 0;  // that they see
  int first_part = 0, parts = 1;  // among the tasks of one KV head
  // If it has several parts, each span's result waits here for its turn: [head][span][row][sums, peak and mass].
  float* results = nullptr;
};

inline int first_seen(Window window, int position) {
  if (window.chunked) return position / window.size * window.size;
  return window.size ? greater(0, position + 1 - window.size) : 0;
}

// One run's attention over one KV head. Its rows are the pairs of a token and a query head that uses that KV head.
// `Span` does the arithmetic.
template <class Span>
class HeadAttention {
 public:
  HeadAttention(const Step& step, const KvLayer& cache, QueryRun run, int kv_head, int group, Window window,
                Scratch& scratch)
      : cache_(cache),
        blocks_(step.table_of(cache.group, run.sequence)),
        horizons_(window.both_ways && step.horizons ? step.horizons + run.first_token : nullptr),
        first_token_(run.first_token),
        first_position_(step.positions[run.first_token]),
        kv_head_(kv_head),
        group_(group),
        window_(window),
        rows_(run.tokens * group),
        dim_(cache.head_dim),
        width_(padded(dim_)),
        run_(run),
        span_(dim_) {
    const int room = ceil_div(rows_, kTileRows) * kTileRows;
    scores_ = scratch.take<float>(kTileRows * (kSpan + width_) + room * (2 * width_ + 2));
    span_sums_ = scores_ + kTileRows * kSpan;
    queries_ = span_sums_ + kTileRows * width_;
    sums_ = queries_ + room * width_;
    peaks_ = sums_ + room * width_;
    masses_ = peaks_ + room;
  }

  static std::size_t result_floats(int dim) { return padded(dim) + kLanes; }

  void run(int part, Rows queries, float scale, const float* sinks, Rows out) {
    for (int row = 0; row < rows_; ++row) {
      std::memcpy(span_sums_, head_in(queries, row), dim_ * sizeof(float));  // where it can be read in whole vectors
      span_.put_query(span_sums_, scale, row % kTileRows, queries_ + row / kTileRows * kTileRows * width_);
    }
    if (!run_.results) begin(sinks);
    const auto start_of = [&](int index) { return (run_.first_span + run_.spans * index / run_.parts) * kSpan; };
    for (int start = start_of(part); start < start_of(part + 1); start += kSpan) {
      span_.find(cache_, blocks_, kv_head_, start, hidden_from(0), visible_to(rows_ - 1), start == start_of(part));
      for (int row = 0; row < rows_ && run_.results; ++row) result_of(start / kSpan, row)[width_ + 1] = kUnseen;
      for (int row = 0; row < rows_; row += kTileRows) {
        with_height(lesser(kTileRows, rows_ - row), [&](auto height) {
          // Only the first pass over a span finds it outside the cache.
          row == 0 ? attend<height(), true>(row, start) : attend<height(), false>(row, start);
        });
      }
    }
    if (!run_.results) end(out);
  }

  // For a run in several parts, once all have ended.
  void gather(const float* sinks, Rows out) {
    begin(sinks);
    for (int span = run_.first_span; span < run_.first_span + run_.spans; ++span) {
      for (int row = 0; row < rows_; ++row) {
        const float* result = result_of(span, row);
        if (result[width_ + 1] != kUnseen) merge(row, result, result[width_], result[width_ + 1]);
      }
    }
    end(out);
  }

 private:
  static constexpr float kUnseen = -1;  // in place of a mass

  void begin(const float* sinks) {
    for (int row = 0; row < rows_; ++row) {
      peaks_[row] = sinks ? sinks[kv_head_ * group_ + row % group_] : -kInfinity;
      masses_[row] = sinks ? 1 : 0;
    }
    std::memset(sums_, 0, sizeof(float) * rows_ * width_);
  }

  void end(Rows out) const {
    for (int row = 0; row < rows_; ++row) {
      float* to = head_in(out, row);
      const float share = 1 / masses_[row];
      for (int i = 0; i < dim_; ++i) to[i] = sums_[row * width_ + i] * share;
    }
  }

  float* result_of(int span, int row) const {
    return run_.results +
           ((std::size_t(kv_head_) * run_.spans + span - run_.first_span) * rows_ + row) * result_floats(dim_);
  }
  float* head_in(Rows rows, int row) const {
    return rows.row(first_token_ + row / group_) + (kv_head_ * group_ + row % group_) * dim_;
  }
  int position_of(int row) const { return first_position_ + row / group_; }
  int visible_to(int row) const { return (horizons_ ? horizons_[row / group_] : position_of(row)) + 1; }
  int hidden_from(int row) const { return first_seen(window_, position_of(row)); }

  template <int Height, bool Prefetches>
  void attend(int first_row, int span_start) {
    int counts[Height];
    for (int row = 0; row < Height; ++row)
      counts[row] = greater(0, lesser(kSpan, visible_to(first_row + row) - span_start));
    if (counts[Height - 1] == 0) return;
    span_.template score<Height, Prefetches>(queries_ + first_row * width_, counts[Height - 1], scores_);

    float peaks[Height], masses[Height];
    bool sees[Height];
    for (int row = 0; row < Height; ++row) {
      // From the first tile on, positions before the window are the sequence's own and finite, so a zero weight does
      // hide them.
      const int hidden = lesser(counts[row], hidden_from(first_row + row) - span_start);
      for (int position = 0; position < hidden; ++position) scores_[row * kSpan + position] = -kInfinity;
      sees[row] = counts[row] > greater(hidden, 0);
      span_.softmax(scores_ + row * kSpan, row, counts[row], peaks[row], masses[row]);
    }

    span_.template weigh_values<Height, Prefetches>(scores_, counts, span_sums_);
    for (int row = 0; row < Height; ++row) {
      if (!sees[row]) continue;
      const float* span_sum = span_sums_ + row * width_;
      if (run_.results) {
        float* result = result_of(span_start / kSpan, first_row + row);
        std::memcpy(result, span_sum, sizeof(float) * width_);
        result[width_] = peaks[row], result[width_ + 1] = masses[row];
      } else {
        merge(first_row + row, span_sum, peaks[row], masses[row]);
      }
    }
  }

  void merge(int row, const float* span_sum, float span_peak, float span_mass) {
    const float peak = span_peak > peaks_[row] ? span_peak : peaks_[row];
    const float old_share = exp(peaks_[row] - peak), new_share = exp(span_peak - peak);
    peaks_[row] = peak;
    masses_[row] = masses_[row] * old_share + span_mass * new_share;
    float* sum = sums_ + row * width_;
    for (int i = 0; i < width_; i += kLanes) {
      store(sum + i, multiply_add(load(span_sum + i), splat(new_share), load(sum + i) * splat(old_share)));
    }
  }

  const KvLayer& cache_;
  const std::int32_t *blocks_, *horizons_;
  const int first_token_, first_position_, kv_head_, group_;
  const Window window_;
  const int rows_, dim_, width_;
  const QueryRun run_;
  Span span_;
  float* scores_;     // [kTileRows][kSpan]
  float* span_sums_;  // [kTileRows][width]
  float* queries_;    // [tile][width * kTileRows]
  float* sums_;       // [rows][width], over the spans so far, like the next two
  float *peaks_, *masses_;
};

template <class Span>
void attention_with(ThreadPool& pool, const Step& step, Rows queries, const KvLayer& cache, float scale, Window window,
                    const float* sinks, Rows out) {
  const int group = queries.width / cache.head_dim / cache.kv_heads, run_length = greater(1, kRowsPerPass / group);
  const auto for_each_run = [&](const auto& use) {
    for (int sequence = 0; sequence < step.sequences; ++sequence) {
      const int end = step.token_starts[sequence + 1];
      for (int token = step.token_starts[sequence]; token < end; token += run_length) {
        const int tokens = lesser(run_length, end - token), first = first_seen(window, step.positions[token]) / kSpan;
        const int last = (window.both_ways && step.horizons ? step.horizons : step.positions)[token + tokens - 1];
        use(QueryRun{sequence, token, tokens, first, last / kSpan + 1 - first});
      }
    }
  };
  // How a run is shared out depends on the batch and the threads. Its spans are merged in order all the same.
  std::int64_t spans = 0;
  for_each_run([&](const QueryRun& run) { spans += run.spans * cache.kv_heads; });
  const int part_spans = greater(kLeastPartSpans, int(spans / (kPartsPerThread * pool.threads())));
  const auto parts_of = [&](const QueryRun& run) {
    return pool.threads() > 1 && run.tokens * group <= kMostSplitRows ? ceil_div(run.spans, part_spans) : 1;
  };
  using Head = HeadAttention<Span>;
  const auto floats_of = [&](const QueryRun& run) {
    return (parts_of(run) > 1) * Head::result_floats(cache.head_dim) * cache.kv_heads * run.spans * run.tokens * group;
  };
  std::size_t floats = 0;
  for_each_run([&](const QueryRun& run) { floats += floats_of(run); });
  char* memory = pool.shared_scratch().take<char>(floats * sizeof(float) + step.tokens * sizeof(QueryRun));
  auto* results = reinterpret_cast<float*>(memory);
  auto* runs = reinterpret_cast<QueryRun*>(results + floats);
  int count = 0, parts = 0;
  for_each_run([&](QueryRun run) {
    run.first_part = parts, run.parts = parts_of(run), run.results = run.parts > 1 ? results : nullptr;
    parts += run.parts, results += floats_of(run);
    runs[count++] = run;
  });
  pool.for_each(parts * cache.kv_heads, [&](int task, Scratch& scratch) {
    const QueryRun& run = last_with(runs, count, &QueryRun::first_part, task % parts);
    Head(step, cache, run, task / parts, group, window, scratch)
        .run(task % parts - run.first_part, queries, scale, sinks, out);
  });
  pool.for_each(floats ? count * cache.kv_heads : 0, [&](int task, Scratch& scratch) {
    const QueryRun& run = runs[task % count];
    if (run.results) Head(step, cache, run, task / count, group, window, scratch).gather(sinks, out);
  });
}

// For a cache of floats. It is a template so that a build of only the products does not compile it.
template <class = void>
void attention(ThreadPool& pool, const Step& step, Rows queries, const KvLayer& cache, float scale, Window window,
               const float* sinks, Rows out) {
  with_cache_format(cache.dtype, [&]<class Format>(Format) {
    attention_with<FloatSpan<Format>>(pool, step, queries, cache, scale, window, sinks, out);
  });
}

}  // namespace relight::RELIGHT_ISA
