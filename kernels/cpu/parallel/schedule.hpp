// Runs blocks of work on threads. Partial sums are added in block order, so results repeat bit for
// bit at any thread count. No thread outlives the call, because a pool would hang after a fork.
#pragma once

#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "parallel/simd.hpp"

namespace psi {

// Runs work(thread, block, slot) for every block, then commit(slot) in block order.
// A block's slot is not reused until it is committed. Neither function may throw.
template <class Work, class Commit, class Stop>
void run_in_order(Index blocks, Index threads, Index slots, Work&& work, Commit&& commit,
                  Stop&& should_stop) {
  std::mutex mutex;
  std::condition_variable slot_freed;
  std::vector<bool> finished(slots, false);
  Index claimed = 0, committed = 0;

  const auto serve = [&](Index thread) {
    std::unique_lock<std::mutex> lock(mutex);
    for (;;) {
      slot_freed.wait(lock, [&] { return claimed < committed + slots; });
      if (claimed == blocks || should_stop()) return;
      const Index block = claimed++;
      lock.unlock();
      work(thread, block, block % slots);
      lock.lock();
      finished[block % slots] = true;
      for (; finished[committed % slots]; ++committed) {
        commit(committed % slots);
        finished[committed % slots] = false;
      }
      slot_freed.notify_all();
    }
  };

  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  try {
    for (Index thread = 1; thread < threads; ++thread) helpers.emplace_back(serve, thread);
  } catch (const std::exception&) {
    // The system is out of threads. Those that started give the same result.
  }
  serve(0);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace psi
