"""The ingredients of the default covariance, for one way of dividing the rows into units.

Along a direction in which a unit has the leverage h, its residual shows 1 - h of its variance. Its own estimate, so
corrected, gets the weight 1 - h^2, which multiplies its squared score by 1 + h. The weight h^2 goes to a pooled model.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Float

from jaxcoda.estimation.covariance import Errors
from jaxcoda.inference.concentration import Concentration
from jaxcoda.inference.leverage import Cells, Codes, Hat
from jaxcoda.inference.linearization import Linearization, Scores
from jaxcoda.inference.moments import Moments
from jaxcoda.inference.pooled import Pooled
from jaxcoda.runtime.rows import Rows

NEGLIGIBLE = 0.005
"""If no unit's leverage is this large, the scores stay as they are. No error is then 0.25% too small for it."""


class Robust:
    """The leverage and the pooled noise of the mean's equations, and of those of the loss's own parameter.

    Args:
        linear: The fit.
        units: Each row's cluster, or `None` if the rows are the units.
        by_part: The by-part columns less what the other terms explain, if there are any.
        design: The rows whose columns give the leverage; by default the fit's own.
        factors: The rows' levels in the model's factors, among which may be the clusters' periods.
    """

    def __init__(
        self,
        linear: Linearization,
        units: Codes | None,
        by_part: Cells | None = None,
        design: Rows | None = None,
        factors: Sequence[Codes] = (),
    ) -> None:
        model, rows, scores = linear.model, linear.fit.rows, linear.scores
        self.units, self.scores, design = units, scores, rows if design is None else design
        alike = linear.loss.quadratic and rows.available is None and by_part is None
        weights = rows.weights[None] if alike else linear.loss.information(linear.fit) * rows.cell_weights
        x = design.x if design.between is None else np.concatenate([design.x, design.between])
        if units is not None and not linear.loss.separable and rows.levels is None:  # a baseline hazard is a constant
            x = np.concatenate([x, np.ones((1, x.shape[1]))])
        shared = 0 if by_part is None else len(model.by_part.shared)
        hat = Hat(weights, units, x, by_part, shared, rows.levels, orthonormal=alike and design.between is None)
        self.mean = Pooled(hat, scores.cells, rows.weights, linear, factors)
        self.own: Pooled | None = None
        if model.dispersion is not None:
            self.own = Pooled(Hat(rows.weights[None], units, model.dispersion.design(design)), scores.own, rows.weights)

    def judge(self, df: float | np.ndarray) -> Callable[[Moments], Errors]:
        """From the moments of any quantities to their errors, with at most `df` degrees of freedom."""
        # A unit that is fitted exactly, such as a level of one row, says nothing.
        hat, notable = self.mean.hat, self.notable.any()
        shown = hat.sums(self.mean.left.max(axis=0)) > 1e-9 if hat.factors or notable else hat.traces > 0
        units, heaviest = np.maximum(shown.sum(axis=-1, keepdims=True), 1), np.zeros(1)
        if notable:
            heaviest = self.mean.heaviest if self.own is None else np.maximum(self.mean.heaviest, self.own.heaviest)
        return functools.partial(Moments.errors, units=units, df=df, heaviest=heaviest)

    @property
    def notable(self) -> Bool[np.ndarray, "... 1"]:
        """See `Pooled.notable`."""
        return self.mean.notable | (self.own is not None and self.own.notable)

    @functools.cached_property
    def portions(self) -> Float[np.ndarray, "D n"]:
        """Scores in log shares sum to 0 over the parts, so what one gains is taken from all, in these portions.

        It comes mostly from the parts that the rows determine well.
        """
        hat, parts = self.mean.hat, len(self.scores.cells)
        if len(hat.weights) == 1:
            return np.broadcast_to((parts > 1) / parts, self.scores.cells.shape)
        steady = hat.weights / (hat.spread(hat.sums(hat.diagonal)) + 1e-9)
        return steady / (steady.sum(axis=0) + 1e-300)

    def balanced(self, scores: Cells) -> Cells:
        """The scores, less their rows' sums in those `portions`."""
        return scores - self.portions * scores.sum(axis=0)

    def as_balanced(self, sensitivities: Float[np.ndarray, "Q D n"]) -> Float[np.ndarray, "Q D n"]:
        """The transpose: the sensitivities to scores that are yet to be `balanced`."""
        return sensitivities - np.einsum("dn,qdn->qn", self.portions, sensitivities)[:, None]

    @functools.cached_property
    def concentration(self) -> Concentration:
        return Concentration(self.mean)

    def typical(self) -> Scores:
        """See `Pooled.typical`."""
        return Scores(self.balanced(self.mean.typical()), None if self.own is None else self.own.typical())

    def inflated(self, fully: bool = False) -> Scores:
        """The scores times 1 + h / 2, about the root of 1 + h; or `fully`, times about the inverse root of 1 - h."""

        def inflate(pooled: Pooled) -> Cells:
            if not (counts := pooled.hat.traces.max(axis=-1, keepdims=True) >= NEGLIGIBLE).any():
                return pooled.scores
            taken = pooled.hat(pooled.scores) * counts
            cells = pooled.scores + (taken + pooled.hat(taken) if fully else taken) / 2
            return self.balanced(cells) if pooled is self.mean and len(pooled.hat.weights) > 1 else cells

        return Scores(inflate(self.mean), None if self.own is None else inflate(self.own))
