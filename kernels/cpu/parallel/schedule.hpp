// Runs blocks of work on threads. Partial sums are added in block order, so results repeat bit for
// bit at any thread count. Each call starts its own threads, because a pool would hang after a
// fork.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "parallel/simd.hpp"

namespace psi {

// Which blocks are taken and which are done. The helpers share its ownership.
struct Progress {
  std::mutex mutex;
  std::condition_variable changed;
  std::vector<bool> finished;  // by slot
  Index claimed = 0, committed = 0;
  bool is_closed = false;  // if so, no block is left, and the caller may have returned
};

// Runs work(thread, block, slot) for every block, then commit(slot) in block order.
// A block's slot is not reused until it is committed. Neither function may throw.
//
// The caller waits for the blocks, and not for the helpers to start or to end, which can take
// longer than a small call's work. So a helper may touch the caller's data only while `is_closed`
// is false or it holds a block.
template <class Work, class Commit, class Stop>
void run_in_order(Index blocks, Index threads, Index slots, Work&& work, Commit&& commit,
                  Stop&& should_stop) {
  const auto shared = std::make_shared<Progress>();
  shared->finished.resize(slots);
  const auto serve = [shared, blocks, slots, &work, &commit, &should_stop](Index thread) {
    Progress& progress = *shared;
    std::unique_lock<std::mutex> lock(progress.mutex);
    for (;;) {
      progress.is_closed = progress.is_closed || progress.claimed == blocks || should_stop();
      if (progress.is_closed) return;
      if (progress.claimed == progress.committed + slots) {
        progress.changed.wait(lock);
        continue;
      }
      const Index block = progress.claimed++;
      lock.unlock();
      work(thread, block, block % slots);
      lock.lock();
      progress.finished[block % slots] = true;
      for (; progress.finished[progress.committed % slots]; ++progress.committed) {
        commit(progress.committed % slots);
        progress.finished[progress.committed % slots] = false;
      }
      progress.changed.notify_all();
    }
  };

  try {
    for (Index thread = 1; thread < threads; ++thread) std::thread(serve, thread).detach();
  } catch (const std::exception&) {
    // The system is out of threads. Those that started give the same result.
  }
  serve(0);

  constexpr int kPolls = 200;  // The last block often ends sooner than a sleeping thread wakes.
  std::unique_lock<std::mutex> lock(shared->mutex);
  for (int polls = 0; shared->committed < shared->claimed; ++polls) {
    if (polls < kPolls) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
    } else {
      shared->changed.wait(lock);
    }
  }
}

}  // namespace psi
