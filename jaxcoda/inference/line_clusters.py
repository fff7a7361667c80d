"""Errors under clusters that differ between the lines of a row, from the fit as one regression on its cells.

To first order a KL or log-ratio fit is a weighted regression on the cells, with a column for each parameter and an
effect for each row. Its units are then any clusters of cells, and the scalar model's errors serve.
"""

import functools

import numpy as np

from jaxcoda.design.line_clusters import cell_clusters
from jaxcoda.errors import DataError
from jaxcoda.estimation.uncertainty import Solved
from jaxcoda.inference import textbook
from jaxcoda.inference.algebra import MAX_VALUES
from jaxcoda.inference.by_column import default_stack
from jaxcoda.inference.formed import Formed, Stack
from jaxcoda.inference.hessians import linearize
from jaxcoda.inference.leverage import crossed_codes
from jaxcoda.inference.linearization import Linearization, Scores
from jaxcoda.inference.robust import Robust
from jaxcoda.inference.sampling import to_raw
from jaxcoda.losses.base import Fitted
from jaxcoda.losses.least_squares import LeastSquares
from jaxcoda.models import Dense, Identity, Model
from jaxcoda.runtime.parameters import count, unflatten
from jaxcoda.runtime.rows import Rows


def check_line_clusters(solved: Solved, vcov: object) -> None:
    setup, model = solved
    if vcov not in ("robust", "HC0", "HC1"):
        raise DataError(f"With clusters by line, `vcov` is 'robust' (the default), 'HC0' or 'HC1'; not {vcov!r}.")
    if setup.pinned is not None or count(model) * setup.sample.y.size > MAX_VALUES // 4 or model.absorbed is not None:
        raise DataError(
            f"Clusters by line take no part that a level lacks, no factor of many levels, and at most "
            f"{MAX_VALUES // 4:,} for cells x coefficients. Use Long(..., unlabeled=True) with method='logratio'."
        )


def line_clustered(solved: Solved, vcov: object) -> Formed:
    (setup, model), size = solved, count(solved.model)
    linear = linearize(setup.loss, model, setup.rows, setup.sample.n)
    rows = linear.fit.rows
    offered = np.broadcast_to(rows.cell_weights > 0, rows.y.shape)
    curvature = rows.cell_weights * (2 * offered if setup.loss.quadratic else np.exp(linear.fit.fitted))
    columns = np.array([unflatten(model, unit).eta(rows).linear for unit in np.eye(size)])
    columns -= np.sum(columns * curvature, axis=1, keepdims=True) / curvature.sum(axis=0)
    columns, weights = columns[:, offered], curvature[offered] / (mass := curvature.sum())

    values, vectors = np.linalg.eigh((columns * weights) @ columns.T)
    whitener = (vectors[:, values > 1e-12 * values[-1]] / np.sqrt(values[values > 1e-12 * values[-1]])).T
    scores, levels = linear.scores.cells[offered][None] / mass, np.nonzero(offered)[1][None]
    cells = Rows(whitener @ columns, scores, weights, levels=levels)
    scalar = Model(Identity(), Dense(np.zeros((len(whitener), 1))))
    working = Linearization(LeastSquares(), scalar, Fitted(cells, 0 * scores, None, np.nan, 0), Scores(scores, None))

    ways = cell_clusters(setup.spec, setup.sample)
    df = min(units.max() for units in ways)
    ways += [crossed_codes(*ways)] if len(ways) == 2 else []
    if vcov == "robust":
        stacks = [default_stack(working, Robust(working, units), df) for units in ways]
    else:
        free = len(weights) - setup.sample.n
        factor = (df + 1) / df * (free - 1) / max(free - len(whitener), 1) if vcov == "HC1" else 1
        stacks = [Stack(root := np.sqrt(factor) * textbook.white(working, units), len(root)) for units in ways]
    restore = functools.partial(to_raw, setup, model)
    return Formed.of(stacks, lambda changes: restore(changes @ whitener), df)
