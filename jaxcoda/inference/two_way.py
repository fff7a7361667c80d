"""Two-way clustering."""

from collections.abc import Sequence

import numpy as np

from jaxcoda.estimation.covariance import Errors
from jaxcoda.inference.algebra import matrix_root, squared


def across_ways(ways: Sequence[Errors], textbook: bool) -> Errors:
    """The errors of the only way of clustering; or, from those of two ways and their intersection, two-way errors.

    The variance is the intersection's, plus what each way adds to it (Cameron, Gelbach and Miller, 2011). By default a
    way cannot add less than 0. The textbook's lets it, and falls back on the larger way if nothing is left.
    """
    if len(ways) == 1:
        return ways[0]
    first, second, both = ways
    unit = np.max([way.std_error for way in ways], axis=0) + 1e-300
    shared, *each = ((way.std_error / unit) ** 2 for way in (both, first, second))
    variance = shared + sum(way - shared if textbook else np.maximum(way - shared, 0) for way in each)
    std_error = np.where(variance > 0, unit * np.sqrt(np.abs(variance)), np.maximum(first.std_error, second.std_error))
    return Errors(std_error, *np.minimum(first[1:], second[1:]))


def root_across_ways(roots: Sequence[np.ndarray], textbook: bool) -> np.ndarray:
    """The same for roots. The default takes its correlations from the two ways together."""
    if len(roots) == 1 or not textbook:
        return np.concatenate(roots[:2])
    first, second, both = roots
    unit = np.sqrt(squared(first) + squared(second) + squared(both)) + 1e-300
    first, second, both = first / unit, second / unit, both / unit
    return matrix_root(first.T @ first + second.T @ second - both.T @ both) * unit
