// The method for independent inputs in up to three dimensions. Rows are summed onto a grid and
// pairs are read from it, so a row's cost does not depend on M. The backward pass is the adjoint.
// On a large grid, each block of pairs reads only the window that its narrow bells reach.
#pragma once

#include "methods/grid_order.hpp"

namespace psi {

class Grid {
 public:
  using Shape = GridShape;
  static constexpr PsiMethod kMethod = PSI_GRID;
  static constexpr Index kBlockRows = 128, kMinBlocks = 8;

  // This quick test does not read the rows.
  static bool may_apply(const Geometry& geometry, double cost_to_beat) {
    const Problem& problem = geometry.problem;
    return problem.form != PSI_FULL_GAUSSIAN && problem.has_left() && problem.sums &&
           0 < geometry.dims && geometry.dims <= Shape::kAxes && kFixedCost < cost_to_beat;
  }

  Grid(const Shape& shape, Workspace& workspace)
      : shape_(shape),
        geometry_(shape.geometry),
        problem_(geometry_.problem),
        has_windows_(problem_.form == PSI_GAUSSIAN && cost(true) < cost(false)),
        of_rows_(workspace.doubles(shape.size())),
        of_pairs_(workspace.doubles(problem_.backward * shape.size())),
        least_values_(workspace.doubles(problem_.sums)),
        order_(shape, workspace, has_windows_) {}

  double cost() const { return cost(has_windows_); }
  bool has_windows() const { return has_windows_; }

  Index partial_size() const { return shape_.size() + StoredGradients::size(geometry_); }

  // The more numerous side is loaded only once. For windows the rows' grid must come first.
  template <class Sweep>
  void run(Sweep&& sweep) const {
    const bool backward = problem_.backward;
    const bool reads_pairs = problem_.forward || differentiates_pairs();
    if (has_windows_) {
      visit_rows(sweep, {/*spreads=*/true, /*gathers=*/false});
      prepare_windows();
      visit_pairs(sweep, {/*spreads=*/backward, /*gathers=*/true});
      visit_rows(sweep, {/*spreads=*/false, /*gathers=*/backward});
    } else {
      visit_pairs(sweep, {/*spreads=*/backward, /*gathers=*/false});
      visit_rows(sweep, {/*spreads=*/reads_pairs, /*gathers=*/backward});
      visit_pairs(sweep, {/*spreads=*/false, /*gathers=*/reads_pairs});
    }
  }

  class Worker : GridTables {
   public:
    Worker(const Grid& method, Workspace& workspace, Index vectors)
        : GridTables(method.shape_, workspace, vectors),
          method_(method),
          bare_heights_(workspace.table(geometry_.dims, vectors)),
          pair_factors_(workspace.table(1, vectors).data),
          points_(workspace.table(2, vectors)),
          coordinates_(workspace.table(2 * geometry_.dims, vectors)) {}

    using GridTables::spread;

    void load_rows(const Block& block) {
      constexpr double kInverseRootTwoPi = 0.3989422804014327;
      block_ = block;
      block.gather_weights(problem_, weights_);
      for (Index q = 0; q < geometry_.dims; ++q) {
        const GridAxis& axis = shape_.axes[q];
        Bells& bells = bells_[q];
        const Index column = geometry_.dimensions[q].column;
        const double joint = joint_width(q), pair = GridAxis::kPairWidth;
        block.gather(problem_.mean + column, problem_.columns, bells.position);
        block.gather(problem_.variance + column, problem_.columns, bells.scaling);
        if (axis.has_spike)
          block.gather(problem_.probability + column, problem_.columns, bells.height);
        for (Index i = 0; i < block.vectors; ++i) {
          const Vec variance = bells.scaling[i] / (axis.spacing * axis.spacing);
          const Vec on = axis.has_spike ? bells.height[i] : splat(1);
          bells.position[i] = axis.position(bells.position[i] - axis.origin);
          bells.scaling[i] = 1 / sqrt(variance + (joint * joint - pair * pair));
          bare_heights_[q][i] = bells.scaling[i] * (kInverseRootTwoPi * joint / pair);
          bells.height[i] = on * bare_heights_[q][i];
          if (axis.has_spike) bells.factors[axis.nodes][i] = 1 - on;
        }
        bells.cover_all();
        bells.evaluate(block.vectors);
      }
    }

