"""`PenaltyPath`: penalized fits along a range of strengths, and their cross-validation."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.api.fit import Fit
from jaxcoda.design.specification import Specification
from jaxcoda.errors import DataError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.penalties import named_penalty

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class PenaltyPath:
    """The result of `fit_path`. It is immutable and picklable.

    Attributes:
        l1_ratio: The one that was given; or of a list, the one that was chosen.
        grouped: Whether each covariate is kept or dropped for all parts at once.
        reference: The part held at zero, or `None`.
        failed: How many folds could not be fitted, and are left out at every strength.
    """

    l1_ratio: float
    grouped: bool
    reference: Hashable
    failed: int
    _spec: Specification
    _table: pd.DataFrame
    _coef: Float[np.ndarray, "S k D"]
    _scale: Float[np.ndarray, "k D"]
    _points: np.ndarray
    _solve: Callable[..., Estimate]
    _ranking: Callable[[], list[float]] | None = None
    _rivals: tuple["PenaltyPath", ...] = ()

    def __repr__(self) -> str:
        chosen = f", best {self.best:.4g}, one_se {self.one_se:.4g}" if self.validated else ""
        return (
            f"<PenaltyPath {self._spec.formula!r} by {self._spec.family.name}, l1_ratio {self.l1_ratio:g}, "
            f"{len(self._table)} strengths{chosen}>"
        )

    @property
    def strengths(self) -> np.ndarray:
        """The strengths, in descending order."""
        return self._table["strength"].to_numpy(copy=True)

    @property
    def validated(self) -> bool:
        """Whether the path was cross-validated."""
        return "mean" in self._table

    @property
    def cv(self) -> pd.DataFrame:
        """`strength, mean, std_error, nonzero`: the held-out score, and how many terms the whole table's fit keeps.

        A logistic path also has `auc`, and Cox's `concordance`, over the pairs of rows that are held out together.
        """
        return self._scores.assign(**self._ranked)

    @functools.cached_property
    def _ranked(self) -> dict[str, list[float]]:
        outcome = self._spec.family.outcome
        return {outcome.ranking.lower(): self._ranking()} if outcome and self._ranking else {}

    @property
    def _scores(self) -> pd.DataFrame:
        if not self.validated:
            raise DataError("This path was not cross-validated. Name a strength, or call fit_path with `folds`.")
        return self._table.copy()

    @property
    def best(self) -> float:
        """The strength with the lowest held-out score."""
        return float(self.strengths[self._scores["mean"].argmin()])

    @property
    def one_se(self) -> float:
        """The largest strength whose score is within one standard error of the lowest."""
        cv = self._scores
        lowest = cv.iloc[cv["mean"].argmin()]
        return float(cv["strength"][cv["mean"] <= lowest["mean"] + lowest["std_error"]].max())

    @property
    def paths(self) -> dict[float, "PenaltyPath"]:
        """The path of each `l1_ratio` that was tried."""
        return {path.l1_ratio: path for path in self._rivals or (self,)}

    @property
    def search(self) -> pd.DataFrame:
        """By `l1_ratio`: the row of its `cv` at its `one_se`. The lowest `mean` was chosen."""
        rows = [path._scores[path.strengths == path.one_se] for path in self.paths.values()]
        return pd.concat(rows).set_axis(pd.Index(list(self.paths), name="l1_ratio"))

    @property
    def coefficients(self) -> pd.DataFrame:
        """`penalized_params` at every strength, to the path's tolerance: indexed by (strength, term), by part."""
        index = pd.MultiIndex.from_product([self.strengths, self._spec.design.all_columns], names=["strength", "term"])
        parts = pd.Index(self._spec.response.parts, name="part")
        table = pd.DataFrame(self._coef.reshape(len(index), -1), index, parts, copy=True)
        return table.drop("Intercept", level="term") if self._spec.response.censored else table

    @property
    def norms(self) -> pd.DataFrame:
        """Strengths x penalized terms: the Euclidean norm across parts of the standardized coefficients."""
        norms = np.linalg.norm(self._coef * self._scale, axis=2)
        terms = pd.Index(self._spec.design.all_columns, name="term")
        return pd.DataFrame(norms, pd.Index(self.strengths, name="strength"), terms).loc[:, self._scale.any(axis=1)]

    def fit(self, strength: float | None = None) -> Fit:
        """The fit of the whole table at any strength, on the path or off it. The default is `one_se`."""
        strength = self.one_se if strength is None else strength
        penalty = named_penalty(strength, self.l1_ratio, self.grouped, self.reference)
        above = np.flatnonzero(self.strengths >= float(penalty.strength))
        return Fit.of(lambda: self._solve(penalty, near=self._points[above[-1]] if len(above) else None))

    def plot(self) -> "Figure":
        """The trace of `norms`; the cross-validation curve with both chosen strengths; and any search of `l1_ratio`."""
        from jaxcoda.presentation.plots.path import PathTables, plot_path

        score = "Held-out KL divergence" if self._spec.response.compositional else "Held-out squared error"
        score = "Held-out deviance" if self._spec.family.outcome else score
        cv, chosen = (self.cv, (self.best, self.one_se)) if self.validated else (None, ())
        search = self.search if len(self.paths) > 1 else None
        name = self._spec.family.name
        return plot_path(PathTables(self.norms, name, self.l1_ratio, self.grouped, score, cv, chosen, search))
