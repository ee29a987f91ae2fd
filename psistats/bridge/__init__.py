"""What the PyTorch and JAX operations share: one differentiable function of arrays."""
