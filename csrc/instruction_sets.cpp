#include "instruction_sets.h"

#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace relight {
namespace {

// Enough rows for two tiles of different heights, and inputs that end inside a group.
std::vector<float> sample_product(const Kernels& kernels, Dtype dtype, int bits, int group, Arithmetic arithmetic) {
  constexpr int kRows = 17, kInputs = 288, kOutputs = 2 * kLanes;
  std::vector<float> values(kOutputs * kInputs), out(kRows * kOutputs);
  std::minstd_rand random;
  for (float& value : values) value = float(int(random() % 2001) - 1000);
  const std::size_t panel_bytes = kLanes * (kInputs * bits / 8 + ceil_div(kInputs, group) * sizeof(float));
  std::vector<char> panels(2 * panel_bytes);
  const Matrix matrix{panels.data(),    dtype,      2,           kInputs, group, Dtype::kFloat32,
                      Shift::kMidpoint, arithmetic, panel_bytes, nullptr};
  ThreadPool pool(1);
  kernels.pack(pool, matrix, 0, {values.data(), Dtype::kFloat32, kOutputs, nullptr, nullptr});
  const Band band{matrix, 0, 0, 0, kOutputs, 1};
  Step step{};
  step.tokens = kRows;
  kernels.products.multiply(pool, step, {values.data(), kInputs, false},
                            {&band, 1, {}, Activation::kNone, false, false}, {out.data(), kOutputs, false});
  return out;
}

// One head of one sequence, whose tokens fill two tiles of the cache but for one place.
std::vector<float> sample_attention(const Kernels& kernels) {
  constexpr int kBlock = 2 * kLanes, kTokens = kBlock - 1, kDim = 2 * kLanes;
  std::vector<float> values(kTokens * kDim), out(values.size());
  std::minstd_rand random;
  for (float& value : values) value = float(int(random() % 2001) - 1000) / 1000;
  std::vector<std::int32_t> positions(kTokens);
  std::iota(positions.begin(), positions.end(), 0);
  const std::int32_t starts[] = {0, kTokens};
  const Step step{kTokens, 1, 0, nullptr, positions.data(), positions.data(), nullptr, starts, starts, starts, nullptr};
  std::vector<std::int16_t> block(kBlock * (2 + 2 * kDim));
  const KvLayer cache{block.data(), Dtype::kInt16, block.size(), kBlock, 1, kDim, 0};
  const Heads heads{{values.data(), kDim, false}, 0, 1, kDim, kDim, {}, {}};
  ThreadPool pool(1);
  kernels.write_kv(pool, step, heads, heads, cache);
  kernels.products.int16_attention(pool, step, heads.rows, cache, 0.2f, {0}, nullptr, {out.data(), kDim, false});
  return out;
}

#if defined(RELIGHT_HAS_avx_vnni) || defined(RELIGHT_HAS_avx512)
// Older compilers don't know these features by name.
bool has_feature(int subleaf, int reg, int bit) {
  unsigned regs[4];
  return __get_cpuid_count(7, subleaf, regs, regs + 1, regs + 2, regs + 3) && regs[reg] >> bit & 1;
}
#endif

#if defined(RELIGHT_HAS_avx512)
// Linux lends the tiles only to a process that asks. It refuses before 5.16, and so do some sandboxes.
bool may_use_amx() {
#if defined(__linux__)
  constexpr int kEdx = 3, kTiles = 24, kInt8 = 25, kRequestPermission = 0x1023, kTileData = 18;
  return has_feature(0, kEdx, kTiles) && has_feature(0, kEdx, kInt8) &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

std::vector<InstructionSet> find_sets() {
  std::vector<InstructionSet> sets;
#if defined(RELIGHT_HAS_avx512)
  // Every processor with AVX-512's BW also has its F, DQ and VL.
  if (__builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (may_use_amx()) add_extension(sets, "amx", avx512::kKernels, avx512_vnni::kUnitProducts);
      add_extension(sets, "avx512_vnni", avx512::kKernels, avx512_vnni::kProducts);
    }
    sets.push_back({"avx512", avx512::kKernels});
  }
#endif
#if defined(RELIGHT_HAS_avx2)
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#if defined(RELIGHT_HAS_avx_vnni)
    constexpr int kEax = 0, kAvxVnni = 4;
    if (has_feature(1, kEax, kAvxVnni)) add_extension(sets, "avx_vnni", avx2::kKernels, avx_vnni::kProducts);
#endif
    sets.push_back({"avx2", avx2::kKernels});
  }
#endif
#if defined(RELIGHT_HAS_neon)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    constexpr unsigned long kI8mm = 1 << 13;
    if (getauxval(AT_HWCAP2) & kI8mm) add_extension(sets, "neon_i8mm", neon::kKernels, neon::kUnitProducts);
    sets.push_back({"neon", neon::kKernels});
  }
#endif
  sets.push_back({"portable", portable::kKernels});
  return sets;
}

}  // namespace

void add_extension(std::vector<InstructionSet>& sets, const std::string& name, Kernels base, const Products& products) {
  Kernels extended = base;
  extended.products = products;
  const auto agree = [&](auto... how) { return sample_product(base, how...) == sample_product(extended, how...); };
  if (agree(Dtype::kInt12, 12, 256, Arithmetic::kInt16) && agree(Dtype::kInt8, 8, 32, Arithmetic::kIntegers) &&
      agree(Dtype::kInt4, 4, 16, Arithmetic::kIntegers) && sample_attention(base) == sample_attention(extended)) {
    sets.push_back({name, extended});
  } else {
    std::fprintf(stderr, "The %s kernels give wrong results on this processor, so they are not used.\n", name.c_str());
  }
}

const std::vector<InstructionSet>& usable_sets() {
  static const std::vector<InstructionSet> sets = find_sets();
  return sets;
}

}  // namespace relight
