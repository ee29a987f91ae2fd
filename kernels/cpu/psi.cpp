// Entry points: choose a method for each pair of terms, run it, and turn exceptions into statuses.
// In all files, a row is one of the N inputs and a point is one of the M inducing points.
// docs/maths.rst defines share, width, height, blur, gap and tilt.
#include <atomic>

#include "api.h"
#include "covariance/full_gaussian.hpp"
#include "covariance/gaussian.hpp"
#include "covariance/spike_and_slab.hpp"
#include "inputs/full_gaussian.hpp"
#include "inputs/gaussian.hpp"
#include "inputs/spike_and_slab.hpp"
#include "methods/few_rows.hpp"
#include "methods/grid.hpp"
#include "methods/masked_pair_loop.hpp"
#include "methods/pair_loop.hpp"
#include "methods/shared_variance.hpp"
#include "methods/sweep.hpp"
#include "moments/run.hpp"
#include "parallel/features.hpp"
#include "smoothing/smoother.hpp"

namespace psi {
namespace {

template <class Method>
struct Tag {
  using Type = Method;
};

// Calls body(method's tag, shape) for the cheapest method that applies and fits the memory limit.
// The cost covers both passes, so that the forward and backward passes choose the same method.
template <class Form, class Body>
PsiStatus with_cheapest_method(const Geometry& geometry, Body&& body) {
  const Problem& problem = geometry.problem;
  const auto allows = [&](PsiMethod method) {
    return !problem.is_covariance && (!problem.method || problem.method == method);
  };
  double cheapest = problem.method ? INFINITY : cost_of<PairLoop<Form>>(geometry);
  const auto improves = [&](auto tag, const auto& shape) {
    using Method = typename decltype(tag)::Type;
    const double cost = cost_of<Method>(shape);
    if (cost >= cheapest || make_plan<Method>(shape).least_bytes > problem.memory_limit)
      return false;
    cheapest = cost;
    return true;
  };
  const bool is_masked = !problem.method && MaskedPairLoop<Form>::applies(problem) &&
                         improves(Tag<MaskedPairLoop<Form>>{}, geometry);
  const bool is_shared = allows(PSI_MATRIX_PRODUCTS) && SharedVariance::applies(geometry) &&
                         improves(Tag<SharedVariance>{}, geometry);
  if (allows(PSI_GRID) && Grid::may_apply(geometry, cheapest)) {
    const Grid::Shape shape(geometry);
    if (shape.is_usable() && improves(Tag<Grid>{}, shape)) return body(Tag<Grid>{}, shape);
  }
  if (is_shared) return body(Tag<SharedVariance>{}, geometry);
  if (is_masked) return body(Tag<MaskedPairLoop<Form>>{}, geometry);
  return body(Tag<PairLoop<Form>>{}, geometry);
}

template <class Body>
PsiStatus with_method(const Geometry& geometry, Body&& body) {
  const Index form = geometry.problem.form;
  if (geometry.problem.is_covariance) {
    if (form == PSI_GAUSSIAN) return with_cheapest_method<GaussianCovariance>(geometry, body);
    if (form == PSI_FULL_GAUSSIAN) return with_cheapest_method<FullCovariance>(geometry, body);
    return with_cheapest_method<SpikeAndSlabCovariance>(geometry, body);
  }
  if (form == PSI_SPIKE_AND_SLAB) return with_cheapest_method<SpikeAndSlab>(geometry, body);
  if (form == PSI_FULL_GAUSSIAN) return with_cheapest_method<FullGaussian>(geometry, body);
  return with_cheapest_method<Gaussian>(geometry, body);
}

PsiPlan plan_few_rows(const Geometry& geometry) {
  Workspace workspace(Workspace::kCountOnly);
  const FewRows counted(geometry, workspace);
  if (geometry.problem.backward) const FewRows::Sums sums(geometry, workspace);
  const Index bytes = geometry.bytes() + workspace.bytes();
  return {1, 1, 0, bytes, bytes, PSI_PAIR_LOOP};
}

PsiStatus run_few_rows(const Geometry& geometry) {
  const Problem& problem = geometry.problem;
  if (!problem.may_pass_limit && plan_few_rows(geometry).bytes > problem.memory_limit)
    return PSI_OVER_LIMIT;
  Workspace workspace(Workspace::kAllocate);
  FewRows few_rows(geometry, workspace);
  if (problem.forward) few_rows.forward();
  if (problem.backward) {
    FewRows::Sums sums(geometry, workspace);
    few_rows.backward(sums);
  }
  return PSI_OK;
}

PsiStatus run_problem(const Problem& problem) {
  if (is_cancelled(problem)) return PSI_OK;
  const Geometry geometry(problem);
  if (FewRows::applies(problem)) return run_few_rows(geometry);
  return with_method(geometry, [](auto tag, const auto& shape) {
    return run<typename decltype(tag)::Type>(shape);
  });
}

// The pair loop sets the least memory, since it takes over wherever another method does not fit.
PsiPlan plan_problem(const Problem& problem) {
  if (FewRows::applies(problem)) return plan_few_rows(Geometry(problem));
  Problem plain = problem;
  plain.method = PSI_PAIR_LOOP;
  PsiPlan plan, fallback;
  for (const auto& [given, result] : {std::pair{&problem, &plan}, {&plain, &fallback}})
    with_method(Geometry(*given), [target = result](auto tag, const auto& shape) {
      *target = make_plan<typename decltype(tag)::Type>(shape);
      return PSI_OK;
    });
  plan.least_bytes = std::min(plan.least_bytes, fallback.least_bytes);
  return plan;
}

// Adds each off-diagonal entry of a square matrix to its mirror image.
void join_triangles(const PsiCall& call, double* matrix, Index points) {
  for (Index row = 1; row < points && !is_cancelled(call); ++row)
    for (Index column = 0; column < row; ++column)
      matrix[row * points + column] = matrix[column * points + row] +=
          matrix[row * points + column];
}

PsiStatus run_expectation(const PsiCall& call, const Request& request,
                          const PsiExpectation& parent) {
  const Problem first(call, request, parent, 0, 0);
  const Index slices = parent.sums ? parent.sums : call.rows, width = first.points[kRight];
  const bool adds =
      request.forward && (parent.sums || !first.is_only_pair || FewRows::applies(first));
  for (Index line = 0; adds && line < slices * first.points[kLeft] && !is_cancelled(call); ++line)
    std::fill_n(request.values + line * width, width, 0.0);
  const PsiStatus status = for_each_problem(call, request, parent, run_problem);
  for (Index slice = 0; adds && parent.symmetric && slice < slices; ++slice)
    join_triangles(call, request.values + slice * width * width, width);
  return status;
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

// Returns the structure that follows a call in memory.
template <class Arrays>
const Arrays& after(const PsiMomentsCall* call) {
  return *reinterpret_cast<const Arrays*>(call + 1);
}

}  // namespace
}  // namespace psi

using namespace psi;

int64_t psi_cpu_features() {
  const Features features = find_features();
  return (features.avx2 ? 1 : 0) | (features.avx512 ? 2 : 0);
}

int64_t psi_plan(const int64_t* layout, const int64_t* values, int64_t is_backward, PsiPlan* plan) {
  const auto keep_largest = [&](const Problem& problem) {
    const PsiPlan of_pair = plan_problem(problem);
    for (const auto field : {&PsiPlan::block_rows, &PsiPlan::threads, &PsiPlan::slots,
                             &PsiPlan::bytes, &PsiPlan::least_bytes})
      plan->*field = std::max(plan->*field, of_pair.*field);
    plan->methods |= of_pair.methods;
    return PSI_OK;
  };
  *plan = {};
  return for_each_expectation(
      layout, values, [&](auto& call, auto& each, auto* gradients, Index i) {
        const bool forward = !is_backward || gradients[i].values;
        return for_each_problem(call, {forward, bool(is_backward), nullptr, nullptr, {}}, each,
                                keep_largest);
      });
}

int64_t psi_forward(const int64_t* layout, const int64_t* values) {
  return for_each_expectation(layout, values, [](auto& call, auto& each, auto*, Index) {
    return run_expectation(call, {true, false, each.values, nullptr, {}}, each);
  });
}

int64_t psi_backward(const int64_t* layout, const int64_t* values) {
  return for_each_expectation(layout, values, [](auto& call, auto& each, auto* gradients, Index i) {
    const PsiGradients& into = gradients[i];
    return run_expectation(call, {bool(into.values), true, into.values, each.values, into}, each);
  });
}

int64_t psi_moments(const PsiPosterior* posteriors, const PsiMomentsCall* call) {
  return run_moments<Moments>(posteriors, *call, after<PsiMoments>(call));
}

int64_t psi_moments_vjp(const PsiPosterior* posteriors, const PsiMomentsCall* call) {
  return run_moments<MomentsVjp>(posteriors, *call, after<PsiMomentsGradients>(call));
}

int64_t psi_step(const PsiPosterior* posteriors, const PsiMomentsCall* call) {
  return run_step(posteriors, *call, after<PsiStep>(call));
}

int64_t psi_step_vjp(const PsiPosterior* posteriors, const PsiMomentsCall* call) {
  return run_step_vjp(posteriors, *call, after<PsiStepGradients>(call));
}

int64_t psi_smooth(const PsiSmoothing* call) try {
  (call->size == 2 ? run_smoother<2> : run_smoother<3>)(*call);
  return PSI_OK;
} catch (const std::bad_alloc&) {
  return PSI_NO_MEMORY;
}
