"""`fit_path`: penalized fits along a range of strengths, with cross-validation (Alenazi, section 4)."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.api.fit import carrying_fits
from jaxcoda.api.path import PenaltyPath
from jaxcoda.design.frames import as_array
from jaxcoda.design.problem import check_options, prepare
from jaxcoda.errors import DataError, check_count, collect_notices, listing, warn
from jaxcoda.estimation.concordance import concordance
from jaxcoda.estimation.folds import assign_folds, fold_average
from jaxcoda.estimation.penalized_fit import (
    EXACT,
    check_held,
    finish_penalized,
    largest_strength,
    start_sweep,
    vanished,
)
from jaxcoda.estimation.penalized_objective import held_out_loss
from jaxcoda.estimation.setup import Setup
from jaxcoda.estimation.standardizing import Standardized, check_cells, for_penalty, standardized
from jaxcoda.estimation.sweep import Sweep
from jaxcoda.inference.debiasing import penalized
from jaxcoda.losses.outcomes import offset
from jaxcoda.models import Eta, Model, level_sums
from jaxcoda.optim.loop import Status
from jaxcoda.penalties import ElasticNet, named_penalty
from jaxcoda.runtime.batches import progress_bar
from jaxcoda.runtime.rows import Rows
from jaxcoda.runtime.threads import quiet_blas

STRENGTHS = 100
"""The length of a default path."""

LEG = 25
"""The most strengths that are solved between two returns to the host."""

SMALL = 50_000
"""Up to this many rows x columns x parts, steps are cheap, and a path is solved more exactly."""


@carrying_fits()
@quiet_blas(0)
def fit_path(
    formula: str,
    data: Any,
    l1_ratio: float | Sequence[float] = 1.0,
    grouped: bool = False,
    strengths: Sequence[float] | None = None,
    folds: Any = 10,
    seed: int = 0,
    *,
    reference: Hashable = None,
    max_steps: int | None = None,
    progress: bool = True,
    **options: Any,
) -> PenaltyPath:
    """Fit an elastic net at many strengths, and choose among them by cross-validation.

    Covariates are standardized inside each training fold. The score is the mean held-out KL divergence per row,
    before any zero replacement; for a scalar response, the squared error; and for an outcome, the deviance. A fold
    that cannot be fitted is left out at every strength, with a warning.

    Args:
        formula: As in `fit`.
        data: As in `fit`.
        l1_ratio: From 0 (ridge) to 1 (lasso). Of a list, the one with the lowest score at its `one_se` is returned.
        grouped: Keep or drop each covariate for all parts at once.
        strengths: They are sorted into descending order. By default 100, from the smallest that zeroes everything.
        folds: A number of folds, one label for each row, or `None` for no cross-validation.
        seed: For the split into folds.
        reference: A response part whose coefficients are held at zero.
        max_steps: The most steps at one strength: by default 20,000.
        progress: Show a bar on a terminal or in a notebook.
        **options: `parts`, `method`, `weights`, `frequencies`, `zeros`, `available`, `by_part` and `long` as in
            `fit`; `cluster`, read within any `strata`, keeps clusters whole.

    >>> data = pd.DataFrame({"a": [1, 2, 4, 3], "b": [4, 4, 1, 2], "x": [0, 1, 2, 4], "z": [1, 0, 1, 0]})
    >>> path = fit_path("a + b ~ x + z", data, folds=None)
    >>> path.fit(path.strengths[0]).selected, path.fit(path.strengths[1]).selected
    ([], ['x'])
    """
    check_options("fit_path", options)
    listed: Any = l1_ratio if np.iterable(l1_ratio) and not isinstance(l1_ratio, str) else [l1_ratio]
    ratios = list(dict.fromkeys(float(ElasticNet(0, ratio, grouped).l1_ratio) for ratio in listed))
    if not ratios or (len(ratios) > 1 and folds is None):
        raise DataError("`l1_ratio` needs one value; or several, and `folds` to choose among them.")
    given = None if strengths is None else _checked_strengths(strengths)
    max_steps = None if max_steps is None else check_count("max_steps", max_steps)
    setup = for_penalty(prepare(formula, data, penalized=True, **options))
    held = _held_out(setup, folds, seed)
    # On a path arithmetic outweighs compiling, so most of the padding goes.
    weights = np.tile(setup.rows.weights[: -(-setup.sample.n // 32) * 32], (len(held) + 1, 1))
    for own, positions in zip(weights[1:], held, strict=True):
        own[positions] = 0
    standard = standardized(setup, weights / weights.sum(axis=1, keepdims=True), bool(grouped), reference)
    scorer = (_OutcomeScorer if setup.spec.family.outcome else _Scorer)(
        standard, held, _observed(standard.setup, data, options)
    )

    sweep = start_sweep(standard, max_steps, LEG)
    sweep.live[1:] = scorer.sizes > 0
    if setup.spec.response.compositional:  # a training fold without some part would give it a share of 0
        sweep.live &= np.all(weights @ standard.setup.rows.y.T > 0, axis=1)
    if (outcome := setup.spec.family.outcome) is not None:  # and one without events has no finite intercept
        y = standard.setup.rows.y[0]
        sweep.live &= (weights @ y > 0) & ((weights @ (y < outcome.largest) > 0) | (not outcome.separable))
    status = sweep.solve(np.inf, 1.0, EXACT)
    if status[0] != Status.CONVERGED:
        finish_penalized(standard, sweep, status[0], named_penalty(1e300, ratios[0], grouped, reference))
    check_held(standard, sweep.b)
    sweep.live &= (status == Status.CONVERGED) & [not vanished(standard, sweep.b, f).any() for f in range(len(status))]
    top, null = largest_strength(standard, sweep.scores[0]), sweep.b
    grids = [_default_strengths(setup, top, ratio) if given is None else given for ratio in ratios]

    bar, traces = progress_bar(sum(map(len, grids)), "strengths") if progress else None, []
    try:
        for ratio, grid in zip(ratios, grids, strict=True):
            sweep.restart(null)
            traces.append(_trace(sweep, scorer, grid, ElasticNet(top, ratio, grouped, reference), bar))
    finally:
        if bar is not None:
            bar.close()

    scored = sweep.live[1:]
    if len(held) and scored.sum() < 2:
        raise DataError(
            f"Only {scored.sum()} of {len(held)} folds can be fitted: the others lose a part or the events, or have no "
            "finite optimum. Amalgamate rare parts, use more folds, or pass folds=None."
        )
    if not scored.all():
        warn(
            f"{np.sum(~scored)} of {len(held)} folds cannot be fitted (a part or the events are missing, or there "
            "is no finite optimum or no convergence) and are left out at every strength; see `path.failed`."
        )
    solver = functools.partial(penalized, setup, max_steps=max_steps)
    scale = _by_term(standard.members.model(standard.scale), len(setup.spec.design.columns))
    paths = []
    for ratio, grid, (points, scores) in zip(ratios, grids, traces, strict=True):
        points, ranking = points[:, 0].copy(), scorer.ranking(points[:, 1:], scored)
        coef = _by_term(standard.raw(points, ratio), len(setup.spec.design.columns))
        kept = (coef != 0).any(axis=2) & (np.array(setup.spec.design.all_columns) != "Intercept")
        table = pd.DataFrame({"strength": grid[: len(points)], "nonzero": kept.sum(axis=1)})
        if len(held):
            mean, error = fold_average(scores.T[scored], scorer.sizes[scored])
            table = table.assign(mean=mean, std_error=error)[["strength", "mean", "std_error", "nonzero"]]
        facts = (ratio, bool(grouped), reference, int(np.sum(~scored)))
        paths.append(PenaltyPath(*facts, setup.spec, table, coef, scale, points, solver, ranking))
    if len(paths) == 1:
        return paths[0]
    chosen = min(paths, key=lambda path: path.search["mean"].item())
    return dataclasses.replace(chosen, _rivals=tuple(paths))


class _Scorer:
    """Each fold's mean score on the held-out rows that it can predict."""

    ranks = False
    """Whether `ranking` reads the folds' coefficients."""

    def __init__(self, standard: Standardized, held: list[np.ndarray], y: Float[np.ndarray, "D n"]) -> None:
        sample, labels = standard.setup.sample, listing(standard.setup.factors.labels)
        rows = standard.setup.rows.take(slice(sample.n))
        rows = rows.replace(y=y[:, : sample.n], weights=sample.weights, available=sample.available)
        scored = [own[standard.predictable[f, own]] for f, own in enumerate(held, 1)]
        positions = np.concatenate([np.zeros(0, int), *scored])
        self.fold = fold = np.repeat(np.arange(len(held)), [len(own) for own in scored])
        self.standard, self.folds, self.rows = standard, [rows.take(own) for own in scored], rows.take(positions)
        if (pinned := standard.pinned[fold + 1, :, positions].T).any():
            self.rows = self.rows.replace(available=~pinned & (self.rows.cell_weights > 0))
        self.sizes = np.bincount(fold, self.rows.weights, len(held))
        if held and np.count_nonzero(self.sizes) < 2:
            raise DataError(
                f"The folds hold out whole levels of {labels}, whose effects they then cannot estimate. Give folds "
                "that cut across those levels, such as the periods of a panel, and no `cluster` that contains them."
            )
        if lost := sum(map(len, held)) - len(positions):
            warn(
                f"{lost:,} of {sample.n:,} rows are left out of the held-out score at every strength: without their "
                f"fold, the other rows leave their effects of {labels} undetermined or infinite."
            )

    def eta(self, b: Float[np.ndarray, "S F D K"]) -> Float[np.ndarray, "D S n"]:
        """Each held-out row's linear predictor, with any offset, by its own fold's coefficients."""
        model = self.standard.setup.template
        each = (model.from_columns(b[:, f]).eta(rows).linear + offset(rows) for f, rows in enumerate(self.folds))
        return np.concatenate([np.empty((len(b), len(self.rows.y), 0)), *each], -1).swapaxes(0, 1)

    @np.errstate(all="ignore")  # a fold that has failed may hold anything
    def __call__(self, b: Float[np.ndarray, "S F D K"]) -> Float[np.ndarray, "S F"]:
        model, y, available = self.standard.setup.template, self.rows.y[:, None], self.rows.available
        fitted = model.link(Eta(self.eta(b)), None if available is None else available[:, None])
        cells = (y - fitted) ** 2 if len(y) == 1 else np.where(y > 0, y * (np.log(y) - fitted), 0)
        return level_sums(cells.sum(axis=0) * self.rows.weights, self.fold, len(self.folds)).T / self.sizes

    def ranking(self, b: Float[np.ndarray, "S F D K"], scored: np.ndarray) -> Callable[[], list[float]] | None:
        """What gives the held-out AUC or concordance at each strength, if there is one. It costs a sort for each."""
        return None


