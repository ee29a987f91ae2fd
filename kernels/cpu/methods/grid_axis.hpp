// One dimension of the grid. A row's expectation is a bell around its mean, as a function of the
// pair's centre. That bell is the convolution of two narrower ones, of which one depends on the row
// alone and one on the pair alone. The trapezoid rule on equally spaced nodes integrates their
// product to rounding error, and all its terms are positive, so small values stay accurate too.
#pragma once

#include "layout/block.hpp"
#include "parallel/exp.hpp"

namespace psi {

// Lengths are in units of the nodes' spacing, unless they say otherwise.
class GridAxis {
 public:
  static constexpr Index kMostNodes = 1024;  // beyond which rounding the positions would show

  GridAxis() = default;  // of a dimension that is not there: one node, at which every factor is 1

  // It has no nodes if the values are too extreme for a grid.
  GridAxis(const Geometry& geometry, Index q) : nodes(0) {
    const Problem& problem = geometry.problem;
    const Dimension& dimension = geometry.dimensions[q];
    Range means, variances, centres{0, 0};
    for (Index at = dimension.column; at < problem.rows * problem.columns; at += problem.columns) {
      means.include(problem.mean[at]);
      variances.include(problem.variance[at]);
    }
    Range points[2];
    for (const Side side : {kLeft, kRight})
      for (Index m = 0; m < geometry.points[side]; ++m)
        points[side].include(geometry.coordinate(side, m, q));
    const Range& nearer = points[dimension.share(kLeft) > 0.5 ? kLeft : kRight];
    origin = nearer.low / 2 + nearer.high / 2;
    for (const Side side : {kLeft, kRight}) {
      centres.low += dimension.share(side) * (points[side].low - origin);
      centres.high += dimension.share(side) * (points[side].high - origin);
      centres.total += points[side].total;
    }
    const double joint = dimension.joint_length;
    if (!std::isfinite(means.total + variances.total + centres.total) || variances.low < 0 ||
        !(1e-50 < joint && joint < 1e50 && variances.high < 1e60 * joint * joint))
      return;

    spacing = std::sqrt(joint * joint + variances.low) / kNarrowest;
    const double low = centres.low / spacing, high = centres.high / spacing;
    first_node = std::floor(low - margin(low - (means.low - origin) / spacing));
    const double last_node = high + margin((means.high - origin) / spacing - high);
    if (!(-kMostNodes / 2 < first_node && last_node < kMostNodes / 2)) return;
    nodes = Index(last_node - first_node) + 1;
    has_spike = problem.form == PSI_SPIKE_AND_SLAB;
  }

  // The spike, whose centre and width are the same for all rows, has one more line to itself.
  Index lines() const { return nodes + has_spike; }

  Vec position(Vec offset_from_origin) const { return clamp(offset_from_origin / spacing, 1e100); }

  // The pair's bell has this width, and the row's has what is left.
  static constexpr double kPairWidth = 1.65;

  Index nodes = 1;
  bool has_spike = false;
  double origin = 0, spacing = 1;  // in the inputs' units
  double first_node = 0;

 private:
  // With these two widths the product's is at least 1.378, so the rule's error is exp(-2
  // π² 1.378²).
  static constexpr double kNarrowest = 3;  // of the rows' whole bells
  static constexpr double kTail = 8.3;     // widths, beyond which a bell has no weight left
  static constexpr double kUnderflow = 38.6;

  struct Range {
    double low = INFINITY, high = -INFINITY, total = 0;  // the total shows any NaN
    void include(double x) {
      low = std::min(low, x);
      high = std::max(high, x);
      total += x;
    }
  };

  // Beyond the last centre. A row that lies outside draws the product's peak towards itself.
  static double margin(double outermost_row) {
    const double reach = kTail * kPairWidth,
                 pull = kPairWidth * kPairWidth / (kNarrowest * kNarrowest);
    return reach +
           pull * std::max(0.0, std::min(outermost_row, kUnderflow * kNarrowest) - reach / 2);
  }
};

// A block of rows or of pairs along one axis: height exp(-(slope (position - node))² / 2).
struct Bells {
  Bells(const GridAxis& axis, Workspace& workspace, Index vectors, bool backward)
      : nodes(axis.nodes),
        first_node(axis.first_node),
        position(workspace.table(1, vectors).data),
        slope(workspace.table(1, vectors).data),
        height(workspace.table(1, vectors).data),
        factors(workspace.by_row(round_up(axis.lines(), kGroup), vectors)),
        curves(workspace.by_row(backward * nodes, vectors)),
        dfactors(workspace.by_row(backward * axis.lines(), vectors)) {
    if (factors.data) {
      factors.clear();
      std::fill_n(factors[0], vectors, splat(1));
    }
    factors.count = axis.lines();
  }

  PSI_NOINLINE void evaluate(Index vectors) const {
    for (Index group = 0; group < vectors; group += kGroup) {
      Vec centre[kGroup], rate[kGroup], top[kGroup];
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
        centre[i] = position[group + i];
        rate[i] = kHalfLog2e * slope[group + i] * slope[group + i];
        top[i] = height[group + i];
      }
      const Table out = factors, bare = curves;
      for (Index node = 0; node < nodes; ++node) {
        Vec x[kGroup];
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
          const Vec distance = centre[i] - (first_node + node);
          x[i] = rate[i] * distance * distance;
        }
        exp2(x);
        PSI_UNROLL for (int i = 0; i < kGroup; ++i) out[node][group + i] = x[i] * top[i];
        if (bare.count) std::copy_n(x, kGroup, bare[node] + group);
      }
    }
  }

  // Sums over the nodes of curve times dfactor, times the powers of slope (position - node).
  struct Moments {
    Vec zeroth, first, second;
  };

  PSI_INLINE Moments moments(Index i) const {
    Moments sums{};
    for (Index node = 0; node < nodes; ++node) {
      const Vec distance = position[i] - (first_node + node),
                term = curves[node][i] * dfactors[node][i];
      const Vec moment = term * distance;
      sums = {sums.zeroth + term, sums.first + moment, fma(moment, distance, sums.second)};
    }
    return {sums.zeroth, sums.first * slope[i], sums.second * slope[i] * slope[i]};
  }

  Index nodes;
  double first_node;
  Vec *position, *slope, *height;
  Table factors;
  Table curves;  // the factors without their height, which may be 0
  Table dfactors;
};

}  // namespace psi
