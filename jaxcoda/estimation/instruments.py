"""Two-stage least squares, as the ordinary fit of a problem whose endogenous columns are their fitted values.

With x = x_hat + v, the coefficients b are those of y on x_hat. The response is then moved to y - v b, which leaves b
as it is and makes the residuals the structural ones. So every sandwich serves unchanged.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jaxcoda.design.instruments import own_columns
from jaxcoda.design.problem import Problem
from jaxcoda.errors import DataError, listing
from jaxcoda.estimation.columns import ABSORBED, whiten_side
from jaxcoda.estimation.first_stage import FirstStage
from jaxcoda.estimation.setup import Setup, set_up
from jaxcoda.estimation.unpenalized import solve
from jaxcoda.estimation.whitening import row_blocks
from jaxcoda.models import ByPart, Model
from jaxcoda.optim.loop import Solution
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import centered, softmax

Cells = Float[np.ndarray, "m E size"]
"""Columns with a value for each part; or, for E = 1, with one for each row."""


def two_stages(problem: Problem, run: Callable[[Setup], Solution]) -> tuple[Setup, Solution]:
    """The second stage's setup and its solution by `run`."""
    assert problem.first is not None
    design, count = problem.spec.design, len(problem.x)
    columns = own_columns(design, problem.first.spec.design)
    excluded = own_columns(problem.first.spec.design, design)
    by_part = columns[-1] >= count
    if by_part:
        assert problem.by_part is not None
        target = problem.by_part
        within, residuals, instruments = _by_part(problem, columns, excluded)
    else:
        target = problem.x[:, None]
        within, residuals, instruments = _by_row(problem, columns, excluded)
    own = np.subtract(columns, count * by_part)
    stage = _first_stage(problem, columns, within, residuals, instruments)
    target[own] -= residuals
    setup = set_up(problem)
    solution = run(setup)

    raw, rows = setup.restore(solution.model), setup.rows
    slopes = raw.by_part.full[np.argsort(raw.by_part.order)] if by_part else raw.dense.full
    shift = np.sum(slopes[own, :, None] * residuals, axis=0)
    if setup.spec.response.compositional:
        rows = rows.replace(y=softmax(np.log(np.where(rows.y > 0, rows.y, 1)) - shift, rows.available)[1])
    else:
        rows = rows.replace(y=rows.y - shift)
    objective = np.sum(_residuals(setup, rows, solution.model) ** 2 @ rows.weights)
    return setup.replace(rows=rows, first=stage), solution._replace(objective=objective)


def _by_row(problem: Problem, columns: list[int], excluded: list[int]) -> tuple[Cells, Cells, Cells]:
    """The endogenous columns less absorbed effects; less all the instruments; and orthonormal excluded instruments."""
    first = problem.first
    assert first is not None
    if first.by_part is not None or problem.sample.available is not None:
        raise DataError(
            "Instruments for a column with one value for each row cannot be combined with by-part terms or with parts "
            "that are not on offer. Use Long(..., unlabeled=True), where any column may be endogenous."
        )
    design, weights = first.spec.design, np.pad(problem.sample.weights, (0, problem.x.shape[1] - problem.sample.n))
    side = whiten_side(first.x, design, design.spans[0], weights, problem.factors)
    within = problem.factors.demean(problem.x[columns], weights)[0]
    residuals = within - (within * weights) @ side.x.T @ side.x
    # The exogenous columns span the coefficients at which every excluded one is 0, and these rows span the rest.
    rest = side.to_raw[excluded]
    _, singular, basis = np.linalg.svd(rest / np.abs(rest).max(axis=1, keepdims=True), full_matrices=False)
    basis = basis[singular > 1e-12]
    for rows in row_blocks(side.x):
        side.x[: len(basis), rows] = basis @ side.x[:, rows]
    return within[:, None], residuals[:, None], side.x[: len(basis), None]


