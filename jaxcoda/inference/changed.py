"""Which parts changed: each part's log change against the typical part, with control of false discoveries."""

from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.design.frames import as_names
from jaxcoda.errors import DataError, check_level, listing, unknown
from jaxcoda.estimation.covariance import Errors
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference import coefficients, nulls
from jaxcoda.inference.intervals import Estimates, interval, student
from jaxcoda.inference.terms import Chosen, choose

ADJUSTMENTS = ("BH", "BY", "none")


def changed_parts(estimate: Estimate, term: str, reference: Any, adjust: Any, level: float) -> pd.DataFrame:
    from scipy.stats import false_discovery_control  # here, because it takes half a second to import

    adjust = "none" if adjust is None else adjust
    if not isinstance(adjust, str) or adjust not in ADJUSTMENTS:
        raise unknown("adjustment", adjust, ADJUSTMENTS)
    table = coefficients.main_table(estimate)
    estimate.require_errors()
    chosen = _one_column(estimate, term)
    column, level = chosen.columns[0], check_level(level)
    limits = np.broadcast_to(table.limits, (len(table.terms), len(table.parts)))[column]
    values, finite = table.read(estimate.model)[column], limits == 0

    def against(weights: np.ndarray) -> Estimates:
        """The column's coefficients less their weighted mean."""

        def mix(parts: np.ndarray) -> np.ndarray:
            return parts - (parts @ weights)[..., None]

        if (errors := estimate.uncertainty.each_part(mix)) is not None:
            return student(mix(values), Errors(*(a[column] for a in errors)), level)
        varied = coefficients.variation(estimate, lambda model: mix(model.dense.full[..., column, :]))
        return interval(mix(values), varied, estimate.covariance, level)

    error = against(finite / max(finite.sum(), 1)).std_error
    weights, center, own_error = _reference(reference, table.parts, values, error, finite)
    linear = against(weights)
    wider = np.hypot(linear.std_error, own_error) / np.maximum(linear.std_error, 1e-300)
    low, high = (values - center + wider * (bound - linear.estimate) for bound in (linear.conf_low, linear.conf_high))
    found = Estimates(
        values - center + limits, *np.where(finite, [wider * linear.std_error, low, high, linear.df], np.nan)
    )
    p_value = found.p_value()[1]
    if (runs_off := np.isinf(limits)).any():
        p_value[runs_off] = _by_score(estimate, chosen, weights)[runs_off]
    q_value, tested = p_value.copy(), ~np.isnan(p_value)
    if adjust != "none":
        q_value[tested] = false_discovery_control(p_value[tested], method=adjust.lower())
    columns = {name: array for name, array in found._asdict().items() if name != "df"}
    return pd.DataFrame({"part": list(table.parts), **columns, "p_value": p_value, "q_value": q_value})


def _one_column(estimate: Estimate, term: str) -> Chosen:
    if estimate.spec.instrumented or estimate.lines is not None:
        raise DataError("changed_parts() takes no instruments, and no unlabeled parts. See tidy().")
    if not estimate.spec.response.compositional:
        raise DataError("changed_parts() compares the parts of a composition, and this response is one number per row.")
    chosen = choose(estimate.spec.design, term)
    if chosen.by_part:
        raise DataError(
            f"{term!r} belongs to a part, not to a row. See its coefficient in tidy(), or its elasticities."
        )
    if len(chosen.columns) > 1:
        raise DataError(f"{term!r} has several columns. Name one: {listing(chosen.names(estimate.spec.design), 12)}.")
    if _is_level(estimate, chosen.columns[0]):
        raise DataError(
            f"{term!r} measures how abundant each part is, not how it changed. Fit the formula with its intercept, "
            "without '0 +', and name a covariate or a level other than the base."
        )
    return chosen


def _is_level(estimate: Estimate, column: int) -> bool:
    """Whether its coefficient would move if one part were more abundant by the same factor in every row.

    That adds a constant to the part's logarithm, so the columns that move are those that regress a constant.
    """
    design = estimate.spec.design
    span = next(span for span in design.spans if column in span)
    constants = [block.columns.start for block in design.blocks if not block.factors and block.columns.start in span]
    if constants or design.absorbed:
        return column in constants
    sample = estimate.require_sample()
    x = design.matrix(design.variables(sample.frame, sample.available), sample.frame.index)[span]
    x /= np.abs(x).max(axis=1, keepdims=True).clip(1e-300)
    return bool(abs(np.linalg.lstsq(x.T, np.ones(sample.n))[0][column - span.start]) > 1e-8)


def _reference(
    reference: Any, parts: Any, values: np.ndarray, error: np.ndarray, finite: np.ndarray
) -> tuple[Any, ...]:
    """How much the reference moves with each part, its value, and its error beyond that of those moves."""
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
        return weights, center, np.sqrt(further)
    chosen = finite
    if not (isinstance(reference, str) and reference == "clr"):
        for name in (names := as_names(reference, "`reference`")):
            if name not in parts:
                raise unknown("reference", name, ["median", "clr", *parts])
        chosen = np.isin(parts, names)
        if not chosen.any() or not finite[chosen].all():
            raise DataError("`reference` needs parts that have a finite coefficient for this term.")
    return chosen / chosen.sum(), values[chosen].mean(), 0.0


def _by_score(estimate: Estimate, chosen: Chosen, weights: np.ndarray) -> np.ndarray:
    """Each part's p-value from the units' pull on it, against the reference, in the model without the column."""
    from scipy import special  # here, because it takes a tenth of a second to import

    null, found = nulls.without(estimate, chosen), []
    for units in null.ways:
        plain, inflated = (own[0][:, 0] - own[0][:, 0] @ weights[:, None] for own in null.influences(units))
        found.append(2 * special.ndtr(-np.abs(plain.sum(axis=0)) / (np.linalg.norm(inflated, axis=0) + 1e-300)))
    return np.max(found, axis=0)
