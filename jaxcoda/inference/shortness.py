"""Whether the units that carry a fit's slopes are short, however long the others are.

A unit of T rows biases a slope by about 1 / T, in proportion to its share p of what the rows say about that slope. So
the slope has 1 / sum(p / T) rows to a unit, and rests on 1 / sum(p^2 / T) rows. If all rows say as much, those are the
mean length and the number of rows, and the rule is `is_short`.
"""

import numpy as np
from jaxtyping import Float

from jaxcoda.design.levels import is_short
from jaxcoda.inference.algebra import inverse_root, membership, summed
from jaxcoda.inference.leverage import Codes
from jaxcoda.runtime.rows import Rows

FEWEST_LEVELS = 8
"""So many pairs of rows are the smallest short panel."""


def short_length(units: Codes, rows: Rows) -> float | None:
    """The rows to a unit for the slope that has the fewest, if the panel is short. A unit of one row has no slope."""
    sizes = np.bincount(units)
    ordered = np.sort(sizes[sizes > 1])
    lengths = [float(ordered.mean()) if len(ordered) else 1.0] * is_short(len(sizes), len(units))
    if np.any(is_short(np.arange(1, len(ordered) + 1), np.cumsum(ordered))) and ordered[0] < ordered[-1]:
        shares = _shares(units, sizes, rows.take(slice(len(units))))
        length, count = 1 / (shares @ (1 / sizes)), 1 / (shares**2 @ (1 / sizes))
        lengths += length[is_short(count / length, count)].tolist()
    return min(lengths, default=None)


def _shares(units: Codes, sizes: np.ndarray, rows: Rows) -> Float[np.ndarray, "m G"]:
    """Each unit's share of the variation within units, along the principal axes of 1 / T among the columns."""
    members, found = membership(units), []
    mass = members @ rows.weights
    for cells in [rows.x[:, None], *([] if rows.by_part is None else [rows.by_part])]:
        within = (cells - (summed(members, cells * rows.weights) / mass).take(units, -1)) * np.sqrt(rows.weights)
        flat = within.reshape(len(cells), -1)
        flat = inverse_root(flat @ flat.T, 1.0) @ flat  # the columns came whitened
        values, vectors = np.linalg.eigh((flat / np.tile(sizes[units], cells.shape[1])) @ flat.T)
        own = vectors[:, values > 1e-9].T @ flat
        found.append(summed(members, np.sum(own.reshape(-1, *cells.shape[1:]) ** 2, axis=1)))
    return np.concatenate(found)
