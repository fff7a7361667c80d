"""The summary of a first look at some compositions."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from jaxcoda.errors import DataError, listing
from jaxcoda.presentation.layout import cell
from jaxcoda.presentation.summary import Summary
from jaxcoda.transforms.geometry import Compositions, Geometry
from jaxcoda.transforms.limits import BelowLimit, shares_hidden

PARTS, PAIRS, COMPONENTS, OUTLIERS, PATTERNS = TITLES = (
    "Parts, by their share of the total variance",
    "Pairs that move together: the smallest variances of a log-ratio",
    "Principal components of the clr",
    "Outliers at the 97.5% level, by robust distance",
    "Patterns of zeros",
)
_PRINTED = dict(zip(TITLES, (30, 8, 5, 8, 8), strict=True))
_LISTED = 100


class ExplorationSummary(Summary):
    """Facts, tables by title, and notes. It prints as text and renders in a notebook."""

    def _readable(self) -> Iterator[tuple[str, pd.DataFrame]]:
        return ((title, table.map(cell)) for title, table in self.printed.items())


def summarize(
    rows: Compositions, geometry: Geometry, outliers: Callable[[], pd.DataFrame], notes: list[str]
) -> ExplorationSummary:
    (D, n), zeros, explained = rows.zero.shape, rows.zero.sum(axis=1), geometry.explained
    remarks = ", weighted" * bool(np.ptp(rows.weights)) + f", {len(rows.dropped):,} dropped" * bool(len(rows.dropped))
    facts = {"Parts": f"{D:,}: {listing(rows.parts, 8)}", "Rows": f"{n:,}{remarks}"}
    facts["Total variance"] = f"{geometry.total_variance:.4g}"
    facts["Zeros"] = (
        f"{zeros.sum():,} ({rows.zero.mean():.1%} of cells), replaced: {rows.rule}" if zeros.any() else "none"
    )
    if isinstance(rows.rule, BelowLimit) and zeros.any():
        facts["Under a limit"] = shares_hidden(rows.zero, list(rows.parts))
        notes = [*notes, "Values under a limit stand at their expected logarithms, so their parts vary too little."]
    shares = geometry.loadings**2 @ explained
    parts = pd.DataFrame(
        {"center": geometry.center, "clr variance": shares * geometry.total_variance, "of total": shares}
    )
    parts = parts.join(geometry.loadings.iloc[:, :3].round(3)).assign(**{"zeros": zeros} if zeros.any() else {})
    tables = {
        PARTS: parts.sort_values("of total", ascending=False).reset_index(),
        PAIRS: _pairs(geometry.variation),
        COMPONENTS: pd.DataFrame({"explained": explained, "cumulative": explained.cumsum()}).reset_index(),
    }
    try:
        found = outliers()
    except DataError as error:
        facts["Outliers"], notes = "not sought", [*notes, str(error)]
    else:
        facts["Outliers"] = f"{found['outlier'].sum():,} rows ({found['outlier'].mean():.1%}; about 2.5% by chance)"
        tables[OUTLIERS] = _farthest(found, geometry)
    if zeros.any():
        named = [listing(own, 8) or "(none)" for own in rows.zero_patterns["parts"]]
        tables[PATTERNS] = pd.DataFrame({"parts that are 0": named, "rows": rows.zero_patterns["rows"]})
    tables = {title: table for title, table in tables.items() if len(table)}
    printed = {
        title + f" (the first {_PRINTED[title]})" * (len(table) > _PRINTED[title]): table.head(_PRINTED[title])
        for title, table in tables.items()
    }
    return ExplorationSummary(facts, tables, notes, printed)


def _pairs(variation: pd.DataFrame) -> pd.DataFrame:
    first, second = np.triu_indices(len(variation), 1)
    variances = pd.Series(variation.to_numpy()[first, second]).nsmallest(_LISTED)
    names = variation.index[first[variances.index]], variation.index[second[variances.index]]
    return pd.DataFrame({"part": names[0], "with": names[1], "variance": variances.to_numpy()})


def _farthest(found: pd.DataFrame, geometry: Geometry) -> pd.DataFrame:
    """Each outlier, with the parts that are most raised and most lowered, in standard deviations of their clr."""
    at = np.argsort(-found["distance"].to_numpy())[: found["outlier"].sum()]
    loadings = geometry.loadings
    deviations = geometry.scores.to_numpy()[at] @ (loadings.T / np.sqrt(loadings**2 @ geometry.explained)).to_numpy()
    ends = {"highest": loadings.index[deviations.argmax(axis=1)], "lowest": loadings.index[deviations.argmin(axis=1)]}
    return pd.DataFrame({"row": list(map(str, found.index[at])), "distance": found["distance"].to_numpy()[at], **ends})