class _OutcomeScorer(_Scorer):
    """The deviance. Cox's is that of all the rows less that of the training rows, for each held-out event."""

    def __init__(self, standard: Standardized, held: list[np.ndarray], y: Float[np.ndarray, "1 n"]) -> None:
        super().__init__(standard, held, y)
        assert standard.setup.spec.family.outcome is not None
        self.outcome = standard.setup.spec.family.outcome
        self.ranks = bool(held and self.outcome.ranking)
        if not self.outcome.separable:
            self.sizes = np.bincount(self.fold, self.rows.weights * self.rows.y[0], len(held))

    @np.errstate(all="ignore")
    def __call__(self, b: Float[np.ndarray, "S F 1 K"]) -> Float[np.ndarray, "S F"]:
        if self.outcome.separable or not self.folds:
            cells = self.outcome.deviance(self.rows.y, self.eta(b)[0])
            return level_sums(cells * self.rows.weights, self.fold, len(self.folds)).T / self.sizes
        padded = b[np.minimum(np.arange(LEG), len(b) - 1)]
        gains = held_out_loss(self.standard.members, padded, np.asarray(len(b)))[: len(b)]
        return 2 * (gains / self.sizes + np.log(self.standard.setup.sample.n))

    def ranking(self, b: Float[np.ndarray, "S F 1 K"], scored: np.ndarray) -> Callable[[], list[float]] | None:
        rows = self.rows.replace(x=None, weights=self.rows.weights * scored[self.fold])
        return functools.partial(self._ranking, rows, b) if self.ranks else None

    def _ranking(self, rows: Rows, b: Float[np.ndarray, "S F 1 K"]) -> list[float]:
        return [concordance(rows, np.nan_to_num(self.eta(own[None])[0, 0]), self.fold) for own in b]


