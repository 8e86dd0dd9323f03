// Kernels that treat each token's row by itself.
#pragma once

#include <math.h>

#include "tile.h"

namespace relight::RELIGHT_ISA {

// Calls body(row) for each row, in tasks large enough to be worth handing to another thread.
template <class Body>
void for_each_row(ThreadPool& pool, int rows, const Body& body) {
  constexpr int kRowsPerTask = 8;
  pool.for_each(ceil_div(rows, kRowsPerTask), [&](int task, Scratch&) {
    for (int row = task * kRowsPerTask; row < lesser(rows, (task + 1) * kRowsPerTask); ++row) body(row);
  });
}

inline void rms_norm(ThreadPool& pool, const Step& step, Rows x, Rows residual, const float* weight, float eps,
                     Rows out, Rows sum) {
  for_each_row(pool, x.count(step), [&](int row) {
    const float* input = x.row(row);
    if (residual.data) {
      for (int i = 0; i < x.width; i += kLanes) store(sum.row(row) + i, load(input + i) + load(residual.row(row) + i));
      input = sum.row(row);
    }
    Vec squares = {};
    for (int i = 0; i < x.width; i += kLanes) {
      const Vec value = load_first(input + i, x.width - i, 0);
      squares = multiply_add(value, value, squares);
    }
    const Vec scale = splat(1 / sqrtf(lane_sum(squares) / float(x.width) + eps));
    for (int i = 0; i < x.width; i += kLanes) store(out.row(row) + i, load(input + i) * scale * load(weight + i));
  });
}

inline void select_logit_rows(ThreadPool& pool, const Step& step, Rows x, Rows out) {
  for_each_row(pool, step.logit_count,
               [&](int row) { std::memcpy(out.row(row), x.row(step.logit_rows[row]), x.width * sizeof(float)); });
}

// Each row gets its position's cosines, then its sines. Working them out for each step spares a table of all positions.
inline void rotary_angles(ThreadPool& pool, const Step& step, const float* frequencies, Rows out) {
  const int pairs = out.width / 2;
  for_each_row(pool, step.tokens, [&](int token) {
    for (int pair = 0; pair < pairs; ++pair) {
      const float angle = float(step.positions[token]) * frequencies[pair];
      out.row(token)[pair] = cosf(angle);
      out.row(token)[pairs + pair] = sinf(angle);
    }
  });
}

}  // namespace relight::RELIGHT_ISA