    void rows_vjp(const double* grid, const StoredGradients& shared) const {
      const PsiGradients& rows = problem_.gradients;
      gather(grid, true);
      shared.clear();
      for (Index i = 0; i < block_.vectors; ++i) {
        shared.objective() += sum_lanes(weighted_value(i));
        for (Index k = 0; k < problem_.sums; ++k)
          block_.scatter_add(i, problem_.scale * values_[k][i], rows.weights, k, problem_.sums);
        for (Index q = 0; q < geometry_.dims; ++q) {
          const GridAxis& axis = shape_.axes[q];
          const Bells& bells = bells_[q];
          const auto add = [&](double* target, Vec gradient) {
            block_.scatter_add(i, problem_.scale * gradient, target, geometry_.dimensions[q].column,
                               problem_.columns);
          };
          const auto [total, first, second] = bells.moments(i);
          const Vec height = bells.height[i], inverse = bells.scaling[i] / axis.spacing;
          const Vec curvature = height * (second - total),
                    length_ratio = bells.scaling[i] * joint_width(q);
          add(rows.mean, -height * first * inverse);
          add(rows.variance, 0.5 * curvature * inverse * inverse);
          if (axis.has_spike)
            add(rows.probability, bare_heights_[q][i] * total - bells.dfactors[axis.nodes][i]);
          add_to_joint_length(q, height * total + curvature * length_ratio * length_ratio, shared);
        }
      }
    }

    void load_pairs(const Block& block) {
      block_ = block;
      list_pairs();
      std::fill_n(pair_factors_, block.vectors, Vec{});
      for (Index q = 0; q < geometry_.dims; ++q) {
        const GridAxis& axis = shape_.axes[q];
        Bells& bells = bells_[q];
        for (Index i = 0; i < block.vectors; ++i) {
          bells.position[i] = axis.position(centre(q, i, axis.origin));
          bells.scaling[i] = splat(1 / GridAxis::kPairWidth);
          bells.height[i] = splat(1);
          pair_factors_[i] = fma(gap(q, i), gap(q, i), pair_factors_[i]);
          if (axis.has_spike)
            bells.factors[axis.nodes][i] = bell(spike_distance(q, i) * spike_distance(q, i));
        }
        if (method_.has_windows_) bells.cover_pairs(block.rows);
        bells.evaluate(block.vectors);
      }
      for (Index i = 0; i < block.vectors; ++i) pair_factors_[i] = bell(pair_factors_[i]);
      if (!problem_.backward) return;
      weights_.clear();
      for (Index j = 0; j < block.rows; ++j) {
        const Index left = point(kLeft, j), right = point(kRight, j);
        for (Index k = 0; k < problem_.sums; ++k)
          lanes(weights_[k])[j] =
              lanes(pair_factors_)[j] *
              problem_.upstream_at(k, problem_.place(left, right), problem_.mirror(left, right));
      }
    }

    // A pair far from all rows owes its value to its bell's tails, so its block takes every node.
    void gather_pairs(const double* grid, bool differentiate) {
      gather(grid, differentiate);
      if (covers_all() || !has_small_value()) return;
      for (Index q = 0; q < geometry_.dims; ++q)
        bells_[q].cover_all(), bells_[q].evaluate(block_.vectors);
      gather(grid, differentiate);
    }

    // No other block has these pairs, so threads can write to the result directly.
    void add_values() const {
      for (Index k = 0; k < problem_.sums; ++k)
        for (Index j = 0; j < block_.rows; ++j)
          problem_.add_value(k, point(kLeft, j), point(kRight, j),
                             lanes(values_[k])[j] * lanes(pair_factors_)[j] * problem_.scale);
    }

