// The Kalman smoother of psistats/backends/smoothing.py, which explains it and is its reference.
// The latent dimensions lie along the lanes. The filter keeps one state for each stretch of steps,
// and runs again through a stretch just before it is smoothed, so that its states stay in the
// cache.
#pragma once

#include <array>

#include "api.h"
#include "parallel/aligned.hpp"
#include "parallel/exp.hpp"
#include "parallel/simd.hpp"
#include "parallel/workspace.hpp"

namespace psi {

// A value with its derivative along one direction.
struct Dual {
  Vec value, change;

  Dual operator+(const Dual& other) const { return {value + other.value, change + other.change}; }
  Dual operator-(const Dual& other) const { return {value - other.value, change - other.change}; }
  Dual operator+(Vec constant) const { return {value + constant, change}; }
  Dual operator-(Vec constant) const { return {value - constant, change}; }
  Dual operator*(Vec constant) const { return {value * constant, change * constant}; }
  Dual operator*(const Dual& other) const {
    return {value * other.value, value * other.change + change * other.value};
  }
};

inline Vec reciprocal(Vec x) { return 1 / x; }
inline Dual reciprocal(const Dual& x) {
  const Vec inverse = 1 / x.value;
  return {inverse, -x.change * inverse * inverse};
}

// `Number` is Vec for the marginals, and Dual for their derivatives. The state has kSize entries.
template <class Number, int kSize>
class Smoother {
 public:
  explicit Smoother(const PsiSmoothing& call)
      : call_(call), before_stretch_(divide_up(call.rows, kStretch)), predicted_(kStretch) {
    for (int i = 0; i < kSize; ++i)
      for (int j = 0; j < kSize; ++j) {
        drift_[i][j] = splat(call.drift[i * kSize + j]);
        stationary_[i][j] = splat(call.stationary[i * kSize + j]);
      }
  }

  void run() {
    for (first_ = 0; first_ < call_.columns; first_ += kLanes) {
      width_ = std::min<Index>(kLanes, call_.columns - first_);
      rates_ = load(call_.rates, 0);
      white_ = load(call_.white, 0);
      known_gap_ = -1;
      const Index last = Index(before_stretch_.size()) - 1;
      for (Index stretch = 0; stretch < last; ++stretch)
        before_stretch_[stretch + 1] = filter(stretch);
      later_ = {};
      by_scale_ = by_white_ = Number{};
      for (Index stretch = last; stretch >= 0; --stretch) {
        filter(stretch);
        smooth(stretch);
      }
      if constexpr (kIsDual) {
        store(by_scale_.value + by_scale_.change, call_.slopes, 0);
        store(by_white_.value + by_white_.change, call_.slopes, 1);
      }
    }
  }

 private:
  static constexpr Index kStretch = 128;
  static constexpr bool kIsDual = std::is_same_v<Number, Dual>;
  template <class Entry>
  using Vector = std::array<Entry, kSize>;
  template <class Entry>
  using Square = std::array<Vector<Entry>, kSize>;

  struct State {
    Vector<Number> mean;
    Square<Number> covariance;  // less the stationary one
  };

  // What a row's site makes of the state that was predicted for it.
  struct Update {
    Vector<Number> across;  // the state's covariance with the latent point
    Number variance;        // of the point
    Number spread;          // that variance times the site's precision
    Number kept;            // 1 / (1 + spread)
    Number precision;       // of the innovation
    Number innovation;      // times that precision
  };

  template <class Term>
  static Number sum(Term&& term) {
    Number total = term(0);
    PSI_UNROLL for (int k = 1; k < kSize; ++k) total = total + term(k);
    return total;
  }

  template <class Body>
  static void for_each_entry(Body&& body) {
    PSI_UNROLL for (int i = 0; i < kSize; ++i) {
      PSI_UNROLL for (int j = 0; j < kSize; ++j) body(i, j);
    }
  }

  // Returns (A mean, A covariance Aᵀ), where `entry` gives those of A.
  template <class Entry>
  static State moved(const State& state, Entry&& entry) {
    State result;
    Square<Number> half;
    for (int i = 0; i < kSize; ++i)
      result.mean[i] = sum([&](int k) { return state.mean[k] * entry(i, k); });
    for_each_entry([&](int i, int j) {
      half[i][j] = sum([&](int k) { return state.covariance[k][j] * entry(i, k); });
    });
    for_each_entry([&](int i, int j) {
      result.covariance[i][j] =
          j < i ? result.covariance[j][i] : sum([&](int k) { return half[i][k] * entry(j, k); });
    });
    return result;
  }

  Index end_of(Index stretch) const {
    return std::min<Index>((stretch + 1) * kStretch, call_.rows);
  }

  // Returns the state after the stretch.
  State filter(Index stretch) {
    State state = before_stretch_[stretch];
    for (Index step = stretch * kStretch; step < end_of(stretch); ++step) {
      prepare_transition(call_.gaps[step]);
      predicted_[step % kStretch] = state =
          moved(state, [&](int i, int j) { return transition_[i][j]; });
      const Update own = update(state, call_.order[step]);
      for (int i = 0; i < kSize; ++i)
        state.mean[i] = state.mean[i] + own.across[i] * own.innovation;
      for_each_entry([&](int i, int j) {
        Number& entry = state.covariance[i][j];
        entry = entry - own.across[i] * own.across[j] * own.precision;
      });
    }
    return state;
  }

