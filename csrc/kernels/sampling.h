// Choosing a token from logits, and log-probabilities. Neither sorts the vocabulary.
#pragma once

#include <math.h>

#include <algorithm>

#include "tile.h"

namespace relight::RELIGHT_ISA {

struct Candidate {
  float value;
  std::int32_t id;
};

constexpr auto kBetter = [](Candidate a, Candidate b) {
  return a.value > b.value || (a.value == b.value && a.id < b.id);
};

// The largest logit, or NaN if any is not finite.
inline float finite_peak(const float* logits, int vocab) {
  Vec highest = splat(-kInfinity), zeros = {};
  for (int i = 0; i < vocab; i += kLanes) {
    const Vec value = load_first(logits + i, vocab - i, logits[0]);
    highest = max(highest, value);
    zeros = zeros + (value - value);
  }
  return lane_max(highest) + lane_sum(zeros);
}

// Calls use(id) for each value that is at least `bar`, which may rise meanwhile. Most vectors have none.
template <class Use>
RELIGHT_INLINE void for_each_from(const float* values, int vocab, const float& bar, const Use& use) {
  for (int first = 0; first < vocab; first += kLanes) {
    for (unsigned bits = lanes_from(load(values + first), bar); bits; bits &= bits - 1) {
      if (const int id = first + __builtin_ctz(bits); id < vocab) use(id);
    }
  }
}

// Leaves the `count` best values at the start of `best`, the worst of them last.
inline void select_best(const float* values, int vocab, int count, Candidate* best) {
  int held = 0;
  float bar = -kInfinity;
  const auto trim = [&] {
    std::nth_element(best, best + count - 1, best + held, kBetter);
    held = count;
    bar = best[count - 1].value;
  };
  for_each_from(values, vocab, bar, [&](int id) {
    if (values[id] == bar) return;
    best[held++] = {values[id], id};
    if (held == 2 * count + 64) trim();
  });
  trim();
}

// The smallest weight in the smallest set of best candidates whose weights reach `mass`. Reorders the candidates.
inline float nucleus_floor(Candidate* candidates, int count, double mass) {
  while (count > 1) {
    const int half = count / 2;
    std::nth_element(candidates, candidates + half, candidates + count, kBetter);
    double better_half = 0;
    for (int i = 0; i < half; ++i) better_half += candidates[i].value;
    if (better_half >= mass) {
      count = half;
    } else {
      mass -= better_half, candidates += half, count -= half;
    }
  }
  return candidates[0].value;
}

// A number in (0, 1) from SplitMix64. backends/sampling.py defines the same function.
inline double uniform_noise(std::uint64_t key, int token_id) {
  std::uint64_t x = key + (std::uint64_t(token_id) + 1) * 0x9E3779B97F4A7C15u;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
  x = (x ^ x >> 27) * 0x94D049BB133111EBu;
  return (double(std::int64_t((x ^ x >> 31) >> 12)) + 0.5) * 0x1p-52;
}

inline void penalize(float* logits, const Sampling& how) {
  constexpr double kLimit = 1e30;  // an extreme penalty must leave the logit finite
  for (int i = 0; i < how.seen; ++i) {
    double logit = logits[how.seen_ids[i]];
    logit = logit > 0 ? logit / how.repetition_penalty : logit * how.repetition_penalty;
    if (how.output_counts[i] > 0) logit -= how.frequency_penalty * how.output_counts[i] + how.presence_penalty;
    logits[how.seen_ids[i]] = float(logit > kLimit ? kLimit : logit < -kLimit ? -kLimit : logit);
  }
}

// Finite, but so far below any penalized logit that its weight is exactly 0.
constexpr float kRuledOut = -1e36f;

inline void rule_out(float* logits, int vocab, const Sampling& how) {
  for (int i = 0; i < how.biased; ++i)
    if (how.biases[i] == -kInfinity) logits[how.biased_ids[i]] = kRuledOut;
  if (how.allowed_bytes == 0) return;
  for (int byte = 0; byte * 8 < vocab; ++byte) {
    const int bits = byte < how.allowed_bytes ? how.allowed[byte] : 0;
    if (bits == 0xFF) continue;
    float* eight = logits + byte * 8;  // rows are padded
    for (int bit = 0; bit < 8; ++bit) eight[bit] = bits >> bit & 1 ? eight[bit] : kRuledOut;
  }
}

inline int sample_row(const float* logits, int vocab, const Sampling& how, Scratch& scratch) {
  float peak = finite_peak(logits, vocab);
  if (peak != peak) return -1;
  float* weights = scratch.take<float>(std::size_t(padded(vocab)) * 3);
  auto* candidates = reinterpret_cast<Candidate*>(weights + padded(vocab));
  if (how.seen > 0 || how.biased > 0 || how.allowed_bytes > 0) {
    std::memcpy(weights, logits, vocab * sizeof(float));
    for (int i = 0; i < how.biased; ++i) weights[how.biased_ids[i]] += how.biases[i];
    penalize(weights, how);
    rule_out(weights, vocab, how);
    logits = weights;
    peak = finite_peak(logits, vocab);
  }
  if (how.temperature == 0) {
    int first = vocab;
    for_each_from(logits, vocab, peak, [&](int id) { first = lesser(first, id); });
    return first;
  }

  // The filters each raise a floor on the weight, so tokens that tie stay or go together.
  const Vec coldness = splat(1 / how.temperature);
  for (int i = 0; i < vocab; i += kLanes) store(weights + i, exp((load(logits + i) - splat(peak)) * coldness));
  float floor = how.min_p;
  if (how.top_k > 0 && how.top_k < vocab) {
    select_best(weights, vocab, how.top_k, candidates);
    floor = fmaxf(floor, candidates[how.top_k - 1].value);
  }
  int count = 0;
  double mass = 0;
  for_each_from(weights, vocab, floor, [&](int id) {
    if (weights[id] == 0) return;
    candidates[count++] = {weights[id], id};
    mass += weights[id];
  });
  if (how.top_p < 1) {
    // Weights below this can't add up to the share that is cut, so they need no ranking.
    const auto hopeless = float((1 - how.top_p) * mass / count / 2);
    count = int(std::remove_if(candidates, candidates + count, [&](Candidate c) { return c.value < hopeless; }) -
                candidates);
    floor = nucleus_floor(candidates, count, how.top_p * mass);
  }

  // The largest weight / -log(u) is the largest logit plus Gumbel noise. As -log(u) >= 1 - u, few need the logarithm.
  Candidate winner = {0, 0};
  double best = -1;
  for (int i = 0; i < count; ++i) {
    const Candidate candidate = candidates[i];
    const double u = uniform_noise(how.noise_key, candidate.id);
    if (candidate.value < floor || candidate.value < best * (1 - u)) continue;
    if (const double race = candidate.value / -log(u); race > best) best = race, winner = candidate;
  }
  return winner.id;
}

inline void sample(ThreadPool& pool, Rows logits, const Sampling* rows, int count, std::int32_t* token_ids) {
  pool.for_each(count, [&](int i, Scratch& scratch) {
    token_ids[i] = sample_row(logits.row(rows[i].row), logits.width, rows[i], scratch);
  });
}

inline void score_row(const float* logits, int vocab, const Scoring& what, Scratch& scratch) {
  const float peak = finite_peak(logits, vocab), own = logits[what.token_id];
  *what.rank = 0;
  if (peak != peak) return;
  Vec mass = {};
  for (int i = 0; i < vocab; i += kLanes)
    mass = mass + exp(load_first(logits + i, vocab - i, -kInfinity) - splat(peak));
  const float log_mass = logf(lane_sum(mass));
  int rank = 1;
  for (int id = 0; id < vocab; ++id) rank += logits[id] > own;
  *what.rank = rank;
  what.logprobs[0] = own - peak - log_mass;
  if (what.top == 0) return;
  Candidate* best = scratch.take<Candidate>(vocab);
  select_best(logits, vocab, what.top, best);
  std::sort(best, best + what.top, kBetter);
  for (int i = 0; i < what.top; ++i) {
    what.top_ids[i] = best[i].id;
    what.logprobs[1 + i] = best[i].value - peak - log_mass;
  }
}

inline void score(ThreadPool& pool, Rows logits, const Scoring* rows, int count) {
  pool.for_each(count,
                [&](int i, Scratch& scratch) { score_row(logits.row(rows[i].row), logits.width, rows[i], scratch); });
}

}  // namespace relight::RELIGHT_ISA
