"""The strength and the agreement of instruments, from the covariance of the moments: instruments times residuals."""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from jaxcoda.errors import DataError, listing
from jaxcoda.estimation.covariance import Covariance
from jaxcoda.estimation.first_stage import FirstStage
from jaxcoda.estimation.uncertainty import Solved
from jaxcoda.estimation.vcov import NeweyWest
from jaxcoda.inference.algebra import matrix_root, membership, summed
from jaxcoda.inference.hessians import linearize
from jaxcoda.inference.leverage import crossed_codes
from jaxcoda.inference.sampling import to_raw
from jaxcoda.inference.weak import WeakInstruments, Weakness
from jaxcoda.models.absorbed import is_nested
from jaxcoda.runtime.parameters import count, flatten, positions, unflatten
from jaxcoda.simplex import helmert_basis

STRONG = 10
"""The least first-stage statistic at which several endogenous columns get default errors (Staiger and Stock, 1997)."""

MAX_MOMENTS = 2500
"""The most instruments x (equations + endogenous columns)."""


@dataclass(frozen=True, eq=False)
class InstrumentMoments:
    """The moments of a solved instrumented fit: of its d structural residuals, and then of its m first-stage ones."""

    solved: Solved
    vcov: str | NeweyWest

    @property
    def stage(self) -> FirstStage:
        assert self.solved.setup.first is not None
        return self.solved.setup.first

    def strength(self) -> Float[np.ndarray, " m"]:
        """Each endogenous column's effective F (Montiel Olea and Pflueger, 2013), under the fit's kind of errors.

        With several, it is that of what the others leave of the column (Sanderson and Windmeijer, 2016).
        """
        coef, (m, K) = self.stage.coef, self.stage.coef.shape
        noise = np.einsum("akbk->ab", self._covariance[-m:, :, -m:]) * self._inflation[1]
        combinations = np.linalg.inv(coef @ coef.T)  # row j is column j less its regression on the others, scaled
        signal = np.sum((combinations @ coef) ** 2, axis=1) * K / (K - m + 1)
        with np.errstate(divide="ignore"):
            return signal / np.maximum(np.einsum("ja,ab,jb->j", combinations, noise, combinations), 0)

    def too_weak(self) -> str | None:
        """Why the fit can have no default errors, if it cannot."""
        if len(self.stage.names) == 1 or (strength := self.strength()).min() >= STRONG:
            return None
        weak = (f"{name} (F = {F:.3g})" for name, F in zip(self.stage.names, strength, strict=True) if F < STRONG)
        return (
            f"This fit has no default errors: with several endogenous columns they hold only if each first stage has "
            f"F of at least {STRONG}, and the instruments are weak for {listing(weak)}. Find stronger ones; or name a "
            "textbook formula, such as vcov='HC1', whose intervals will be too narrow."
        )

    def hansen(self) -> tuple[float, int]:
        """The minimum of the efficiently weighted moments (Hansen, 1982), and its degrees of freedom."""
        (m, K), d = self.stage.coef.shape, len(self._structural)
        if m == K:
            raise DataError(
                "With as many instruments as endogenous columns, none can be tested against the others. Add more."
            )
        # Only the moments that no coefficient can move are left at the minimum.
        free = np.linalg.svd(self.stage.coef)[2][m:]
        moments = np.einsum("aen,ken->ak", self._structural * self.solved.setup.sample.weights, self.stage.instruments)
        moments = (moments @ free.T).ravel()
        covariance = np.einsum("ik,akbl,jl->aibj", free, self._covariance[:d, :, :d], free, optimize=True)
        values, vectors = np.linalg.eigh(covariance.reshape(len(moments), -1))
        units = min((way.max() + 1 for way in self._ways if way is not None), default=self.solved.setup.sample.n)
        if units <= d * K or values[0] <= 1e-12 * values[-1]:
            raise DataError(
                f"Hansen's test needs more independent rows or clusters than its {d * K:,} moments, and these "
                f"{units:,} do not determine their covariance. Use fewer instruments."
            )
        return float(np.sum((moments @ vectors) ** 2 / values)), len(moments)

    def allowing_for_weakness(self, inner: Covariance) -> Covariance:
        """The default covariance of a fit with one endogenous column, with the intervals of `WeakInstruments`."""
        (coef,), d = self.stage.coef, len(self._structural)
        moves, places = self._moves()
        along = coef / (coef @ coef)
        variance = np.einsum("k,akbl,l->ab", along, self._covariance, along)

        # The default errors allow for leverage, and the plain moments take the same factor.
        default = inner.errors(inner.directions()[:, places]).std_error
        loadings = moves[:, places]
        factor = np.sum(default**2) / max(np.trace(loadings.T @ variance[:d, :d] @ loadings), 1e-300)
        further = self._inflation[1] / self._inflation[0]  # the first stage also fits the instruments
        variance *= factor * np.outer(*[np.r_[np.ones(d), np.sqrt(further)]] * 2)

        # Each instrument but the fitted one adds its noise in x times its noise in the residual.
        others = np.eye(len(coef)) - np.outer(coef, along)
        crossed = factor * further * others @ self._covariance[d].swapaxes(0, 1) @ others / (coef @ coef)
        crossed = (crossed + crossed.mT) / 2
        whole = variance + np.einsum("akl,bkl->ab", crossed, crossed)
        weakness = Weakness(moves, variance[:d, :d], whole, np.einsum("akk->a", crossed))
        return WeakInstruments(inner, weakness, df=inner.df)

    def _moves(self) -> tuple[Float[np.ndarray, "d P"], np.ndarray]:
        """How the raw parameters follow each equation's endogenous coefficient; and where those coefficients are."""
        (setup, model), stage = self.solved, self.stage
        fitted = stage.coef[0] @ stage.instruments.swapaxes(0, 1) * setup.sample.weights
        rows, places = setup.rows.take(slice(setup.sample.n)), positions(setup.restore(model))
        if len(fitted) == 1:
            zero, contrasts = unflatten(model, np.zeros(count(model))), self._contrasts
            dense = [zero.dense.from_full(np.outer(rows.x @ fitted[0], contrast)) for contrast in contrasts]
            vectors = np.array([flatten(zero.replace(dense=own)) for own in dense])
            return to_raw(setup, model, vectors), places.dense.coef[stage.columns[0]].astype(int)
        own = model.by_part.order.tolist().index(stage.columns[0] - len(setup.spec.design.columns))
        gradient = 1.0 * (np.arange(count(model)) == positions(model).by_part.shared[own])
        move = to_raw(setup, model, linearize(setup.loss, model, setup.rows, setup.sample.n).solve(gradient[None]))
        place = places.by_part.shared[[own]].astype(int)
        return move / move[0, place] / stage.unit * self._residuals[1], place

    @functools.cached_property
    def _contrasts(self) -> Float[np.ndarray, "d D"]:
        """The equations as combinations of the parts, in the unit of the residuals."""
        residuals, unit = self._residuals
        return unit * (np.eye(1) if len(residuals) == 1 else helmert_basis(len(residuals)).T)

    @functools.cached_property
    def _residuals(self) -> tuple[Float[np.ndarray, "D n"], float]:
        """The structural residuals in a unit that keeps their fourth powers within float64, and that unit."""
        setup, model = self.solved
        rows = setup.rows.take(slice(setup.sample.n))
        residuals = setup.loss.residuals(rows, model.eta(rows).linear)  # type: ignore[attr-defined]
        return residuals / (unit := float(np.abs(residuals).max()) or 1.0), unit

    @functools.cached_property
    def _structural(self) -> Float[np.ndarray, "d E n"]:
        residuals, unit = self._residuals
        return residuals[None] if self.stage.instruments.shape[1] > 1 else (self._contrasts / unit @ residuals)[:, None]

    @functools.cached_property
    def _ways(self) -> list[np.ndarray | None]:
        clusters = self.solved.setup.sample.clusters
        if clusters is None:
            return [None]
        return [*clusters, crossed_codes(*clusters)] if len(clusters) == 2 else list(clusters)

    @functools.cached_property
    def _cells(self) -> int:
        """How many independent values a residual has before anything is fitted."""
        sample, parts = self.solved.setup.sample, self.stage.instruments.shape[1]
        offered = sample.y.size if sample.available is None else int(sample.available.sum())
        return sample.n if parts == 1 else offered - sample.n

    @functools.cached_property
    def _inflation(self) -> tuple[float, float]:
        """The factors on a variance for what the second stage and the first have fitted, as in HC1."""
        setup, (m, K) = self.solved.setup, self.stage.coef.shape
        if self.vcov == "HC0" or isinstance(self.vcov, NeweyWest):
            return 1, 1
        fitted, factor = setup.parameters // len(self._structural), 1.0
        if (clusters := setup.sample.clusters) is not None:
            nested = [
                codes.max() for codes in setup.factors.codes[:, : setup.sample.n] if is_nested(codes, clusters[0])
            ]
            fitted -= sum(nested) * max(self.stage.instruments.shape[1] - 1, 1)
            factor = (fewest := clusters.max(axis=1).min() + 1) / (fewest - 1)
        second, first = (factor * self._cells / max(self._cells - k, 1) for k in (fitted, fitted + K - m))
        return second, first

    @functools.cached_property
    def _covariance(self) -> Float[np.ndarray, "d+m K d+m K"]:
        """With no factor for small samples."""
        residuals = np.concatenate([self._structural, self.stage.residuals])
        weights, instruments = self.solved.setup.sample.weights, self.stage.instruments
        r, K = len(residuals), len(instruments)
        if r * K > MAX_MOMENTS:
            raise DataError(f"Instruments x parts is limited to {MAX_MOMENTS:,} here. Use fewer, or vcov='HC1'.")
        if self.vcov == "classical":
            noise = np.tensordot(residuals * weights, residuals, ((1, 2), (1, 2))) / self._cells
            return noise[:, None, :, None] * np.eye(K)[:, None]
        total = np.zeros((r * K, r * K))
        for units, sign in zip(self._ways, (1, 1, -1), strict=False):
            scores = np.vstack([_moments(instruments, own * weights, units) for own in residuals])
            if isinstance(self.vcov, NeweyWest):  # Bartlett's weights give the mean square of moving sums
                width = self.vcov.lags + 1
                running = np.cumsum(np.pad(scores, ((0, 0), (width, width - 1))), axis=1)
                scores = (running[:, width:] - running[:, :-width]) / np.sqrt(width)
            total += sign * scores @ scores.T
        root = matrix_root(total)
        return (root.T @ root).reshape(r, K, r, K)


def _moments(
    instruments: Float[np.ndarray, "K E n"], residuals: Float[np.ndarray, "E n"], units: np.ndarray | None
) -> Float[np.ndarray, "K G"]:
    """Each unit's sum of instruments times residuals."""
    if units is None:
        return np.einsum("ken,en->kn", instruments, residuals)
    pieces = (summed(membership(units, own), instruments[:, e]) for e, own in enumerate(residuals))
    return functools.reduce(np.add, pieces)
