"""Which route a solved problem takes to its covariance, and the way from the solver's parameters to the raw ones."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxcoda.errors import DataError, warn
from jaxcoda.estimation.covariance import Covariance, Errors
from jaxcoda.estimation.folding import MANY_LEVELS
from jaxcoda.estimation.setup import Setup
from jaxcoda.estimation.uncertainty import Mix
from jaxcoda.estimation.vcov import NeweyWest
from jaxcoda.inference import textbook
from jaxcoda.inference.adjoint import MAX_WORK, Adjoint
from jaxcoda.inference.algebra import MAX_VALUES, runs
from jaxcoda.inference.by_cell import ByCell, each_part
from jaxcoda.inference.by_column import default_stack
from jaxcoda.inference.cr2 import CR2, cr2_stack
from jaxcoda.inference.dummies import Dummies
from jaxcoda.inference.formed import Formed, Stack
from jaxcoda.inference.hessians import linearize
from jaxcoda.inference.inverses import MAX_DENSE
from jaxcoda.inference.leverage import Codes, crossed_codes
from jaxcoda.inference.linearization import Linearization, Scores
from jaxcoda.inference.robust import Robust
from jaxcoda.inference.strata import Centering, Stratified, StratifiedRobust
from jaxcoda.inference.textbook import Textbook
from jaxcoda.inference.two_way import across_ways
from jaxcoda.losses import KL
from jaxcoda.losses.base import Fitted
from jaxcoda.models import Dense, Model
from jaxcoda.models.absorbed import is_nested
from jaxcoda.optim.objective import DENSE_LIMIT
from jaxcoda.runtime.parameters import count, flatten, positions, unflatten
from jaxcoda.runtime.rows import Rows
from jaxcoda.runtime.threads import quiet_blas


def to_raw(
    setup: Setup, like: Model, vectors: Float[np.ndarray, "R P"], first: Callable[[Model], Model] | None = None
) -> Float[np.ndarray, "R raw"]:
    """Parameter vectors of the whitened problem as those of the raw designs. `first` is applied to their models."""
    pieces = (unflatten(like, vectors[run]) for run in runs(max(len(vectors), 1), vectors.shape[1], least=64))
    return np.concatenate([flatten(setup.restore(model if first is None else first(model)), 1) for model in pieces])


@dataclass(frozen=True, eq=False)
class Sampling:
    """The sampling variation of the model at which a setup's solve ended, under one kind of errors.

    With a column for every term the covariance is `Formed`. Beside a factor of many levels it is `Adjoint`, whether the
    formula absorbs that factor or lists it; and absorbed factors of few levels are given columns.
    """

    setup: Setup
    model: Model
    vcov: str | NeweyWest

    def covariance(self) -> Covariance:
        with quiet_blas(count(self.model.replace(absorbed=None))):
            few = max(self.setup.factors.sizes, default=0) < MANY_LEVELS
            if (few or self.vcov == "CR2") and (formed := self.formed()) is not None:
                return formed
            if self.vcov == "CR2":
                raise DataError(
                    f"vcov='CR2' needs a column for every level, and takes at most {DENSE_LIMIT:,} parameters and "
                    f"{MAX_VALUES // 4:,} for columns x rows x parts. Use the default, which has no such limit."
                )
            linear = self._linearize(self.model, self.setup.rows)
            if self._is_default:
                linear = linear.rescaled()
                ways: list = [ByCell(linear, robust, self._df) for robust in self._robust(linear)]
            else:
                ways = self._textbook
            return Adjoint(linear, ways, not self._is_default, self, df=self._df)

    def formed(self) -> Formed | None:
        """The covariance with a column for every level, or `None` if that would be too large."""
        model, rows, first = self.model, self.setup.rows, None
        if model.absorbed is not None:
            columns = len(rows.x) + sum(self.setup.factors.sizes)
            if count(model) > DENSE_LIMIT or columns * rows.y.size > MAX_VALUES // 4:
                return None
            dummies = Dummies.of(model, rows)
            model, rows, first = dummies.model, dummies.rows, dummies.absorbed
        linear = self._linearize(model, rows)
        if self._is_default:
            linear = linear.rescaled()
            stacks = [default_stack(linear, robust, self._df) for robust in self._robust(linear)]
        elif self.vcov == "CR2":
            stacks = [cr2_stack(linear, self.setup.sample.units)]
        else:
            stacks = [Stack(root := way.root(linear), len(root)) for way in self._textbook]
        kind = CR2 if self.vcov == "CR2" else Formed
        return kind.of(stacks, functools.partial(to_raw, self.setup, model, first=first), self._df)

    def each_part(self, mix: Mix) -> Errors | None:
        """For least squares with one design in every equation, a short way to the errors of all row-level coefficients.

        They are those of `covariance`, as columns x mixed parts. Any other fit gets `None`.
        """
        setup, model = self.setup, self.model
        alike = setup.loss.quadratic and model.link.linear and setup.rows.available is None and not setup.spec.strata
        if not alike or model.by_part or model.dispersion or setup.fold or self.vcov not in ("robust", "classical"):
            return None
        # Fourth powers must stay within float64 in any units.
        linear = self._least_squares
        size = np.abs(setup.sides["x"].to_raw).max(axis=1, keepdims=True) + 1e-300
        with quiet_blas(len(setup.rows.y)):
            columns = setup.sides["x"].to_raw / size @ linear.fit.rows.x
            if self.vcov == "classical":
                weights = linear.fit.rows.weights
                variances = np.outer(columns**2 @ weights, (1 / weights) @ mix(linear.scores.cells.T) ** 2) / self._df
                errors = Errors.textbook(np.sqrt(variances), self._df)
            else:
                found = [each_part(robust, columns, mix, self._df) for robust in self._alike]
                errors = across_ways(found, textbook=False)
        return errors._replace(std_error=errors.std_error * size * linear.unit)

    def of_influences(self, linear: Linearization, influences: np.ndarray) -> list[tuple[np.ndarray, float]]:
        """For each way of a textbook sandwich, the covariance and the df of quantities, from each row's influences."""
        model, rows = linear.model.replace(dense=Dense(np.zeros((len(influences), 1)))), linear.fit.rows
        fit = linear.fit._replace(rows=rows.replace(x=np.broadcast_to(0.0, influences.shape)))
        linear = self._stratified(Linearization(linear.loss, model, fit, linear.scores, rest=influences), rows)
        return [((root := way.root(linear)).T @ root, way.df) for way in self._textbook]

    @functools.cached_property
    def reported(self) -> Float[np.ndarray, "m raw"]:
        """A unit change in each raw parameter that is no absorbed effect.

        If a listed factor has too many levels for their errors, one last change is NaN in all its coefficients.
        """
        raw, fold = self._raw, self.setup.fold
        size, listed = count(raw), count(raw.replace(absorbed=None))
        if fold is None or (size <= MAX_DENSE and size * self.setup.rows.y.size <= MAX_WORK):
            return np.eye(listed, size)
        warn(
            f"{fold.term} has too many levels for each to get an error, which takes a pass over all the rows. The "
            "other terms have theirs. To leave the levels out of the tables, absorb them, as in 'y ~ x | unit'."
        )
        levels = np.isin(np.arange(size), positions(raw).dense.coef[fold.replaced])
        return np.vstack([np.flatnonzero(~levels)[:, None] == np.arange(size), np.where(levels, np.nan, 0)])

    def gradients(self, changes: Float[np.ndarray, "m Q"]) -> Float[np.ndarray, "Q P"]:
        """The transpose of `to_raw`, for changes along `reported` or along every raw parameter."""
        raw, fold, dense = changes.T, self.setup.fold, self.model.dense
        if len(changes) < self.reported.shape[1]:
            raw = raw @ np.nan_to_num(self.reported)
        if fold is None:
            return np.hstack([raw @ self._columns_to_raw.T, raw[:, len(self.reported) :]])
        effects = dense.replace(coef=fold.gather(unflatten(self._raw, raw).dense.coef)).full
        if dense.slots is not None:  # the reference part's effect was subtracted from the others'
            effects[..., dense.slots.argmax()] = -effects.sum(axis=-1)
        return np.hstack([raw @ self._columns_to_raw.T, effects.reshape(len(raw), -1)])

    @functools.cached_property
    def _raw(self) -> Model:
        return self.setup.restore(self.model)

    @functools.cached_property
    def _columns_to_raw(self) -> Float[np.ndarray, "columns raw"]:
        return to_raw(self.setup, self.model, np.eye(count(self.model.replace(absorbed=None)), count(self.model)))

    @property
    def _is_default(self) -> bool:
        """The bootstrap's intervals are widened by what the default errors say."""
        return self.vcov in ("robust", "bootstrap")

    def _linearize(self, model: Model, rows: Rows) -> Linearization:
        loss = self.setup.loss
        return self._stratified(linearize(loss if loss.smooth else KL(), model, rows, self.setup.sample.n), rows)

    def _stratified(self, linear: Linearization, rows: Rows) -> Linearization:
        if (sample := self.setup.sample).strata is None:
            return linear
        return Stratified(**vars(linear), centering=Centering.of(sample, rows if self._is_default else None))

    @functools.cached_property
    def _least_squares(self) -> Linearization:
        """With weighted residuals for scores. Their Hessian is then the identity."""
        loss, rows = self.setup.loss, self.setup.rows.take(slice(self.setup.sample.n))
        fitted = self.model.eta(rows).linear
        scores = loss.residuals(rows, fitted) * rows.weights  # type: ignore[attr-defined]
        return Linearization(loss, self.model, Fitted(rows, fitted, None, np.nan, 0), Scores(scores, None)).rescaled()

    @functools.cached_property
    def _alike(self) -> list[Robust]:
        return self._robust(self._least_squares)

    def _robust(self, linear: Linearization) -> list[Robust]:
        by_part = None if self.setup.by_part is None else self.setup.by_part.cells[..., : self.setup.sample.n]
        if isinstance(linear, Stratified):
            return [StratifiedRobust(linear, self._ways[0], by_part)]
        return [Robust(linear, units, by_part, factors=() if units is None else self._factors) for units in self._ways]

    @functools.cached_property
    def _ways(self) -> list[Codes | None]:
        """The units: the rows, one kind of cluster, or two kinds and their intersection."""
        clusters = self.setup.sample.clusters
        if clusters is None:
            return [None]
        return [*clusters, crossed_codes(*clusters)] if len(clusters) == 2 else list(clusters)

    @functools.cached_property
    def _factors(self) -> list[Codes]:
        """The rows' level numbers in each factor that is absorbed, or is a term by itself."""
        setup = self.setup
        terms = setup.spec.design.main_factors(setup.sample.frame, without=setup.factors.labels)
        return [*setup.factors.codes[:, : setup.sample.n], *(codes for _, codes in terms)]

    @functools.cached_property
    def _dropped(self) -> list[Codes]:
        """The factors whose singletons do not count as rows. The textbook formulas count a listed factor's."""
        return self._factors if self._is_default or self.setup.spec.design.absorbed else []

    @functools.cached_property
    def _df(self) -> int:
        """The rows less the columns; or the clusters less 1; or the units less the strata."""
        setup = self.setup
        if setup.sample.strata is not None:
            return max(1, int(setup.sample.units.max() - setup.sample.strata.codes.max()))
        if setup.sample.clusters is None:
            return max(1, setup.sample.n - setup.columns - setup.absorbed)
        counted = ~singletons(self._dropped, setup.sample.n)
        return max(1, min(int(np.count_nonzero(np.bincount(units[counted]))) for units in setup.sample.clusters) - 1)

    @functools.cached_property
    def _textbook(self) -> list[Textbook]:
        vcov, df = self.vcov, self._df
        if isinstance(vcov, NeweyWest):
            return [Textbook(functools.partial(textbook.newey_west, lags=vcov.lags), 1, df)]
        if vcov == "classical":
            return [Textbook(functools.partial(textbook.classical, df=df), 1, df)]
        if vcov in ("HC2", "HC3"):
            return [Textbook(textbook.hc2 if vcov == "HC2" else textbook.hc3, 1, df)]
        factor = self._hc1_factor() if vcov == "HC1" and not self.setup.spec.strata else 1
        return [Textbook(functools.partial(textbook.white, units=units), factor, df) for units in self._ways]

    def _hc1_factor(self) -> float:
        """n / (n - k); or G / (G - 1) x (n - 1) / (n - k), where effects nested in the clusters do not count in k."""
        setup, df, clusters = self.setup, self._df, self.setup.sample.clusters
        n = setup.sample.n - singletons(self._dropped, setup.sample.n).sum()
        if clusters is None:
            return n / df

        def nested(codes: Codes) -> bool:
            return any(is_nested(codes, units) for units in clusters)

        k = setup.columns + setup.absorbed - sum(codes.max() for codes in self._factors if nested(codes))
        k -= sum(np.sum(np.bincount(codes) == 1) for codes in self._dropped if not nested(codes))
        return (df + 1) / df * (n - 1) / max(n - k, 1)


def singletons(factors: "list[Codes] | np.ndarray", n: int) -> np.ndarray:
    """The rows that are alone in a level, and so say nothing about any other parameter."""
    alone = np.zeros(n, bool)
    for codes in factors:
        if (counts := np.bincount(codes)).min() <= 1:
            alone |= counts[codes] == 1
    return alone
