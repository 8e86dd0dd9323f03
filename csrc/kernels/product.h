// Matrix products over packed weights: plain ones, each expert's over its tokens, and each adapter's over its own.
#pragma once

#include "float_product.h"
#include "int16_product.h"
#include "integer_product.h"
#if defined(RELIGHT_MATRIX_UNIT)
#include "unit_integer_product.h"
#include RELIGHT_MATRIX_UNIT
#endif
#if defined(RELIGHT_AMX)
#include "amx_int16_product.h"
#endif

namespace relight::RELIGHT_ISA {

// A matrix unit gives the same bits as vectors, so each band can take whichever is faster for its rows.
template <bool OnUnit, class Use>
void with_arithmetic(const BandPlan& band, const Use& use) {
  const Arithmetic arithmetic = band.matrix().arithmetic;
#if defined(RELIGHT_MATRIX_UNIT)
  if (OnUnit && band.rows() >= MatrixUnit::kLeastRows) {
    if (arithmetic == Arithmetic::kIntegers || arithmetic == Arithmetic::kMixedIntegers) {
      return use(UnitIntegerProduct<MatrixUnit>{});
    }
#if defined(RELIGHT_AMX)
    if (arithmetic == Arithmetic::kInt16 && AmxInt16Product::takes(band.matrix())) return use(AmxInt16Product{});
#endif
  }
#endif
  if (arithmetic == Arithmetic::kFloats) return use(FloatProduct{});
  if (is_in_pairs(arithmetic)) return use(Int16Product{});
  if (arithmetic == Arithmetic::kInt16Inputs) return use(IntegerProduct<16>{});
  use(IntegerProduct<8>{});
}

// All bands share two jobs of the pool, so that many small experts keep its threads as busy as one large matrix.
template <bool OnUnit>
void multiply(ThreadPool& pool, const Step& step, Rows x, const Product& product, Rows out) {
  const auto for_each_band = [&](const auto& use) {
    const Grouping& grouping = product.grouping;
    for (int i = 0; i < product.band_count; ++i) {
      const Band& band = product.bands[i];
      const std::int32_t* rows = grouping.groups ? grouping.rows + grouping.starts[band.group] : nullptr;
      const int count = rows ? grouping.starts[band.group + 1] - grouping.starts[band.group] : out.count(step);
      if (count == 0) continue;
      BandPlan plan(product, band, rows, count, x, out);
      with_arithmetic<OnUnit>(plan, [&](auto arithmetic) { arithmetic.cut(plan); });
      use(plan);
    }
  };
  std::size_t bytes = 0;
  for_each_band([&](const BandPlan& band) { bytes += band.prepared_bytes(); });
  char* memory = pool.shared_scratch().take<char>(bytes + product.band_count * sizeof(BandPlan));
  auto* bands = reinterpret_cast<BandPlan*>(memory + bytes);
  int count = 0, tiles = 0, tasks = 0;
  for_each_band([&](BandPlan band) {
    band.prepared = memory, band.first_tile = tiles, band.first_task = tasks;
    memory += band.prepared_bytes(), tiles += band.tiles(), tasks += band.tasks();
    bands[count++] = band;
  });
  pool.for_each(tiles, [&](int tile, Scratch&) {
    const BandPlan& band = last_with(bands, count, &BandPlan::first_tile, tile);
    with_arithmetic<OnUnit>(band, [&](auto arithmetic) { arithmetic.prepare(band, tile - band.first_tile); });
  });
  pool.for_each(tasks, [&](int task, Scratch& scratch) {
    last_with(bands, count, &BandPlan::first_task, task).with_nearest(pool.copies(), [&](const BandPlan& band) {
      const Task own = band.task(task - band.first_task);
      with_arithmetic<OnUnit>(band, [&](auto arithmetic) { arithmetic.run(band, own, scratch); });
    });
  });
}

}  // namespace relight::RELIGHT_ISA
