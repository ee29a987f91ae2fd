// The method that applies to every problem: for each block of rows it visits each pair of points.
#pragma once

#include "methods/strip_upstream.hpp"
#include "methods/strip_values.hpp"

namespace psi {

template <class Form>
class PairLoop {
 public:
  using Shape = Geometry;
  static constexpr PsiMethod kMethod = PSI_PAIR_LOOP;
  static constexpr Index kBlockRows = Form::kBlockRows, kMinBlocks = 8;

  PairLoop(const Geometry& geometry, Workspace&)
      : geometry_(geometry), problem_(geometry.problem) {}

  // A point costs about as much as three pairs, which is most of psi1's work.
  double cost() const {
    return double(problem_.rows) * double(geometry_.pairs + 3 * geometry_.points[kRight]) *
           double(Form::cost(geometry_.dims) + 2 * problem_.sums);
  }

  Index partial_size() const { return StripPartial{geometry_}.size(); }

  template <class Sweep>
  void run(Sweep&& sweep) const {
    StripPartial{geometry_}.run<Worker>(sweep);
  }

  class Worker {
   public:
    Worker(const PairLoop& method, Workspace& workspace, Index vectors)
        : geometry_(method.geometry_),
          problem_(method.problem_),
          form_(geometry_, workspace, vectors),
          strip_(geometry_, workspace),
          values_(workspace.by_row(Strip::kCapacity, vectors)),
          weights_(workspace.by_row(std::max<Index>(problem_.sums, 1), vectors)),
          results_(geometry_, workspace, vectors),
          upstream_(geometry_, workspace, vectors),
          shared_(geometry_, workspace) {}

    void run(const Block& block, double* gradients_partial, double* values_partial) {
      form_.load(block);
      block.gather_weights(problem_, weights_);
      if (problem_.forward) results_.load(block, weights_, form_.height());
      if (problem_.backward) {
        form_.begin_backward();
        upstream_.load(block);
        shared_.clear();
      }
      visit_strips(values_partial);
      if (!problem_.backward) return;
      form_.end_backward(shared_);
      upstream_.end(form_.height());
      shared_.store(gradients_partial);
    }

   private:
    void visit_strips(double* values_partial) {
      [[maybe_unused]] const FlushSubnormals flush;
      for (strip_.rewind(); !geometry_.cancelled() && strip_.advance();) {
        if (!problem_.backward)
          form_.evaluate(strip_, values_);
        else if (problem_.sums && problem_.wants_only_weights())
          contract();
        else if (problem_.sums != 1 || problem_.gradients.weights)
          differentiate_by_table();
        else if (problem_.forward)
          differentiate_one_sum<true>();
        else
          differentiate_one_sum<false>();
        if (problem_.forward) results_.write_results(strip_, values_, values_partial);
      }
    }

    // The gradient for a row's weight is the inner product of its values with the upstream matrix.
    void contract() {
      form_.evaluate(strip_, values_);
      upstream_.of_sums(strip_);
      upstream_.add_to_weights(strip_, values_);
    }

    // One sum over the rows is the usual case, and needs no table of upstream gradients.
    template <bool kKeepsValues>
    void differentiate_one_sum() {
      const auto weigh = [by_pair = upstream_.of_sums(strip_), weights = weights_[0],
                          values = values_](Index j, Index i, Vec value) {
        if constexpr (kKeepsValues) values[j][i] = value;
        return by_pair[j] * weights[i];
      };
      form_.differentiate(strip_, weigh, shared_);
    }

    void differentiate_by_table() {
      const auto look_up = [upstream = upstream_.by_row(strip_, weights_), values = values_](
                               Index j, Index i, Vec value) {
        values[j][i] = value;
        return upstream[j][i];
      };
      form_.differentiate(strip_, look_up, shared_);
      if (problem_.gradients.weights) upstream_.add_to_weights(strip_, values_);
    }

    const Geometry& geometry_;
    const Problem& problem_;
    Form form_;
    Strip strip_;
    Table values_, weights_;
    StripValues results_;
    StripUpstream upstream_;
    SharedGradients shared_;
  };

 private:
  const Geometry& geometry_;
  const Problem& problem_;
};

}  // namespace psi
