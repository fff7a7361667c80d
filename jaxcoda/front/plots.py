"""`Plots`: what `fit.plot` returns. Each method hands over to the module that draws that kind of picture.

Importing this module imports matplotlib, so `Fit.plot` does so on first use.
"""

from dataclasses import dataclass
from typing import Any

from jaxcoda.effects.derivatives import is_aggregate
from jaxcoda.effects.rows import Request, request
from jaxcoda.effects.variables import Variable
from jaxcoda.plots import coefficients, diagnostics, images, intervals, scenarios, ternary
from jaxcoda.plots.style import Figure


@dataclass(frozen=True, eq=False)
class Plots:
    """Pictures of a fit. Each takes the arguments of the matching table, and returns a matplotlib `Figure`."""

    fit: Any

    def coefficients(
        self,
        space: str | None = None,
        reference: str | None = None,
        basis: Any = None,
        level: float = 0.95,
        *,
        variable: str | None = None,
        image: bool | None = None,
    ) -> Figure:
        """The coefficients of `tidy`, without the intercept, or only those of one `variable`.

        `image` draws colored cells in place of intervals. It is the default beyond 24 terms or 60 parts.
        """
        table = self.fit.tidy(space, reference, basis, level)
        return coefficients.coefficients(self.fit.estimate, table, variable, image, space, level)

    def elasticities(
        self,
        variable: str,
        kind: str | None = None,
        at: Any = None,
        average: bool | str = True,
        direction: Any = None,
        *,
        normalize: bool = False,
        available: Any = None,
        level: float = 0.95,
    ) -> Figure:
        """Average effects (or "aggregate" ones) with intervals, over the spread of the rows' own."""
        return intervals.elasticities(
            *self._ask(variable, at, available, level), kind, direction, normalize, is_aggregate(average)
        )

    def bounds(
        self, variable: str, kind: str | None = None, at: Any = None, *, available: Any = None, level: float = 0.95
    ) -> Figure:
        """clr values with intervals, and the spread and bounds of the shift that turns them into elasticities."""
        return intervals.bounds(*self._ask(variable, at, available, level), kind)

    def differences(
        self,
        variable: str,
        reference: str | None,
        kind: str | None = None,
        at: Any = None,
        *,
        direction: Any = None,
        normalize: bool = False,
        available: Any = None,
        level: float = 0.95,
    ) -> Figure:
        """`elasticity_differences`, with intervals."""
        return intervals.differences(*self._ask(variable, at, available, level), reference, kind, direction, normalize)

    def share_ratios(self, variable: str, direction: Any = None, at: Any = None, *, available: Any = None) -> Figure:
        """`share_ratio_elasticities` as a heat map, in blocks by denominator. A ratio that is left out is gray."""
        return images.share_ratios(*self._ask(variable, at, available, None), direction)

    def contrasts(
        self, variable: str, at: Any = None, *, levels: Any = None, available: Any = None, level: float = 0.95
    ) -> Figure:
        """`contrasts`, with intervals."""
        return intervals.contrasts(*self._ask(variable, at, available, level), levels)

    def scenario(
        self,
        variable: str,
        at: Any,
        h: Any = None,
        direction: Any = None,
        *,
        relative: bool = False,
        normalize: bool = False,
        available: Any = None,
        level: float = 0.95,
        stacked: bool = False,
    ) -> Figure:
        """The response along a path with its bands, or as `stacked` areas. The data's range is marked.

        A scalar variable has the axis's value in every row of `at`, as in `scenario(..., common=True)`.
        """
        path = scenarios.course(*self._ask(variable, at, available, level), h, direction, relative, normalize)
        return scenarios.scenario(path, stacked)

    def reallocate(
        self,
        variable: str,
        amount: Any,
        source: str | None = None,
        target: str | None = None,
        at: Any = None,
        *,
        available: Any = None,
        level: float = 0.95,
    ) -> Figure:
        """The change in the response against the amount moved, with its bands."""
        return scenarios.reallocation(*self._ask(variable, at, available, level), amount, source, target)

    def ternary(
        self,
        variable: str,
        at: Any,
        h: Any = None,
        direction: Any = None,
        *,
        relative: bool = False,
        normalize: bool = False,
        available: Any = None,
        parts: Any = None,
    ) -> Figure:
        """A scenario on two ternary diagrams, the variable's and the response's, linked by the color of h.

        `parts` lists three parts of either or both. By default a diagram shows the three whose shares change most.
        """
        path = scenarios.course(*self._ask(variable, at, available, None), h, direction, relative, normalize)
        return ternary.ternary(path, parts)

    def simplex_path(
        self,
        variable: str,
        at: Any,
        h: Any = None,
        direction: Any = None,
        *,
        normalize: bool = False,
        parts: Any = None,
    ) -> Figure:
        """The path of a covariate composition alone: as stacked areas, as lines and on a ternary diagram."""
        available = True if self.fit.estimate.spec.restricted else None
        path = scenarios.course(*self._ask(variable, at, available, None), h, direction, False, normalize)
        return ternary.simplex_path(path, parts)

    def diagnostics(self, kind: str = "response", *, parts: Any = None) -> Figure:
        """Observed against fitted values for each part, or for those in `parts`, over the `residuals` of that kind."""
        return diagnostics.diagnostics(self.fit.estimate, self.fit.fittedvalues, self.fit.residuals(kind), kind, parts)

    def _ask(self, variable: str, at: Any, available: Any, level: float | None) -> tuple[Request, Variable]:
        rows = request(self.fit.estimate, at, available, True, level)
        return rows, rows.variable(variable)
