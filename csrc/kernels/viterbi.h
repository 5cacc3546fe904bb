// Viterbi's search, with a row in each float lane. No multiply is fused, so every instruction set
// gives the same codes.
//
// States j and j + 32 both lead to 2j and 2j + 1, which take over their memory. So at column t,
// state s lies in the slot whose number is s rotated right by t.
#pragma once

#include "unroll.h"
#include "viterbi_api.h"

namespace anybit {
namespace {

// Of a branch, whose bit k is the path's bit k columns ago.
template <class T>
constexpr T subset_of(T branch) {
    return ((branch ^ branch >> 1 ^ branch >> 6) & 1) << 1 | ((branch >> 2 ^ branch >> 4) & 1);
}

constexpr int slot_of(int state, int turns) {
    return (state | state << kPathMemory) >> turns & (kPathStates - 1);
}

// The traits have no float comparison; the compiler's own vectors do.
template <int Count>
struct PathLanes {
    typedef float Floats __attribute__((vector_size(4 * Count)));
    typedef int32_t Ints __attribute__((vector_size(4 * Count)));
};

template <class I>
class Viterbi {
    using Floats = typename PathLanes<I::kRows>::Floats;
    using Ints = typename PathLanes<I::kRows>::Ints;
    static constexpr int kHalf = kPathStates / 2;

  public:
    struct Memory {
        Floats aims[kMaxPathCols];
        Ints nearest[kMaxPathCols];
        Ints decisions[kMaxPathCols][2];  // bit j of word u: state 2j + u came from j + 32
        Floats totals[kPathStates], shifts[kPathStates];
        Floats misses[kPathStates][kOwnMisses];  // column t's is at t % kOwnMisses
    };
    static_assert(sizeof(Memory) <= kPathScratch * sizeof(float));

    Viterbi(const Paths& paths, int first_row)
        : p(paths),
          m(*reinterpret_cast<Memory*>(paths.scratch)),
          first(first_row),
          rows(smaller(I::kRows, paths.rows - first_row)) {}

    void run() {
        start();
        for (int col = 0; col < p.cols; ++col) p.feedback ? step_with_feedback(col) : step(col);
        trace_back();
    }

  private:
    void start() {
        Ints state = {};
        for (int lane = 0; lane < I::kRows; ++lane) {
            const int row = first + smaller(lane, rows - 1);
            for (int col = 0; col < p.cols; ++col) m.aims[col][lane] = p.aims[row * p.cols + col];
            for (int at = 0; at < kPathMemory; ++at)
                state[lane] = state[lane] << 1 | (p.before[row * kPathMemory + at] & 1);
        }
        for (int each = 0; each < kPathStates; ++each)
            m.totals[each] = state == each ? Floats{} : Floats{} + __builtin_inff();
        if (!p.feedback) return;
        std::memset(m.shifts, 0, sizeof m.shifts);
        std::memset(m.misses, 0, sizeof m.misses);
    }

    ANYBIT_INLINE void find_nearest(int col, Floats aim, Floats* levels) {
        const Floats low = Floats{} - kLevelBound, high = Floats{} + (kLevelBound - 1);
        const Floats raised = aim > low ? aim : low;  // NaN too
        const Floats bounded = raised < high ? raised : high;
        const Ints whole = __builtin_convertvector(bounded, Ints);
        const Ints is_above = __builtin_convertvector(whole, Floats) > bounded;
        m.nearest[col] = whole + is_above + kLevelBound;
        float found[4][I::kRows];
        for (int lane = 0; lane < I::kRows; ++lane)
            for (int subset = 0; subset < 4; ++subset)
                found[subset][lane] = p.nearest[m.nearest[col][lane]].levels[subset];
        std::memcpy(levels, found, sizeof found);
    }

    void step(int col) {
        Floats losses[4];
        find_nearest(col, m.aims[col], losses);
        for (Floats& each : losses) each = (m.aims[col] - each) * (m.aims[col] - each);
        Ints decisions[2] = {};
        const int turns = col % kPathMemory;
        unroll<kHalf>([&](auto j) ANYBIT_LAMBDA {
            Floats* slots[] = {m.totals + slot_of(j, turns), m.totals + slot_of(j + kHalf, turns)};
            const Floats lower = *slots[0], upper = *slots[1];
            unroll<2>([&](auto u) ANYBIT_LAMBDA {
                const int subset = subset_of(2 * j + u);
                const Floats a = lower + losses[subset], b = upper + losses[subset ^ 2];
                decisions[u] = b < a ? decisions[u] | int32_t(1u << j) : decisions[u];
                *slots[u] = b < a ? b : a;
            });
        });
        std::memcpy(m.decisions[col], decisions, sizeof decisions);
    }

