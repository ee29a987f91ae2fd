"""The bridge to GPy, which is imported only by whoever hands over one of its objects."""
