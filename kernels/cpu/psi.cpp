// Entry points: plan a call, run it on threads, and turn exceptions into status codes.
#include "api.h"
#include "few_rows.hpp"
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

Index limit_of(const PsiCall& call, Index least_bytes) {
  return call.may_pass_limit ? std::max(call.memory_limit, least_bytes) : call.memory_limit;
}

// Block boundaries depend on the shape and the memory limit only, never on the thread count.
template <class Form, class Pass>
PsiPlan make_plan(Geometry& geometry) {
  const Problem& problem = geometry.problem;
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
  const Index least_bytes = shared.bytes() + pass_bytes(1) + slot_bytes;
  const Index budget = limit_of(problem, least_bytes) - shared.bytes();
  while (groups > 1 && pass_bytes(groups) + slot_bytes > budget) groups /= 2;

  const Index thread_bytes = pass_bytes(groups);
  // A point costs about as much as two pairs, which is most of psi1's work.
  const double work = double(problem.rows) * double(geometry.pairs + 2 * geometry.points[kRight]) *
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
  plan.least_bytes = least_bytes;
  return plan;
}

template <class Form, class Pass>
PsiStatus run(Geometry& geometry, const typename Pass::Arrays& arrays) {
  const Problem& problem = geometry.problem;
  const PsiPlan plan = make_plan<Form, Pass>(geometry);
  if (plan.bytes > limit_of(problem, plan.least_bytes)) return PSI_OVER_LIMIT;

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

PsiPlan plan_few_rows(Geometry& geometry, bool backward) {
  Workspace workspace(Workspace::kCountOnly);
  geometry.pack(workspace);
  const FewRows counted(geometry, workspace);
  if (backward) const FewRows::Sums sums(geometry, workspace);
  return {1, 1, 0, workspace.bytes(), workspace.bytes()};
}

// Calls pass(few_rows, workspace) once its memory is known to fit.
template <class Pass>
PsiStatus run_few_rows(Geometry& geometry, bool backward, Pass&& pass) {
  const Problem& problem = geometry.problem;
  if (!problem.may_pass_limit && plan_few_rows(geometry, backward).bytes > problem.memory_limit)
    return PSI_OVER_LIMIT;
  Workspace workspace(Workspace::kAllocate);
  geometry.pack(workspace);
  FewRows few_rows(geometry, workspace);
  pass(few_rows, workspace);
  return PSI_OK;
}

template <class Form>
struct Tag {
  using Type = Form;
};

// Calls body(tag of the input form, geometry) for each pair of terms.
template <class Body>
PsiStatus for_each_geometry(const PsiCall& call, const PsiExpectation& whole, Body&& body) {
  return for_each_problem(call, whole, [&](const Problem& problem) -> PsiStatus {
    if (is_cancelled(call)) return PSI_OK;
    Geometry geometry(problem);
    if (call.form == PSI_SPIKE_AND_SLAB) return body(Tag<SpikeAndSlab>{}, geometry);
    if (call.form == PSI_FULL_GAUSSIAN) return body(Tag<FullGaussian>{}, geometry);
    return body(Tag<Gaussian>{}, geometry);
  });
}

// Adds each off-diagonal entry of a square matrix to its mirror image.
void join_triangles(const PsiCall& call, double* matrix, Index points) {
  for (Index row = 1; row < points && !is_cancelled(call); ++row)
    for (Index column = 0; column < row; ++column)
      matrix[row * points + column] = matrix[column * points + row] +=
          matrix[row * points + column];
}

PsiStatus forward(const PsiCall& call, const PsiExpectation& whole) {
  const Problem first(call, whole, 0, 0);
  const Index slices = whole.sums ? whole.sums : call.rows, width = first.points[kRight];
  const bool adds = whole.sums || !first.is_alone || FewRows::suits(first);
  for (Index line = 0; adds && line < slices * first.points[kLeft] && !is_cancelled(call); ++line)
    std::fill_n(whole.values + line * width, width, 0.0);
  const PsiStatus status = for_each_geometry(call, whole, [&](auto tag, Geometry& geometry) {
    using Form = typename decltype(tag)::Type;
    if (!FewRows::suits(first)) return run<Form, Forward<Form>>(geometry, whole.values);
    return run_few_rows(geometry, false,
                        [&](FewRows& few_rows, Workspace&) { few_rows.forward(whole.values); });
  });
  for (Index slice = 0; adds && whole.symmetric && slice < slices; ++slice)
    join_triangles(call, whole.values + slice * width * width, width);
  return status;
}

PsiStatus backward(const PsiCall& call, const PsiExpectation& whole, const PsiGradients& into) {
  return for_each_geometry(call, whole, [&](auto tag, Geometry& geometry) {
    using Form = typename decltype(tag)::Type;
    if (!FewRows::suits(geometry.problem))
      return run<Form, Backward<Form>>(geometry, {whole.values, into});
    return run_few_rows(geometry, true, [&](FewRows& few_rows, Workspace& workspace) {
      FewRows::Sums sums(geometry, workspace);
      few_rows.backward(whole.values, into, sums);
    });
  });
}

// Calls body(call, expectation, all gradients, its number) for each expectation, until one fails.
template <class Body>
PsiStatus for_each_expectation(const int64_t* layout, const int64_t* values, Body&& body) {
  try {
    std::vector<int64_t> fields(layout + 1, layout + 1 + layout[0]);
    for (int64_t& field : fields) field = field < 0 ? ~field : values[field];
    const auto* call = reinterpret_cast<const PsiCall*>(fields.data());
    const auto* expectations = reinterpret_cast<const PsiExpectation*>(call + 1);
    const auto* gradients =
        reinterpret_cast<const PsiGradients*>(expectations + call->expectations);
    for (Index i = 0; i < call->expectations; ++i)
      if (const PsiStatus status = body(*call, expectations[i], gradients, i)) return status;
    return PSI_OK;
  } catch (const std::bad_alloc&) {
    return PSI_NO_MEMORY;
  }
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

int64_t psi_plan(const int64_t* layout, const int64_t* values, int64_t is_backward, PsiPlan* plan) {
  const auto widen = [&](auto tag, Geometry& geometry) {
    using Form = typename decltype(tag)::Type;
    const PsiPlan own = FewRows::suits(geometry.problem) ? plan_few_rows(geometry, is_backward)
                        : is_backward                    ? make_plan<Form, Backward<Form>>(geometry)
                                                         : make_plan<Form, Forward<Form>>(geometry);
    for (const auto field : {&PsiPlan::block_rows, &PsiPlan::threads, &PsiPlan::slots,
                             &PsiPlan::bytes, &PsiPlan::least_bytes})
      plan->*field = std::max(plan->*field, own.*field);
    return PSI_OK;
  };
  *plan = {};
  return for_each_expectation(layout, values, [&](auto& call, auto& whole, auto*, Index) {
    return for_each_geometry(call, whole, widen);
  });
}

int64_t psi_forward(const int64_t* layout, const int64_t* values) {
  return for_each_expectation(
      layout, values, [](auto& call, auto& whole, auto*, Index) { return forward(call, whole); });
}

int64_t psi_backward(const int64_t* layout, const int64_t* values) {
  return for_each_expectation(layout, values,
                              [](auto& call, auto& whole, auto* gradients, Index i) {
                                return backward(call, whole, gradients[i]);
                              });
}
