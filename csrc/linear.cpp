#include "linear.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/trellis/tile.h"
#include "threads.h"

namespace anybit {

namespace {

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Below this many multiplications, waking the pool costs more than it saves.
constexpr int64_t kSerialWork = 1 << 16;

// AMX works on 16 tokens, however few there are. By their cycles, VNNI is no slower below this.
constexpr int64_t kLeastAmxTokens = 12;
// AMX reads activations faster than L3 gives them, so a slice's must fit an L2 of 2 MB.
constexpr int64_t kAmxSliceBytes = 5 << 18;
// Each slice decodes its weights anew, which costs little from this many tokens.
constexpr int64_t kLongSlice = 128;

bool rotate_alike(const Matrix& a, const Matrix& b) {
    if (!is_trellis(a) || !is_trellis(b)) return is_trellis(a) == is_trellis(b);
    return !std::memcmp(a.data + a.column_scales_at, b.data + b.column_scales_at, 2 * a.cols);
}

}  // namespace

ProductTasks::ProductTasks(const Kernels& kernels, const Product& product, bool exact,
                           double threads)
    : kernels_(kernels),
      path_(exact                        ? kernels.exact
            : is_trellis(product.matrix) ? kernels.trellis.int8
                                         : kernels.int8),
      p_(product),
      amx_(kernels.amx && !exact && p_.tokens >= kLeastAmxTokens),
      one_(path_.one && p_.tokens == 1),
      few_(!amx_ && p_.tokens <= path_.few_tokens) {
    p_.interleave = amx_ ? kAmxTokens : few_ ? int(p_.tokens) : path_.many_tokens;
    const int64_t passes = ceil_div(p_.tokens, p_.interleave);
    padded_tokens_ = passes * p_.interleave;
    tiles_each_ = amx_ ? kAmxTiles : one_ ? 2 : few_ ? 1 : kernels.panel_tiles;
    row_tasks_ = ceil_div(p_.matrix.tiles, tiles_each_);
    tokens_each_ = ceil_div(passes, token_splits(threads)) * p_.interleave;
    token_tasks_ = ceil_div(p_.tokens, tokens_each_);
}

// Tokens are split where there are too many for a slice, or the rows leave threads idle. While
// slices stay long they are split further, since all threads wait for a slow core's last task.
int64_t ProductTasks::token_splits(double threads) const {
    const auto to_give_each = [&](int tasks) {
        return int64_t(std::ceil(tasks * threads / double(row_tasks_)));
    };
    const int64_t cached = std::max(kLongSlice, kAmxSliceBytes / (p_.matrix.blocks * kBlockCols));
    return std::max({ceil_div(p_.tokens, kMaxSliceTokens), amx_ ? ceil_div(p_.tokens, cached) : 1,
                     to_give_each(amx_ ? 1 : 4),
                     std::min(to_give_each(8), p_.tokens / kLongSlice)});
}

void ProductTasks::take_memory(Scratch& scratch) {
    const int64_t blocks = padded_tokens_ * p_.matrix.blocks;
    if (&path_ == &kernels_.exact) {
        p_.columns = scratch.take<float>(blocks * kBlockCols);
    } else {
        p_.blocks = scratch.take<ActivationBlock>(blocks + (amx_ ? padded_tokens_ : 0));
        if (p_.matrix.has_offsets) p_.block_sums = scratch.take<float>(blocks);
        if (is_trellis(p_.matrix)) p_.token_scales = scratch.take<TokenScale>(padded_tokens_);
    }
}

bool ProductTasks::share_input(const ProductTasks& other) {
    const Matrix &ours = p_.matrix, &theirs = other.p_.matrix;
    if (&path_ != &other.path_ || ours.code_bias != theirs.code_bias ||
        ours.has_offsets > theirs.has_offsets || ours.order != theirs.order ||
        !rotate_alike(ours, theirs))
        return false;
    p_.blocks = other.p_.blocks, p_.block_sums = other.p_.block_sums, p_.columns = other.p_.columns;
    p_.token_scales = other.p_.token_scales;
    return true;
}

void ProductTasks::prepare(int64_t token) const {
    const int64_t end = token + 1 < p_.tokens ? token + 1 : padded_tokens_;
    Product p = p_;
    if (is_trellis(p.matrix)) p.work = rotation_work(p.matrix);
    for (; token < end; ++token) amx_ ? prepare_for_amx(p, token) : path_.prepare(p, token);
}

// The token is rounded as a product of its own, by the very code that serves one token.
void ProductTasks::prepare_for_amx(Product p, int64_t token) const {
    thread_local Scratch scratch;
    scratch.reset();
    p.blocks = scratch.take<ActivationBlock>(p.matrix.blocks);
    p.interleave = 1, p.tokens = token < p_.tokens;
    if (p.tokens) p.x += token * p.matrix.cols;
    if (p.block_sums) p.block_sums += token * p.matrix.blocks;
    if (p.token_scales) p.token_scales += token;
    path_.prepare(p, 0);
    kernels_.amx->arrange(p_, token, p.blocks);
}

int64_t ProductTasks::partner_of(int64_t tile) const {
    return tile + row_tasks_ < p_.matrix.tiles ? tile + row_tasks_ : tile;
}

// These are loads, since a core drops the prefetches that it has no room for, and GCC drops a
// function that only prefetches.
void ProductTasks::warm(int64_t task) const {
    const Matrix& m = p_.matrix;
    const int64_t first = one_ ? task : task % row_tasks_ * tiles_each_;
    const int64_t last = one_ ? partner_of(task) : std::min(first + tiles_each_, m.tiles) - 1;
    const volatile uint8_t* streams[] = {tile_of(m, first), tile_of(m, last)};
    for (int64_t at = 0; at < m.tile_bytes; at += kLineBytes)
        for (const volatile uint8_t* stream : streams) static_cast<void>(uint8_t{stream[at]});
}

void ProductTasks::compute(int64_t task) const {
    const int64_t tiles = p_.matrix.tiles;
    if (one_) return path_.one(p_, task, partner_of(task));
    const int64_t tile = task % row_tasks_ * tiles_each_, token = task / row_tasks_ * tokens_each_;
    const Slice slice{tile, std::min(tile + tiles_each_, tiles), token,
                      std::min(token + tokens_each_, p_.tokens)};
    (amx_ ? kernels_.amx->many : few_ ? path_.few : path_.many)(p_, slice);
}

float* rotation_work(const Matrix& matrix) {
    thread_local Scratch scratch;
    scratch.reset();
    return scratch.take<float>(rotation_floats(matrix.blocks));
}

void linear(const Kernels& kernels, const Matrix& matrix, const float* x, const float* bias,
            float* y, int64_t tokens, bool exact, int threads) {
    thread_local Scratch scratch;
    if (matrix.rows * matrix.cols * tokens < kSerialWork) threads = 1;
    for (int64_t first = 0; first < tokens; first += kMaxSliceTokens) {
        Product p{};
        p.matrix = matrix;
        p.x = x + first * matrix.cols;
        p.bias = bias;
        p.y = y + first * matrix.rows;
        p.tokens = std::min<int64_t>(kMaxSliceTokens, tokens - first);
        ProductTasks tasks(kernels, p, exact, threads);
        scratch.reset();
        tasks.take_memory(scratch);
        run_phases({{p.tokens, [&](int64_t token) { tasks.prepare(token); }},
                    {tasks.compute_tasks(), [&](int64_t task) { tasks.compute(task); },
                     [&](int64_t task) { tasks.warm(task); }}},
                   threads);
    }
}

void linear_grouped(const Kernels& kernels, const std::vector<Product>& products, bool exact,
                    int threads) {
    thread_local Scratch scratch;
    scratch.reset();
    std::vector<ProductTasks> members;
    std::vector<int64_t> token_starts{0}, task_starts{0};
    double tokens = 0;
    for (const Product& p : products) tokens += double(p.tokens);
    for (const Product& p : products) {
        if (!p.tokens) continue;
        members.emplace_back(kernels, p, exact, double(threads * p.tokens) / tokens)
            .take_memory(scratch);
        token_starts.push_back(token_starts.back() + p.tokens);
        task_starts.push_back(task_starts.back() + members.back().compute_tasks());
    }
    const auto phase = [&](const std::vector<int64_t>& starts, auto work) {
        return Phase{starts.back(), [&starts, &members, work](int64_t task) {
                         const auto start =
                             std::upper_bound(starts.begin(), starts.end(), task) - 1;
                         (members[start - starts.begin()].*work)(task - *start);
                     }};
    };
    run_phases(
        {phase(token_starts, &ProductTasks::prepare), phase(task_starts, &ProductTasks::compute)},
        threads);
}

}  // namespace anybit
