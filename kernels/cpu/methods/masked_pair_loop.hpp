// The pair loop for many sums whose weights are a mask, as in wide data with missing values.
//
// A sum that omits a few rows is the sum over all rows minus those few, so its cost follows the
// number omitted. For this, a strip's pairs lie along the lanes, with a line for each row.
#pragma once

#include "methods/strip_values.hpp"

namespace psi {

// Lists for each sum the rows of a block that it includes, or their complement if that is shorter.
// A complement is subtracted from the sum over all rows, which would lose digits if it were the
// larger part of that. So it must also weigh less than the rows that the sum includes.
class RowLists {
 public:
  RowLists(const Problem& problem, Workspace& workspace, Index vectors)
      : problem_(problem),
        scales_(workspace.table(1, vectors)),
        lists_(reinterpret_cast<List*>(workspace.doubles(problem.sums))),
        balances_(workspace.doubles(problem.sums)),
        capacity_(vectors * kLanes + 1),
        rows_(
            reinterpret_cast<int32_t*>(workspace.doubles(divide_up(problem.sums * capacity_, 2)))) {
  }

  // Returns whether each row's weights are 0 or one positive number, and the lists would be short.
  static bool applies(const Problem& problem) {
    std::vector<Index> counts(problem.sums);
    for (Index row = 0; row < problem.rows && !is_cancelled(problem); ++row) {
      const double* weights = problem.weights + row * problem.sums;
      const double scale = *std::max_element(weights, weights + problem.sums);
      bool is_mask = scale >= 0;
      for (Index k = 0; k < problem.sums; ++k) {
        is_mask &= (weights[k] == 0) | (weights[k] == scale);
        counts[k] += weights[k] == scale;
      }
      if (!is_mask) return false;
    }
    Index listed = 0;
    for (const Index count : counts) listed += std::min(count, problem.rows - count);
    return listed * 4 <= problem.rows * problem.sums;
  }

  // `heights` has the rough size of each row's values.
  void load(const Block& block, const Vec* heights) const {
    const Index sums = problem_.sums;
    const double* weights = problem_.weights + block.first * sums;
    double* scales = lanes(scales_[0]);
    scales_.clear();
    std::fill_n(lists_, sums, List{});
    std::fill_n(balances_, sums, 0.0);
    for (Index row = 0; row < block.rows; ++row) {
      const double* line = weights + row * sums;
      scales[row] = *std::max_element(line, line + sums);
      const double weight = scales[row] * lanes(heights)[row];
      for (Index k = 0; k < sums; ++k) {
        lists_[k].size += line[k] == scales[row];
        balances_[k] += line[k] == scales[row] ? weight : -weight;
      }
    }
    for (Index k = 0; k < sums; ++k)
      lists_[k] = {0, 2 * lists_[k].size > block.rows && balances_[k] >= 0};
    for (Index row = 0; row < block.rows; ++row) {
      for (Index k = 0; k < sums; ++k) {
        rows_[k * capacity_ + lists_[k].size] = int32_t(row);
        lists_[k].size += (weights[row * sums + k] == scales[row]) != bool(lists_[k].is_complement);
      }
    }
  }

  const Vec* scales() const { return scales_[0]; }  // each row's weight; 0 for the padding
  bool is_complement(Index k) const { return lists_[k].is_complement; }

  template <class Visit>
  PSI_INLINE void for_each_row(Index k, Visit&& visit) const {
    for (const int32_t *row = rows_ + k * capacity_, *end = row + lists_[k].size; row < end; ++row)
      visit(*row);
  }

 private:
  struct List {
    int32_t size, is_complement;
  };

  const Problem& problem_;
  Table scales_;
  List* lists_;
  double* balances_;  // by sum, the weight of its rows less that of the others
  Index capacity_;
  int32_t* rows_;
};

template <class Form>
class MaskedPairLoop {
  static constexpr Index kWidth = Strip::kCapacity / kLanes;  // the number of vectors in a line
  static constexpr Index kMinSums = 32, kMinRows = 64;

 public:
  using Shape = Geometry;
  static constexpr PsiMethod kMethod = PSI_MASKED_PAIR_LOOP;
  // Each block reads or writes every sum, so there are few of them.
  static constexpr Index kBlockRows = 4 * Form::kBlockRows, kMinBlocks = 2;

  MaskedPairLoop(const Geometry& geometry, Workspace& workspace)
      : geometry_(geometry),
        problem_(geometry.problem),
        upstream_(workspace.table(problem_.backward * strips() * problem_.sums, kWidth)) {}

  static bool applies(const Problem& problem) {
    return problem.sums >= kMinSums && problem.rows >= kMinRows && problem.has_left() &&
           problem.weights && !problem.gradients.weights && RowLists::applies(problem);
  }

  double cost() const {
    return double(problem_.rows) * double(geometry_.pairs) *
           double(Form::cost(geometry_.dims) + problem_.sums / 2);
  }

  Index partial_size() const { return StripPartial{geometry_}.size(); }

  template <class Sweep>
  void run(Sweep&& sweep) const {
    if (problem_.backward) fold_upstream();
    StripPartial{geometry_}.run<Worker>(sweep);
  }

