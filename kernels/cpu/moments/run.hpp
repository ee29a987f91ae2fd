// Runs the moments and their gradients on threads, alone or as a whole step.
#pragma once

#include <atomic>

#include "moments/moments_vjp.hpp"
#include "moments/step.hpp"
#include "parallel/schedule.hpp"

namespace psi {

template <class Worker>
PsiStatus run_moments(const PsiPosterior* posteriors, const PsiMomentsCall& call,
                      const typename Worker::Arrays& arrays) {
  const Sharing sharing = Worker::sharing(call, arrays);
  const Index blocks = divide_up(call.rows, sharing.rows) * sharing.parts;
  const Index threads = std::min(call.threads, blocks);
  const Index slots = threads * sharing.slots_per_thread;
  std::atomic<PsiStatus> status = PSI_OK;
  const auto guarded = [&](auto&& body) {
    try {
      body();
    } catch (const std::bad_alloc&) {
      status = PSI_NO_MEMORY;
    }
  };
  guarded([&] {
    Workspace workspace(Workspace::kAllocate);
    // Each thread sets its own worker up, so that a small call does that in parallel too.
    struct Own {
      Own(const PsiPosterior* gps, const PsiMomentsCall& call,
          const typename Worker::Arrays& arrays)
          : worker(gps, call, arrays, workspace) {}
      Workspace workspace{Workspace::kAllocate};
      Worker worker;
    };
    std::vector<Aligned<Own>> by_thread(threads);
    std::vector<typename Worker::Sums> sums;
    for (Index slot = 0; slot < slots; ++slot)
      sums.emplace_back(posteriors, call, arrays, workspace);
    const auto work = [&](Index thread, Index block, Index slot) {
      [[maybe_unused]] const FlushSubnormals flush;
      const Index first = block / sharing.parts * sharing.rows, part = block % sharing.parts;
      sums[slot].begin(part);
      guarded([&] {
        Aligned<Own>& own = by_thread[thread];
        if (!own) own = make_aligned<Own>(posteriors, call, arrays);
        for (Index row = first; row < std::min(call.rows, first + sharing.rows); ++row)
          own->worker.run(row, part, sharing.parts, sums[slot]);
      });
    };
    run_in_order(
        blocks, threads, slots, work, [&](Index slot) { sums[slot].commit(); },
        [&] { return is_cancelled(call); });
  });
  return status;
}

inline PsiStatus run_step(const PsiPosterior* posteriors, const PsiMomentsCall& call,
                          const PsiStep& arrays) try {
  const Step step(call, arrays.outputs);
  if (!step.accepts()) return PSI_DECLINED;
  if (const PsiStatus status = run_moments<Moments>(posteriors, step.call, arrays.parts))
    return status;
  step.transform(arrays.parts);
  if (!step.is_sure(arrays.parts, arrays.margin)) return PSI_DOUBTFUL;
  step.add_up(arrays.parts, arrays.result);
  return PSI_OK;
} catch (const std::bad_alloc&) {
  return PSI_NO_MEMORY;
}

inline PsiStatus run_step_vjp(const PsiPosterior* posteriors, const PsiMomentsCall& call,
                              const PsiStepGradients& arrays) try {
  const Step step(call, arrays.outputs);
  const Index entries = call.rows * arrays.outputs.count,
              by_gp = call.rows * call.gps * call.columns;
  std::vector<double> of_mean(entries), of_covariance(entries * arrays.outputs.count),
      of_cross(entries * call.columns), dmean(by_gp), dcovariance(by_gp * call.columns);
  step.spread(arrays.upstream, {of_mean.data(), nullptr, of_covariance.data(), of_cross.data()},
              arrays.mean, arrays.variance);
  const PsiMomentsGradients gradients{arrays.posteriors, of_mean.data(), of_covariance.data(),
                                      of_cross.data(),   dmean.data(),   dcovariance.data()};
  const PsiStatus status = run_moments<MomentsVjp>(posteriors, step.call, gradients);
  step.collect(gradients, arrays.mean, arrays.variance);
  return status;
} catch (const std::bad_alloc&) {
  return PSI_NO_MEMORY;
}

}  // namespace psi
