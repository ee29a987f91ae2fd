// How a full covariance correlates the two sides' whitened residuals w and w'.
//
// With each side's own whitening W, R = W covariance W'ᵀ. Let B = (I - R Rᵀ)⁻¹ R. Then
//   log(psi2 / (psi1 psi1')) = wᵀ B w' - wᵀ B Rᵀ w / 2 - w'ᵀ Rᵀ B w' / 2 - log det(I - R Rᵀ) / 2,
// which is Mehler's formula. Every term has R as a factor, so nothing cancels while R is small.
#pragma once

#include "covariance/lane_matrix.hpp"
#include "inputs/whitening.hpp"

namespace psi {

class Correlation {
 public:
  Correlation(const Geometry& geometry, Workspace& workspace, Index vectors)
      : own{{geometry, workspace, vectors}, {geometry, workspace, vectors}},
        is_wide(workspace.table(1, vectors)),
        log_det(workspace.table(1, vectors)),
        geometry_(geometry),
        dims_(geometry.dims),
        matrices_(workspace.table(vectors * kMatrices, dims_ * dims_)),
        scratch_(workspace.table(2, dims_ * dims_)) {}

  void load(const Block& block) const {
    geometry_.for_each_side([&](Side side) { own[side].load(block, side); });
    for (Index i = 0; i < block.vectors && !geometry_.cancelled(); ++i) {
      geometry_.for_each_side([&](Side side) {
        W(side, i).fill(
            [&](Index q, Index r) { return r > q ? Vec{} : own[side].matrix(q, r, i); });
      });
      correlate(block, i);
      solve(i);
      geometry_.for_each_side(
          [&](Side side) { A(side, i).set_product(B(side, i), R(side, i).transposed()); });
    }
  }

  const Whitening& whitening(Side side) const { return own[stored(side)]; }

  // The matrices of vector i of the rows. As the right side sees them, R and B are transposed.
  LaneMatrix W(Side side, Index i) const { return matrix(kW + stored(side), i); }
  LaneMatrix R(Side side, Index i) const { return seen_from(side, matrix(kR, i)); }
  LaneMatrix B(Side side, Index i) const { return seen_from(side, matrix(kB, i)); }
  LaneMatrix A(Side side, Index i) const { return matrix(kA + stored(side), i); }  // B Rᵀ

  const Whitening own[2];
  // A row is wide, with 1 here, if I - R Rᵀ is so near singular that the formula would lose digits.
  // Its R and B are then 0.
  const Table is_wide, log_det;

 private:
  enum { kW = 0, kA = 2, kR = 4, kB, kMatrices };
  static constexpr double kLeastDeterminant = 1e-2;

  Side stored(Side side) const { return geometry_.symmetric ? kRight : side; }
  LaneMatrix matrix(int which, Index i) const { return {matrices_[i * kMatrices + which], dims_}; }
  static LaneMatrix seen_from(Side side, const LaneMatrix& matrix) {
    return side == kLeft ? matrix : matrix.transposed();
  }

  void correlate(const Block& block, Index i) const {
    const Problem& problem = geometry_.problem;
    const Index first = block.first + i * kLanes, last = block.first + block.rows - 1;
    const LaneMatrix scaled(scratch_[0], dims_), half(scratch_[1], dims_);
    scaled.fill([&](Index q, Index r) {
      Vec entry;
      for (int lane = 0; lane < kLanes; ++lane)
        entry[lane] =
            problem.variance[std::min(first + lane, last) * problem.columns * problem.columns +
                             geometry_.entry(std::max(q, r), std::min(q, r))];
      return entry * whitening(kLeft).widths.inverse[q][i] * whitening(kRight).widths.inverse[r][i];
    });
    half.set_product(W(kLeft, i), scaled);
    R(kLeft, i).set_product(half, W(kRight, i).transposed());
  }

  // Gauss-Jordan elimination on I - N, where N = R Rᵀ is kept apart so that it stays accurate.
  void solve(Index i) const {
    const LaneMatrix N(scratch_[0], dims_), correlation = R(kLeft, i), solved = B(kLeft, i);
    N.set_product(correlation, correlation.transposed());
    solved.fill(correlation);
    Vec determinant = splat(1), lack{};  // The two add up to 1.
    for (Index q = 0; q < dims_; ++q) {
      lack = fma(determinant, N(q, q), lack);
      determinant *= at_least(1 - N(q, q), Vec{});
      const Vec inverse = 1 / (1 - N(q, q));
      for (Index c = 0; c < dims_; ++c) solved(q, c) *= inverse;
      for (Index c = q + 1; c < dims_; ++c) N(q, c) *= inverse;
      for (Index r = 0; r < dims_; ++r) {
        if (r == q) continue;
        for (Index c = 0; c < dims_; ++c) solved(r, c) = fma(N(r, q), solved(q, c), solved(r, c));
        for (Index c = q + 1; c < dims_; ++c) N(r, c) = fma(N(r, q), N(q, c), N(r, c));
      }
    }
    const auto is_narrow = determinant > kLeastDeterminant;
    is_wide[0][i] = is_narrow ? Vec{} : splat(1);
    for (const LaneMatrix& each : {correlation, solved})
      each.fill([&](Index q, Index r) { return is_narrow ? each(q, r) : Vec{}; });
    for (int lane = 0; lane < kLanes; ++lane)
      log_det[0][i][lane] = is_narrow[lane] ? std::log1p(-lack[lane]) : 0;
  }

  const Geometry& geometry_;
  const Index dims_;
  Table matrices_, scratch_;
};

}  // namespace psi
