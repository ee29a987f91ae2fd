// Entry points: plan a call, run it on threads, and turn exceptions into status codes.
#include "api.h"
#include "full_gaussian.hpp"
#include "gaussian.hpp"
#include "passes.hpp"
#include "schedule.hpp"
#include "spike_and_slab.hpp"

namespace psi {
namespace {

constexpr Index kGroupRows = kGroup * kLanes;
constexpr double kWorkPerThread = 1.5e6;  // multiply-adds that repay starting a thread
constexpr Index kSlotsPerThread = 4;

// Block boundaries depend on the shape and the memory limit only, never on the thread count.
template <class Form, class Pass>
PsiPlan make_plan(Geometry& geometry) {
  const PsiProblem& problem = geometry.problem;
  Workspace shared(Workspace::kCountOnly);
  geometry.pack(shared);
  const Index slot_bytes = divide_up(Pass::partial_size(geometry), kLanes) * sizeof(Vec);
  const auto pass_bytes = [&](Index groups) {
    Workspace workspace(Workspace::kCountOnly);
    const Pass counted(geometry, workspace, groups * kGroup);
    return workspace.bytes();
  };

  // A few rows are split in smaller blocks, so that a large M still keeps several cores busy.
  const Index wanted =
      problem.block_rows ? problem.block_rows : std::min(Form::kBlockRows, problem.rows / 8);
  Index groups = std::max<Index>(1, divide_up(std::min(wanted, problem.rows), kGroupRows));
  const Index budget = problem.memory_limit - shared.bytes();
  while (groups > 1 && pass_bytes(groups) + slot_bytes > budget) groups /= 2;

  const Index thread_bytes = pass_bytes(groups);
  // A point costs about as much as two pairs, which is most of psi1's work.
  const double work = double(problem.rows) * double(geometry.pairs + 2 * problem.points) *
                      double(Form::cost(geometry.dims) + problem.sums);
  PsiPlan plan{};
  plan.block_rows = groups * kGroupRows;
  plan.threads =
      std::max<Index>(1, std::min({problem.threads, divide_up(problem.rows, plan.block_rows),
                                   Index(std::min(work / kWorkPerThread, 1e6)),
                                   budget / (thread_bytes + slot_bytes)}));
  const Index affordable_slots =
      (budget - plan.threads * thread_bytes) / std::max<Index>(slot_bytes, 1);
  plan.slots = plan.threads == 1
                   ? 1
                   : std::clamp(affordable_slots, plan.threads, plan.threads * kSlotsPerThread);
  plan.bytes = shared.bytes() + plan.threads * thread_bytes + plan.slots * slot_bytes;
  plan.least_bytes = shared.bytes() + pass_bytes(1) + slot_bytes;
  return plan;
}

template <class Form, class Pass>
PsiStatus run(Geometry& geometry, const typename Pass::Arrays& arrays) {
  const PsiProblem& problem = geometry.problem;
  const PsiPlan plan = make_plan<Form, Pass>(geometry);
  if (plan.bytes > problem.memory_limit) return PSI_OVER_LIMIT;

  Workspace workspace(Workspace::kAllocate);
  geometry.pack(workspace);
  const Table partials =
      workspace.table(plan.slots, divide_up(Pass::partial_size(geometry), kLanes));
  std::vector<std::unique_ptr<Pass>> passes;
  for (Index thread = 0; thread < plan.threads; ++thread)
    passes.push_back(std::make_unique<Pass>(geometry, workspace, plan.block_rows / kLanes));

  run_in_order(
      divide_up(problem.rows, plan.block_rows), plan.threads, plan.slots,
      [&](Index thread, Index block, Index slot) {
        const Index first = block * plan.block_rows,
                    rows = std::min(plan.block_rows, problem.rows - first);
        passes[thread]->run({first, rows, divide_up(rows, kGroupRows) * kGroup}, arrays,
                            lanes(partials[slot]));
      },
      [&](Index slot) { Pass::add_partial(geometry, lanes(partials[slot]), arrays); },
      [&] { return geometry.cancelled(); });
  return PSI_OK;
}

template <class Form>
struct Tag {
  using Type = Form;
};

template <class Body>
int64_t for_form(const PsiProblem& problem, Body&& body) {
  try {
    Geometry geometry(problem);
    if (problem.form == PSI_SPIKE_AND_SLAB) return body(Tag<SpikeAndSlab>{}, geometry);
    if (problem.form == PSI_FULL_GAUSSIAN) return body(Tag<FullGaussian>{}, geometry);
    return body(Tag<Gaussian>{}, geometry);
  } catch (const std::bad_alloc&) {
    return PSI_NO_MEMORY;
  }
}

void clear_sums(const Geometry& geometry, double* out) {
  const Index lines = geometry.problem.sums * geometry.points[kLeft];
  for (Index line = 0; line < lines && !geometry.cancelled(); ++line)
    std::fill_n(out + line * geometry.points[kRight], geometry.points[kRight], 0.0);
}

void mirror_triangles(const Geometry& geometry, double* out) {
  const Index points = geometry.problem.points;
  for (Index k = 0; k < geometry.problem.sums; ++k, out += points * points)
    for (Index row = 1; row < points && !geometry.cancelled(); ++row)
      for (Index column = 0; column < row; ++column)
        out[row * points + column] = out[column * points + row];
}

}  // namespace
}  // namespace psi

using namespace psi;

int64_t psi_cpu_features() {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 =
      avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
  return (avx2 ? 1 : 0) | (avx512 ? 2 : 0);
#else
  return 0;
#endif
}

int64_t psi_plan(const PsiProblem* problem, int64_t backward, PsiPlan* plan) {
  return for_form(*problem, [&](auto tag, Geometry& geometry) {
    using Form = typename decltype(tag)::Type;
    *plan = backward ? make_plan<Form, Backward<Form>>(geometry)
                     : make_plan<Form, Forward<Form>>(geometry);
    return PSI_OK;
  });
}

int64_t psi_forward(const PsiProblem* problem, double* out) {
  return for_form(*problem, [&](auto tag, Geometry& geometry) {
    using Form = typename decltype(tag)::Type;
    clear_sums(geometry, out);
    const PsiStatus status = run<Form, Forward<Form>>(geometry, out);
    if (geometry.symmetric) mirror_triangles(geometry, out);
    return status;
  });
}

int64_t psi_backward(const PsiProblem* problem, const double* upstream,
                     const PsiGradients* gradients) {
  return for_form(*problem, [&](auto tag, Geometry& geometry) {
    using Form = typename decltype(tag)::Type;
    return run<Form, Backward<Form>>(geometry, {upstream, *gradients});
  });
}