def _by_term(model: Model, columns: int) -> Float[np.ndarray, "... terms D"]:
    """The row-level and then the by-part coefficients, in the order of the formula."""
    own = [] if model.by_part is None else model.by_part.saved("").values()
    return np.concatenate([model.dense.coef[..., :columns, :], *own], axis=-2)


def _trace(sweep: Sweep, scorer: _Scorer, grid: np.ndarray, top: ElasticNet, bar: Any) -> tuple[np.ndarray, np.ndarray]:
    """The solutions that are kept, and the folds' scores, at each strength. `top.strength` is the lasso's largest."""
    points: list[np.ndarray] = []
    scores, ratio = [], top.l1_ratio
    tol = _tolerance(scorer.standard.setup, len(sweep.b), grid, top.strength)
    tol[grid * ratio >= top.strength * (1 - 1e-12), 0] = np.inf  # there the null fit is exact
    while (done := len(points)) < len(grid):
        solutions, status = sweep.follow(grid[done:], ratio, tol[done:])
        strength = grid[done + len(solutions) - 1]
        if done and np.any(status == Status.FLAT):
            warn(
                f"The path ends after {done} of {len(grid)} strengths: at {strength:.4g} the mean reproduces "
                "the shares, and the precision is unbounded."
            )
            break
        if status[0] != Status.CONVERGED:
            penalty = named_penalty(strength, ratio, top.grouped, top.reference)
            finish_penalized(scorer.standard, sweep, status[0], penalty)
        sweep.live &= status == Status.CONVERGED
        points.extend(solutions[:, : None if scorer.ranks else 1].copy())
        scores.append(scorer(solutions[:, 1:]))
        if bar is not None:
            bar.update(len(solutions))
    return np.stack(points), np.concatenate(scores)