  class Worker {
   public:
    Worker(const MaskedPairLoop& method, Workspace& workspace, Index vectors)
        : method_(method),
          geometry_(method.geometry_),
          problem_(method.problem_),
          form_(geometry_, workspace, vectors),
          strip_(geometry_, workspace),
          lists_(problem_, workspace, vectors),
          values_(workspace.by_row(Strip::kCapacity, vectors)),
          upstream_(workspace.by_row(Strip::kCapacity, vectors)),
          factors_(workspace.table(1, vectors)),
          lines_(workspace.table(vectors * kLanes, kWidth)),
          shared_(geometry_, workspace) {}

    void run(const Block& block, double* gradients_partial, double* values_partial) {
      form_.load(block);
      lists_.load(block, form_.height());
      local_ = {0, block.rows, block.vectors};
      values_.clear();
      for (Index i = 0; i < block.vectors; ++i)
        factors_[0][i] = lists_.scales()[i] * (problem_.scale * form_.height()[i]);
      if (problem_.backward) {
        form_.begin_backward();
        shared_.clear();
      }
      visit_strips(values_partial);
      if (!problem_.backward) return;
      form_.end_backward(shared_);
      shared_.store(gradients_partial);
    }

   private:
    void visit_strips(double* values_partial) {
      [[maybe_unused]] const FlushSubnormals flush;
      const auto look_up = [upstream = upstream_, scales = lists_.scales(), values = values_](
                               Index j, Index i, Vec value) {
        values[j][i] = value;
        return upstream[j][i] * scales[i];
      };
      for (strip_.rewind(); !geometry_.cancelled() && strip_.advance();) {
        if (problem_.backward) {
          spread_upstream();
          form_.differentiate(strip_, look_up, shared_);
        } else {
          form_.evaluate(strip_, values_);
        }
        if (problem_.forward) add_up(values_partial + strip_.first);
      }
    }

    PSI_NOINLINE void add_up(double* partial) const {
      const Table lines = lines_;
      local_.scatter_columns<false>(values_, factors_[0], lanes(lines[0]), Strip::kCapacity);
      Vec all_rows[kWidth] = {};
      for (Index row = 0; row < local_.rows; ++row) add(all_rows, lines[row]);
      for (Index k = 0; k < problem_.sums; ++k, partial += StripValues::line_size(geometry_)) {
        Vec sum[kWidth] = {};
        lists_.for_each_row(k, [&](Index row) PSI_INLINED { add(sum, lines.data + row * kWidth); });
        if (lists_.is_complement(k)) {
          PSI_UNROLL for (Index i = 0; i < kWidth; ++i) sum[i] = all_rows[i] - sum[i];
        }
        if (strip_.count < Strip::kCapacity) {
          Vec last[kWidth];
          std::copy_n(sum, kWidth, last);
          std::copy_n(lanes(last), strip_.count, partial);
          continue;
        }
        PSI_UNROLL for (Index i = 0; i < kWidth; ++i) store_unaligned(partial + i * kLanes, sum[i]);
      }
    }

    // This is the adjoint of `add_up`.
    PSI_NOINLINE void spread_upstream() const {
      const Table lines = lines_.part(0, local_.rows), given = method_.of_strip(strip_.first);
      Vec all_rows[kWidth] = {};
      lines.clear();
      for (Index k = 0; k < problem_.sums; ++k) {
        const double sign = lists_.is_complement(k) ? -1 : 1;
        Vec part[kWidth];
        PSI_UNROLL for (Index i = 0; i < kWidth; ++i) part[i] = sign * given[k][i];
        if (lists_.is_complement(k)) add(all_rows, given[k]);
        lists_.for_each_row(k,
                            [&](Index row) PSI_INLINED { add(lines.data + row * kWidth, part); });
      }
      for (Index row = 0; row < local_.rows; ++row) add(lines[row], all_rows);
      local_.gather_columns(lanes(lines[0]), Strip::kCapacity, upstream_);
    }

    static PSI_INLINE void add(Vec* target, const Vec* line) {
      PSI_UNROLL for (Index i = 0; i < kWidth; ++i) target[i] += line[i];
    }

    const MaskedPairLoop& method_;
    const Geometry& geometry_;
    const Problem& problem_;
    Form form_;
    Strip strip_;
    RowLists lists_;
    Block local_{};  // the block's rows, counted from 0
    Table values_, upstream_, factors_, lines_;
    SharedGradients shared_;
  };

 private:
  Index strips() const { return divide_up(geometry_.pairs, Strip::kCapacity); }

  // Returns the upstream gradients of the strip that holds a pair, with a line for each sum.
  Table of_strip(Index pair) const {
    return upstream_.part(pair / Strip::kCapacity * problem_.sums, problem_.sums);
  }

  void fold_upstream() const {
    of_strip(geometry_.pairs - 1).clear();
    for (Index k = 0; k < problem_.sums && !geometry_.cancelled(); ++k) {
      Index pair = 0;
      for (Index left = 0; left < geometry_.points[kLeft]; ++left)
        for (Index right = geometry_.first_right(left); right < geometry_.points[kRight];
             ++right, ++pair)
          lanes(of_strip(pair)[k])[pair % Strip::kCapacity] =
              problem_.upstream_at(k, problem_.place(left, right), problem_.mirror(left, right));
    }
  }

  const Geometry& geometry_;
  const Problem& problem_;
  Table upstream_;
};

}  // namespace psi
