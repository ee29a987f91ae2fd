// Runs a method: it plans the memory and the threads, and hands out the blocks.
//
// A method is constructed from its Shape (a Geometry, or a type that holds one) and a workspace,
// and holds what all threads share. It defines:
//   kMethod, kBlockRows       its name in the C interface, and its preferred rows in a block
//   kMinBlocks                how many blocks a small number of rows is split into
//   cost()                    the time of both passes, in multiply-adds
//   partial_size()            the number of doubles in one block's partial sums
//   Worker                    one thread's tables
//   run(sweep)                calls sweep(items, work, commit) as often as it needs
#pragma once

#include "layout/block.hpp"
#include "parallel/schedule.hpp"

namespace psi {

constexpr Index kGroupRows = kGroup * kLanes;
constexpr double kCostPerThread = 4e6;  // the multiply-adds that justify starting a thread
constexpr Index kSlotsPerThread = 4;

inline Index limit_of(const PsiCall& call, Index least_bytes) {
  return call.may_pass_limit ? std::max(call.memory_limit, least_bytes) : call.memory_limit;
}

template <class Method>
double cost_of(const typename Method::Shape& shape) {
  Workspace workspace(Workspace::kCountOnly);
  return Method(shape, workspace).cost();
}

// Block boundaries depend on the shape and the memory limit only, never on the thread count.
template <class Method>
PsiPlan make_plan(const typename Method::Shape& shape) {
  const Geometry& geometry = shape;
  const Problem& problem = geometry.problem;
  Workspace shared(Workspace::kCountOnly);
  const Method method(shape, shared);
  const Index shared_bytes = geometry.bytes() + shared.bytes();
  const Index slot_bytes = divide_up(method.partial_size(), kLanes) * sizeof(Vec);
  const auto worker_bytes = [&](Index groups) {
    Workspace workspace(Workspace::kCountOnly);
    const typename Method::Worker counted(method, workspace, groups * kGroup);
    return workspace.bytes();
  };

  // A few rows are split in smaller blocks, so that a large M still keeps several cores busy.
  const Index usual = std::min(Method::kBlockRows, problem.rows / Method::kMinBlocks);
  const Index wanted = problem.block_rows ? problem.block_rows : usual;
  Index groups = std::max<Index>(1, divide_up(std::min(wanted, problem.rows), kGroupRows));
  const Index least_bytes = shared_bytes + worker_bytes(1) + slot_bytes;
  const Index budget = limit_of(problem, least_bytes) - shared_bytes;
  while (groups > 1 && worker_bytes(groups) + slot_bytes > budget) groups /= 2;

  const Index thread_bytes = worker_bytes(groups);
  PsiPlan plan{};
  plan.block_rows = groups * kGroupRows;
  plan.threads =
      std::max<Index>(1, std::min({problem.threads, divide_up(problem.rows, plan.block_rows),
                                   Index(std::min(method.cost() / kCostPerThread, 1e6)),
                                   budget / (thread_bytes + slot_bytes)}));
  const Index affordable_slots =
      (budget - plan.threads * thread_bytes) / std::max<Index>(slot_bytes, 1);
  plan.slots = plan.threads == 1
                   ? 1
                   : std::clamp(affordable_slots, plan.threads, plan.threads * kSlotsPerThread);
  plan.bytes = shared_bytes + plan.threads * thread_bytes + plan.slots * slot_bytes;
  plan.least_bytes = least_bytes;
  plan.methods = Method::kMethod;
  if constexpr (Method::kMethod == PSI_GRID) plan.methods |= method.has_windows() * PSI_WINDOWS;
  return plan;
}

// The sweep calls work(worker, block, partial) for each block, and commit(partial) in their order.
template <class Method>
PsiStatus run(const typename Method::Shape& shape) {
  const Geometry& geometry = shape;
  using Worker = typename Method::Worker;
  const PsiPlan plan = make_plan<Method>(shape);
  if (plan.bytes > limit_of(geometry.problem, plan.least_bytes)) return PSI_OVER_LIMIT;

  Workspace workspace(Workspace::kAllocate);
  Method method(shape, workspace);
  const Table partials = workspace.table(plan.slots, divide_up(method.partial_size(), kLanes));
  std::vector<Aligned<Worker>> workers;
  for (Index thread = 0; thread < plan.threads; ++thread)
    workers.push_back(make_aligned<Worker>(method, workspace, plan.block_rows / kLanes));

  method.run([&](Index items, auto&& work, auto&& commit) {
    run_in_order(
        divide_up(items, plan.block_rows), plan.threads, plan.slots,
        [&](Index thread, Index block, Index slot) {
          const Index first = block * plan.block_rows;
          const Index rows = std::min(plan.block_rows, items - first);
          work(*workers[thread], Block{first, rows, divide_up(rows, kGroupRows) * kGroup},
               lanes(partials[slot]));
        },
        [&](Index slot) { commit(lanes(partials[slot])); }, [&] { return geometry.cancelled(); });
  });
  return PSI_OK;
}

}  // namespace psi
