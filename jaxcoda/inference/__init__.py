"""Covariances, intervals, tests and the bootstrap. The manual's page of formulas says what they compute."""
