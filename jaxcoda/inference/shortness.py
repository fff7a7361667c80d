"""Whether the units that carry a fit's slopes are short, however long the others are.

A unit of T rows biases a slope by about 1 / T, in proportion to its share p of what the rows say about that slope. So
the slope has 1 / sum(p / T) rows to a unit, and rests on 1 / sum(p^2 / T) rows. If all rows say as much, those are the
mean length and the number of rows, and the rule is `is_short`.
"""

import numpy as np
from jaxtyping import Float

from jaxcoda.design.levels import is_short
from jaxcoda.estimation.setup import Setup
from jaxcoda.inference.algebra import inverse_root, membership, summed
from jaxcoda.inference.leverage import Codes

FEWEST_LEVELS = 8
"""So many pairs of rows are the smallest short panel."""


def short_length(units: Codes, setup: Setup) -> float | None:
    """The rows to a unit for the slope that has the fewest, if the panel is short. A unit of one row has no slope."""
    sizes = np.bincount(units)
    ordered = np.sort(sizes[sizes > 1])
    lengths = [float(ordered.mean()) if len(ordered) else 1.0] * is_short(len(sizes), len(units))
    some = np.any(is_short(np.arange(1, len(ordered) + 1), np.cumsum(ordered))) and ordered[0] < ordered[-1]
    if some and "x" in setup.sides:  # penalized columns are not whitened, and may outnumber the rows
        shares = _shares(units, setup)
        length, count = 1 / (shares @ (1 / sizes)), 1 / (shares**2 @ (1 / sizes))
        lengths += length[is_short(count / length, count)].tolist()
    return min(lengths, default=None)


def _shares(units: Codes, setup: Setup) -> Float[np.ndarray, "m G"]:
    """Each unit's share of the variance, under least squares, of each coefficient that is estimated within units."""
    rows, members, found = setup.rows.take(slice(len(units))), membership(units), []
    mass, sides = members @ rows.weights, [(rows.x[:, None], setup.sides["x"].to_raw)]
    if rows.by_part is not None:
        sides.append((rows.by_part, np.eye(len(rows.by_part))))
    for cells, to_raw in sides:
        within = (cells - (summed(members, cells * rows.weights) / mass).take(units, -1)) * np.sqrt(rows.weights)
        gram = (flat := within.reshape(len(cells), -1)) @ flat.T
        inverse = np.linalg.matrix_power(inverse_root(gram, 1.0), 2)  # the columns came whitened
        wanted = to_raw / (np.abs(to_raw).max(axis=1, keepdims=True) + 1e-300)
        wanted = wanted[wanted.any(axis=1) & (np.abs(wanted - wanted @ inverse @ gram).max(axis=1) < 1e-6)]
        found.append(summed(members, np.sum(np.tensordot(wanted @ inverse, within, 1) ** 2, axis=1)))
    squares = np.concatenate(found)
    return squares / squares.sum(axis=1, keepdims=True)