    // Each survivor aims at a value of its own, which makes up for its latest misses. Older ones
    // are taken from the best survivor, as are the four levels to choose from.
    void step_with_feedback(int col) {
        const int turns = col % kPathMemory, newest = col % kOwnMisses;
        Floats least = m.totals[0], shift = m.shifts[0], oldest = m.misses[0][newest];
        for (int slot = 1; slot < kPathStates; ++slot) {
            const Ints is_better = m.totals[slot] < least;
            least = is_better ? m.totals[slot] : least;
            shift = is_better ? m.shifts[slot] : shift;
            oldest = is_better ? m.misses[slot][newest] : oldest;
        }
        if (col >= kOwnMisses)
            for (int later = col + 1; later < p.cols; ++later)
                m.aims[later] += oldest * p.feedback[later * p.cols + col - kOwnMisses];
        float shares[kOwnMisses] = {};  // of each miss, in the next column's aim
        if (col + 1 < p.cols)
            for (int past = larger(0, col + 1 - kOwnMisses); past <= col; ++past)
                shares[past % kOwnMisses] = p.feedback[(col + 1) * p.cols + past];
        const float newest_share = shares[newest], importance = p.importance[col];
        shares[newest] = 0;

        Floats gaps[4];
        find_nearest(col, m.aims[col] + shift, gaps);
        for (Floats& each : gaps) each = m.aims[col] - each;
        Ints decisions[2] = {};
        for (int j = 0; j < kHalf; ++j) {
            const int slots[] = {slot_of(j, turns), slot_of(j + kHalf, turns)};
            Floats totals[2], misses[2], sums[2] = {};
            Ints is_upper[2];
            unroll<2>([&](auto u) ANYBIT_LAMBDA {
                const int subset = subset_of(2 * j + u);
                const Floats lower = gaps[subset] + m.shifts[slots[0]];
                const Floats upper = gaps[subset ^ 2] + m.shifts[slots[1]];
                const Floats a = m.totals[slots[0]] + lower * lower * importance;
                const Floats b = m.totals[slots[1]] + upper * upper * importance;
                is_upper[u] = b < a;
                decisions[u] |= is_upper[u] & int32_t(1u << j);
                totals[u] = is_upper[u] ? b : a;
                misses[u] = is_upper[u] ? upper : lower;
            });
            Floats *own = m.misses[slots[0]], *other = m.misses[slots[1]];
            unroll<kOwnMisses>([&](auto at) ANYBIT_LAMBDA {
                const Floats lower = own[at], upper = other[at];
                sums[0] += lower * shares[at], sums[1] += upper * shares[at];
                own[at] = is_upper[0] ? upper : lower, other[at] = is_upper[1] ? upper : lower;
            });
            unroll<2>([&](auto u) ANYBIT_LAMBDA {
                m.totals[slots[u]] = totals[u];
                m.misses[slots[u]][newest] = misses[u];
                m.shifts[slots[u]] = (is_upper[u] ? sums[1] : sums[0]) + misses[u] * newest_share;
            });
        }
        std::memcpy(m.decisions[col], decisions, sizeof decisions);
    }

    void trace_back() {
        Ints state = {};
        Floats least = m.totals[0];
        for (int each = 1; each < kPathStates; ++each) {
            const Floats total = m.totals[slot_of(each, p.cols % kPathMemory)];
            state = total < least ? Ints{} + each : state;
            least = total < least ? total : least;
        }
        for (int col = p.cols - 1; col >= 0; --col) {
            const Ints word = (state & 1) != 0 ? m.decisions[col][1] : m.decisions[col][0];
            const Ints branch = state | (word >> (state >> 1) & 1) << kPathMemory;
            const Ints subset = subset_of(branch);
            for (int lane = 0; lane < rows; ++lane) {
                const int upper = p.nearest[m.nearest[col][lane]].upper_bits[subset[lane]];
                p.codes[(first + lane) * p.cols + col] = uint8_t(upper << 1 | (state[lane] & 1));
            }
            state = branch >> 1;
        }
    }

    const Paths& p;
    Memory& m;
    const int first, rows;
};

template <class I>
void viterbi(const Paths& paths) {
    for (int row = 0; row < paths.rows; row += I::kRows) Viterbi<I>(paths, row).run();
}

}  // namespace
}  // namespace anybit