    void pairs_vjp(const StoredGradients& shared) const {
      shared.clear();
      for (Index i = 0; i < block_.vectors; ++i) {
        const Vec weight = weighted_value(i);
        for (Index q = 0; q < geometry_.dims; ++q) {
          const GridAxis& axis = shape_.axes[q];
          const Dimension& dimension = geometry_.dimensions[q];
          Vec dcentre = -bells_[q].moments(i).first / (GridAxis::kPairWidth * axis.spacing);
          if (axis.has_spike) {
            const Vec distance = spike_distance(q, i);
            const Vec grad =
                bells_[q].factors[axis.nodes][i] * bells_[q].dfactors[axis.nodes][i] * distance;
            dcentre -= grad / dimension.joint_length;
            add_to_joint_length(q, grad * distance, shared);
          }
          // A longer lengthscale moves the centre towards the other side's point.
          const Vec distance = gap(q, i), grad = weight * distance;
          const Vec shift = dcentre * distance *
                            (2 * dimension.joint_length * dimension.root_share[kLeft] *
                             dimension.root_share[kRight]);
          for (const Side side : {kLeft, kRight}) {
            const double sign = side == kLeft ? -1 : 1;
            shared.log_length(side, q) +=
                sum_lanes(dimension.share(other(side)) * grad * distance + sign * shift);
            const Vec dz = dimension.share(side) * dcentre + sign * dimension.gap_scale * grad;
            for (Index lane = 0; lane < kLanes; ++lane)
              shared.inducing(side, point(side, i * kLanes + lane), q) += dz[lane];
          }
        }
      }
    }

   private:
    static Vec bell(Vec squared) {
      Vec exponent[] = {kHalfLog2e * squared};
      exp2(exponent);
      return exponent[0];
    }

    bool has_small_value() const {
      for (Index k = 0; k < problem_.sums; ++k)
        for (Index j = 0; j < block_.rows; ++j)
          if (!(std::abs(lanes(values_[k])[j]) >= method_.least_values_[k])) return true;
      return false;
    }

    double joint_width(Index q) const {
      return geometry_.dimensions[q].joint_length / shape_.axes[q].spacing;
    }

    void add_to_joint_length(Index q, Vec gradient, const StoredGradients& shared) const {
      for (const Side side : {kLeft, kRight})
        shared.log_length(side, q) += geometry_.dimensions[q].share(side) * sum_lanes(gradient);
    }

    // Lists the block's pairs, in row-major order unless they are sorted. Padding repeats the last
    // pair.
    void list_pairs() const {
      const Index width = geometry_.points[kRight];
      Index left = 0, right = block_.first;
      while (right >= width) right += geometry_.first_right(++left) - width;
      for (Index j = 0; j < block_.vectors * kLanes; ++j) {
        if (method_.has_windows_ && j < block_.rows) {
          const Index place = method_.order_[block_.first + j];
          left = place / width, right = place % width;
        }
        for (const auto& [side, m] : {std::pair{kLeft, left}, {kRight, right}}) {
          lanes(points_[side])[j] = m;
          for (Index q = 0; q < geometry_.dims; ++q)
            lanes(coordinates_[2 * q + side])[j] = geometry_.coordinate(side, m, q);
        }
        if (j + 1 < block_.rows && ++right == width) right = geometry_.first_right(++left);
      }
    }

    Index point(Side side, Index j) const { return lanes(points_[side])[j]; }
    Vec z(Side side, Index q, Index i) const { return coordinates_[2 * q + side][i]; }

    Vec gap(Index q, Index i) const {
      return clamp((z(kLeft, q, i) - z(kRight, q, i)) * geometry_.dimensions[q].gap_scale, kFar);
    }
    Vec centre(Index q, Index i, double origin) const {
      const Dimension& dimension = geometry_.dimensions[q];
      return dimension.share(kLeft) * (z(kLeft, q, i) - origin) +
             dimension.share(kRight) * (z(kRight, q, i) - origin);
    }
    Vec spike_distance(Index q, Index i) const {
      return clamp(centre(q, i, 0) / geometry_.dimensions[q].joint_length, kFar);
    }

