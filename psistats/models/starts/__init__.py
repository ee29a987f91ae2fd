"""The first values of the parameters: for a new model, a restart and the estimator."""
