"""Coefficients, tests, predictions and the summary, as functions of an `Estimate`."""
