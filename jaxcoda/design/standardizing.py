"""Standardizing a design for a penalty, in the whole table and in each training fold, and mapping results back.

The design is centered and scaled once. A fold's own standardization only changes how much each coefficient is
penalized, so it enters as a factor on the penalty, and all folds read the same array.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcoda.batch.sweep import Layout
from jaxcoda.design.arranged import Problem
from jaxcoda.design.factors import Composition
from jaxcoda.design.matrix import Design
from jaxcoda.design.whitening import empty, whiten
from jaxcoda.errors import DataError, listing, unknown
from jaxcoda.optim.rows import Rows

MAX_CELLS = 50_000_000
"""The most (folds + 1) x parts x (rows + columns) of a penalized fit. The solver holds about ten such arrays."""


@dataclass(frozen=True, eq=False)
class Standardized:
    """A problem in the form that the penalized solver takes.

    Attributes:
        rows: The standardized design, with one row of weights for each member.
        layout: How it is penalized.
        center: What was subtracted from each column.
        scale: What each column was then divided by.
        offset: What was subtracted from a scalar response.
        intercept: The position of the intercept, if there is one.
        reference: The position of the part held at zero, if there is one.
        blocks: The runs of columns that involve a covariate composition.
    """

    rows: Rows
    layout: Layout
    center: Float[np.ndarray, " k"]
    scale: Float[np.ndarray, " k"]
    offset: float
    intercept: int | None
    reference: int | None
    blocks: list[range]

    def start(self) -> Float[np.ndarray, "F D k"]:
        """Each member's mean shares, as coefficients."""
        coef = np.zeros(self.layout.open.shape)
        if self.intercept is not None and len(self.rows.y) > 1:
            logs = np.log(np.maximum(self.rows.weights @ self.rows.y.T, 1e-100))
            pinned = logs.mean(axis=1) if self.reference is None else logs[:, self.reference]
            coef[..., self.intercept] = logs - pinned[:, None]
        return coef

    def raw(self, coef: Float[np.ndarray, "D k"]) -> Float[np.ndarray, "D k"]:
        """The whole table's coefficients on the covariates' own scale, with the free shifts across parts settled."""
        coef, sums = np.array(coef), self.layout.sums
        for _ in range(3 * bool(len(sums))):  # what the tolerance left of each sum goes to its non-zero terms
            kept = coef != 0
            coef -= kept * ((coef @ sums.T / np.maximum((kept * sums.sum(axis=0)) @ sums.T, 1)) @ sums)
        coef /= self.scale
        if self.intercept is not None:
            coef[:, self.intercept] += self.offset - coef @ self.center
        if self.layout.symmetric:
            free = self.layout.factors[0] == 0
            coef[:, free] -= coef[:, free].mean(axis=0)
        return coef + 0.0  # no negative zeros


def for_penalty(problem: Problem) -> Problem:
    """The problem, if it can take a penalty, with the design of its precision (which stays free) whitened."""
    from scipy import sparse  # here, because it takes a tenth of a second to import

    method, rows = problem.method, problem.rows
    if method.nest_numbers is not None:
        raise DataError(
            "A nested fit takes no penalty: its lambdas multiply the within-nest coefficients, so shrinking those "
            "would only inflate the lambdas. Leave out `nests` or the penalty."
        )
    if method.models_total:
        raise DataError(
            "LogRatio(total=True) takes no penalty, since the total needs a strength of its own. Use "
            "method='logratio' for the shares, and fit the log of the total as a scalar response."
        )
    if problem.response.compositional and len(absent := np.flatnonzero(rows.y @ rows.weights == 0)):
        names = listing(repr(problem.response.parts[j]) for j in absent)
        raise DataError(f"{names} is 0 in every row, and no penalty holds an intercept. Leave the part out.")
    maps: list[Any] = [sparse.eye_array(len(rows.x), format="csr")]  # a dense identity would outgrow a wide design
    if (design := problem.precision) is not None:
        z, basis = np.array(rows.extra), design.basis(design.spans[0])
        whitening = whiten(z, np.asarray(rows.weights), basis, 0 in design.terms.get("Intercept", ()))
        if whitening.collinear or problem.n <= basis.shape[1]:
            raise DataError(
                f"The terms of the precision ({listing(design.terms)}) are collinear or too many for the rows, and "
                "are not penalized. Use fewer."
            )
        rows, maps = rows.replace(extra=z[: basis.shape[1]]), [*maps, whitening.to_raw]
    method.check(rows)
    return problem.replace(rows=rows, maps=tuple(maps))


