"""Places and imputes new rows, while the fitted Gaussian process stays as it is."""