    const Grid& method_;
    Table bare_heights_;  // of the rows' bells, without the slab's probability
    Vec* pair_factors_;
    Table points_, coordinates_;  // of the pairs
  };

 private:
  static constexpr double kFixedCost = 2e6;

  // Whether a sweep adds its side to that side's grid, and whether it reads the other's.
  struct Visit {
    bool spreads, gathers;
  };

  double cost(bool has_windows) const {
    double nodes = 0, window_nodes = 0, window_size = shape_.size();
    for (const GridAxis& axis : shape_.axes) {
      const double window =
          has_windows ? std::min(axis.nodes, PairOrder::kUsualWindow) : axis.nodes;
      nodes += axis.nodes, window_nodes += window, window_size *= window / axis.nodes;
    }
    const double of_row = 5.0 * shape_.size() + (has_windows ? 75 : 50) * nodes;
    const double of_pair =
        5 * window_size + (has_windows ? 50 * window_nodes + 2000 : 75 * nodes + 600);
    return kFixedCost + problem_.rows * of_row + geometry_.pairs * of_pair;
  }

  bool differentiates_pairs() const { return problem_.wants_points() || problem_.wants_lengths(); }
  StoredGradients gradients(double* partial) const { return {geometry_, partial + shape_.size()}; }

  template <class Sweep>
  void visit_rows(Sweep& sweep, Visit visit) const {
    if (visit.spreads) std::fill_n(of_rows_, shape_.size(), 0.0);
    if (!visit.spreads && !visit.gathers) return;
    sweep(
        problem_.rows,
        [&](Worker& worker, const Block& block, double* partial) {
          worker.load_rows(block);
          if (visit.spreads) worker.spread(partial);
          if (visit.gathers) worker.rows_vjp(of_pairs_, gradients(partial));
        },
        [&](double* partial) {
          if (visit.spreads) add(partial, of_rows_);
          if (visit.gathers) gradients(partial).add_to_results();
        });
  }

  template <class Sweep>
  void visit_pairs(Sweep& sweep, Visit visit) const {
    if (visit.spreads) std::fill_n(of_pairs_, shape_.size(), 0.0);
    if (!visit.spreads && !visit.gathers) return;
    const bool differentiates = visit.gathers && differentiates_pairs();
    sweep(
        geometry_.pairs,
        [&](Worker& worker, const Block& block, double* partial) {
          worker.load_pairs(block);
          if (visit.gathers) worker.gather_pairs(of_rows_, differentiates);
          if (visit.gathers && problem_.forward) worker.add_values();
          if (differentiates) worker.pairs_vjp(gradients(partial));
          if (visit.spreads) worker.spread(partial);
        },
        [&](double* partial) {
          if (visit.spreads) add(partial, of_pairs_);
          if (differentiates) gradients(partial).add_to_results();
        });
  }

  // What a window leaves out is below the rounding of a value this large.
  void prepare_windows() const {
    constexpr double kLeastShare = 1e-6;
    const Index size = shape_.size() / problem_.sums;
    for (Index k = 0; k < problem_.sums; ++k) {
      const auto [low, high] = std::minmax_element(of_rows_ + k * size, of_rows_ + (k + 1) * size);
      least_values_[k] = kLeastShare * std::max(-*low, *high);
    }
    order_.sort();
  }

  void add(const double* partial, double* grid) const {
    for (Index i = 0, size = shape_.size(); i < size; ++i) grid[i] += partial[i];
  }

  const Shape& shape_;
  const Geometry& geometry_;
  const Problem& problem_;
  const bool has_windows_;
  double *of_rows_, *of_pairs_;  // the rows' grid and the pairs' grid
  double* least_values_;         // by sum: a smaller value needs the whole grid
  PairOrder order_;
};

}  // namespace psi
