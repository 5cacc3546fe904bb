// Cuts a product into tasks for the thread pool.
#pragma once

#include "kernels/api.h"
#include "scratch.h"

namespace anybit {

// A product of at most kMaxSliceTokens tokens, as two phases: all of `prepare`, then `compute`.
class ProductTasks {
  public:
    ProductTasks(const Kernels& kernels, const Product& product, bool exact, int threads,
                 Scratch& scratch);

    int64_t prepare_tasks() const { return passes_; }
    void prepare(int64_t task) const;
    int64_t compute_tasks() const { return row_tasks_ * token_tasks_; }
    void compute(int64_t task) const;

  private:
    const Kernels& kernels_;
    const ProductKernels& path_;
    Product p_;
    bool one_, few_;
    int64_t passes_, tiles_each_, row_tasks_, tokens_each_, token_tasks_;
};

// y[tokens, rows] = x[tokens, cols] * matrix^T + bias. With `exact`, x is not rounded to int8.
void linear(const Kernels& kernels, const Matrix& matrix, const float* x, const float* bias,
            float* y, int64_t tokens, bool exact, int threads);

}  // namespace anybit
