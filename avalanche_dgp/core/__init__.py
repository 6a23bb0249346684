"""The mathematics of projection, on torch alone."""
