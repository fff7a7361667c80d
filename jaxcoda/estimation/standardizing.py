"""Standardizing a design for a penalty, in the whole table and in each training fold.

The design is conditioned once. A fold's own standardization only changes how much each coefficient is penalized, so
it enters as a factor on the penalty, and all folds read the same array. A column's spread is that of what the free
intercepts leave of it: the one intercept, or the absorbed effects.
"""

import dataclasses
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from jaxcoda.design.factors import Composition
from jaxcoda.design.levels import Factors
from jaxcoda.design.matrix import Design
from jaxcoda.design.problem import Problem
from jaxcoda.errors import DataError, listing, unknown
from jaxcoda.estimation.columns import ABSORBED, whiten_side
from jaxcoda.estimation.outcomes import at_limit, limit_effects
from jaxcoda.estimation.penalized_objective import Members
from jaxcoda.estimation.projection import Projected, distinct_rows
from jaxcoda.estimation.separation import Pinned, Separation
from jaxcoda.estimation.setup import Setup, absorbed_factors, arrange, by_part_template
from jaxcoda.models import Dense, Model, PartColumns, Side, template
from jaxcoda.optim.shrinkage import Shrinkage
from jaxcoda.runtime.host import empty
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import centered

Weights = Float[np.ndarray, "F n"]

MAX_CELLS = 50_000_000
"""The most (folds + 1) x parts x (rows + columns) of a penalized fit. The solver holds about ten such arrays."""


@dataclass(frozen=True, eq=False)
class Standardized:
    """A problem in the form that the penalized solver takes. Arrays of coefficients are as `Model.to_columns`.

    Attributes:
        setup: The whole table on the standardized columns, with the way back.
        members: Its loss, with weights and available parts for each member.
        lasso: The lasso of strength 1. Its `l1` is what multiplies a member's coefficients before they are penalized.
        start: Each member's mean shares, as coefficients.
        offset: What was subtracted from a scalar response, as coefficients.
        scale: What turns a raw coefficient into the one that the whole table's penalty reads.
        pinned: The cells that each member holds at 0, since their level lacks the part.
        predictable: The rows to which each member gives determined shares that do not rule out those observed.
        intercept: The position of the intercept, if there is one.
        reference: The position of the part held at zero, if there is one.
        blocks: The runs of columns that involve a covariate composition.
    """

    setup: Setup
    members: Members
    lasso: Shrinkage
    start: Float[np.ndarray, "F D K"]
    offset: Float[np.ndarray, "D K"]
    scale: Float[np.ndarray, "D K"]
    pinned: Bool[np.ndarray, "F D n"]
    predictable: Bool[np.ndarray, "F n"]
    intercept: int | None
    reference: int | None
    blocks: list[range]

    def raw(self, b: Float[np.ndarray, "... D K"], l1_ratio: float) -> Model:
        """The whole table's model on the covariates' own scale, with the free shifts across parts settled."""
        b, sums, k = b + self.offset, self.lasso.sums, len(self.setup.rows.x)
        symmetric = self.reference is None and b.shape[-2] > 1
        if symmetric and not self.lasso.grouped and l1_ratio == 1:  # any value between the middle two parts' will do
            untied = np.flatnonzero(~sums[:, :k].any(axis=0))
            b[..., untied] -= np.median(b[..., untied], axis=-2, keepdims=True)
        for _ in range(3 * bool(len(sums))):  # what the tolerance left of each sum goes to its non-zero terms
            kept = b != 0
            b -= kept * ((b @ sums.T / np.maximum((kept * sums.sum(axis=0)) @ sums.T, 1)) @ sums)
        model = self.setup.restore(self.members.model(b + 0.0))  # no negative zeros
        coef = model.dense.coef
        free = np.flatnonzero(self.lasso.l1[0, 0, : coef.shape[-2]] == 0)
        if symmetric:
            coef[..., free, :] = centered(coef[..., free, :], axis=-1)
        elif self.reference is not None:
            coef[..., free, :] -= coef[..., free, self.reference, None]
        return model


class _Rescaling(NamedTuple):
    """`Side.to_raw` as an operator, since a penalized design may have too many columns for the matrix."""

    scale: Float[np.ndarray, " c"]
    center: Float[np.ndarray, " c"]
    intercept: int | None

    def __matmul__(self, coef: Float[np.ndarray, "... k D"]) -> Float[np.ndarray, "... c D"]:
        raw = coef[..., : len(self.scale), :] / self.scale[:, None]
        if self.intercept is not None:
            raw[..., self.intercept, :] -= self.center @ raw
        return raw


