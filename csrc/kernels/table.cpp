// Compiled once for each instruction set, into the namespace that RELIGHT_ISA names.
#include "attention.h"
#include "convolution.h"
#include "encoder_attention.h"
#include "indexer.h"
#include "packing.h"
#include "peaks.h"
#include "pooling.h"
#include "product.h"
#include "recurrence.h"
#include "routing.h"
#include "sampling.h"

namespace relight::RELIGHT_ISA {

const Products kProducts = {multiply<false>, attention_with<Int16Span>, compute};
#if defined(RELIGHT_MATRIX_UNIT)
const Products kUnitProducts = {multiply<true>, attention_with<Int16Span>, compute_on_unit};
#endif

#if !defined(RELIGHT_ONLY_PRODUCTS)
const Kernels kKernels = {
    .products = {multiply<false>, attention_with<Int16Span>, compute},
    .pack = pack,
    .embed = embed,
    .embed_by_adapter = embed_by_adapter,
    .norm = norm,
    .scale = scale,
    .clamp = clamp,
    .add = add,
    .join = join,
    .multiply_elements = multiply_elements,
    .activate = activate,
    .route = route,
    .mix = mix,
    .group_by_adapter = group_by_adapter,
    .split_by_adapter = split_by_adapter,
    .select_logit_rows = select_logit_rows,
    .rotary_angles = rotary_angles,
    .prepare_heads = prepare_heads,
    .write_kv = write_kv,
    .convolve = convolve,
    .recur = recur,
    .float_attention = attention<>,
    .encoder_attention = encoder_attention,
    .pool_rows = pool_rows,
    .write_latent = write_latent,
    .select_positions = select_positions,
    .latent_attention = latent_attention,
    .sample = sample,
    .score = score,
    .read_memory = read_memory,
};
#endif

}  // namespace relight::RELIGHT_ISA
