// Independent multiply-adds and nothing else: the most that the cores can do.
#include <atomic>
#include <thread>
#include <vector>

#include "../kernels/cpu/simd.hpp"

using namespace psi;

extern "C" int multiply_adds(Index slots, Index threads) {
  constexpr Index kChains = 12, kSteps = 10000;
  std::atomic<Index> batches(slots / (kChains * kSteps * kLanes));
  std::atomic<double> sink(0);
  const auto work = [&] {
    Vec chains[kChains];
    for (Index i = 0; i < kChains; ++i) chains[i] = splat(sink + i);
    while (batches-- > 0) {
      for (Index step = 0; step < kSteps; ++step) {
        PSI_UNROLL for (Vec& chain : chains) chain = fma(chain, splat(0.999), splat(0.001));
      }
    }
    for (const Vec chain : chains) sink = sink + sum_lanes(chain);
  };
  std::vector<std::thread> helpers;
  for (Index thread = 1; thread < threads; ++thread) helpers.emplace_back(work);
  work();
  for (std::thread& helper : helpers) helper.join();
  return sink > 0;
}