def for_penalty(problem: Problem) -> Setup:
    """A problem that can take a penalty, on its raw columns. Those of a precision, which stays free, are whitened."""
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
    if spec.response.compositional and len(absent := np.flatnonzero(rows.y @ rows.weights == 0)):
        names = listing(repr(spec.response.parts[j]) for j in absent)
        raise DataError(f"{names} is 0 in every row, and no penalty holds an intercept. Leave the part out.")
    factors, sides = absorbed_factors(problem), {}
    if spec.precision is not None:
        try:
            side = whiten_side(rows.dispersion, spec.precision, spec.precision.spans[0], rows.weights, None)
        except DataError:
            raise DataError(
                f"The terms of the precision ({listing(spec.precision.terms)}) are collinear or too many for the "
                "rows, and are not penalized. Use fewer."
            ) from None
        sides["dispersion"], rows = side, rows.replace(dispersion=side.x)
    family.loss.check(rows)
    x = rows.x if len(rows.x) else np.zeros((1, len(rows.weights)))  # as in `whiten_side`
    rows = rows.replace(x=x, available=family.loss.offered(rows))
    model = template(family.loss, family.link, rows, by_part_template(spec), factors.sizes)
    model = model.replace(dense=Dense(np.zeros((len(x), len(rows.y)))))
    return Setup(spec, problem.sample, family.loss, rows, model, sides, factors, None, rows.available)


def check_cells(setup: Setup, members: int) -> None:
    """Refuse a penalized fit that would not fit in memory."""
    D, k = len(setup.rows.y), len(setup.rows.x) + sum(setup.factors.sizes)
    if members * D * (setup.sample.n + k) > MAX_CELLS:
        raise DataError(
            f"With {members - 1:,} folds, {D:,} parts, {setup.sample.n:,} rows and {k:,} columns, a penalized fit "
            f"would not fit in memory: (folds + 1) x parts x (rows + columns) is limited to {MAX_CELLS:,}. Use fewer "
            "of any."
        )


