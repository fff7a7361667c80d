"""Which kind of errors a fit gets, and its bootstrap."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.batch.engine import map_members, warn_of_failures
from jaxcoda.batch.members import Replicate, fold_seed, trimmed, working_set
from jaxcoda.conditioning.setup import Setup
from jaxcoda.covariance.algebra import MAX_VALUES
from jaxcoda.covariance.textbook import NeweyWest
from jaxcoda.design.long import check_time_order
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError, check_count, unknown
from jaxcoda.models import Model
from jaxcoda.parameters import count
from jaxcoda.sampling import to_raw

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
        return to_raw(setup, self.model, vectors)


def _check_one_way(spec: Specification) -> None:
    if len(spec.cluster) > 1:
        raise DataError("The bootstrap redraws one kind of cluster. Name one in `cluster`, or use the default errors.")
