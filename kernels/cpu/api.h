// The C boundary of the native CPU backend, mirrored by psistats/backends/native.py.
// Every field is eight bytes wide, so the structures have no padding. Arrays are C-ordered.
#pragma once

#include <cstdint>

extern "C" {

enum PsiForm : int64_t { PSI_GAUSSIAN = 0, PSI_SPIKE_AND_SLAB = 1, PSI_FULL_GAUSSIAN = 2 };
enum PsiStatus : int64_t { PSI_OK = 0, PSI_OVER_LIMIT = 1, PSI_NO_MEMORY = 2 };

// scale * E[k_left(x_n, z_i) k_right(x_n, z_j)] for two unit-variance RBFs.
struct PsiProblem {
  int64_t form;
  int64_t rows;               // N
  int64_t points;             // M
  int64_t columns;            // Q
  int64_t sums;               // K weighted sums over the rows; 0 keeps the rows apart
  const double* mean;         // (N, Q)
  const double* variance;     // (N, Q), or (N, Q, Q) for a full Gaussian
  const double* probability;  // (N, Q), spike-and-slab only
  const double* weights;      // (N, max(K, 1)), or null for ones
  const double* inducing;     // (M, Q)
  const double* left;         // (Q) lengthscales, infinite where inactive; null for the constant 1
  const double* right;        // (Q); the same address as `left` makes the pair symmetric
  double scale;
  int64_t threads;
  int64_t block_rows;  // 0 chooses from the shape
  int64_t memory_limit;
  const int64_t* cancelled;  // polled while running; may be null
};

// All of these are added to.
struct PsiGradients {
  double* mean;
  double* variance;
  double* probability;
  double* weights;  // may be null
  double* inducing;
  double* parameters;  // (2 Q + 1): log left lengthscales, log right lengthscales, scale
};

struct PsiPlan {
  int64_t block_rows;
  int64_t threads;
  int64_t slots;  // partial sums that may wait to be added in order
  int64_t bytes;
  int64_t least_bytes;
};

#define PSI_EXPORT __attribute__((visibility("default")))

// Bit 0: AVX2 and FMA. Bit 1: AVX-512.
PSI_EXPORT int64_t psi_cpu_features();
PSI_EXPORT int64_t psi_plan(const PsiProblem* problem, int64_t backward, PsiPlan* plan);
// `out` and `upstream` are (K or N, M or 1, M).
PSI_EXPORT int64_t psi_forward(const PsiProblem* problem, double* out);
PSI_EXPORT int64_t psi_backward(const PsiProblem* problem, const double* upstream,
                                const PsiGradients* gradients);
}
