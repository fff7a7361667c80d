"""A `Problem`: everything that a fit needs from a formula and a table, checked before anything is compiled."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.design.compositions import Parts, check_present, locate, read_amounts
from jaxcoda.design.family import Family, choose_family
from jaxcoda.design.formula import Names, split_formula
from jaxcoda.design.frames import as_frame, missing_rows, numbers, select
from jaxcoda.design.matrix import Design
from jaxcoda.design.replacement import Replaced, ZeroReplacement, assign_rules
from jaxcoda.design.response import Response, check_linked, describe_response, read_available, read_response
from jaxcoda.design.specification import Sample, Specification
from jaxcoda.design.whitening import empty
from jaxcoda.errors import DataError, in_rows, listing, unknown, warn
from jaxcoda.rows import padded_size


@dataclass(frozen=True, eq=False)
class Problem:
    """A checked regression problem. Its arrays have rows on the last axis, padded with copies of the first row.

    Attributes:
        spec: The model, and how it reads any rows.
        sample: The rows fitted.
        x: The raw design of the mean.
        dispersion: The raw design of the log precision, if the loss has one.
    """

    spec: Specification
    sample: Sample
    x: Float[np.ndarray, "c size"]
    dispersion: Float[np.ndarray, "r size"] | None


def prepare(
    formula: str,
    data: Any,
    *,
    parts: Parts | None = None,
    method: Any = None,
    weights: str | None = None,
    cluster: str | None = None,
    zeros: ZeroReplacement | Mapping[str, ZeroReplacement] | None = None,
    available: Any = None,
    nests: Any = None,
    reserved: Sequence[str] = (),
    columns: Sequence[str] | None = None,
) -> Problem:
    """Read and check the data. The arguments are those of `fit`.

    A `.` in the formula also skips `reserved`. If `data` was cut from a wider table, `columns` are that table's.
    """
    table, (left, right) = as_frame(data), split_formula(formula)
    parts = {} if parts is None else parts
    if not isinstance(parts, Mapping) or not all(isinstance(k, str) and np.iterable(v) for k, v in parts.items()):
        raise DataError("`parts` maps each composition's name to its columns: parts={'vote': ['left', 'right']}.")
    for role, name in (("weights", weights), ("cluster", cluster)):
        if name is not None and not isinstance(name, str):
            raise DataError(f"`{role}` is the name of a column, not {type(name).__name__}. Add it to the table.")
    parts = {name: given if isinstance(given, str) else list(given) for name, given in parts.items()}
    outcome, covariates, nuisance = (
        Names(list(table.columns if columns is None else columns), parts) for _ in range(3)
    )
    outcome_terms = outcome.terms(left, left=True)
    response = describe_response(outcome, outcome_terms)
    family = choose_family(method, response, available, nests)
    taken = [*outcome.needed(), *reserved, *(name for name in (weights, cluster) if name is not None)]
    formulas = dict(family.formulas)
    for role, text in formulas.items():
        if not isinstance(text, str) or not text.strip():
            raise DataError(f"`{role}` is the right side of a formula, such as 'x + z' or '1'; not {text!r}.")
    precision_terms = nuisance.terms(formulas.pop("precision"), taken=taken) if "precision" in formulas else None
    sides = [covariates.terms(text, taken=taken) for text in (right, *formulas.values())]

    used = select(table, [*taken, *covariates.needed(), *nuisance.needed()])
    kept, w = _keep_rows(used, weights)
    frame = used.copy() if kept.all() else used[kept]  # a copy: the caller may write to the table's arrays later
    n, index = len(frame), frame.index
    y = read_response(response, outcome, outcome_terms, frame)
    offered = _offered(available, y, response, table.index, kept)
    if offered is not None:
        check_linked(offered, response.parts)

    under_log = {}
    for source in (*covariates.sources.values(), *nuisance.sources.values()):
        if source.kind == "composition":
            under_log[source.name] = read_amounts(frame, source.columns)
            check_present(under_log[source.name], source.columns)
    if family.needs_positive:
        under_log[response.name] = y
    replaced = _replacements(zeros, under_log, response, offered, table.index, kept, [*parts, response.name])
    if family.needs_positive:
        y = _positive_response(y, response, family, replaced.get(response.name), index, offered)

    padded = padded_size(n)
    design, precision = Design(covariates, replaced), None if precision_terms is None else Design(nuisance, replaced)
    x = _padded_matrix(design, sides, frame, padded)
    dispersion = None if precision is None else _padded_matrix(precision, [precision_terms], frame, padded)
    totals = y.sum(axis=0) if response.compositional else np.ones(n)
    y /= totals
    spec = Specification(
        formula,
        parts,
        family,
        response,
        design,
        precision,
        weights,
        cluster,
        offered is not None,
        replaced,
        tuple(taken),
    )
    clusters = None if cluster is None else _cluster_numbers(frame[cluster])
    sample = Sample(frame, kept, table.index[~kept], y, totals, w, offered, clusters)
    return Problem(spec, sample, x, dispersion)


def check_options(caller: str, options: Iterable[str], without: str = "") -> None:
    """Refuse keywords that do not describe the data, for a call that passes its options on to `prepare`."""
    allowed = [
        name for name in ("parts", "method", "weights", "cluster", "zeros", "available", "nests") if name != without
    ]
    for name in options:
        if name not in allowed:
            raise unknown(f"option of {caller}", name, allowed)


def pad(values: np.ndarray, size: int, fill: Any) -> np.ndarray:
    """A copy whose last axis is lengthened to `size`."""
    shape = (*values.shape[:-1], size)
    out = np.empty(shape, bool) if values.dtype == bool else empty(shape)
    out[..., : values.shape[-1]], out[..., values.shape[-1] :] = values, fill
    return out


def _padded_matrix(design: Design, sides: Sequence[Any], frame: pd.DataFrame, size: int) -> np.ndarray:
    variables = design.learn(sides, frame)
    x = empty((len(design.columns), size))
    if not np.isfinite(design.matrix(variables, frame.index, x[:, : len(frame)])).all():
        cells = ~np.isfinite(x[:, : len(frame)])
        raise DataError(f"A product overflows: {locate(cells, design.columns, frame.index)}. Rescale its columns.")
    x[:, len(frame) :] = x[:, :1]  # a copy of a real row is valid under every model
    return x


def _keep_rows(used: pd.DataFrame, weights: str | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows to fit, and their weights scaled to sum to 1."""
    missing = missing_rows(used)
    kept, w = ~missing, np.ones(len(used) - missing.sum())
    if weights is not None:
        column = used[weights][kept]
        if ((w := numbers(column)) < 0).any():
            raise DataError(
                f"The weights {weights!r} are negative {in_rows(column.index[w < 0])}. Use 0 to drop a row."
            )
        kept[kept] = w > 0
        w = w[w > 0]
    blank = [repr(name) for name in used if missing_rows(used[[name]]).any()] if missing.any() else []
    if not kept.any():
        cause = f": each has a missing value in {listing(blank)}" if len(used) and missing.all() else ""
        raise DataError(
            f"There are no rows to fit{cause or (f': every weight in {weights!r} is 0' if len(used) else '')}."
        )
    if blank:
        warn(
            f"Dropped {missing.sum():,} of {len(used):,} rows for missing values in {listing(blank)}; see "
            "`fit.dropped`."
        )
    w = w / w.max()
    return kept, w / w.sum()


