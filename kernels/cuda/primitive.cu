// The kernels for E[k(x, z) k'(x, z')] and its gradients, for one input form and dimension count.
#include "forms/full_covariance.cuh"
#include "forms/full_gaussian.cuh"
#include "forms/gaussian.cuh"
#include "forms/spike_and_slab.cuh"
#include "forms/spike_and_slab_covariance.cuh"
#include "sweep/sweep.cuh"

using Form = psi::PSI_FORM;
using psi::run_sweep, psi::Sweep;

// With eight warps on a multiprocessor, each thread can still use the maximum of registers.
#define PSI_KERNEL extern "C" __global__ void __launch_bounds__(psi::kLanes, 8)

PSI_KERNEL psi_forward(const Sweep sweep) { run_sweep<Form, false, false>(sweep); }
PSI_KERNEL psi_backward(const Sweep sweep) { run_sweep<Form, true, false>(sweep); }

// These are specialised for one sum over the rows, as in psi2, where nearly all the time goes.
PSI_KERNEL psi_plain_forward(const Sweep sweep) { run_sweep<Form, false, true>(sweep); }
PSI_KERNEL psi_plain_backward(const Sweep sweep) { run_sweep<Form, true, true>(sweep); }

extern "C" __global__ void psi_tabulate_gaps(const Sweep sweep) { psi::tabulate_gaps(sweep); }
