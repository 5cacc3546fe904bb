// Evaluates a formula of anybit/ir/formula.py: a term at a time, over blocks of columns that stay
// in L1.
#pragma once

#include <vector>

#include "../kernels/api.h"

namespace anybit {

struct Term {
    enum class Kind { kInput, kConstant, kPosition, kApply, kReduce } kind;
    Function function;             // a reduction's is kAdd or kMax
    std::vector<int> operands;     // earlier terms, or an input's own number
    int64_t group;                 // of a reduction
    std::vector<int32_t> columns;  // of an input, if it is gathered
    std::vector<float> values;     // of a constant: one, or one for each column
};

class Formula {
  public:
    // The last term is the result.
    Formula(std::vector<Term> terms, int64_t width);

    // For one token. `out` may be an input that is not gathered.
    void evaluate(const Kernels& kernels, const float* const* inputs, float position,
                  float* out) const;

  private:
    // Columns first, first + step and so on.
    struct Run {
        int32_t first, step, count;
    };
    struct Instruction : Term {
        int place;                           // its register, which may also be an operand's
        std::vector<std::vector<Run>> runs;  // of a gather, for each block
    };

    static std::vector<Run> runs_of(const int32_t* columns, int64_t count);
    static const float* gather(const std::vector<Run>& runs, const float* x, float* out);

    std::vector<Instruction> instructions_;
    int64_t width_, block_;
    int registers_ = 0;
};

}  // namespace anybit
