"""Standardizing a design for a penalty, in the whole table and in each training fold, and mapping results back.

The design is centered and scaled once. A fold's own standardization only changes how much each coefficient is
penalized, so it enters as a factor on the penalty, and all folds read the same array.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.batch.sweep import Layout
from jaxcoda.conditioning.columns import whiten_side
from jaxcoda.conditioning.setup import arrange, by_part_template
from jaxcoda.design.factors import Composition
from jaxcoda.design.matrix import Design
from jaxcoda.design.problem import Problem
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError, listing, unknown
from jaxcoda.estimation.penalized import Members
from jaxcoda.host import empty
from jaxcoda.models import Model, template
from jaxcoda.parameters import count, flatten
from jaxcoda.rows import Rows
from jaxcoda.special import centered

MAX_CELLS = 50_000_000
"""The most (folds + 1) x parts x (rows + columns) of a penalized fit. The solver holds about ten such arrays."""


class Arranged(NamedTuple):
    """A problem that can take a penalty. The design of its precision, which stays free, is whitened by `to_raw`."""

    spec: Specification
    sample: Sample
    rows: Rows
    to_raw: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Standardized:
    """A problem in the form that the penalized solver takes.

    Attributes:
        problem: The problem.
        members: Its loss on the standardized design, with one row of weights for each member.
        layout: How it is penalized.
        center: What was subtracted from each column, for each part.
        scale: What each column was then divided by.
        offset: What was subtracted from a scalar response.
        intercept: The position of the intercept, if there is one.
        reference: The position of the part held at zero, if there is one.
        blocks: The runs of columns that involve a covariate composition.
    """

    problem: Arranged
    members: Members
    layout: Layout
    center: Float[np.ndarray, "D K"]
    scale: Float[np.ndarray, " K"]
    offset: float
    intercept: int | None
    reference: int | None
    blocks: list[range]

    @property
    def rows(self) -> Rows:
        return self.members.rows

    def start(self) -> Float[np.ndarray, "F D K"]:
        """Each member's mean shares, as coefficients."""
        coef = np.zeros(self.layout.open.shape)
        if self.intercept is not None and len(self.rows.y) > 1:
            logs = np.log(np.maximum(self.rows.weights @ self.rows.y.T, 1e-100))
            pinned = logs.mean(axis=1) if self.reference is None else logs[:, self.reference]
            coef[..., self.intercept] = logs - pinned[:, None]
        return coef

    def raw(self, b: Float[np.ndarray, "... D K"], l1_ratio: float) -> Model:
        """The whole table's model on the covariates' own scale, with the free shifts across parts settled."""
        coef, layout, sums, k = np.array(b), self.layout, self.layout.sums, len(self.rows.x)
        if layout.symmetric and not layout.grouped and l1_ratio == 1:  # any value between the middle two parts' will do
            untied = np.flatnonzero(~sums[:, :k].any(axis=0))
            coef[..., untied] -= np.median(coef[..., untied], axis=-2, keepdims=True)
        for _ in range(3 * bool(len(sums))):  # what the tolerance left of each sum goes to its non-zero terms
            kept = coef != 0
            coef -= kept * ((coef @ sums.T / np.maximum((kept * sums.sum(axis=0)) @ sums.T, 1)) @ sums)
        coef /= self.scale
        if self.intercept is not None:
            intercepts = coef[..., self.intercept]
            intercepts += self.offset - coef[..., :k] @ self.center[0, :k] - coef[..., 0, k:] @ self.center[:, k:].T
            intercepts -= 0 if self.reference is None else intercepts[..., [self.reference]]
        if layout.symmetric:
            free = np.flatnonzero(layout.factors[0, :k] == 0)
            coef[..., free] = centered(coef[..., free], axis=-2)
        model = self.members.model(coef + 0.0)  # no negative zeros
        own: Any = model.dispersion
        return model if own is None else model.replace(dispersion=own.replace(coef=self.problem.to_raw @ own.coef))


def for_penalty(problem: Problem) -> Arranged:
    spec, family, rows = problem.spec, problem.spec.family, arrange(problem)
    if family.nests is not None:
        raise DataError(
            "A nested fit takes no penalty: its lambdas multiply the within-nest coefficients, so shrinking those "
            "would only inflate the lambdas. Leave out `nests` or the penalty."
        )
    if family.loss.models_total:
        raise DataError(
            "LogRatio(total=True) takes no penalty, since the total needs a strength of its own. Use "
            "method='logratio' for the shares, and fit the log of the total as a scalar response."
        )
    if spec.design.absorbed or not len(rows.x):
        raise DataError(
            "A penalized fit takes no absorbed effects, and needs a row-level term. Write a factor as C(unit)."
        )
    if spec.response.compositional and len(absent := np.flatnonzero(rows.y @ rows.weights == 0)):
        names = listing(repr(spec.response.parts[j]) for j in absent)
        raise DataError(f"{names} is 0 in every row, and no penalty holds an intercept. Leave the part out.")
    to_raw = None
    if spec.precision is not None and rows.dispersion is not None:
        try:
            z, to_raw, _ = whiten_side(rows.dispersion, spec.precision, spec.precision.spans[0], rows.weights, None)
        except DataError:
            raise DataError(
                f"The terms of the precision ({listing(spec.precision.terms)}) are collinear or too many for the "
                "rows, and are not penalized. Use fewer."
            ) from None
        rows = rows.replace(dispersion=z)
    family.loss.check(rows)
    return Arranged(spec, problem.sample, rows.replace(available=family.loss.offered(rows)), to_raw)