def _offered(
    available: Any, y: np.ndarray, response: Response, labels: pd.Index, kept: np.ndarray
) -> np.ndarray | None:
    if available is None or available is True:
        return None
    if isinstance(available, str) and available == "nonzero":
        return y > 0
    offered = read_available(available, response.parts, labels, kept)
    if (present := ~offered & (y > 0)).any():
        raise DataError(
            f"A part that is not available must be 0, but is not: {locate(present, response.parts, labels[kept])}. "
            "Correct `available` or the data."
        )
    return offered


def _replacements(
    zeros: Any,
    under_log: dict[str, np.ndarray],
    response: Response,
    offered: np.ndarray | None,
    labels: pd.Index,
    kept: np.ndarray,
    declared: Sequence[str],
) -> dict[str, Replaced]:
    for name in zeros if isinstance(zeros, Mapping) else ():
        if name not in declared:
            raise unknown("composition in `zeros`", name, declared)
    counts = {name: int(np.sum(amounts == 0)) for name, amounts in under_log.items()}
    if offered is not None and response.name in counts:
        counts[response.name] -= int(np.sum(~offered))
    replaced = {}
    for name, rule in assign_rules(zeros, counts, response.name).items():
        totals = under_log[name].sum(axis=0)
        replaced[name] = Replaced(rule.for_rows(labels, kept), counts[name], (totals.min(), totals.max()))
    return replaced


def _positive_response(
    y: np.ndarray, response: Response, family: Family, replaced: Replaced | None, index: pd.Index, offered: Any
) -> np.ndarray:
    if replaced is not None:
        return replaced.rule.apply(y, response.parts, index, family.nest_numbers, offered)
    if (zero := y == 0 if offered is None else (y == 0) & offered).any():
        raise DataError(
            f"Method {family.name!r} takes logarithms, but the response has zeros: "
            f"{locate(zero, response.parts, index)}. Use method='kl' or 'zadr', which allow them; or pass "
            "zeros=ZeroReplacement(value=...) in the data's units."
        )
    return y


def _cluster_numbers(column: pd.Series) -> np.ndarray:
    codes, distinct = pd.factorize(column)
    if len(distinct) < 2:
        raise DataError(
            f"Column {column.name!r} gives a single cluster, and clustered errors need at least two (and are "
            "trustworthy from about 30). Choose a finer grouping, or leave `cluster` out."
        )
    return codes
