"""A table's compositions, checked as a fit's are, with their center, variation and principal components."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from jaxcoda import simplex
from jaxcoda.design.blanks import keep_rows, naming_blanks
from jaxcoda.design.compositions import check_present, check_whole, read_amounts, resolve_parts
from jaxcoda.design.frames import missing_cells, select, select_one
from jaxcoda.design.problem import pad
from jaxcoda.errors import DataError, listing
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.rows import padded_size
from jaxcoda.runtime.threads import one_at_a_time
from jaxcoda.transforms.limits import read_limits
from jaxcoda.transforms.replacement import Rule, assign_rules

MAX_PARTS = 5000
"""The variation matrix of this many parts takes 200 MB."""


@dataclass(frozen=True, eq=False)
class Compositions:
    """The rows of a table that have every part and a positive weight.

    Attributes:
        frame: Those rows, with all the table's columns.
        dropped: The labels of the other rows.
        parts: The columns that are parts.
        amounts: Their values, with zeros replaced by `rule`.
        zero: Which of them were recorded as 0.
        weights: The rows' weights, which sum to 1.
    """

    frame: pd.DataFrame
    dropped: pd.Index
    parts: pd.Index
    amounts: Float[np.ndarray, "D n"]
    zero: Bool[np.ndarray, "D n"]
    rule: Rule | None
    weights: Float[np.ndarray, " n"]

    def column(self, name: str) -> pd.Series:
        """The column that colors a plot."""
        if not isinstance(name, str):
            raise DataError(f"`color` is the name of a column of the data, not a {type(name).__name__}.")
        return select_one(self.frame, name)

    @cached_property
    def zero_patterns(self) -> pd.DataFrame:
        """Each set of `parts` that are 0 together, with its number of `rows`; the commonest first."""
        packed = pd.Series(map(bytes, np.packbits(self.zero.T, axis=1)))
        counts, first = packed.value_counts(sort=False), packed.drop_duplicates().index
        names = self.parts.to_numpy()
        patterns = pd.DataFrame({"rows": counts.to_numpy(), "parts": [tuple(names[self.zero[:, i]]) for i in first]})
        return patterns.sort_values("rows", ascending=False, kind="stable", ignore_index=True)


@one_at_a_time
def read_rows(table: pd.DataFrame, given: Iterable[str] | str, zeros: Rule | None, weights: str | None) -> Compositions:
    """Read and check the arguments of `explore`."""
    if isinstance(given, dict) or not np.iterable(given):
        raise DataError(f"`parts` is a list of columns, or a pattern such as 'age_*'; not {given!r}.")
    parts = resolve_parts("the composition", given, table.columns.tolist())
    if len(parts) > MAX_PARTS:
        raise DataError(f"There are {len(parts):,} parts, and the limit is {MAX_PARTS:,}. Pool the rare ones first.")
    if not isinstance(weights, str | None):
        raise DataError(f"`weights` is the name of a column, not a {type(weights).__name__}.")
    table, zeros = read_limits(table, zeros, {"parts": parts})
    used = select(table, parts if weights is None else [*parts, weights])
    kept, w, blanks = keep_rows(
        used, missing_cells(used), weights, "Fill in the blanks, or leave those parts out.", listed=""
    )
    frame = table[kept]
    with naming_blanks(blanks):
        amounts = read_amounts(frame, parts)
        check_whole(amounts, parts)
        check_present(amounts, parts)
        if w.max() == 1:
            raise DataError("A variance needs at least two rows, and only one has values and weight.")
    zero = amounts == 0
    rule = assign_rules(zeros, {"parts": int(zero.sum())}, "parts").get("parts")
    if rule is not None:
        amounts = rule.for_rows(table.index, kept).apply(amounts, parts, frame.index)
    elif zero.any():
        counts = pd.Series(zero.sum(axis=1), parts).sort_values(ascending=False, kind="stable")
        raise DataError(
            f"Log-ratios need positive parts, but the {len(frame):,} rows have zeros: "
            f"{listing((f'{count:,} in {part!r}' for part, count in counts[counts > 0].items()), 20)}. Leave those "
            "parts out, or pass zeros=ZeroReplacement(value=...) or zeros=BelowLimit(limits) in the data's units."
        )
    return Compositions(frame, table.index[~kept], pd.Index(parts, name="part"), amounts, zero, rule, w)


@dataclass(frozen=True, eq=False)
class Geometry:
    """Where compositions lie and how they spread. `Exploration` describes the fields."""

    center: pd.Series
    variation: pd.DataFrame
    total_variance: float
    explained: pd.Series
    loadings: pd.DataFrame
    scores: pd.DataFrame


def describe(rows: Compositions) -> Geometry:
    """With the variation matrix T and an ilr basis V, the covariance of the ilr coordinates is -V'TV / 2."""
    (D, n), parts = rows.amounts.shape, rows.parts
    size = padded_size(n)
    center, variation, clr = _moments(pad(rows.amounts, size, 1), pad(rows.weights, size, 0))
    variation = np.maximum(variation + variation.T, 0) / 2
    np.fill_diagonal(variation, 0)
    total = float(variation.sum() / (2 * D))
    if np.sqrt(total) < 1e3 * np.finfo(float).eps:
        raise DataError("Every row has the same shares, so there is no variation to describe.")
    basis, deviations = simplex.helmert_basis(D), clr[:, :n].T
    # The rows have the same axes as their covariance, and are the smaller matrix where there are more parts.
    root = basis.T @ variation @ basis if n >= D else np.sqrt(rows.weights)[:, None] * deviations @ basis
    loadings = basis @ np.linalg.svd(root, full_matrices=False).Vh[: n - 1].T
    loadings *= np.sign(np.take_along_axis(loadings, np.abs(loadings).argmax(axis=0)[None], axis=0))
    scores = deviations @ loadings
    variances = np.einsum("n,nk,nk->k", rows.weights, scores, scores)
    names = pd.Index([f"PC{k + 1}" for k in range(len(variances))], name="component")
    order = hierarchy.leaves_list(hierarchy.ward(np.sqrt(squareform(variation, checks=False))))
    return Geometry(
        center=pd.Series(center, parts, name="center"),
        variation=pd.DataFrame(variation, parts, parts).iloc[order, order],
        total_variance=total,
        explained=pd.Series(variances / variances.sum(), names, name="explained"),
        loadings=pd.DataFrame(loadings, parts, names),
        scores=pd.DataFrame(scores, rows.frame.index, names, copy=False),
    )


@host_jit
def _moments(amounts: Float[Array, "D n"], weights: Float[Array, " n"]) -> tuple[Array, Array, Array]:
    """The center, the variation matrix, and each row's clr less the center's."""
    x = amounts.T
    center = simplex.center(x, weights)
    return center, simplex.variation(x, weights), (simplex.clr(x) - simplex.clr(center)).T
