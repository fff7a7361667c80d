"""The default error of one quantity, from a few sums over the independent units: rows, or clusters.

Every route to the default covariance computes these sums, and ends here. The manual's page of formulas derives them.
"""

from typing import NamedTuple

import numpy as np

from jaxcoda.estimation.covariance import Errors

Sum = np.ndarray | float

TINY = 1e-150


class Moments(NamedTuple):
    """Sums over units. Where no unit has a notable leverage, the last four are left at 0.

    Attributes:
        own: The squares of the units' influences on the quantity, corrected for their leverage.
        fourth: The fourth powers of those.
        borrowed: The variance, under the pooled model, of what the fit takes up of each unit's own noise.
        pooled: The whole variance under the pooled model.
        tails: The same, with each part divided by the root of its pooled variance's degrees of freedom.
        concentration: The squares of the units' expected shares of the variance: 1 / df in Bell and McCaffrey (2002).
    """

    own: np.ndarray
    fourth: np.ndarray
    borrowed: Sum = 0.0
    pooled: Sum = 0.0
    tails: Sum = 0.0
    concentration: Sum = 0.0

    def errors(self, units: Sum, df: Sum, heaviest: Sum) -> Errors:
        """The errors, for so many `units` and at most `df` degrees of freedom.

        `heaviest` is the largest excess kurtosis of any equation. More than that in `tails` means a part in few units.
        """
        sandwich = self.own + self.borrowed
        inverse_pooled_df = np.minimum(self.tails / np.maximum(self.pooled, TINY), 1) ** 2
        excess_kurtosis = np.clip(2 * units * (inverse_pooled_df - 1 / np.maximum(units - 1, 1)), 0, heaviest)

        # A variance estimated from m units has the relative variance (2 + excess kurtosis) / m. Student's t allows for
        # the 2. For the rest, the units at hand have probably missed the tail, so the pooled variance sets a floor.
        variance = np.maximum(sandwich, np.minimum(excess_kurtosis * self.concentration, 1) * self.pooled)

        # Satterthwaite's degrees of freedom: as the design leads one to expect, and as the influences turned out.
        total = np.maximum(sandwich, TINY)
        of_borrowed = (self.borrowed / total) ** 2 / df
        expected = np.maximum(self.concentration + of_borrowed, 1 / df)
        observed = (self.fourth - self.own**2 / units) / (2 * total**2) + of_borrowed
        # A lone unit's noise is not averaged, so the estimate has its tails. Student's t has the kurtosis 6 / (df - 4).
        lone = excess_kurtosis * (self.borrowed / total) ** 2
        inverse_df = np.maximum(np.maximum(expected, observed), np.maximum(inverse_pooled_df, lone / (6 + 4 * lone)))
        return Errors(
            std_error=np.sqrt(variance),
            df=1 / np.minimum(inverse_df, 1),
            design_df=1 / np.minimum(expected, 1),
            pooled=(variance - self.own) / np.maximum(variance, TINY),
        )
