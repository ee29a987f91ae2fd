"""The prior over time on the latent points: the times, the kernel, and its part of the bound."""
