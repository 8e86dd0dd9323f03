// Which of the compiled instruction sets this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#if defined(RELIGHT_HAS_neon)
#include <sys/auxv.h>
#endif

#include "kernels.h"

namespace relight {

// Best first.
inline std::vector<std::pair<std::string, const Kernels*>> usable_kernels() {
  std::vector<std::pair<std::string, const Kernels*>> usable;
#if defined(RELIGHT_HAS_avx512)
  // Every processor with AVX-512's BW also has its F, DQ and VL.
  if (__builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512vnni")) usable.emplace_back("avx512_vnni", &avx512_vnni::kKernels);
    usable.emplace_back("avx512", &avx512::kKernels);
  }
#endif
#if defined(RELIGHT_HAS_avx2)
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.emplace_back("avx2", &avx2::kKernels);
#endif
#if defined(RELIGHT_HAS_neon)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.emplace_back("neon", &neon::kKernels);
#endif
  usable.emplace_back("portable", &portable::kKernels);
#if defined(RELIGHT_HAS_wide)
  usable.emplace_back("wide", &wide::kKernels);
#endif
  return usable;
}

}  // namespace relight