def check_cells(problem: Arranged, members: int) -> None:
    """Refuse a penalized fit that would not fit in memory."""
    D, k = len(problem.rows.y), len(problem.rows.x)
    if members * D * (problem.sample.n + k) > MAX_CELLS:
        raise DataError(
            f"With {members - 1:,} folds, {D:,} parts, {problem.sample.n:,} rows and {k:,} columns, a penalized fit "
            f"would not fit in memory: (folds + 1) x parts x (rows + columns) is limited to {MAX_CELLS:,}. Use fewer "
            "of any."
        )


def standardized(problem: Arranged, weights: Float[np.ndarray, "F n"], grouped: bool, reference: Any) -> Standardized:
    """Standardize for members with these weights, each summing to 1. The first member is the whole table."""
    rows, design, parts = problem.rows, problem.spec.design, list(problem.spec.response.parts)
    if reference is not None and not problem.spec.response.compositional:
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
    if not problem.spec.response.compositional:
        offset = float(y[0] @ w) * (intercept is not None)
        y = y - offset
        unit = float(np.sqrt(y[0] ** 2 @ w)) or 1.0
    family = problem.spec.family
    others = template(family.loss, family.link, rows, by_part_template(problem.spec)).replace(dense=None)
    cells, means, scales, spreads = _by_part(rows, others.by_part, weights, intercept is not None)

    def extended(a: np.ndarray, *more: np.ndarray, fill: Any = 0) -> np.ndarray:
        """With columns for the by-part coefficients, and then for the loss's own parameters."""
        a = np.concatenate([a, *more], axis=-1)
        return np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, len(x) + count(others) - a.shape[-1])], constant_values=fill)

    factors, free = extended(factors, spreads), extended(free)
    free[:, 0, len(x) :] = np.pad(spreads > 0, ((0, 0), (0, count(others) - len(scales))), constant_values=True)
    layout = Layout(factors, free, extended(sums), len(parts) > 1 and pinned is None, grouped and len(parts) > 1, unit)
    transposed = x.T.copy() if len(x) >= 64 and x.size <= 1 << 18 else None
    members = Members(family.loss, others, rows.replace(x=x, y=y, weights=weights, by_part=cells), transposed)
    center, scale = extended(np.tile(center, (len(y), 1)), means), extended(size * root, scales, fill=1)
    return Standardized(problem, members, layout, center, scale, offset, intercept, pinned, blocks)


def _by_part(rows: Rows, form: Any, weights: np.ndarray, intercept: bool) -> tuple[Any, ...]:
    """Standardized by-part columns; and for each of their coefficients its center, scale and spread in each member."""
    D = len(rows.y)
    if form is None or rows.by_part is None:
        return None, np.zeros((D, 0)), np.zeros(0), np.zeros((len(weights), 0))
    s, offered = len(form.shared), np.broadcast_to(rows.cell_weights > 0, rows.y.shape)
    cells = np.concatenate([centered(rows.by_part[:s], offered, 1), rows.by_part[s:]])
    mass = np.maximum(offered @ weights.T, 1e-300)
    means = (cells * offered) @ weights.T / mass * intercept
    cells = (cells - means[..., :1]) * offered
    variance = np.maximum(cells**2 @ weights.T / mass - (means - means[..., :1]) ** 2, 0)
    variance[:s] = np.sum(variance[:s] * mass, axis=1, keepdims=True) / mass.sum(axis=0)
    spread = np.sqrt(variance) * (variance > 1e-24 * np.max(rows.by_part**2, axis=(1, 2))[:, None, None])
    scale = np.where(spread[..., 0] > 0, spread[..., 0], 1)

    def flat(a: np.ndarray) -> np.ndarray:
        return flatten((np.moveaxis(a[:s, 0], 0, -1), np.moveaxis(a[s:], (0, 1), (-2, -1))), a.ndim - 2)

    centers = np.hstack([means[:s, :, 0].T, (np.eye(D)[:, None] * means[s:, :, 0]).reshape(D, -1)])
    return cells / scale[..., None], centers, flat(scale), flat(spread / scale[..., None])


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
