"""Degrees of freedom for robust errors: the fit's own, or fewer where an error rests on a rare level."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcoda.design.arranged import RARE, Problem
from jaxcoda.errors import listing, warn
from jaxcoda.inference.delta import Spread
from jaxcoda.inference.lone import effective_df
from jaxcoda.results.uncertainty import is_adjusted

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit


def contrast_df(fit: "Fit", contrasts: np.ndarray) -> np.ndarray:
    """Degrees of freedom for contrasts of design columns."""
    problem, df = fit._problem, np.full(len(contrasts), 1.0 if fit._spread is None else fit._spread.df)
    if not _adjusts(fit):
        return df
    whitened = contrasts[:, : len(problem.maps[0])] @ problem.maps[0]
    own = effective_df(problem.rows, problem.n, whitened, problem.clusters)
    return np.where(own < RARE, np.clip(own, 1, df), df)


def term_df(fit: "Fit", terms: Sequence[str]) -> np.ndarray:
    """`contrast_df` for single coefficients."""
    return contrast_df(fit, _columns_of(fit, terms))


def constraint_df(fit: "Fit", labels: pd.MultiIndex, matrix: np.ndarray) -> float:
    """The fewest degrees of freedom of what the constraints ask of any part. `labels` are their (term, part)."""
    columns, parts = _columns_of(fit, labels.get_level_values("term").tolist()), labels.codes[1]
    contrasts = np.vstack([matrix[:, parts == part] @ columns[parts == part] for part in np.unique(parts)])
    return float(contrast_df(fit, np.unique(contrasts, axis=0)).min())


def row_df(fit: "Fit", spread: Spread, frame: pd.DataFrame) -> Any:
    """For each row, the fewest degrees of freedom of any rare level that it has; one number if all rows agree."""
    if not _adjusts(fit):
        return float(spread.df)
    problem, df = fit._problem, np.full(len(frame), float(spread.df))
    rare, w = problem.rare_levels, problem.row_weights
    means = np.array([problem.rows.x[: problem.k, rows] @ w[rows] for rows in rare.values()])
    degrees = dict(zip(rare, effective_df(problem.rows, problem.n, means, problem.clusters), strict=True))
    for label, levels, codes in problem.design.cells(frame):
        own = np.array([degrees.get(f"{label} = {level!r}", np.inf) for level in levels])[codes]
        df = np.where(own < RARE, np.clip(own, 1, df), df)
    return df if np.ptp(df) else df[0]


def warn_of_rare_levels(problem: Problem) -> None:
    """Name the levels that have too few rows for a robust error."""
    if problem.rare_levels:
        warn(
            f"Fewer than five {'clusters' if problem.cluster else 'rows'} have {listing(problem.rare_levels, 10)}, so "
            "robust errors for those levels are unreliable. Merge rare levels."
        )


def _adjusts(fit: "Fit") -> bool:
    return is_adjusted(fit) and fit._spread is not None and bool(fit._problem.rare_levels)


def _columns_of(fit: "Fit", terms: Sequence[str]) -> np.ndarray:
    columns = fit._problem.design.columns if _adjusts(fit) else []
    return np.equal.outer(np.array(terms, object), np.array(columns, object)).astype(float)
