// Putting a tensor's rows into panels, and reading them back out.
#pragma once

#include "int16.h"
#include "mixing.h"
#include "panels.h"

namespace relight::RELIGHT_ISA {

// Calls body(panel, first row, end row, scratch) for each panel that these rows of a matrix reach into.
template <class Body>
void for_each_panel(ThreadPool& pool, int first_row, int rows, const Body& body) {
  const int first_panel = first_row / kLanes;
  pool.for_each(ceil_div(first_row + rows, kLanes) - first_panel, [&](int task, Scratch& scratch) {
    const int panel = first_panel + task;
    body(panel, greater(panel * kLanes, first_row), lesser((panel + 1) * kLanes, first_row + rows), scratch);
  });
}

template <class Format>
void pack_floats(ThreadPool& pool, const Matrix& matrix, int first_row, const Slab& slab) {
  using Stored = typename Format::Stored;
  const int inputs = matrix.inputs;
  for_each_panel(pool, first_row, slab.rows, [&](int panel, int begin, int end, Scratch&) {
    constexpr int kRun = 256;  // inputs at a time, so that the scattered writes stay in the first-level cache
    for (int start = 0; start < inputs; start += kRun) {
      const int run = lesser(kRun, inputs - start);
      for (int row = begin; row < end; ++row) {
        const char* from =
            static_cast<const char*>(slab.values) + (std::size_t(row - first_row) * inputs + start) * sizeof(Stored);
        Stored* to = reinterpret_cast<Stored*>(matrix.panel(panel)) + start * kLanes + Format::slot(row % kLanes);
        RELIGHT_UNROLL for (int k = 0; k < run; ++k) to[k * kLanes] = read<Stored>(from + k * sizeof(Stored));
      }
    }
  });
}

template <class Codes, class Scales>
void pack_codes(const Matrix& matrix, const Panel<Codes, Scales>& panel, int lane, const Slab& slab, int row) {
  const int inputs = matrix.inputs, groups = ceil_div(inputs, matrix.group), slot = Scales::slot(lane);
  for (int group = 0; group < groups; ++group) {
    panel.scales(group)[slot] = Scales::narrow(slab.scales[row * groups + group]);
    if (slab.shifts) panel.shifts(group)[slot] = Scales::narrow(slab.shifts[row * groups + group]);
  }
  const auto* from = static_cast<const std::uint8_t*>(slab.values) + std::size_t(row) * inputs;
  for (int input = 0; input < inputs; input += kUnit) {
    std::uint8_t codes[kUnit] = {};
    if (input + kUnit <= inputs) {
      std::memcpy(codes, from + input, kUnit);
    } else {
      std::memcpy(codes, from + input, inputs - input);
    }
    Codes::put(panel.unit(input), lane, codes);
  }
}

// Tries a few codes for the group's extreme value, fits a scale to each set of codes by least squares, and gives the
// scale that leaves the least error. backends/torch/rounding.py does the very same arithmetic.
template <int Bits>
float choose_scale(IntegerCodes<Bits>, const float* values, int count, float extreme) {
  constexpr float kMidpoint = IntegerCodes<Bits>::kMidpoint, kFirst = Bits == 8 ? 0 : 0.75f,
                  kStep = Bits == 8 ? 1 : 0.25f;
  constexpr int kTries = 8;
  float best = 0, best_scale = extreme / -kMidpoint;
  RELIGHT_UNROLL for (int attempt = 0; attempt < kTries; ++attempt) {
    const Vec factor = splat((float(attempt) * kStep - (kMidpoint + kFirst)) / extreme);
    Vec products = {}, squares = {};
    for (int i = 0; i < count; i += kLanes) {
      const Vec value = load(values + i), scaled = value * factor;
      const Vec code = per_reg([&](int r) {
        return __builtin_convertvector(RegInts(IntegerCodes<Bits>::narrow(scaled.reg[r])), Reg) - kMidpoint;
      });
      products = products + code * value, squares = squares + code * code;
    }
    const float product = lane_sum(products), scale = product / lane_sum(squares), explained = product * scale;
    best_scale = explained > best ? scale : best_scale, best = explained > best ? explained : best;
  }
  return best_scale + extreme * 0;
}

inline float choose_scale(Float8Codes, const float*, int, float extreme) {
  return __builtin_fabsf(extreme) / Float8::kLargest;
}

// Rounds one row of floats, padded with zeros, to the nearest codes.
template <class Codes, class Scales>
void quantize(const Matrix& matrix, const Panel<Codes, Scales>& panel, int lane, const float* values) {
  for (int begin = 0, group = 0; begin < matrix.inputs; begin += matrix.group, ++group) {
    const int end = lesser(matrix.inputs, begin + matrix.group);
    Vec above = {}, below = {}, damage = {};
    for (int input = begin; input < end; input += kUnit) {
      const Vec value = load(values + input);
      above = max(above, value), below = max(below, splat(0) - value), damage = damage + value * splat(0);
    }
    const float highest = lane_max(above), lowest = -lane_max(below);
    // A NaN or an infinity must carry over into the scale, or quantizing would hide the damage.
    const float extreme = (highest > -lowest ? highest : lowest) + lane_sum(damage);
    const auto stored = Scales::narrow(choose_scale(Codes(matrix), values + begin, end - begin, extreme));
    panel.scales(group)[Scales::slot(lane)] = stored;
    const float scale = widen_run<Scales>(&stored, 1).reg[0][0];
    for (int input = begin; input < end; input += kUnit) {
      const Vec value = load(values + input) / splat(scale == 0 ? 1 : scale);
      std::uint8_t codes[kUnit];
      RELIGHT_UNROLL for (int i = 0; i < kRegs; ++i) store_bytes(codes + i * kRegLanes, Codes::narrow(value.reg[i]));
      Codes::put(panel.unit(input), lane, codes);
    }
  }
}

inline void widen_row(const Slab& slab, int row, int inputs, float* to) {
  with_format(slab.dtype, [&]<class Format>(Format) {
    const auto* from = static_cast<const char*>(slab.values);
    for (int input = 0; input < inputs; input += kLanes) {
      const std::size_t offset = (std::size_t(row) * inputs + input) * sizeof(typename Format::Stored);
      store(to + input, widen_run<Format>(from + offset, inputs - input));
    }
  });
}

inline void pack(ThreadPool& pool, const Matrix& matrix, int first_row, const Slab& slab) {
  if (!matrix.group) {
    return with_format(matrix.dtype, [&]<class Format>(Format) { pack_floats<Format>(pool, matrix, first_row, slab); });
  }
  for_each_panel(pool, first_row, slab.rows, [&](int index, int begin, int end, Scratch& scratch) {
    float* values = scratch.take<float>(padded(matrix.inputs));
    const auto read_row = [&](int row) {
      widen_row(slab, row - first_row, matrix.inputs, values);
      if (is_mixed(matrix.arithmetic)) mix_row(values, matrix.inputs, kMixWeights, values);
    };
    if (is_in_pairs(matrix.arithmetic)) {
      for (int row = begin; row < end; ++row) {
        read_row(row);
        with_pairs(matrix,
                   [&]<class Pairs>(Pairs) { Int16Panel<Pairs>(matrix, index).put_row(matrix, row % kLanes, values); });
      }
      return;
    }
    with_panel(matrix, index, [&](const auto& panel) {
      for (int row = begin; row < end; ++row) {
        if (slab.scales) {
          pack_codes(matrix, panel, row % kLanes, slab, row - first_row);
        } else {
          read_row(row);
          quantize(matrix, panel, row % kLanes, values);
        }
      }
    });
  });
}

// Reads rows back out of the panels, so that a tied output matrix is stored only once. A token whose table is null is
// left alone.
template <class TableOf>
void embed_from(ThreadPool& pool, const Step& step, const TableOf& table_of, Lookup by, int first, int count,
                Rows out) {
  pool.for_each(step.tokens, [&](int token, Scratch& scratch) {
    if (!table_of(token)) return;
    const Matrix& table = *table_of(token);
    const int id = (by == Lookup::kToken  ? step.token_ids
                    : by == Lookup::kType ? step.token_types
                                          : step.positions)[token] -
                   first;
    float* to = out.row(token);
    if (id < 0 || id >= count) return void(std::memset(to, 0, out.width * sizeof(float)));
    if (is_in_pairs(table.arithmetic)) {
      with_pairs(table,
                 [&]<class Pairs>(Pairs) { Int16Panel<Pairs>(table, id / kLanes).get_row(table, id % kLanes, to); });
    } else if (table.group) {
      float* panel = scratch.take<float>(std::size_t(padded(table.inputs)) * kLanes);
      decode(table, id / kLanes, 0, table.inputs, panel);
      for (int k = 0; k < table.inputs; ++k) to[table.order ? table.order[k] : k] = panel[k * kLanes + id % kLanes];
    } else {
      with_format(table.dtype, [&]<class Format>(Format) {
        using Stored = typename Format::Stored;
        const Stored* from = reinterpret_cast<Stored*>(table.panel(id / kLanes)) + Format::slot(id % kLanes);
        for (int start = 0; start < table.inputs; start += kLanes) {
          Stored gathered[kLanes] = {};
          for (int lane = 0; lane < lesser(kLanes, table.inputs - start); ++lane) {
            gathered[Format::slot(lane)] = from[(start + lane) * kLanes];
          }
          store(to + start, Format::widen(gathered));
        }
      });
    }
    if (is_mixed(table.arithmetic)) mix_row(to, table.inputs, kMixInputs, to);
  });
}

inline void embed(ThreadPool& pool, const Step& step, const Matrix& table, Lookup by, int first, int count, Rows out) {
  embed_from(pool, step, [&](int) { return &table; }, by, first, count, out);
}

inline void embed_by_adapter(ThreadPool& pool, const Step& step, const Band* tables, int table_count, Lookup by,
                             int first, int count, Rows out) {
  const auto table_of = [&](int token) -> const Matrix* {
    for (int i = 0; i < table_count; ++i) {
      if (tables[i].group == step.adapters[token]) return &tables[i].matrix;
    }
    return nullptr;
  };
  if (table_count) embed_from(pool, step, table_of, by, first, count, out);
}

}  // namespace relight::RELIGHT_ISA
