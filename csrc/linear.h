// Cuts a product into tasks for the thread pool.
#pragma once

#include <vector>

#include "kernels/api.h"
#include "scratch.h"

namespace anybit {

// A product as two phases: `prepare` for each token, then `compute` for each task.
class ProductTasks {
  public:
    // `threads` is this product's share of them, where others run in the same phase.
    ProductTasks(const Kernels& kernels, const Product& product, bool exact, double threads);

    void take_memory(Scratch& scratch);
    // Reads what `other` prepares from the same input, if that has the form that this one needs.
    bool share_input(const ProductTasks& other);
    void prepare(int64_t token) const;
    int64_t compute_tasks() const { return row_tasks_ * token_tasks_; }
    void compute(int64_t task) const;
    // Reads a task's weights into this core's cache.
    void warm(int64_t task) const;

  private:
    int64_t token_splits(double threads) const;
    void prepare_for_amx(Product p, int64_t token) const;
    int64_t partner_of(int64_t tile) const;

    const Kernels& kernels_;
    const ProductKernels& path_;
    Product p_;
    bool amx_, one_, few_;
    int64_t padded_tokens_, tiles_each_, row_tasks_, tokens_each_, token_tasks_;
};

// Room to rotate one of a trellis matrix's tokens or rows. The thread's next call reuses it.
float* rotation_work(const Matrix& matrix);

// y[tokens, rows] = x[tokens, cols] * matrix^T + bias. With `exact`, x is not rounded to int8.
void linear(const Kernels& kernels, const Matrix& matrix, const float* x, const float* bias,
            float* y, int64_t tokens, bool exact, int threads);

// Several such products in one parallel region. Each needs its matrix, x, y and tokens.
void linear_grouped(const Kernels& kernels, const std::vector<Product>& products, bool exact,
                    int threads);

}  // namespace anybit
