// Sorts the pairs by their centres, so that a block of them touches only a window of the grid.
#pragma once

#include <numeric>

#include "methods/grid_tables.hpp"

namespace psi {

class PairOrder {
 public:
  // The nodes along an axis that a block's window usually has.
  static constexpr Index kUsualWindow = 2 * GridAxis::kPairReach + 10;

  PairOrder(const GridShape& shape, Workspace& workspace, bool is_wanted)
      : shape_(shape),
        geometry_(shape.geometry),
        places_(indices(workspace, is_wanted * geometry_.pairs)),
        starts_(indices(workspace, is_wanted * (cells() + 1))) {}

  // This is a counting sort by cells of the grid.
  void sort() const {
    std::fill_n(starts_, cells() + 1, 0);
    for_each_pair([&](Index cell, Index) { ++starts_[cell + 1]; });
    std::partial_sum(starts_, starts_ + cells(), starts_);
    for_each_pair([&](Index cell, Index place) { places_[starts_[cell]++] = place; });
  }

  // Returns the place in the result of the pair with this number.
  Index operator[](Index pair) const { return places_[pair]; }

 private:
  static constexpr Index kCellNodes = 6;

  static Index* indices(Workspace& workspace, Index count) {
    return reinterpret_cast<Index*>(workspace.doubles(count));
  }

  Index cells(Index q) const { return divide_up(shape_.axes[q].nodes, kCellNodes); }
  Index cells() const { return cells(0) * cells(1) * cells(2); }

  template <class Visit>
  void for_each_pair(Visit&& visit) const {
    for (Index left = 0; left < geometry_.points[kLeft]; ++left)
      for (Index right = geometry_.first_right(left); right < geometry_.points[kRight]; ++right)
        visit(cell_of(left, right), geometry_.problem.place(left, right));
  }

  // Every other line of cells is numbered backwards, so cells with consecutive numbers touch.
  Index cell_of(Index left, Index right) const {
    Index cell = 0;
    for (Index q = geometry_.dims - 1; q >= 0; --q) {
      const GridAxis& axis = shape_.axes[q];
      const Dimension& dimension = geometry_.dimensions[q];
      const double centre =
          dimension.share(kLeft) * (geometry_.coordinate(kLeft, left, q) - axis.origin) +
          dimension.share(kRight) * (geometry_.coordinate(kRight, right, q) - axis.origin);
      const Index along = Index(centre / axis.spacing - axis.first_node) / kCellNodes;
      cell = cell * cells(q) + (cell % 2 ? cells(q) - 1 - along : along);
    }
    return cell;
  }

  const GridShape& shape_;
  const Geometry& geometry_;
  Index *places_, *starts_;
};

}  // namespace psi