  void smooth(Index stretch) {
    State later = later_;
    for (Index step = end_of(stretch) - 1; step >= stretch * kStretch; --step) {
      const State& state = predicted_[step % kStretch];
      const Index row = call_.order[step];
      const Update own = update(state, row);
      Vector<Number> pulled;
      for (int i = 0; i < kSize; ++i)
        pulled[i] = sum([&](int k) { return later.covariance[i][k] * own.across[k]; });
      const Number shift = sum([&](int k) { return own.across[k] * later.mean[k]; });
      const Number shrinkage = sum([&](int k) { return own.across[k] * pulled[k]; });
      const Number weight = own.innovation - own.precision * shift;
      const Number inverse = own.precision + own.precision * own.precision * shrinkage;
      store(state.mean[0] + own.variance * own.innovation + own.kept * shift, call_.mean, row);
      store(own.kept * (own.variance - own.kept * shrinkage), call_.variance, row);

      later.mean[0] = later.mean[0] + weight;
      for (int i = 0; i < kSize; ++i) {
        later.covariance[0][i] = later.covariance[0][i] - own.precision * pulled[i];
        later.covariance[i][0] = later.covariance[i][0] - own.precision * pulled[i];
      }
      later.covariance[0][0] = later.covariance[0][0] + inverse;
      prepare_transition(call_.gaps[step]);
      if constexpr (kIsDual) {
        by_white_ = by_white_ + (weight * weight - inverse) * splat(0.5);
        by_scale_ = by_scale_ - time_slope(state, later) * elapsed_;
      } else {
        store(weight, call_.weights, row);
        store(own.spread, call_.spreads, row);
      }
      later = moved(later, [&](int i, int j) { return transition_[j][i]; });
    }
    later_ = later;
  }

  // The derivative of the sites' log evidence for the time that has elapsed before a row.
  Number time_slope(const State& state, const State& later) const {
    Number total{};
    for (int i = 0; i < kSize; ++i)
      total = total + later.mean[i] * sum([&](int k) { return state.mean[k] * drift_[i][k]; });
    for_each_entry([&](int i, int j) {
      total = total + (later.mean[i] * later.mean[j] - later.covariance[i][j]) *
                          sum([&](int k) { return state.covariance[k][j] * drift_[i][k]; });
    });
    return total;
  }

  Update update(const State& state, Index row) const {
    const Number precision = site(call_.precisions, call_.precision_changes, row);
    const Number shift = site(call_.shifts, call_.shift_changes, row);
    Update own;
    for (int i = 0; i < kSize; ++i) own.across[i] = state.covariance[i][0] + stationary_[i][0];
    own.variance = own.across[0] + white_;
    own.spread = precision * own.variance;
    own.kept = reciprocal(own.spread + splat(1));
    own.precision = precision * own.kept;
    own.innovation = (shift - precision * state.mean[0]) * own.kept;
    return own;
  }

  // The drift plus the identity is nilpotent, so the exponential's series ends.
  void prepare_transition(double gap) {
    constexpr double kForever = 800;       // time scales, after which the decay underflows to 0
    constexpr double kLongestGap = 1e308;  // An infinite one would put NaN in the unused lanes.
    if (gap == known_gap_) return;
    known_gap_ = gap;
    elapsed_ = at_most(std::min(gap, kLongestGap) * rates_, splat(kForever));
    Vec powers[] = {elapsed_ / -kLn2};
    exp2(powers);
    const Vec decay = powers[0];
    const auto nilpotent = [&](int i, int j) { return drift_[i][j] + double(i == j); };
    for_each_entry([&](int i, int j) {
      Vec squared{};
      for (int k = 0; kSize > 2 && k < kSize; ++k) squared += nilpotent(i, k) * nilpotent(k, j);
      transition_[i][j] =
          decay * (double(i == j) + elapsed_ * (nilpotent(i, j) + elapsed_ / 2 * squared));
    });
  }

  Vec load(const double* array, Index row) const {
    array += row * call_.columns + first_;
    if (width_ == kLanes) return load_unaligned(array);
    Vec x{};
    PSI_UNROLL for (Index lane = 0; lane < kLanes; ++lane) if (lane < width_) x[lane] = array[lane];
    return x;
  }

  Number site(const double* values, [[maybe_unused]] const double* changes, Index row) const {
    if constexpr (kIsDual)
      return {load(values, row), load(changes, row)};
    else
      return load(values, row);
  }

  void store(const Dual& x, double* array, Index row) const { store(x.change, array, row); }
  void store(Vec x, double* array, Index row) const {
    array += row * call_.columns + first_;
    if (width_ == kLanes) return store_unaligned(array, x);
    PSI_UNROLL for (Index lane = 0; lane < kLanes; ++lane) if (lane < width_) array[lane] = x[lane];
  }

  const PsiSmoothing& call_;
  AlignedVector<State> before_stretch_, predicted_;
  State later_;  // what the later rows say of the state: a gradient, and minus a Hessian
  Number by_scale_, by_white_;
  Square<Vec> drift_, stationary_, transition_;
  Vec rates_, white_, elapsed_;
  double known_gap_ = -1;
  Index first_ = 0, width_ = 0;  // the dimensions in the lanes
};

template <int kSize>
void run_smoother(const PsiSmoothing& call) {
  [[maybe_unused]] const FlushSubnormals flush;
  if (call.shift_changes)
    Smoother<Dual, kSize>(call).run();
  else
    Smoother<Vec, kSize>(call).run();
}

}  // namespace psi