def _held_out(setup: Setup, folds: Any, seed: int) -> list[np.ndarray]:
    """The positions of each fold's rows."""
    numbers = (
        np.full(setup.sample.n, -1) if folds is None else assign_folds(setup.spec, setup.sample, folds, 1, seed)[0]
    )
    check_cells(setup, int(numbers.max()) + 2)
    return [np.flatnonzero(numbers == fold) for fold in range(numbers.max() + 1)]


def _observed(setup: Setup, data: Any, options: dict[str, Any]) -> np.ndarray:
    """The response to score against: as it was before any zeros were replaced."""
    spec = setup.spec
    if spec.response.name not in spec.replaced or not spec.family.loss.needs_positive:
        return setup.rows.y
    options = options | {"method": "kl"}
    with collect_notices():  # dropped rows have been reported
        plain = prepare(spec.formula, data, **options).sample
    return plain.y[:, setup.sample.kept[plain.kept].repeat(plain.repeats)]


def _checked_strengths(strengths: Any) -> np.ndarray:
    values = np.atleast_1d(as_array(strengths))
    if values.ndim != 1 or values.dtype.kind not in "iuf" or not len(values) or not np.all(np.isfinite(values)):
        raise DataError(f"`strengths` must be a list of finite numbers, not {strengths!r}.")
    if values.min() < 0:
        raise DataError(f"`strengths` cannot be negative, as {values.min():g} is.")
    return np.unique(values.astype(float))[::-1]


def _default_strengths(setup: Setup, top: float, l1_ratio: float) -> np.ndarray:
    """Ridge zeroes nothing, so it starts where an `l1_ratio` of 0.001 would, as in glmnet. All end together."""
    if not top > 0:
        raise DataError(
            "There is no path, since no covariate moves the fit: the formula has none, or they or the response are "
            "constant. Add a covariate that varies."
        )
    return np.geomspace(top / max(l1_ratio, 1e-3), top * _depth(setup), STRENGTHS)


def _depth(setup: Setup) -> float:
    """The last default strength, as a fraction of the lasso's first."""
    return 1e-4 if setup.sample.n > len(setup.rows.x) + setup.absorbed else 1e-2


def _tolerance(setup: Setup, members: int, strengths: np.ndarray, top: float) -> Float[np.ndarray, "S F"]:
    """Each member's KKT tolerance. It falls with a strength below the default range, which it must not drown."""
    small = setup.sample.n * len(setup.rows.x) * len(setup.rows.y) <= SMALL
    base = np.where(np.arange(members) == 0, 3e-5, 1e-4) / (100 if small else 1)
    fractions = np.minimum(1, strengths / (top * _depth(setup))) if top > 0 else np.ones(len(strengths))
    return np.maximum(np.outer(fractions, base), EXACT)
