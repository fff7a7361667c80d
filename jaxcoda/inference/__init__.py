"""Covariances, tests and the delta method, on arrays."""
