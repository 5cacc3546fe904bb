// Instantiates every kernel for one traits struct. isa/portable.cpp documents the traits.
#pragma once

#include "activations.h"
#include "adamw.h"
#include "attention.h"
#include "dense.h"
#include "elementwise.h"
#include "exact.h"
#include "feedback.h"
#include "formula.h"
#include "int8.h"
#include "read.h"
#include "recurrent.h"
#include "transposed.h"
#include "trellis/int8.h"
#include "trial.h"
#include "viterbi.h"

namespace anybit {
namespace {

// `Decoder` may differ from `I` in how it decodes a trellis, where that is most of the work.
template <class I, class Decoder = I>
constexpr Kernels kernels_for() {
    static_assert(kMaxSliceTokens % I::kInt8Tokens == 0 && kMaxSliceTokens % I::kExactTokens == 0);
    static_assert(I::kFewTokens <= kMaxFewTokens);
    return {
        I::kPanelTiles,
        {I::kFewTokens, I::kInt8Tokens, prepare_int8<I>, one_int8<I>, few_int8<I>, many_int8<I>},
        {kFewExactTokens, I::kExactTokens, prepare_exact<I>, nullptr, few_exact<I>, many_exact<I>},
        {{I::kFewTokens, kTrellisTokens<I>, prepare_trellis<I>, one_trellis<Decoder>,
          few_trellis<Decoder>, many_trellis<I>},
         rotate_back<I>,
         dequantize_trellis<I>},
        transposed_int8<I>,
        adamw_block<I>,
        run_trial<I>,
        audition<I>,
        viterbi<I>,
        read<I>,
        {dense<I>, activate<I>, soft_cap<I>, apply<I>, reduce<I>},
        attention_kernels<I>(),
        recurrent_kernels<I>(),
    };
}

}  // namespace
}  // namespace anybit
