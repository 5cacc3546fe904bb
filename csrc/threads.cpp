#include "threads.h"

#include <atomic>
#include <new>
#include <thread>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace anybit {

namespace {

std::atomic<ParallelFor> host_parallel_for{nullptr};

// Each thread owns a run of neighbouring tasks, so that its reads form one stream, and helps with
// the others' runs when it is done, since cores differ in speed.
struct alignas(64) Cursor {
    std::atomic<uint64_t> state{0};  // phase in the high half, tasks taken in the low half

    // The next of `count` tasks in this phase, or -1.
    int64_t take(uint64_t phase, int64_t count) {
        uint64_t seen = state.load(std::memory_order_relaxed);
        while (seen >> 32 <= phase) {
            const int64_t taken = seen >> 32 == phase ? int64_t(seen & 0xffffffff) : 0;
            if (taken >= count) break;
            if (state.compare_exchange_weak(seen, phase << 32 | uint64_t(taken + 1),
                                            std::memory_order_relaxed))
                return taken;
        }
        return -1;
    }
};

struct Region {
    const std::vector<Phase>& phases;
    std::vector<Cursor> cursors;
    alignas(64) std::atomic<int64_t> finished{0};
    std::atomic<bool> failed{false};

    void wait_for(int64_t tasks) const {
        constexpr int kSpinsBeforeYield = 2000;
        for (int spins = 0; finished.load(std::memory_order_acquire) < tasks; ++spins) {
            if (failed.load(std::memory_order_relaxed)) return;
            if (spins > kSpinsBeforeYield) std::this_thread::yield();
#if defined(__x86_64__)
            _mm_pause();
#endif
        }
    }

    void work(int64_t thread) {
        const int64_t threads = int64_t(cursors.size());
        int64_t earlier_tasks = 0;
        for (uint64_t index = 0; index < phases.size(); ++index) {
            wait_for(earlier_tasks);
            if (failed.load(std::memory_order_relaxed)) return;
            const Phase& phase = phases[index];
            int64_t done = 0;
            for (int64_t step = 0; step < threads; ++step) {
                const int64_t owner = (thread + step) % threads;
                const int64_t first = phase.tasks * owner / threads;
                const int64_t count = phase.tasks * (owner + 1) / threads - first;
                for (int64_t task; (task = cursors[owner].take(index, count)) >= 0; ++done)
                    phase.run(first + task);
            }
            if (done) finished.fetch_add(done, std::memory_order_release);
            earlier_tasks += phase.tasks;
        }
    }
};

}  // namespace

void set_parallel_for(ParallelFor parallel_for) { host_parallel_for = parallel_for; }

void run_phases(const std::vector<Phase>& phases, int threads) {
    const ParallelFor parallel_for = host_parallel_for;
    if (threads <= 1 || !parallel_for) {
        for (const Phase& phase : phases)
            for (int64_t task = 0; task < phase.tasks; ++task) phase.run(task);
        return;
    }
    Region region{phases, std::vector<Cursor>(threads)};
    const auto body = [](int64_t thread, int64_t, void* context) {
        Region& shared = *static_cast<Region*>(context);
        try {
            shared.work(thread);
        } catch (const std::bad_alloc&) {  // the only thing that a task can throw
            shared.failed = true;
        }
    };
    if (parallel_for(0, threads, 1, body, &region) != 0 || region.failed) throw std::bad_alloc();
}

}  // namespace anybit