def check_cells(problem: Problem, members: int) -> None:
    """Refuse a penalized fit that would not fit in memory."""
    D, k = len(problem.rows.y), len(problem.rows.x)
    if members * D * (problem.n + k) > MAX_CELLS:
        raise DataError(
            f"With {members - 1:,} folds, {D:,} parts, {problem.n:,} rows and {k:,} columns, a penalized fit would not "
            f"fit in memory: (folds + 1) x parts x (rows + columns) is limited to {MAX_CELLS:,}. Use fewer of any."
        )


def standardized(problem: Problem, weights: Float[np.ndarray, "F n"], grouped: bool, reference: Any) -> Standardized:
    """Standardize for members with these weights, each summing to 1. The first member is the whole table."""
    rows, design, parts = problem.rows, problem.design, list(problem.response.parts)
    if reference is not None and not problem.response.compositional:
        raise DataError("`reference` names a part of a compositional response, and this one is scalar. Leave it out.")
    if reference is not None and reference not in parts:
        raise unknown("reference part", reference, parts)
    (blocks, sums), w, intercept = _sums(design), weights[0], design.terms.get("Intercept", [None])[0]
    if intercept is not None and rows.x[intercept, 0] != 1:
        raise DataError("Under a penalty the intercept cannot be scaled. Write it as 1.")

    center = rows.x @ w * (intercept is not None)
    if intercept is not None:
        center[intercept] = 0
    x = np.subtract(rows.x, center[:, None], out=empty(rows.x.shape))
    # Dividing by the largest value first keeps squares from overflowing or underflowing in any units.
    size = np.maximum(rows.x.max(axis=1), -rows.x.min(axis=1))
    for block in blocks:
        size[block] = size[block].max()
    x /= (size := np.where(size > 0, size, 1))[:, None]
    spread, counted = np.empty((len(weights), len(x))), np.empty((len(weights), len(x)), bool)
    for f, own in enumerate(weights):
        for start in range(0, len(x), step := max(1, (1 << 17) // len(own))):
            piece = x[start : start + step]
            spread[f, start : start + step] = np.sqrt((piece - (piece @ own)[:, None]) ** 2 @ own)
        counted[f] = np.abs(x @ own) > 1e-12
    constant, root = spread <= 1e-12, np.sqrt(spread[0] ** 2 + (x @ w) ** 2)
    for block in blocks:
        root[block] = np.sqrt(np.mean(root[block] ** 2))
    x /= (root := np.where(root > 1e-12, root, 1))[:, None]

    tied = sums.any(axis=0)
    factors = np.where(tied, 1 / (size * root), np.where(constant, 0, spread / root))
    # Beside an intercept a constant column explains nothing. Without one it is the intercept, and is free.
    stands_in = counted & constant[0] if intercept is None else np.arange(len(x)) == intercept
    pinned = None if reference is None else parts.index(reference)
    free = (tied | ~constant | stands_in)[:, None] & (np.arange(len(parts)) != pinned)[:, None]

    y, offset, unit = rows.y, 0.0, 1.0
    if not problem.response.compositional:
        offset = float(y[0] @ w) * (intercept is not None)
        y = y - offset
        unit = float(np.sqrt(y[0] ** 2 @ w)) or 1.0
    layout = Layout(factors, free, sums, len(parts) > 1 and pinned is None, grouped and len(parts) > 1, unit)
    standard = rows.replace(x=x, y=y, weights=weights)
    return Standardized(standard, layout, center, size * root, offset, intercept, pinned, blocks)


def _sums(design: Design) -> tuple[list[range], Float[np.ndarray, "m k"]]:
    """The blocks with a composition; and a row of ones on its parts, for each column of the block's other factors."""
    blocks, members = [], []
    for block in design.blocks:
        factors = [(design.factors[name], reduced) for name, reduced in reversed(block.factors)]
        grid = np.reshape(block.columns, [len(factor.names(reduced)) for factor, reduced in factors])
        axes = [axis for axis, (factor, _) in enumerate(factors) if isinstance(factor, Composition)]
        members += [row for axis in axes for row in np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis])]
        blocks += [block.columns] * bool(axes)
    sums = np.zeros((len(members), len(design.columns)))
    for row, columns in zip(sums, members, strict=True):
        row[columns] = 1
    return blocks, sums
