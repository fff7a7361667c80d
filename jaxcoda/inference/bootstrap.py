"""The bootstrap: refits under random weights."""

import jax
import numpy as np
from jaxtyping import Float

from jaxcoda.errors import DataError, check_count, unknown
from jaxcoda.estimation.members import Replicate, fold_seed, trimmed, working_set
from jaxcoda.estimation.uncertainty import Resampling, Solved
from jaxcoda.estimation.vcov import check_one_way
from jaxcoda.inference.algebra import MAX_VALUES
from jaxcoda.inference.sampling import to_raw
from jaxcoda.inference.strata import Centering, StratifiedReplicate
from jaxcoda.runtime.batches import map_members, warn_of_failures
from jaxcoda.runtime.parameters import count


def check_resampling(solved: Solved, resampling: Resampling) -> None:
    setup, replicates = solved.setup, check_count("replicates", resampling.replicates, 2)
    if resampling.kind not in ("weights", "resample"):
        raise unknown("bootstrap kind", resampling.kind, ("weights", "resample"))
    check_one_way(setup.spec)
    if setup.spec.strata and resampling.kind == "resample":
        raise DataError(
            "Resampling a stratum's few clusters understates their variance. With `strata`, use kind='weights'."
        )
    if replicates * count(solved.model) > MAX_VALUES:
        raise DataError(
            f"{replicates:,} replicates of {count(solved.model):,} parameters would not fit in memory: their product "
            f"is limited to {MAX_VALUES:,}. Use fewer replicates, or the default errors."
        )
    check_count("seed", resampling.seed, 0)


def bootstrap(solved: Solved, resampling: Resampling, progress: bool = True) -> Float[np.ndarray, "B raw"]:
    """Raw parameter vectors of refits under random weights. A failed replicate's are NaN."""
    check_resampling(solved, resampling)
    setup, replicates = solved.setup, int(resampling.replicates)
    rows, units = trimmed(setup.rows, setup.sample.n), setup.sample.blocks
    padded, seed = np.pad(units, (0, len(rows.weights) - len(units))), int(resampling.seed)
    member: Replicate | StratifiedReplicate = Replicate(setup.loss.for_replicates, resampling.kind == "resample")
    shared = (rows, solved.model, padded, units.max() + 1, fold_seed(seed))
    if setup.spec.strata:
        member, centering = StratifiedReplicate(member.loss), Centering.of(setup.sample, setup.rows)
        centering = jax.tree.map(lambda a: np.pad(a, (0, len(padded) - len(a))), centering)
        shared = (rows, solved.model, padded, centering, fold_seed(seed))
    work = working_set(setup.loss, solved.model, len(padded))
    vectors = map_members(member, shared, np.asarray, replicates, work, progress=progress, label="bootstrap")
    failed = int(np.isnan(vectors).any(axis=1).sum())
    if replicates - failed < 2:
        raise DataError(
            f"{failed:,} of {replicates:,} bootstrap replicates have no finite optimum. Use kind='weights', which "
            "keeps every row, or merge rare levels and parts."
        )
    warn_of_failures(failed, replicates, "bootstrap replicates")
    return to_raw(setup, solved.model, vectors)
