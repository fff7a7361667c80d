"""`explore`, and the `Exploration` that it returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxcoda.design.frames import as_frame
from jaxcoda.errors import check_level, kept_notices
from jaxcoda.presentation.exploration import ExplorationSummary, summarize
from jaxcoda.transforms.geometry import Compositions, Geometry, describe, read_rows
from jaxcoda.transforms.outliers import robust_distances
from jaxcoda.transforms.replacement import Rule

if TYPE_CHECKING:
    from jaxcoda.presentation.plots.exploration import ExplorationPlots


@dataclass(frozen=True, eq=False, repr=False)
class Exploration(Geometry):
    """A first look at a table of compositions. It prints as its summary.

    Attributes:
        center: The closed geometric mean, by part.
        variation: The variance of the log-ratio of each pair of parts. Parts that move together sit together, in the
            order of Ward's clustering.
        total_variance: The sum of the variances of the centered log-ratios (clr).
        explained: Each principal component's share of the total variance.
        loadings: Parts by components, with orthonormal columns. A component's largest loading is positive.
        scores: Rows by components. `scores @ loadings.T` is each row's clr less the center's.
    """

    _rows: Compositions
    _notes: list[str]

    @property
    def dropped(self) -> pd.Index:
        """The labels of the rows left out for a blank or a weight of 0."""
        return self._rows.dropped

    @property
    def zeros(self) -> pd.Series:
        """How many zeros each part had."""
        return pd.Series(self._rows.zero.sum(axis=1), self._rows.parts, name="zeros")

    @property
    def zero_patterns(self) -> pd.DataFrame:
        """Each set of `parts` that are 0 together, with its number of `rows`; the commonest first."""
        return self._rows.zero_patterns.copy()

    def outliers(self, level: float = 0.975) -> pd.DataFrame:
        """By row: its robust Mahalanobis `distance` in log-ratio coordinates, and whether it is an `outlier`.

        About 1 - `level` of logistic normal rows are flagged. The center and covariance are the reweighted minimum
        covariance determinant's, and each row counts once in them, whatever its weight. This needs twice as many rows
        as parts, and at most 250 parts.
        """
        tail = 1 - check_level(level)
        return self._distances[["distance"]].assign(outlier=self._distances["p_value"].to_numpy() < tail)

    def summary(self) -> ExplorationSummary:
        """The parts, the pairs that move together, the components, the outliers and the zeros, in short tables."""
        return summarize(self._rows, self, self.outliers, self._notes)

    @property
    def plot(self) -> "ExplorationPlots":
        """Pictures: `biplot`, `variation`, `ternary` and `zeros`."""
        from jaxcoda.presentation.plots.exploration import ExplorationPlots

        return ExplorationPlots(self._rows, self)

    @cached_property
    def _distances(self) -> pd.DataFrame:
        return robust_distances(self.scores, self.loadings)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def explore(
    data: Any, parts: Iterable[str] | str, zeros: Rule | None = None, weights: str | None = None
) -> Exploration:
    """Describe a composition before any regression: its center, variation, principal components, outliers and zeros.

    The parts are checked as a fit's are, and a row with a blank part is dropped with a warning.

    Args:
        data: A pandas, Polars or Arrow table. Its other columns can color the plots.
        parts: The columns of up to 5,000 parts: a list, or a pattern such as `"age_*"`.
        zeros: A `ZeroReplacement` or a `BelowLimit` for zeros, which is needed if there are any.
        weights: A column of row weights w, on any scale. With w summing to 1, variances have the divisor 1 - sum(w^2),
            which for equal weights is the usual n - 1.

    >>> round(explore({"a": [1, 2, 4], "b": [4, 4, 4]}, ["a", "b"]).variation.loc["a", "b"].item(), 3)
    0.48
    """
    with kept_notices() as notes:
        rows = read_rows(as_frame(data), parts, zeros, weights)
    return Exploration(**vars(describe(rows)), _rows=rows, _notes=notes)
