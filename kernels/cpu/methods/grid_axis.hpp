// One axis of the grid. As a function of a pair's centre, a row's expectation is a bell (an
// unnormalised Gaussian). It is the convolution of two narrower bells, one for the row and one for
// the pair. The trapezoid rule on equally spaced nodes integrates their product to rounding error,
// and all its terms are positive, so small values stay accurate too.
#pragma once

#include "layout/block.hpp"
#include "parallel/exp.hpp"

namespace psi {

// Lengths are in units of the nodes' spacing, unless they say otherwise.
class GridAxis {
 public:
  static constexpr Index kMaxNodes = 1024;  // more would make the positions too inexact

  GridAxis() = default;  // an unused axis has one node, at which every factor is 1

  // The axis gets no nodes if the values are too extreme for a grid.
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
    if (!(-kMaxNodes / 2 < first_node && last_node < kMaxNodes / 2)) return;
    nodes = Index(last_node - first_node) + 1;
    has_spike = problem.form == PSI_SPIKE_AND_SLAB;
  }

  // The spike is the same for all rows, so it takes just one more line.
  Index lines() const { return nodes + has_spike; }

  Vec position(Vec offset_from_origin) const { return clamp(offset_from_origin / spacing, 1e100); }

  // A pair's bell has this width. A row's bell has sqrt(width² - kPairWidth²).
  static constexpr double kPairWidth = 1.65;
  static constexpr double kPairReach = 17;  // Beyond this its nodes hold 3e-24 of its mass.

  Index nodes = 1;
  bool has_spike = false;
  double origin = 0, spacing = 1;  // in the inputs' units
  double first_node = 0;

 private:
  // The two bells' product is at least 1.378 wide, so the rule's error is exp(-2 π² 1.378²).
  static constexpr double kNarrowest = 3;  // the least width of a row's expectation
  static constexpr double kTail = 8.3;     // a bell is negligible beyond this many widths
  static constexpr double kUnderflow = 38.6;

  struct Range {
    double low = INFINITY, high = -INFINITY, total = 0;  // the total is NaN if any value is
    void include(double x) {
      low = std::min(low, x);
      high = std::max(high, x);
      total += x;
    }
  };

  // Returns how far nodes reach past the last centre. A row out there moves the product's peak out.
  static double margin(double outermost_row) {
    const double reach = kTail * kPairWidth,
                 peak_shift = kPairWidth * kPairWidth / (kNarrowest * kNarrowest);
    return reach +
           peak_shift * std::max(0.0, std::min(outermost_row, kUnderflow * kNarrowest) - reach / 2);
  }
};

// The bells of a block of rows or pairs on one axis: height exp(-(scaling (position - node))² / 2).
struct Bells {
  Bells(const GridAxis& along, Workspace& workspace, Index vectors, bool backward)
      : axis(along),
        nodes(axis.nodes),
        first_node(axis.first_node),
        position(workspace.table(1, vectors).data),
        scaling(workspace.table(1, vectors).data),
        height(workspace.table(1, vectors).data),
        factors(workspace.by_row(round_up(axis.lines(), kGroup), vectors)),
        curves(workspace.by_row(backward * nodes, vectors)),
        dfactors(workspace.by_row(backward * axis.lines(), vectors)) {
    if (factors.data) {
      factors.clear();
      std::fill_n(factors[0], vectors, splat(1));
    }
    cover_all();
  }

  void cover_all() { cover(0, axis.nodes); }

  // Narrows the tables to the nodes within reach of these pairs. The axis must have no spike.
  void cover_pairs(Index count) {
    const auto [low, high] = std::minmax_element(lanes(position), lanes(position) + count);
    const Index first = std::max(0.0, std::ceil(*low - axis.first_node - GridAxis::kPairReach));
    const Index last =
        std::min<Index>(*high - axis.first_node + GridAxis::kPairReach, axis.nodes - 1);
    const Index size = std::min(round_up(last + 1 - first, kGroup), axis.nodes);
    cover(std::min(first, axis.nodes - size), size);
  }

  void cover(Index first, Index size) {
    begin = first, nodes = size, first_node = axis.first_node + first;
    factors.count = dfactors.count = size + axis.has_spike;
  }

  PSI_NOINLINE void evaluate(Index vectors) const {
    for (Index group = 0; group < vectors; group += kGroup) {
      Vec centre[kGroup], rate[kGroup], top[kGroup];
      PSI_UNROLL for (int i = 0; i < kGroup; ++i) {
        centre[i] = position[group + i];
        rate[i] = kHalfLog2e * scaling[group + i] * scaling[group + i];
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

  // Moment p is the sum over the nodes of curve dfactor (scaling (position - node))^p.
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
    return {sums.zeroth, sums.first * scaling[i], sums.second * scaling[i] * scaling[i]};
  }

  const GridAxis& axis;
  Index begin, nodes;  // the window of the axis that the tables cover
  double first_node;
  Vec *position, *scaling, *height;
  Table factors;
  Table curves;  // the factors without their height, which may be 0
  Table dfactors;
};

}  // namespace psi