def standardized(setup: Setup, weights: Weights, grouped: bool, reference: Hashable) -> Standardized:
    """Standardize for members with these weights, each summing to 1. The first member is the whole table."""
    spec, rows, model = setup.spec, setup.rows.take(slice(weights.shape[1])), setup.template
    parts, w = list(spec.response.parts), weights[0]
    factors = dataclasses.replace(setup.factors, codes=setup.factors.codes[:, : len(w)])
    if reference is not None and not spec.response.compositional:
        raise DataError("`reference` names a part of a compositional response, and this one is scalar. Leave it out.")
    if reference is not None and reference not in parts:
        raise unknown("reference part", reference, parts)
    held = None if reference is None else parts.index(reference)
    intercept = spec.design.terms.get("Intercept", [None])[0]
    if intercept is not None and rows.x[intercept, 0] != 1:
        raise DataError("Under a penalty the intercept cannot be scaled. Write it as 1.")
    is_intercept = np.arange(len(rows.x)) == intercept

    def laid_out(default: float, **columns: ArrayLike) -> Float[np.ndarray, "F D K"]:
        """For each member, the values given for the columns of some roles, and the default in the others'."""
        blocks = [(role, predictor.to_columns().shape) for role, _, predictor in model.predictors()]
        filled = (np.broadcast_to(columns.get(role, default), (len(weights), *shape)) for role, shape in blocks)
        return np.concatenate([np.pad(a, ((0, 0), (0, len(parts) - a.shape[1]), (0, 0))) for a in filled], axis=-1)

    blocks, sums = _sums(spec.design, len(rows.x))
    side, scale, spread, free = _row_level(rows.x, weights, factors, blocks, intercept, len(spec.design.columns))
    by_part, part_scale, part_spread = _by_part(rows, model, weights, factors, is_intercept)
    tied = sums.any(axis=0)
    penalized = laid_out(0.0, dense=np.where(tied, 1 / scale, spread)[:, None], by_part=part_spread)
    free = (tied | free)[:, None] & (np.arange(len(parts)) != held)[:, None]
    free &= ~is_intercept | setup.loss.separable  # Cox's only centers the hazards
    opened = laid_out(True, dense=free, by_part=part_spread > 0)

    y, unit = rows.y, 1.0
    start = offset = laid_out(0.0)
    each = [rows.replace(weights=own) for own in weights]
    predictable = _determined(factors, weights)
    if spec.response.compositional:
        logs = np.log(np.maximum(weights @ y.T, 1e-100))
        logs -= logs.mean(axis=1, keepdims=True) if held is None else logs[:, [held]]
        effects = np.array(
            [model.absorbed.at_level_means(own, y, log=True).to_columns() for own in each if factors.sizes]
        )
        start = laid_out(0.0, dense=logs[..., None] * is_intercept, absorbed=effects)
    elif (outcome := spec.family.outcome) is not None:
        with np.errstate(divide="ignore"):  # a fold without events is left out
            constants = np.nan_to_num([outcome.constant(own, np.sum) for own in each], posinf=0, neginf=0)
        limits = [limit_effects(outcome, own, factors) for own in each if factors.sizes]
        effects = np.array([own.to_columns() for own in limits])
        start = laid_out(0.0, dense=constants[:, None, None] * is_intercept, absorbed=effects)
        for f, own in enumerate(limits):
            predictable[f] &= ~at_limit(own(rows)[0])
            start[f, :, len(rows.x) :][:, : factors.sizes[0]] += constants[f]
    else:
        mean = y @ w * is_intercept.any()
        y, effects = factors.demean(y - mean, w)
        offset = laid_out(0.0, dense=mean * is_intercept, absorbed=effects)
        unit = float(np.sqrt(y[0] ** 2 @ w)) or 1.0

    separations = [Separation.of_factors(own, factors) for own in each]
    pinned = np.array([separation.absorbed_cells(rows) for separation in separations])
    predictable &= ~np.any(pinned & (rows.y > 0), axis=1)
    pinned &= predictable[:, None] & spec.response.compositional
    available = None
    if rows.available is not None or pinned.any():
        available = ~pinned & (True if rows.available is None else rows.available)
    no_levels = Projected(*(np.zeros((0, size)) for size in (len(w), len(rows.x), sum(factors.sizes))))
    pins = Pinned(separations[0], [], no_levels, pinned[0]) if pinned[0].any() else None

    rows = rows.replace(x=side.x, y=y, by_part=by_part and by_part.cells, weights=weights, available=available)
    transposed = side.x.T.copy() if len(side.x) >= 64 and side.x.size <= 1 << 18 else None
    members = Members(setup.loss, model.replace(dense=None), rows, np.asarray(unit), transposed)
    sides = setup.sides | {"x": side}
    setup = setup.replace(rows=members.rows_of(0), sides=sides, factors=factors, by_part=by_part, pinned=pins)
    sums = np.pad(sums, ((0, 0), (0, opened.shape[-1] - len(rows.x))))
    columns, penalized = np.arange(opened.shape[-1]), penalized[:, :1]
    shifts = (penalized[0, 0] > 0) & (columns < len(rows.x)) & (held is None) if len(parts) > 1 else None
    few = np.flatnonzero(tied) if 0 < 4 * tied.sum() <= len(columns) else None
    lasso = Shrinkage(penalized, 0 * penalized, opened, sums, shifts, few, grouped and len(parts) > 1)
    scale = penalized[0] * laid_out(0.0, dense=scale, by_part=part_scale)[0]
    return Standardized(setup, members, lasso, start, offset[0], scale, pinned, predictable, intercept, held, blocks)


