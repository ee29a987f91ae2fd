// The kernels for E[k(x, z) k'(x, z')] and its gradients, for one input form and dimension count.
#include "backward.cuh"
#include "forward.cuh"
#include "full_gaussian.cuh"
#include "gaussian.cuh"
#include "spike_and_slab.cuh"

using Form = psi::PSI_FORM;
using psi::Sweep;

// With eight warps on a multiprocessor, each thread can still use the maximum of registers.
#define PSI_KERNEL extern "C" __global__ void __launch_bounds__(psi::kLanes, 8)

PSI_KERNEL psi_forward(const Sweep sweep) { psi::forward<Form, false>(sweep); }
PSI_KERNEL psi_backward(const Sweep sweep) { psi::backward<Form, false>(sweep); }

// These are specialised for one sum over the rows, as in psi2, where nearly all the time goes.
PSI_KERNEL psi_plain_forward(const Sweep sweep) { psi::forward<Form, true>(sweep); }
PSI_KERNEL psi_plain_backward(const Sweep sweep) { psi::backward<Form, true>(sweep); }