def _by_part(problem: Problem, columns: list[int], excluded: list[int]) -> tuple[Cells, Cells, Cells]:
    """The same for by-part columns, each of which is fitted as if it were the response's logarithm."""
    first = problem.first
    assert first is not None and problem.by_part is not None
    for own, chosen in ((problem, columns), (first, excluded)):
        terms = own.spec.design.by_part
        for c in chosen:
            if terms is None or c < len(own.x) or terms.each[c - len(own.x)]:
                raise DataError(
                    f"Where a by-part term is endogenous, {own.spec.design.all_columns[c]} in [ ] must be by-part too, "
                    "with one coefficient that all parts share. For anything else use Long(..., unlabeled=True)."
                )
    within = problem.by_part[np.subtract(columns, len(problem.x))]
    if not excluded:
        return within, within, within[:0]
    setup = set_up(first)

    def left(cells: Cells, template: Model, rows: Rows) -> Cells:
        found = []
        for column in centered(cells, rows.available, 1):
            own = rows.replace(y=softmax(column / (size := np.abs(column).max()), rows.available)[1])
            solution = solve(setup.loss, template, own, factors=setup.factors)
            if not solution.converged:
                raise DataError("The first stage has no solution. Use fewer terms, or Long(..., unlabeled=True).")
            found.append(size * _residuals(setup, own, solution.model))
        return np.array(found)

    rows, whole = setup.rows, setup.template.by_part
    kept = ~np.isin(whole.order, np.subtract(excluded, len(first.x)))
    fewer = ByPart(whole.shared[len(excluded) :], whole.each, np.arange(kept.sum())) if kept.any() else None
    exogenous = setup.template.replace(by_part=fewer), rows.replace(by_part=rows.by_part[kept] if fewer else None)
    instruments = left(rows.by_part[~kept], *exogenous)
    root = np.linalg.cholesky(np.tensordot(instruments * rows.weights, instruments, ((1, 2), (1, 2))))
    return within, left(within, setup.template, rows), np.tensordot(np.linalg.inv(root), instruments, 1)


def _residuals(setup: Setup, rows: Rows, model: Model) -> np.ndarray:
    return setup.loss.residuals(rows, model.eta(rows).linear)  # type: ignore[attr-defined]


def _first_stage(problem: Problem, columns: list[int], within: Cells, residuals: Cells, basis: Cells) -> FirstStage:
    """The record of the independent endogenous columns, if the instruments determine their coefficients."""
    design, n, weights = problem.spec.design, problem.sample.n, problem.sample.weights
    within, residuals, basis = (cells[..., :n] for cells in (within, residuals, basis))
    size = np.abs(within).max(axis=(1, 2))
    kept = list(range(len(columns)))
    if columns[-1] < len(design.columns):  # the columns of a composition sum to 0
        allowed = design.basis(design.spans[0])[columns]
        ranks = [np.linalg.matrix_rank(allowed[: i + 1]) for i in kept]
        kept = np.flatnonzero(np.diff(ranks, prepend=0)).tolist()
    names = [design.all_columns[columns[i]] for i in kept]
    if len(basis) < len(kept):
        raise DataError(
            f"There are too few instruments: {len(basis)} for the {len(kept)} endogenous columns {listing(names)}. "
            "After the ~ in [ ], name at least as many columns that are not terms of the model."
        )
    unit = np.where(size > 0, size, 1)[kept]
    coef = np.einsum("men,ken->mk", within[kept] * (weights / unit[:, None, None]), basis)
    if np.linalg.svd(coef, compute_uv=False)[-1] <= ABSORBED:
        raise DataError(
            f"The instruments do not move {listing(names)} apart from the other terms and any absorbed effects, so no "
            "coefficient is determined. Use other instruments, or leave the term out."
        )
    return FirstStage(names, [columns[i] for i in kept], basis, coef, residuals[kept] / unit[:, None, None], unit)
