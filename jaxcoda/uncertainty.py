"""Which covariance a solved problem gets, and that covariance for its raw parameters."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.batch.engine import map_members, warn_of_failures
from jaxcoda.batch.members import Replicate, fold_seed, trimmed, working_set
from jaxcoda.conditioning.setup import Setup
from jaxcoda.covariance import robust, separable, textbook
from jaxcoda.covariance.algebra import runs
from jaxcoda.covariance.hessians import MAX_VALUES, linearize
from jaxcoda.covariance.incidental import bias_slopes
from jaxcoda.covariance.leverage import is_nested
from jaxcoda.covariance.linearization import Linearization
from jaxcoda.covariance.record import Covariance, LevelNoise
from jaxcoda.covariance.robust import Robust, Stack
from jaxcoda.covariance.textbook import NeweyWest
from jaxcoda.curvature.objective import MANY_PARTS
from jaxcoda.design.long import check_time_order
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError, check_count, unknown
from jaxcoda.losses import KL
from jaxcoda.models import Model
from jaxcoda.parameters import count, flatten, unflatten
from jaxcoda.threads import quiet_blas

VCOVS = ("robust", "classical", "HC0", "HC1", "HC3", "bootstrap")


class Resampling(NamedTuple):
    """How a bootstrap is drawn."""

    replicates: int = 1000
    seed: int = 0
    kind: str = "weights"


def choose_vcov(spec: Specification, sample: Sample, vcov: Any) -> str | NeweyWest:
    """The covariance to use, if it suits the method."""
    loss = spec.family.loss
    if vcov is None:
        vcov = "robust" if loss.smooth else "bootstrap"
    elif not isinstance(vcov, NeweyWest):
        if str(vcov).lower() not in (names := {name.lower(): name for name in VCOVS}):
            raise unknown("vcov", vcov, [*VCOVS, "NeweyWest(lags)"])
        vcov = names[str(vcov).lower()]
    if not loss.smooth and vcov != "bootstrap":
        raise DataError(
            f"Method {loss.name!r} has no Hessian, so its errors come from the bootstrap. Leave `vcov` out."
        )
    if vcov == "classical" and not loss.assumes_distribution(sample.y):
        raise DataError(
            f"This {loss.name!r} fit assumes no distribution, so it has no classical errors. Leave `vcov` out."
        )
    if spec.cluster and vcov not in ("robust", "HC0", "HC1", "bootstrap"):
        raise DataError(f"With `cluster`, `vcov` is 'robust' (the default), 'HC0', 'HC1' or 'bootstrap'; not {vcov!r}.")
    if isinstance(vcov, NeweyWest) and spec.long is not None:
        check_time_order(sample.frame.index)
    if isinstance(vcov, NeweyWest) and vcov.lags >= sample.n:
        raise DataError(f"NeweyWest needs fewer lags than the {sample.n} rows, not {vcov.lags}.")
    if vcov == "bootstrap":
        _check_one_way(spec)
    return vcov


@dataclass(frozen=True, eq=False)
class Solved:
    """A setup, and the model at which its solve ended."""

    setup: Setup
    model: Model

    @property
    def singletons(self) -> np.ndarray:
        """The rows that are alone in an absorbed level, and so say nothing about any other parameter."""
        codes = self.setup.factors.codes[:, : self.setup.sample.n]
        return np.any([np.zeros(codes.shape[1], bool), *(np.bincount(own)[own] == 1 for own in codes)], axis=0)

    def covariance(self, vcov: str | NeweyWest, draws: np.ndarray | None = None) -> Covariance:
        setup, n = self.setup, self.setup.sample.n
        ways: list[Any] = [None] if setup.sample.clusters is None else list(setup.sample.clusters)
        if len(ways) == 2:
            ways.append(np.unique(ways[0].astype(np.int64) * n + ways[1], return_inverse=True)[1])
        counted = ~self.singletons
        sizes = [counted.sum() if units is None else np.count_nonzero(np.bincount(units[counted])) for units in ways]
        df = max(1, n - setup.columns - setup.absorbed if ways[0] is None else int(min(sizes)) - 1)
        with quiet_blas(count(self.model.replace(absorbed=None))):
            linear = linearize(setup.loss if setup.loss.smooth else KL(), self.model, setup.rows, n)
            by_part = None if setup.by_part is None else setup.by_part.cells[..., :n]
            adjusted = vcov in ("robust", "bootstrap")
            each = [Robust(linear, units, by_part) for units in ways[: None if adjusted else bool(setup.absorbed)]]
            if adjusted:
                biases = bias_slopes(linear.loss, self.model, setup.rows, self._factors)
                stacks = [way.stack(biases) for way in each]
                stack = stacks[0] if len(stacks) == 1 else robust.two_way(*stacks)
            else:
                root = self._textbook(linear, vcov, ways, df, int(counted.sum()))
                stack = Stack(root, len(root))
            levels = each[0].level_noise(own=draws is None) if each else ()
            direct = len(stack.influences) < linear.size and not levels
            basis = self.to_raw(stack.influences if direct else linear.basis)
        levels = tuple(raw for noise in levels for raw in self._raw_noise(noise, basis.shape[1]))
        return Covariance(basis, None if direct else stack.influences, stack.rank, df, stack.freedoms, levels, draws)

    def clr_errors(self, vcov: str | NeweyWest) -> Covariance | None:
        """For least squares on many parts, a shorter way to the error of each clr coefficient; otherwise `None`."""
        setup, model, n = self.setup, self.model, self.setup.sample.n
        alike = model.plain and model.link.linear and model.dispersion is None and setup.rows.available is None
        way = {"robust": separable.robust, "classical": separable.classical}.get(str(vcov))
        if not (way and alike and setup.loss.quadratic and len(setup.rows.y) > MANY_PARTS) or setup.spec.cluster:
            return None
        with quiet_blas(len(setup.rows.y)):
            rows = setup.rows.take(slice(n))
            residuals = setup.loss.residuals(rows, model.dense(rows))  # type: ignore[attr-defined]
            return way(rows, residuals, setup.sides["x"].to_raw, max(1, n - setup.columns))

    def to_raw(self, vectors: Float[np.ndarray, "R P"]) -> Float[np.ndarray, "R raw"]:
        """Parameter vectors of the whitened problem as those of the raw designs."""
        pieces = (unflatten(self.model, vectors[run]) for run in runs(max(len(vectors), 1), vectors.shape[1], least=64))
        return np.concatenate([flatten(self.setup.restore(model), 1) for model in pieces])

    def bootstrap(self, resampling: Resampling, progress: bool = True) -> Float[np.ndarray, "B raw"]:
        """Raw parameter vectors of refits under random weights. A failed replicate's are NaN."""
        setup, replicates = self.setup, check_count("replicates", resampling.replicates, 2)
        if resampling.kind not in ("weights", "resample"):
            raise unknown("bootstrap kind", resampling.kind, ("weights", "resample"))
        _check_one_way(setup.spec)
        if replicates * count(self.model) > MAX_VALUES:
            raise DataError(
                f"{replicates:,} replicates of {count(self.model):,} parameters would not fit in memory: their product "
                f"is limited to {MAX_VALUES:,}. Use fewer replicates, or the default errors."
            )
        rows, units = trimmed(setup.rows, setup.sample.n), setup.sample.units
        padded, seed = np.pad(units, (0, len(rows.weights) - len(units))), check_count("seed", resampling.seed, 0)
        shared = (rows, self.model, padded, units.max() + 1, fold_seed(seed))
        member = Replicate(setup.loss.for_replicates, resampling.kind == "resample")
        work = working_set(setup.loss, self.model, len(padded))
        vectors = map_members(member, shared, np.asarray, replicates, work, progress=progress, label="bootstrap")
        failed = int(np.isnan(vectors).any(axis=1).sum())
        if replicates - failed < 2:
            raise DataError(
                f"{failed:,} of {replicates:,} bootstrap replicates have no finite optimum. Use kind='weights', which "
                "keeps every row, or merge rare levels and parts."
            )
        warn_of_failures(failed, replicates, "bootstrap replicates")
        return self.to_raw(vectors)

    def _raw_noise(self, noise: LevelNoise, size: int) -> list[LevelNoise]:
        """The noise of absorbed effects in the `size` raw parameters, where a folded factor's are coefficients."""
        fold, dense, whitened = self.setup.fold, self.model.dense, count(self.model)
        if fold is None:
            return [noise._replace(start=noise.start + size - whitened)]
        roots = (dense.from_full(a[-len(fold.columns) :].mT).coef.mT for a in noise[1:])
        found = [LevelNoise(fold.columns.start * dense.coef.shape[1], *roots)]
        if fold.intercept is not None:  # the first level moves the intercept and every dummy's coefficient
            found.append(LevelNoise(0, *(self.to_raw(noise.together(a[:1], whitened)).T[None] for a in noise[1:])))
        return found

    @property
    def _factors(self) -> list[np.ndarray]:
        """The rows' level numbers in each factor that is absorbed, or is a term by itself."""
        setup = self.setup
        terms = setup.spec.design.main_factors(setup.sample.frame, without=setup.factors.labels)
        return [*setup.factors.codes[:, : setup.sample.n], *(codes for _, codes in terms)]

    def _textbook(self, linear: Linearization, vcov: Any, ways: list[Any], df: int, n: int) -> np.ndarray:
        """`n` leaves out the singletons."""
        if isinstance(vcov, NeweyWest):
            return textbook.newey_west(linear, vcov.lags)
        if vcov == "classical":
            return textbook.classical(linear, df)
        if vcov == "HC3":
            return textbook.hc3(linear)
        roots = [textbook.white(linear, units) for units in ways]
        factor = n / df if ways[0] is None else (df + 1) / df * (n - 1) / max(n - self._unnested_columns(ways[:2]), 1)
        return (roots[0] if len(roots) == 1 else textbook.two_way(*roots)) * np.sqrt(factor if vcov == "HC1" else 1)

    def _unnested_columns(self, clusters: list[np.ndarray]) -> int:
        """The columns, with those that absorbed factors stand for, less those of effects nested in the clusters."""
        setup = self.setup
        absorbed = setup.factors.codes[:, : setup.sample.n]
        nested = [codes.max() for codes in self._factors if any(is_nested(codes, units) for units in clusters)]
        alone = [np.sum(np.bincount(c) == 1) for c in absorbed if not any(is_nested(c, units) for units in clusters)]
        return setup.columns + setup.absorbed - int(sum(nested) + sum(alone))


def _check_one_way(spec: Specification) -> None:
    if len(spec.cluster) > 1:
        raise DataError("The bootstrap redraws one kind of cluster. Name one in `cluster`, or use the default errors.")