def _row_level(
    raw: Float[np.ndarray, "k n"],
    weights: Weights,
    factors: Factors,
    blocks: list[range],
    intercept: int | None,
    c: int,
) -> tuple[Side, Float[np.ndarray, " k"], Float[np.ndarray, "F k"], Bool[np.ndarray, "F k"]]:
    """The standardized columns, their scale, their spread in each member, and where they may have a coefficient."""
    w, is_intercept = weights[0], np.arange(len(raw)) == intercept
    center = raw @ w * (is_intercept.any() & ~is_intercept)
    x = np.subtract(raw, center[:, None], out=empty(raw.shape))
    # Dividing by the largest value first keeps squares from overflowing or underflowing in any units.
    size = np.maximum(raw.max(axis=1), -raw.min(axis=1))
    for block in blocks:
        size[block] = size[block].max()
    x /= (size := np.where(size > 0, size, 1))[:, None]
    spread, means, step = np.empty((len(weights), len(x))), weights @ x.T, max(1, (1 << 17) // len(w))
    for f, own in enumerate(weights):
        for columns in (slice(start, start + step) for start in range(0, len(x), step)):
            piece = x[columns] - means[f, columns, None]
            total = np.sqrt(piece**2 @ own)
            within = np.sqrt(factors.demean(piece, own)[0] ** 2 @ own) if factors.sizes else total
            spread[f, columns] = np.where(within > 1e-12 + ABSORBED * total, within, 0)
    effects = np.zeros((len(x), 0))
    if factors.sizes:
        left, effects = factors.demean(x, w)
        x[:], means = left * (spread[0] > 0)[:, None], 0 * means
    root = np.hypot(spread[0], means[0])
    for block in blocks:
        root[block] = np.sqrt(np.mean(root[block] ** 2))
    x /= (root := np.where(root > 1e-12, root, 1))[:, None]
    # Beside an intercept a constant column explains nothing. Without one it is the intercept, and is free.
    stands_in = (np.abs(means) > 1e-12) & (spread[0] == 0) if intercept is None else is_intercept
    side = Side(x, _Rescaling((size * root)[:c], center[:c], intercept), effects / root[:, None])
    return side, size * root, spread / root, (spread > 0) | stands_in


def _by_part(
    rows: Rows, model: Model, weights: Weights, factors: Factors, is_intercept: Bool[np.ndarray, " k"]
) -> tuple[PartColumns | None, Float[np.ndarray, "1 m"], Float[np.ndarray, "F 1 m"]]:
    """Standardized by-part columns; and for each of their coefficients its scale, and its spread in each member."""
    if (form := model.by_part) is None:
        return None, np.zeros(0), np.zeros(0)
    s, available = len(form.shared), np.broadcast_to(rows.cell_weights > 0, rows.y.shape)
    raw = np.concatenate([centered(rows.by_part[:s], available, 1), rows.by_part[s:]])
    noise = 1e-12 * np.abs(rows.by_part).max(axis=(1, 2))[:, None]

    def within(own: Float[np.ndarray, " n"]) -> PartColumns:
        mass = np.maximum(available @ own, 1e-300)
        means = (raw * available) @ own / mass * is_intercept.any()
        cells, effects = (raw - means[..., None]) * available, np.empty((*means.shape, sum(factors.sizes)))
        total = np.sqrt(np.max(cells**2 @ own / mass, axis=1, keepdims=True))
        for parts in distinct_rows(available):
            found = factors.demean(cells[:, parts].reshape(-1, len(own)), own * available[parts[0]])
            cells[:, parts], effects[:, parts] = (a.reshape(len(raw), len(parts), a.shape[1]) for a in found)
        variance = (cells * available) ** 2 @ own / mass
        variance[:s] = (variance[:s] @ mass / mass.sum())[:, None]
        spread = np.sqrt(variance) * (np.sqrt(variance) > noise + ABSORBED * total * bool(factors.sizes))
        return PartColumns(cells * available, spread, means[..., None] * is_intercept, effects)

    def columns(values: Float[np.ndarray, "q D"]) -> np.ndarray:
        return form.replace(shared=values[:s, 0], each=values[s:]).to_columns()

    whole = within(weights[0])
    scale = np.where(whole.scale > 0, whole.scale, 1)
    spreads = [columns(spread / scale) for spread in (whole.scale, *(within(own).scale for own in weights[1:]))]
    return whole._replace(cells=whole.cells / scale[..., None], scale=scale), columns(scale), np.array(spreads)


def _determined(factors: Factors, weights: Weights) -> Bool[np.ndarray, "F n"]:
    """The rows whose sum of effects each member's rows determine: there a fit to arbitrary effects recovers it."""
    rng, pairs = np.random.default_rng(0), zip(factors.codes, factors.sizes, strict=True)
    total = sum((rng.uniform(1, 2, size)[codes] for codes, size in pairs), np.zeros(weights.shape[1]))
    return np.array([(own > 0) | (np.abs(factors.demean(total[None], own)[0][0]) < 1e-7) for own in weights])


def _sums(design: Design, k: int) -> tuple[list[range], Float[np.ndarray, "m k"]]:
    """The blocks with a composition; and a row of ones on its parts, for each column of the block's other factors."""
    blocks, members = [], []
    for block in design.blocks:
        factors = [(design.factors[name], reduced) for name, reduced in reversed(block.factors)]
        grid = np.reshape(block.columns, [len(factor.names(reduced)) for factor, reduced in factors])
        axes = [axis for axis, (factor, _) in enumerate(factors) if isinstance(factor, Composition)]
        members += [row for axis in axes for row in np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis])]
        blocks += [block.columns] * bool(axes)
    sums = np.zeros((len(members), k))
    for row, columns in zip(sums, members, strict=True):
        row[columns] = 1
    return blocks, sums
