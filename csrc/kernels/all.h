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
#include "trial.h"
#include "viterbi.h"

namespace anybit {
namespace {

template <class I>
constexpr Kernels kernels_for() {
    static_assert(kMaxSliceTokens % I::kInt8Tokens == 0 && kMaxSliceTokens % I::kExactTokens == 0);
    static_assert(I::kFewTokens <= kMaxFewTokens);
    return {
        I::kPanelTiles,
        {I::kFewTokens, I::kInt8Tokens, prepare_int8<I>, few_int8<I>, many_int8<I>},
        {kFewExactTokens, I::kExactTokens, prepare_exact<I>, few_exact<I>, many_exact<I>},
        one_int8<I>,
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
