"""Separation in a fit of events, counts or survival: levels that are at their limit, and terms that run off."""

import numpy as np
from jaxtyping import Bool, Float

from jaxcoda.design.levels import Factors
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.errors import DataError, in_rows, listing
from jaxcoda.losses import Outcome
from jaxcoda.losses.base import Fitted
from jaxcoda.losses.cox import RiskSets
from jaxcoda.models import Absorbed, Model, Side, level_sums
from jaxcoda.models.links import Log
from jaxcoda.runtime.rows import Rows
from jaxcoda.special import Values

LIMIT = 1e6
"""An effect this large stands for infinity. Its rows' loss, gradient and curvature are exactly 0, so it never moves."""

VANISHED = 1e-9
"""Less than this fraction of the rows' usual information is none."""


def limit_effects(outcome: Outcome, rows: Rows, factors: Factors) -> Absorbed:
    """Effects of 0, but infinite for a level whose rows all lie at one bound, leaving out the rows of earlier ones."""
    live, found, before = rows.weights > 0, list[tuple[int, np.ndarray]](), -1
    while before < (before := len(found)):
        for f, (codes, size) in enumerate(zip(factors.codes, factors.sizes, strict=True)):
            above, below = level_sums(np.vstack([rows.y > 0, rows.y < outcome.largest]) & live, codes, size).T > 0
            if (signs := 1.0 * above - below).any():
                found.append((f, signs))
                live = live & (signs[codes] == 0)
    effects, eta = [np.zeros(size) for size in factors.sizes], np.zeros(len(live))
    for f, signs in reversed(found):  # an earlier level outweighs the later ones that its rows are in too
        at_rows = signs[factors.codes[f]]
        size = LIMIT * 2**f + np.max(-at_rows * eta, initial=0)  # and no two cancel in a new row
        effects[f], eta = effects[f] + size * signs, eta + size * at_rows
    return Absorbed(tuple(own[:, None] for own in effects))


def at_limit(effects: Float[Values, "..."]) -> Bool[Values, "..."]:
    return abs(effects) > LIMIT / 2


def has_limits(model: Model) -> bool:
    """Whether it is an outcome's model in which an absorbed level has no events, or only events."""
    return bool(isinstance(model.link, Log) and model.absorbed and at_limit(model.absorbed.to_columns()).any())


def without_limits(model: Model) -> Model:
    """The model with 0 in place of each infinite effect."""
    effects = tuple(own * ~at_limit(own) for own in model.absorbed.effects)
    return model.replace(absorbed=model.absorbed.replace(effects=effects))


def limit_notice(spec: Specification, start: Model) -> str | None:
    if spec.family.outcome is None or not spec.design.absorbed:
        return None
    pairs = zip(spec.design.absorbed, start.absorbed.effects, strict=True)
    if not (places := [f"{n:,} of the levels of {f.label}" for f, own in pairs if (n := at_limit(own).sum())]):
        return None
    return (
        f"{spec.response.name} has no events{', or only events,' * (spec.family.name == 'logistic')} in "
        f"{listing(places)}. Their effects are infinite, their rows are fitted exactly, and they say nothing about "
        "the slopes."
    )


def without_constant(side: Side) -> Side:
    """Make a whitened design Cox's. The raw intercept is then what makes the mean of eta 0."""
    side.x[0], side.to_raw[:, 0] = 0, 0
    return side if len(side.x) == 1 else Side(side.x[1:], side.to_raw[:, 1:], side.effects[1:])


def check_separation(spec: Specification, sample: Sample, rows: Rows, side: Side, factors: Factors, at: Model) -> None:
    """Name the levels or the columns about which the rows say nothing, at the model where a solve ended."""
    outcome, design, name, w = spec.family.outcome, spec.design, spec.response.name, rows.weights
    assert outcome is not None
    with np.errstate(all="ignore"):
        fit = Fitted(rows, at.fitted(rows), None, np.nan, 0)
        information = np.nan_to_num(outcome.information(fit)[0], posinf=0)
        drowning = np.zeros(0, bool) if outcome.separable else RiskSets(rows, fit.fitted[0]).drowning()[: sample.n]
    if drowning.any():
        raise DataError(
            f"The hazard {in_rows(sample.frame.index[drowning])} is so far above the others that rounding spoils the "
            f"risk sets. Look there for an extreme value in {listing(list(design.terms)[1:])}, such as a code for "
            "missing. Or a term may tell exactly when the events happen (separation): drop it."
        )
    usual = rows.y[0] @ w
    usual = min(usual, outcome.largest - usual) if outcome.separable else usual
    if not (lost := information < VANISHED * usual).any() and outcome.separable:
        return
    x = factors.demean(rows.x, w * information)[0] if factors.sizes else rows.x
    with np.errstate(all="ignore"):
        hessian = np.nan_to_num((x * (w * information)) @ x.T - outcome.coupling(rows, fit.fitted))
    used = side.to_raw.any(axis=0)
    values, vectors = np.linalg.eigh(hessian[np.ix_(used, used)])
    weak = vectors[:, values < VANISHED * usual]
    levels = []
    if weak.size or len(factors.sizes) > len(design.absorbed):
        for label, names, codes in design.groupings(sample.frame):
            events, others = level_sums(np.vstack([sample.y > 0, sample.y < outcome.largest]), codes, len(names)).T
            held = np.bincount(codes, ~lost[: sample.n], len(names))
            levels += [f"{label} = {names[i]!r}" for i in np.flatnonzero((held == 0) & (events * others == 0))]
    if levels:
        raise DataError(
            f"The {outcome.name!r} fit has no finite optimum: {name} has no events, or only events, where "
            f"{listing(levels)}. Merge or drop such a level, or use a penalty such as penalty=Ridge(0.001)."
        )
    if weak.size:
        to_raw = side.to_raw[:, used] / (np.linalg.norm(side.to_raw[:, used], axis=1, keepdims=True) + 1e-300)
        loadings = np.linalg.norm(to_raw @ weak, axis=1)
        if outcome.separable and lost.all():  # every row is fitted exactly: by the coefficients that have run furthest
            loadings = np.abs(to_raw @ at.dense.coef[used, 0]) * (np.array(design.columns) != "Intercept")
            loadings = 1.0 * (loadings >= loadings.max() / 4)
        involved = np.compress(loadings > 1e-3, design.columns).tolist()
        raise DataError(
            f"The {outcome.name!r} fit has no finite optimum in "
            f"{listing([column for column in involved if column != 'Intercept'] or involved, 12)}: either they tell "
            f"exactly which rows of {name} have an event (separation), or they do not vary among the rows that are "
            f"compared, as within a {'level' if outcome.separable else 'stratum'}. Drop a term, or use a penalty."
        )
