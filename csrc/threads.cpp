#include "threads.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <thread>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace anybit {

namespace {

std::atomic<ParallelFor> host_parallel_for{nullptr};

struct Run {
    int64_t first, end;
};

// Each thread owns a share of neighbouring tasks, so that its reads form one stream, and helps with
// the others' when it is done, since cores differ in speed. The owner takes runs from the front and
// helpers from the back. Runs shrink with what is left, because each claim waits for all earlier
// stores, and the last ones must be short enough to even the threads out.
class alignas(64) Cursor {
  public:
    // An empty run when none is left.
    Run take(uint64_t phase, Run share, bool owner) {
        const int64_t count = share.end - share.first, grain = count / kMask + 1;
        const int64_t grains = (count + grain - 1) / grain;
        uint64_t seen = state_.load(std::memory_order_relaxed);
        while (seen >> 2 * kBits <= phase) {
            const uint64_t state = std::max(seen, phase << 2 * kBits);
            const int64_t front = state & kMask, back = grains - (state >> kBits & kMask);
            if (front >= back) break;
            const int64_t size = (back - front + 3) / 4, first = owner ? front : back - size;
            if (state_.compare_exchange_weak(seen, state + (uint64_t(size) << (owner ? 0 : kBits)),
                                             std::memory_order_relaxed))
                return {share.first + first * grain,
                        std::min(share.end, share.first + (first + size) * grain)};
        }
        return {};
    }

  private:
    static constexpr int kBits = 16;
    static constexpr int64_t kMask = (1 << kBits) - 1;
    std::atomic<uint64_t> state_{
        0};  // the phase, then the grains taken from the back and the front
};

// If each thread looked at every cursor and added to one counter, a phase would move threads^2
// lines, and end with all of them queueing for one. So neighbours first settle among themselves.
constexpr int64_t kTeamThreads = 8;

struct Team {
    alignas(64) std::atomic<int64_t> finished{0};  // of its shares' tasks, in this phase
    alignas(64) std::atomic<uint64_t> claimed{0};  // phases in which it has no task left to take
};

// In one wait, since more tasks' weights may push the first out of L2.
constexpr int64_t kMostWarmed = 8;

// Between cores that share no cache, a line takes as long to move as a small task takes to run. So
// whoever ends a phase goes straight on, and also runs the phases of one task that follow it.
struct Region {
    const std::vector<Phase>& phases;
    std::vector<Cursor> cursors;
    std::vector<Team> teams;
    alignas(64) std::atomic<int64_t> finished{0};
    std::atomic<bool> started{false}, failed{false};

    // False if a task has failed.
    bool wait_for(int64_t tasks) const {
        constexpr int kSpinsBeforeYield = 2000;
        for (int spins = 0; finished.load(std::memory_order_acquire) < tasks; ++spins) {
            if (failed.load(std::memory_order_relaxed)) return false;
            if (spins > kSpinsBeforeYield) std::this_thread::yield();
#if defined(__x86_64__)
            _mm_pause();
#endif
        }
        return true;
    }

    // Whether these were the last tasks before `end`.
    bool finish(int64_t tasks, int64_t end) {
        return tasks && finished.fetch_add(tasks, std::memory_order_acq_rel) + tasks == end;
    }

    // The same for a team, whose shares hold `all` tasks and are reported at once.
    bool finish_in(Team& team, int64_t tasks, int64_t all, int64_t end) {
        if (teams.size() == 1) return finish(tasks, end);
        if (!tasks || team.finished.fetch_add(tasks, std::memory_order_acq_rel) + tasks < all)
            return false;
        team.finished.store(0, std::memory_order_relaxed);
        return finish(all, end);
    }

    // Runs what is left of a team's shares of a phase. Returns whether that ended the phase.
    bool help(int64_t number, int64_t thread, uint64_t index, int64_t end) {
        Team& team = teams[number];
        const auto is_claimed = [&] {
            return team.claimed.load(std::memory_order_relaxed) > index;
        };
        const Phase& phase = phases[index];
        const int64_t threads = int64_t(cursors.size()), first = number * kTeamThreads;
        const int64_t size = std::min(kTeamThreads, threads - first);
        const auto start_of = [&](int64_t owner) { return phase.tasks * owner / threads; };
        const int64_t all = start_of(first + size) - start_of(first);
        for (int64_t step = 0; step < size; ++step) {
            const int64_t owner = first + (thread % kTeamThreads + step) % size;
            if (owner != thread && is_claimed()) return false;
            const Run share{start_of(owner), start_of(owner + 1)};
            if (share.first == share.end) continue;
            int64_t done = 0;
            for (Run run;
                 run = cursors[owner].take(index, share, owner == thread), run.first < run.end;)
                for (; run.first < run.end; ++done) phase.run(run.first++);
            if (finish_in(team, done, all, end)) return true;
        }
        if (teams.size() > 1 && !is_claimed())
            team.claimed.store(index + 1, std::memory_order_relaxed);
        return false;
    }

    // Memory would idle while one thread runs a phase or ends its last task. So until `tasks` are
    // finished, the others read the start of their own shares.
    void warm_until(int64_t tasks, const Phase& phase, int64_t thread) const {
        const int64_t threads = int64_t(cursors.size()), first = phase.tasks * thread / threads;
        const int64_t end = std::min(first + kMostWarmed, phase.tasks * (thread + 1) / threads);
        for (int64_t task = first; task < end && finished.load(std::memory_order_relaxed) < tasks;)
            phase.warm(task++);
    }

    void work(int64_t thread) {
        const int64_t team_count = int64_t(teams.size());
        int64_t end = 0;
        bool ended_last = !started.exchange(true, std::memory_order_relaxed);
        for (uint64_t index = 0; index < phases.size(); ++index) {
            const Phase& phase = phases[index];
            end += phase.tasks;
            if (phase.tasks <= 1) {
                if (phase.tasks && ended_last) phase.run(0), finish(1, end);
                continue;
            }
            if (!ended_last && phase.warm) warm_until(end - phase.tasks, phase, thread);
            if (!ended_last && !wait_for(end - phase.tasks)) return;
            ended_last = false;
            for (int64_t hop = 0; hop < team_count && !ended_last; ++hop)
                ended_last = help((thread / kTeamThreads + hop) % team_count, thread, index, end);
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
    Region region{phases, std::vector<Cursor>(threads),
                  std::vector<Team>((threads + kTeamThreads - 1) / kTeamThreads)};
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
