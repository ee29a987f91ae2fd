// The C interface of the CPU backend, which psistats/backends/{packing,moments}.py mirror. Every
// field is eight bytes wide, so the structures have no padding. Arrays are C-ordered.
#pragma once

#include <cstdint>

extern "C" {

enum PsiForm : int64_t { PSI_GAUSSIAN = 0, PSI_SPIKE_AND_SLAB = 1, PSI_FULL_GAUSSIAN = 2 };
enum PsiMethod : int64_t {
  PSI_CHEAPEST = 0,
  PSI_PAIR_LOOP = 1,
  PSI_MATRIX_PRODUCTS = 2,
  PSI_GRID = 4,
  PSI_MASKED_PAIR_LOOP = 8,
  PSI_WINDOWS = 16  // A plan adds this to the grid if pairs read only windows of it.
};
enum PsiStatus : int64_t {
  PSI_OK = 0,
  PSI_OVER_LIMIT = 1,
  PSI_NO_MEMORY = 2,
  PSI_DOUBTFUL = 3,
  PSI_DECLINED = 4
};

// The inputs and settings that all expectations of one call share. In memory the expectations
// follow this structure, and in a backward call their PsiGradients follow them.
struct PsiCall {
  int64_t threads;
  int64_t block_rows;  // 0 chooses from the shape
  int64_t memory_limit;
  int64_t may_pass_limit;    // the limit rises to the least memory that works
  const int64_t* cancelled;  // polled while running; may be null
  int64_t method;            // is used where it applies, and the pair loop elsewhere
  int64_t pools_variance;    // the first row may take other rows' variance gradients
  int64_t form;
  int64_t rows;               // N
  int64_t columns;            // Q
  const double* mean;         // (N, Q)
  const double* variance;     // (N, Q), or (N, Q, Q) for a full Gaussian
  const double* probability;  // (N, Q), spike-and-slab only
  int64_t expectations;
};

// The function x -> sum over t of scales[t] RBF(x, z; lengths[t]) for each z, or 1 if T is 0.
struct PsiRbfSum {
  int64_t terms;           // T
  int64_t points;          // M; 1 for the constant
  const double* scales;    // (T)
  const double* lengths;   // (T, Q), infinite where inactive
  const double* inducing;  // (M, Q)
};

// The weighted expectation E[left(x_n, z_i) right(x_n, z_j)], for all inducing points i and j.
struct PsiExpectation {
  PsiRbfSum sides[2];
  int64_t symmetric;      // the two sides are the same function
  int64_t is_covariance;  // E[left] E[right] is taken away, row by row
  int64_t sums;           // K weighted sums over the rows; 0 keeps the rows apart
  const double* weights;  // (N, max(K, 1)), or null for ones
  double* values;         // (K or N, left points, right points): the result, or its gradient
};

// Gradients are added to these. Any may be null, and is then skipped.
struct PsiGradients {
  double* values;  // is filled with the result, as a forward call would
  double* mean;
  double* variance;
  double* probability;
  double* weights;
  struct {
    double* scales;
    double* log_lengths;
    double* inducing;
  } sides[2];
};

struct PsiPlan {
  int64_t block_rows;
  int64_t threads;
  int64_t slots;  // partial sums that may wait to be added in order
  int64_t bytes;
  int64_t least_bytes;
  int64_t methods;  // a PsiMethod bit for each method that is used
};

// A fitted GP whose kernel is a sum of RBFs, a linear kernel and constants. Output d has the
// variance k(x, x) - |a|², or k(x, x) - aᵀ reductions[pattern[d]] a, where factor a = k(Z, x).
struct PsiPosterior {
  int64_t points, outputs, terms, matrices;  // M, D, T and K
  double bias;
  double prior;              // k(x, x), without the linear kernel
  const double* scales;      // (T)
  const double* precisions;  // (T, Q): 1 / lengthscale²
  const double* linear;      // (Q)
  const double* inducing;    // (M, Q)
  const double* weights;     // (M, D)
  const double* factor;      // (M, M), lower triangular; null is the identity
  const double* reductions;  // (K, M, M), symmetric; null is the identity
  const double* inverses;    // (K, M, M): factor⁻ᵀ reductions factor⁻¹
  const double* sizes;       // (M): a bound on the diagonals of `inverses`, for `error`
  const int64_t* pattern;    // (D)
};

struct PsiMomentsCall {
  int64_t threads;
  const int64_t* cancelled;
  int64_t gps;  // the number of GPs; their outputs lie side by side, D in all
  int64_t rows, columns, is_full;
  const double* mean;      // (N, Q)
  const double* variance;  // (N, Q), or (N, Q, Q) if `is_full`
};

// The moments of a prediction, as psistats/prediction/parts.py defines them. `error` is NaN for a
// row whose variance is too large for the method. `nonlinear` must start at 0.
struct PsiMoments {
  int64_t between;  // whether `nonlinear` is (N, D, D), or else (N, D)
  double *mean, *jacobian, *nonlinear, *expected_variance, *prior_variance, *error;
};

// The gradients for a PsiPosterior, which a call adds to. `kernel` is null if they are not wanted.
// The factor, the reductions and the inverses count as independent arguments.
struct PsiPosteriorGradients {
  double* kernel;  // for the logarithms of the scales, the precisions, linear, bias and prior
  double *inducing, *weights, *factor, *reductions, *inverses;
};

struct PsiMomentsGradients {
  const PsiPosteriorGradients* posteriors;  // (gps), or null if none is wanted

  const double* of_mean;        // (N, D)
  const double* of_covariance;  // (N, D, D), symmetric
  const double* of_cross;       // (N, Q, D)
  double* mean;                 // (N, gps, Q), to be summed over the GPs; NaN where `error` is
  double* covariance;           // (N, gps, Q, Q), likewise
};

// The D outputs are scale f + [x, 1] trend, plus a noise. Any of the arrays may be null.
struct PsiOutputs {
  int64_t count;
  const double *noise, *scale;  // (D): the noise is a variance
  const double* trend;          // (Q + 1, D)
};

// A prediction, or the gradients for one, of which any may be null.
struct PsiPrediction {
  double *mean, *variance;  // (N, D)
  double* covariance;       // (N, D, D)
  double* cross;            // (N, Q, D)
};

// A whole prediction. The status is PSI_DECLINED if the inputs are certain or may be invalid, and
// PSI_DOUBTFUL, with only `parts` filled in, unless error × margin < expected_variance.
struct PsiStep {
  PsiOutputs outputs;
  double margin;
  PsiMoments parts;
  PsiPrediction result;
};

struct PsiStepGradients {
  PsiOutputs outputs;
  const PsiPosteriorGradients* posteriors;
  PsiPrediction upstream;
  double *mean, *variance;  // in the shapes of the inputs
};

// The arguments and results of psistats/backends/smoothing.py. The arrays by row are (N, Q).
struct PsiSmoothing {
  int64_t size, rows, columns;       // S, which is 2 or 3, N and Q
  const double *drift, *stationary;  // (S, S)
  const int64_t* order;              // (N)
  const double* gaps;                // (N)
  const double *rates, *white;       // (Q)
  const double *precisions, *shifts;
  const double *precision_changes, *shift_changes;  // a direction, or null
  double *mean, *variance;                          // or their derivatives in that direction
  double *weights, *spreads;                        // only without a direction
  double* slopes;                                   // (2, Q), only with one
};

#if defined(_WIN32)
#define PSI_EXPORT __declspec(dllexport)
#else
#define PSI_EXPORT __attribute__((visibility("default")))
#endif

// Bit 0: AVX2 and FMA. Bit 1: AVX-512.
PSI_EXPORT int64_t psi_cpu_features();

// These take a PsiCall and the structures after it in two parts, so that only `values` changes
// between calls. `layout` holds the number of fields, and then one entry for each field: either its
// position in `values` or, if negative, the bitwise complement of its value.
PSI_EXPORT int64_t psi_forward(const int64_t* layout, const int64_t* values);
PSI_EXPORT int64_t psi_backward(const int64_t* layout, const int64_t* values);
// Each size in `plan` is the largest over the pairs of terms. It reads no results.
// Without the weights it does not consider the masked pair loop.
PSI_EXPORT int64_t psi_plan(const int64_t* layout, const int64_t* values, int64_t backward,
                            PsiPlan* plan);

// In memory a PsiMoments follows the first call, and a PsiMomentsGradients the second.
PSI_EXPORT int64_t psi_moments(const PsiPosterior* posteriors, const PsiMomentsCall* call);
PSI_EXPORT int64_t psi_moments_vjp(const PsiPosterior* posteriors, const PsiMomentsCall* call);

PSI_EXPORT int64_t psi_smooth(const PsiSmoothing* call);

// These take a PsiMomentsCall that is followed by a PsiStep or a PsiStepGradients.
PSI_EXPORT int64_t psi_step(const PsiPosterior* posteriors, const PsiMomentsCall* call);
PSI_EXPORT int64_t psi_step_vjp(const PsiPosterior* posteriors, const PsiMomentsCall* call);
}
