"""The optimisers, which see an objective and its parameters but never a model. Start at `fit`."""
