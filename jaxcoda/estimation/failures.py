"""Saying why a solve did not end at an optimum."""

import numpy as np

from jaxcoda.errors import ConvergenceError, DataError, in_rows, listing
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.search import holding_cells
from jaxcoda.estimation.uncertainty import Solved
from jaxcoda.losses.base import MAX_LOG_PRECISION
from jaxcoda.optim.loop import Status


def failure(estimate: Estimate, status: int) -> Exception:
    """A `DataError` if the data have no finite optimum, and otherwise a `ConvergenceError` that carries `estimate`."""
    family, solved = estimate.spec.family, estimate.solved
    assert solved is not None
    if cause := _vanishing(solved, certain=status == Status.FLAT) or _unbounded_precision(solved):
        return no_optimum(family.name, cause)
    if status == Status.FLAT and family.nests is not None:
        return DataError(
            "The dissimilarity (lambda) is not identified: the fit is as good along a whole line of values. Add a "
            "covariate that moves the shares within the nests, give Nests(between=...) fewer terms, or drop `nests`."
        )
    if status == Status.FLAT and family.outcome is not None:
        return no_optimum(
            family.name,
            f"some combination of {listing([*estimate.spec.design.terms, *solved.setup.factors.labels])} tells exactly "
            "which rows have an event (separation). Drop a term, or merge levels.",
        )
    if status == Status.FLAT:
        return DataError(
            f"The {family.name!r} fit has no unique optimum: some coefficient does not change it. This happens where "
            "a part is never on offer where a term varies, or the parts on offer in one level never meet those of "
            "another. Merge levels or parts, or drop the term."
        )
    return unconverged(estimate, status == Status.MAX_STEPS)


def no_optimum(name: str, cause: str) -> DataError:
    return DataError(f"The {name!r} fit has no finite optimum: {cause}")


def unconverged(estimate: Estimate, out_of_steps: bool) -> ConvergenceError:
    advice = "Raise `max_steps`" if out_of_steps else "No step lowers the objective; look for extreme rows"
    under, further = (
        ("", "") if estimate.penalty is None else (f" with {estimate.penalty}", ", or use a stronger penalty")
    )
    name = estimate.spec.family.name
    return ConvergenceError(
        f"The {name!r} fit{under} did not converge in {estimate.steps:,} steps. {advice}{further}.", estimate
    )


def _vanishing(solved: Solved, certain: bool) -> str | None:
    """Name the parts whose coefficients are left free by the rows in which their fitted share has not vanished."""
    setup, spec, frame = solved.setup, solved.setup.spec, solved.setup.sample.frame
    rows = setup.rows.take(slice(len(frame)))
    with np.errstate(all="ignore"):
        y, m, x = rows.y, np.exp(solved.model.fitted(rows)), rows.x
    if not spec.response.compositional or not np.isfinite(m).all():
        return None
    offered = rows.cell_weights > 0
    pinned = np.zeros(y.shape, bool) if setup.pinned is None else setup.pinned.cells[:, : len(frame)]
    lost = ~(holding_cells(y, m, rows.weights) & offered) & ~pinned

    def rank(cells: np.ndarray) -> int:
        return int(np.sum(np.linalg.eigvalsh(x[:, cells] @ x[:, cells].T) > 1e-9 * len(frame)))

    free = [j for j in np.flatnonzero(lost.any(axis=1)) if rank(~lost[j] & ~pinned[j]) < rank(~pinned[j])]
    if not free and certain and spec.family.nests is None:
        free = list(np.flatnonzero(((m < 1e-8 * (y @ rows.weights)[:, None]) & offered).any(axis=1)))
    if not free:
        return None
    if solved.model.by_part is not None and len(free) == len(y):
        return (
            "the terms tell exactly which parts are absent, so some coefficient runs to infinity. Look for a by-part "
            "variable that records the outcome; drop its term, or use a penalty."
        )
    groupings, places = spec.design.groupings(frame), []
    for j in free[:6]:
        levels = [
            f"{label} = {names[i]!r}"
            for label, names, codes in groupings
            for i in np.flatnonzero(np.bincount(codes, ~lost[j], len(names)) == 0)
        ]
        where = (
            "in every row" if lost[j].all() else f"where {listing(levels)}" if levels else in_rows(frame.index[lost[j]])
        )
        places.append(f"{spec.response.parts[j]!r} {where}")
    more = f"; and {len(free) - 6:,} more parts" * (len(free) > 6)
    return (
        f"nothing holds the coefficients of {'; '.join(places)}{more}, where the part is absent or its fitted share "
        "runs to 0. Amalgamate such a part with another (see pool_rare), merge or drop the level or term, or use a "
        f"penalty{'' if spec.family.name == 'kl' else '; method=' + repr('kl') + ' is the least prone to this'}."
    )


def _unbounded_precision(solved: Solved) -> str | None:
    sample = solved.setup.sample
    if solved.setup.rows.dispersion is None:
        return None
    beyond = solved.model.dispersion(solved.setup.rows)[0, : sample.n] >= MAX_LOG_PRECISION  # type: ignore[misc]
    if not beyond.any():
        return None
    return (
        f"the mean reproduces the shares {in_rows(sample.frame.index[beyond])}, so the precision grows without bound. "
        "Use fewer terms, or method='kl'."
    )
