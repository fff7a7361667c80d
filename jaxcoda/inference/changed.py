"""Which parts changed: each part's log change against the typical part, with control of false discoveries."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.design.frames import as_names
from jaxcoda.errors import DataError, check_level, unknown
from jaxcoda.estimation.covariance import Errors
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.warnings import FOLLOWS_DEPTH, needs_empty_cell
from jaxcoda.inference import coefficients
from jaxcoda.inference.intervals import Estimates, interval, student
from jaxcoda.inference.terms import combination, factor_levels
from jaxcoda.inference.unpinned import Limit

ADJUSTMENTS = ("BH", "BY", "none")
MAX_LEVELS = 30
"""The most levels of a factor, every pair of which is compared."""

Combinations = Float[np.ndarray, "q c"]


def changed_parts(estimate: Estimate, term: str, reference: Any, adjust: Any, level: float) -> pd.DataFrame:
    adjust = "none" if adjust is None else adjust
    if not isinstance(adjust, str) or adjust not in ADJUSTMENTS:
        raise unknown("adjustment", adjust, ADJUSTMENTS)
    parts = coefficients.main_table(estimate).parts
    estimate.require_errors()
    names, combinations = _contrasts(estimate, term)

    # Each part gets its clearest contrast, and Bonferroni's bound pays for the choice.
    level = 1 - (1 - check_level(level)) / len(names)
    found = np.array([[*values[:4], p] for values, p in _changes(estimate, combinations, reference, level)])
    best = np.nan_to_num(found[:, -1], nan=2).argmin(axis=0)
    table = pd.DataFrame(found[best, :, np.arange(len(parts))], columns=[*Estimates._fields[:4], "p_value"])
    table["p_value"] = table["q_value"] = np.minimum(len(names) * table["p_value"], 1)
    tested = table["p_value"].notna() & (table["std_error"] != 0)  # a lone reference is no test
    if adjust != "none" and tested.any():
        table.loc[tested, "q_value"] = q_values(table["p_value"][tested].to_numpy(), dependent=adjust == "BY")
    table.insert(0, "part", list(parts))
    return table if len(names) == 1 else table.assign(contrast=np.array(names)[best])


def q_values(p: Float[np.ndarray, " m"], dependent: bool) -> Float[np.ndarray, " m"]:
    """Benjamini and Hochberg's, or Benjamini and Yekutieli's. SciPy's take half a second to import."""
    order, ranks = np.argsort(-p), np.arange(len(p), 0, -1)
    steps = p[order] * len(p) / ranks * (np.sum(1 / ranks) if dependent else 1)
    return np.minimum(np.minimum.accumulate(steps), 1)[np.argsort(order)]


def _contrasts(estimate: Estimate, term: str) -> tuple[list[str], Combinations]:
    """The one combination of columns that `term` is; or, for a factor, the difference of each pair of its levels."""
    design = estimate.spec.design
    if estimate.spec.instrumented or estimate.lines is not None:
        raise DataError("changed_parts() takes no instruments, and no unlabeled parts. See tidy().")
    if not estimate.spec.response.compositional:
        raise DataError("changed_parts() compares the parts of a composition, and this response is one number per row.")
    if len(levels := factor_levels(design, term)) > MAX_LEVELS:
        first, second, *_ = levels
        raise DataError(
            f"changed_parts() tests a factor of at most {MAX_LEVELS} levels, and {term!r} has {len(levels):,}. "
            f"Compare two, as in '{second} - {first}', or use term_tests()."
        )
    pairs = {f"{b} - {a}": levels[b] - levels[a] for a, b in itertools.combinations(levels, 2)}
    if len(levels) < 3 and np.count_nonzero(np.any(list(levels.values()), axis=0)) < 2:
        pairs = {term: combination(design, term)}
    combinations = np.array(list(pairs.values()))
    if needy := [name for name in np.compress(combinations.any(axis=0), design.columns) if name in design.undetermined]:
        raise DataError(needs_empty_cell(needy))
    if _is_level(estimate, combinations[0]):
        raise DataError(
            f"{term!r} measures how abundant each part is, not how it changed. Fit the formula with its intercept, "
            "without '0 +', and name a covariate or a level other than the base."
        )
    for name in (name for name, columns in design.terms.items() if combinations[:, columns].any()):
        for notice in (notice for notice in estimate.notices if notice.startswith(f"{name}: {FOLLOWS_DEPTH}")):
            raise DataError(f"changed_parts() would report false discoveries for {notice}")
    return list(pairs), combinations


