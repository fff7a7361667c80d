"""`Plots`: what `fit.plot` returns. Each method hands over to the module that draws that kind of picture.

Importing this module imports matplotlib, so `Fit.plot` does so on first use.
"""

from dataclasses import dataclass
from typing import Any

from jaxcoda.effects.derivatives import is_aggregate
from jaxcoda.effects.rows import Request, request
from jaxcoda.effects.variables import Variable, check_number
from jaxcoda.errors import DataError, check_count
from jaxcoda.presentation.plots import (
    coefficients,
    demand,
    diagnostics,
    images,
    intervals,
    outcomes,
    scenarios,
    ternary,
)
from jaxcoda.presentation.plots.style import Figure
from jaxcoda.presentation.selection import largest_parts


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
        """The coefficients of `tidy`, without the intercept and factors of over 25 levels, or those of one `variable`.

        A factor with numeric levels is drawn along their axis if it is alone. One whose levels count from an event,
        such as `C(event_time, Treatment(-1))`, is drawn alone by default.

        `image` draws colored cells in place of intervals. It is the default beyond 24 terms or 60 parts.
        """
        table, hidden = coefficients.choose(self.fit.estimate, self.fit.tidy(space, reference, basis, level), variable)
        return coefficients.coefficients(self.fit.estimate, table, image, space, level, hidden)

    def changed_parts(
        self,
        term: str,
        reference: Any = "median",
        adjust: Any = "BH",
        level: float = 0.95,
        *,
        top: int = 25,
        alpha: float = 0.05,
    ) -> Figure:
        """`changed_parts`: intervals for the `top` parts by p-value, beside a volcano plot of all if there are more.

        Parts with a q-value below `alpha` are colored. An infinite change is a triangle at the edge.
        """
        if not 0 < check_number("alpha", alpha) < 1:
            raise DataError(f"`alpha` is a false-discovery rate between 0 and 1, such as 0.05, not {alpha!r}.")
        table = self.fit.changed_parts(term, reference, adjust, level)
        return coefficients.changed_parts(table, term, reference, level, check_count("top", top), alpha)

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
        """Average effects (or "aggregate" ones) with intervals, over the spread of the rows' own.

        A by-part variable has a heat map of its own and cross effects, unless `direction` names one part. Of
        many unlabeled parts, each line's own effect is drawn against its value.
        """
        if self.fit.estimate.lines:
            return demand.elasticities(self.fit.estimate, variable, kind, at, direction, level)
        rows = request(self.fit.estimate, at, available, True, level, aggregate=is_aggregate(average))
        return intervals.elasticities(rows, rows.variable(variable), kind, direction, normalize, is_aggregate(average))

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
        self,
        variable: str,
        at: Any = None,
        *,
        levels: Any = None,
        direction: str | None = None,
        ratio: bool | None = None,
        available: Any = None,
        level: float = 0.95,
    ) -> Figure:
        """`contrasts`, with intervals. Four or more numeric levels lie along an axis."""
        return intervals.contrasts(*self._ask(variable, at, available, level, ratio), levels, direction)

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
        ratio: bool | None = None,
    ) -> Figure:
        """The response along a path with its bands, or as `stacked` areas. The data's range is marked.

        A scalar variable has the axis's value in every row of `at`, as in `scenario(..., common=True)`; so has a
        by-part variable, for the part that `direction` names. Of over 24 parts, that one and the 8 largest have lines.
        """
        rows, moved = self._ask(variable, at, available, level, ratio)
        if not stacked:
            mover = [direction] if moved.by_part and isinstance(direction, str) else []
            rows = intervals.of_parts(rows, [*largest_parts(rows.estimate, intervals.MOST_PANELS), *mover])
        return scenarios.scenario(scenarios.course(rows, moved, h, direction, relative, normalize), stacked)

    def reallocate(
        self,
        variable: str,
        amount: Any,
        source: str | None = None,
        target: str | None = None,
        at: Any = None,
        *,
        ratio: bool | None = None,
        available: Any = None,
        level: float = 0.95,
    ) -> Figure:
        """The change in the response, or its `ratio`, against the amount moved, with its bands.

        For an outcome, or a scalar response without `source` and `target`, there is a panel for each pair of parts,
        and one `amount` is the most that moves either way. A curve stops short of emptying a part in any row of `at`.
        """
        rows, moved = self._ask(variable, at, available, level, ratio)
        every = source is None and target is None and not rows.response.compositional
        draw = outcomes.pairs if every or rows.estimate.spec.family.outcome else scenarios.reallocation
        return draw(rows, moved, amount, source, target)

    def survival(self, at: Any, times: Any = None, *, level: float = 0.95) -> Figure:
        """A Cox fit's `survival` curves, with their bands."""
        return outcomes.survival(self.fit.survival(at, times, level=level), self.fit.estimate.spec.response.name, level)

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
        """Observed against fitted values over the `residuals` of that kind, for `parts`.

        By default those are all the parts or, of over 24, the 8 largest. An outcome has observed against expected
        events, by tenth of the linear predictor.
        """
        if self.fit.estimate.spec.family.outcome is not None:
            return outcomes.calibration(self.fit.estimate)
        if self.fit.estimate.lines:
            return demand.diagnostics(self.fit.estimate, kind)
        return diagnostics.diagnostics(self.fit.estimate, self.fit.fittedvalues, self.fit.residuals(kind), kind, parts)

    def diversion(self, variable: str, at: Any = None, *, available: Any = None, level: float = 0.95) -> Figure:
        """`diversion` as a heat map."""
        table = self.fit.diversion(variable, at, available=available, level=level)
        return demand.matrix(table, variable, "Diversion", "fraction of the loss", level)

    def markups(self, price: str, firm: Any, at: Any = None, *, available: Any = None, level: float = 0.95) -> Figure:
        """Each line's Lerner index against its price, with intervals."""
        return demand.markups(self.fit.markups(price, firm, at, available=available, level=level), price, level)

    def _ask(
        self, variable: str, at: Any, available: Any, level: float | None, ratio: bool | None = False
    ) -> tuple[Request, Variable]:
        rows = request(self.fit.estimate, at, available, True, level).as_ratio(ratio)
        return rows, rows.variable(variable)
