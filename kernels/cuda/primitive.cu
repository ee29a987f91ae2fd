// The expectation of two RBFs, forward and backward, for one input form and number of dimensions.
#include "backward.cuh"
#include "forward.cuh"
#include "full_gaussian.cuh"
#include "gaussian.cuh"
#include "spike_and_slab.cuh"

using Form = psi::PSI_FORM;
using psi::Sweep;

// Eight warps a processor may each have all the registers that a thread can.
#define PSI_KERNEL extern "C" __global__ void __launch_bounds__(psi::kLanes, 8)

PSI_KERNEL psi_forward(const Sweep sweep) { psi::forward<Form, false>(sweep); }
PSI_KERNEL psi_backward(const Sweep sweep) { psi::backward<Form, false>(sweep); }

// For one sum over the rows, as of psi2, where nearly all the time goes.
PSI_KERNEL psi_plain_forward(const Sweep sweep) { psi::forward<Form, true>(sweep); }
PSI_KERNEL psi_plain_backward(const Sweep sweep) { psi::backward<Form, true>(sweep); }
