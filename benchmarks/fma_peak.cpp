// Independent multiply-adds and nothing else: the most that the cores can do.
#include <atomic>
#include <thread>
#include <vector>

#include "../kernels/cpu/parallel/simd.hpp"

using namespace psi;

constexpr Index kChains = 12, kSteps = 10000;

// Kept out of line, and free of calls, so that the chains stay in registers.
PSI_NOINLINE double run_batch(double start) {
  Vec chains[kChains], total{};
  PSI_UNROLL for (Index i = 0; i < kChains; ++i) chains[i] = splat(start + i);
  for (Index step = 0; step < kSteps; ++step) {
    PSI_UNROLL for (Vec& chain : chains) chain = fma(chain, splat(0.999), splat(0.001));
  }
  PSI_UNROLL for (const Vec chain : chains) total += chain;
  return sum_lanes(total);
}

extern "C" int multiply_adds(Index slots, Index threads) {
  std::atomic<Index> batches(slots / (kChains * kSteps * kLanes));
  std::atomic<double> sink(0);
  const auto work = [&] {
    double result = 0;
    while (batches-- > 0) result = run_batch(result);
    sink = result;
  };
  std::vector<std::thread> helpers;
  for (Index thread = 1; thread < threads; ++thread) helpers.emplace_back(work);
  work();
  for (std::thread& helper : helpers) helper.join();
  return sink > 0;
}