def _changes(
    estimate: Estimate, combinations: Combinations, reference: Any, level: float
) -> Iterator[tuple[Estimates, np.ndarray]]:
    """Each combination's changes against the reference, with their p-values."""
    used = np.flatnonzero(combinations.any(axis=0))
    limits, bounds = _limits(estimate, combinations, used)
    short = len(used) == 1 and estimate.uncertainty.each_part(np.asarray) is not None

    def read(model: Any) -> np.ndarray:
        return model.dense.full[..., used, :]

    varied: Any = None if short else coefficients.variation(estimate, read, jointly=len(used) > 1)
    for i, own in enumerate(combinations[:, used]):
        values, finite = own @ read(estimate.model), limits[i] == 0

        def against(weights: np.ndarray, own: np.ndarray = own, values: np.ndarray = values) -> Estimates:
            def mix(parts: np.ndarray) -> np.ndarray:
                return parts - (parts @ weights)[..., None]

            if not short:
                return interval(mix(values), mix(own @ varied), estimate.covariance, level)
            errors = Errors(*(a[used[0]] for a in estimate.uncertainty.each_part(mix) or ()))
            return student(mix(values), errors._replace(std_error=abs(own[0]) * errors.std_error), level)

        changes, errors = _against_reference(against, reference, estimate.spec.response.parts, values, finite)
        found = Estimates(changes + limits[i], *np.where(finite, errors, np.nan))
        yield (
            (found, found.p_value()[1])
            if bounds is None
            else Limit(*(a[i] for a in bounds)).apply(found, changes, level)
        )


def _against_reference(
    against: Callable[[np.ndarray], Estimates], reference: Any, parts: Any, values: np.ndarray, finite: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The values less the reference, and the rest of their `Estimates`. `against` gives those less a weighted mean."""
    weights, center, own_error, followed = _reference(
        reference, parts, values, against(finite / max(finite.sum(), 1)).std_error, finite
    )
    linear = against(weights)
    wider = np.hypot(linear.std_error / np.sqrt(1 - followed), own_error) / np.maximum(linear.std_error, 1e-300)
    low, high = (values - center + wider * (bound - linear.estimate) for bound in (linear.conf_low, linear.conf_high))
    return values - center, [wider * linear.std_error, low, high, linear.df]


def _limits(estimate: Estimate, combinations: Combinations, used: np.ndarray) -> tuple[np.ndarray, Limit | None]:
    """For each combination and part: 0, an infinity or NaN; and the bounds on the infinities."""
    if estimate.limits is None or not estimate.limits[used].any():
        return np.zeros((len(combinations), len(estimate.spec.response.parts))), None
    if len(used) == 1 and (estimate.absences is not None or estimate.sample is None):
        limits, known = combinations[:, used] * estimate.limits[used], estimate.absences
        absences = known and known._replace(compared=known.compared[used])
    else:
        limits, absences = estimate.require_solved().setup.limits(combinations), estimate.absences_for(combinations)
    return limits, absences and Limit.of(estimate.model, absences, combinations)


def _is_level(estimate: Estimate, weights: Float[np.ndarray, " c"]) -> bool:
    """Whether a combination would move if one part were more abundant by the same factor in every row.

    That adds a constant to the part's logarithm, so the columns that move are those that regress a constant.
    """
    design = estimate.spec.design
    constants = [block.columns.start for block in design.blocks if not block.factors]
    if constants or design.absorbed:
        return bool(weights[constants].any())
    sample = estimate.require_sample()
    x = design.matrix(design.variables(sample.frame, sample.available), sample.frame.index)
    sizes = np.abs(x).max(axis=1).clip(1e-300)
    moved = np.linalg.lstsq(x.T / sizes, np.ones(sample.n))[0] / sizes
    return bool(abs(weights @ moved) > 1e-8 * (np.abs(weights) @ (1 / sizes)))


def _reference(
    reference: Any, parts: Any, values: np.ndarray, error: np.ndarray, finite: np.ndarray
) -> tuple[Any, ...]:
    """How much the reference moves with each part, its value, and its error beyond that of those moves.

    Last, how much of those moves it stops making once a part stands out, which is where that part is tested.
    """
    if not finite.any():
        raise DataError("No part has a finite coefficient for this term, so there is none to compare with.")
    if isinstance(reference, str) and reference == "median":
        # The true changes scatter with the variance `spread`, as judged from the middle half of the parts. The median
        # moves with each part in proportion to that part's density there, and is noisier than that weighted mean.
        center, error = np.median(values[finite]), np.maximum(np.where(finite, error, 1), 1e-100)
        scatter = 1.4826 * np.median(np.abs(values - center)[finite] / error[finite])
        spread = max(scatter**2 - 1, 0) * np.median(error[finite]) ** 2
        density = finite / np.sqrt(spread + error**2)
        weights = density / density.sum()
        of_median = min(finite @ np.arccos(spread / (spread + error**2)) / density.sum() ** 2, weights @ error**2)
        further = max(of_median - weights**2 @ error**2, 0) * max(1 - 2 * weights @ weights, 0)
        return weights, center, np.sqrt(further), np.minimum(weights, 0.5) * (finite.sum() > 2)
    chosen = finite
    if not (isinstance(reference, str) and reference == "clr"):
        for name in (names := as_names(reference, "`reference`")):
            if name not in parts:
                raise unknown("reference", name, ["median", "clr", *parts])
        chosen = np.isin(parts, names)
        if not chosen.any() or not finite[chosen].all():
            raise DataError("`reference` needs parts that have a finite coefficient for this term.")
    return chosen / chosen.sum(), values[chosen].mean(), 0.0, 0.0
