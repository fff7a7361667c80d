"""From a checked problem to an `Estimate`, or to the error that says why there is none."""
