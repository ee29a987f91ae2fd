// The expectation of two RBFs, forward and backward, for one input form and number of dimensions.
#include "backward.cuh"
#include "forward.cuh"
#include "gaussian.cuh"
#include "spike_and_slab.cuh"

#if PSI_SPIKE_AND_SLAB
using Form = psi::SpikeAndSlab;
#else
using Form = psi::Gaussian;
#endif

#define PSI_KERNEL __global__ void __launch_bounds__(psi::kLanes, Form::kWarpsPerProcessor)

extern "C" PSI_KERNEL psi_forward(const psi::Sweep sweep) { psi::forward<Form>(sweep); }

extern "C" PSI_KERNEL psi_backward(const psi::Sweep sweep) { psi::backward<Form>(sweep); }
