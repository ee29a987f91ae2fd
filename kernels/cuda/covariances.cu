// Checks full covariances C, and computes their gains C (C + length²)⁻¹. Each thread takes a row.
#include "forms/whitening.cuh"

namespace psi {

// Lowers `first` to any row that `psistats.inputs` would refuse, by the rule that is given there.
struct CovarianceCheck {
  Span span;
  const double* covariances;  // (rows, order, order), finite
  Index order;
  double rounding, single_rounding, residue;
  double* scratch;  // (scratch_lines, the span's rows)
  Index scratch_lines;
  unsigned long long* first;
};

// The results of `whiten` in psistats/backends/array_functions.py.
struct Gain {
  Span span;
  const double* covariances;  // (rows, order, order)
  const double* lengths;      // (order,)
  Index order;
  double* scratch;
  Index scratch_lines;
  double *gain, *precision;  // (rows, order, order)
  double *width, *height;    // (rows, order)
};

template <class Job>
PSI_INLINE Scratch scratch_of(const Job& job, Index row) {
  return {job.scratch, job.scratch_lines, job.span.end - job.span.begin, row - job.span.begin};
}

PSI_INLINE bool is_covariance(const CovarianceCheck& job, Index row) {
  const int order = int(job.order);
  const double* matrix = job.covariances + row * job.order * job.order;
  Scratch scratch = scratch_of(job, row);
  const LaneArray slack = scratch.lane_array(order);
  double largest = 0;
  bool is_single = true;
  PSI_LOOP for (Index i = 0; i < job.order * job.order; ++i) {
    largest = at_least(fabs(matrix[i]), largest);
    is_single &= float(matrix[i]) == matrix[i];
  }
  const double rounding = is_single ? job.single_rounding : job.rounding;
  PSI_LOOP for (int q = 0; q < order; ++q) slack[q] =
      sqrt(rounding * fabs(matrix[q * job.order + q]) + job.residue * largest + 5e-324);
  const auto scaled = [&](int q, int r) { return matrix[q * job.order + r] / slack[q] / slack[r]; };
  PSI_LOOP for (int q = 0; q < order; ++q) {
    PSI_LOOP for (int r = 0; r < q; ++r) if (fabs(scaled(q, r) - scaled(r, q)) > 1) return false;
  }
  const auto widened = [&](int q, int r) { return scaled(q, r) + (q == r); };
  return cholesky(order, widened, Triangle(scratch, order));
}

PSI_INLINE void find_gain(const Gain& job, Index row) {
  const int order = int(job.order);
  const Index line = row * job.order;
  Scratch scratch = scratch_of(job, row);
  const Whitening whitening(scratch, order);
  const auto column = [](int q) { return Index(q); };
  const Covariance<decltype(column)> covariance{job.covariances + line * order, order, column};
  PSI_LOOP for (int q = 0; q < order; ++q) {
    const double variance = covariance(q, q), given = fabs(job.lengths[q]);
    const double length = given > kLargest ? 1e20 * sqrt(fabs(variance)) + 1 : given;
    job.width[line + q] = whitening.widths.set(q, at_least(variance, 0), at_least(length, 5e-324));
    job.height[line + q] = whitening.widths.height[q];
  }
  whitening.load(covariance);
  PSI_LOOP for (int q = 0; q < order; ++q) {
    const double height_sq = job.height[line + q] * job.height[line + q];
    PSI_LOOP for (int r = 0; r < order; ++r) {
      const Index entry = (line + q) * order + r;
      job.precision[entry] = whitening.precision(q < r ? r : q, q < r ? q : r);
      const double gain = q == r ? whitening.gain_diagonal(q) : -height_sq * job.precision[entry];
      job.gain[entry] = gain * job.width[line + q] / job.width[line + r];
    }
  }
}

}  // namespace psi

extern "C" __global__ void psi_check_covariances(const psi::CovarianceCheck job) {
  psi::for_each_index(job.span, [&](psi::Index row) {
    if (!psi::is_covariance(job, row)) atomicMin(job.first, static_cast<unsigned long long>(row));
  });
}

extern "C" __global__ void psi_gain(const psi::Gain job) {
  psi::for_each_index(job.span, [&](psi::Index row) { psi::find_gain(job, row); });
}
