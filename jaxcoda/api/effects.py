"""The interpretation methods of a `Fit`. Each hands over to the module that owns the job."""

from typing import Any

import pandas as pd

from jaxcoda.effects import (
    changes,
    comparisons,
    contrasts,
    demand,
    derivatives,
    ratios,
    reallocation,
    survival,
    unlabeled,
)
from jaxcoda.effects.rows import request
from jaxcoda.effects.variables import all_variables
from jaxcoda.errors import DataError


class Interpretation:
    """The part of `Fit` that says what it means.

    The tables share their arguments, which `elasticities` describes. All but `variation_table` have `estimate,
    std_error, conf_low, conf_high`; the last three are NaN for a fit that has no standard errors.
    """

    @property
    def variables(self: Any) -> dict[str, str]:
        """The names that the tables take, each with its kind.

        A "composition" and a "continuous" variable have `elasticities`. A "discrete" one (a factor, a 0/1 column, or
        a number inside a term such as `I(x > 3)`) has `contrasts`. Those with a value for each part are "by part"
        and "by part, discrete".
        """
        if self.estimate.lines:
            return unlabeled.variables(self.estimate)
        return {variable.name: variable.kind for variable in all_variables(self.estimate)}

    def elasticities(
        self: Any,
        variable: str,
        kind: str | None = None,
        at: Any = None,
        average: bool | str = True,
        direction: Any = None,
        *,
        by: Any = None,
        difference: bool = False,
        own: bool = False,
        normalize: bool = False,
        available: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The derivative of the response through every term that a variable enters, by `part` and `term`.

        Args:
            variable: A column, a name from `parts`, or "log_total(name)". A composition moves with its total fixed.
            kind: "eyex" is d log y / d log x, the default for shares and hazards. "dyex" is d y / d log x, the
                default for other scalars. "eydx" and "dydx" are per unit of x, which a composition does not have.
            at: The rows at which to evaluate; by default those fitted. "center" is one typical row.
            average: True for the weighted mean of the rows' effects, or "aggregate" for the effect on their mean
                response (the market share), in which rows count by the fit's weights or, without any, by their
                totals. The column `average` says which. False gives each row its lines, labeled in `row`.
            direction: How a composition moves: toward a part, as a pair (the first at the expense of the second), or
                along a positive vector. By default, toward each part in turn. For a by-part variable it names the
                part whose value moves, by default each in turn: `term` moves, and `part` responds.
            by: A column or several, for an average in each of their groups.
            difference: Give each later group less the first.
            own: For a by-part variable or unlabeled parts, only each part's response to its own value.
            normalize: Scale the direction to an Aitchison norm of 1.
            available: The parts on offer in `at`, as in `predict`. A part's effect covers the rows that offer it,
                and also the part whose value moves.
            level: The confidence level.
        """
        if self.estimate.lines:
            _refuse(by=by, difference=difference, normalize=normalize, available=available)
            return unlabeled.elasticities(self.estimate, variable, kind, at, average, direction, own, level)
        aggregate = derivatives.is_aggregate(average)
        rows = request(self.estimate, at, available, aggregate or average, level, by, difference, aggregate)
        if own and not rows.variable(variable).by_part:
            raise DataError(f"own=True needs a variable in `by_part`, and {variable!r} has one value for each row.")
        return derivatives.elasticities(rows, rows.variable(variable), kind, direction, normalize, aggregate, own)

    def elasticity_differences(
        self: Any,
        variable: str,
        reference: str | None,
        kind: str | None = None,
        at: Any = None,
        average: bool = True,
        direction: Any = None,
        *,
        normalize: bool = False,
        available: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Each other part's elasticity less that of `reference`, by `part` and `term`: the elasticity of their ratio.

        `reference` is a part of the response; for a scalar response, a part of `variable`. `None` takes the mean
        over the parts, which for a plain term gives its clr coefficients.
        """
        rows = request(self.estimate, at, available, average, level)
        return derivatives.differences(rows, rows.variable(variable), reference, kind, direction, normalize)

    def share_ratio_elasticities(
        self: Any,
        variable: str,
        direction: Any = None,
        at: Any = None,
        average: bool = True,
        *,
        available: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """d log(`y_num` / `y_den`) / d log(`x_num` / `x_den`) as a composition moves; d y for a scalar response.

        With no `direction`, `x_num` grows at the expense of `x_den`. With one, ratios that it leaves unchanged are
        left out.
        """
        rows = request(self.estimate, at, available, average, level)
        return ratios.share_ratios(rows, rows.variable(variable), direction)

    def variation_table(
        self: Any,
        variable: str,
        at: Any,
        h: float = 0.1,
        direction: Any = None,
        total: float | None = None,
        *,
        relative: bool = False,
        normalize: bool = False,
        available: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """What one step `h` does, by part: `initial, new, elasticity, percent, points, units, new_linear`.

        `new` is exact, and `new_linear` is the first-order value. `elasticity` is d log y / dh (d y / dh for a scalar
        response). `units` is the change times `total`; for shares it is NaN without one. A scalar variable moves by
        `+h`, or by a factor exp(h) if `relative`. With several rows in `at`, the table is that of their "aggregate",
        as its column `average` says. A by-part variable moves for the one part that `direction` names.

        Then come the intervals, `percent_low` to `units_high`, and for each column of the variable `alpha[column]`:
        the percent by which the step changes that column itself.
        """
        rows = request(self.estimate, at, available, True, level, aggregate=True)
        return changes.variation_table(rows, rows.variable(variable), h, direction, total, relative, normalize)

    def scenario(
        self: Any,
        variable: str,
        at: Any,
        h: Any = None,
        direction: Any = None,
        *,
        relative: bool = False,
        normalize: bool = False,
        average: bool = True,
        common: bool = False,
        ratio: bool | None = None,
        available: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The response along a path from `at`, by `h`, the moved variable's columns and `part`.

        A composition x moves to x times direction ** h, closed to its old total. A scalar variable moves by `+h`, or
        by a factor exp(h) if `relative`. By default the steps span the range of the data fitted. Every row takes
        the same step from its own value or, if `common`, from the rows' mean, so that all have one value. A by-part
        variable moves for the one part that `direction` names. With `ratio`, each step is compared with h = 0.
        """
        rows = request(self.estimate, at, available, average, level).as_ratio(ratio)
        return changes.scenario(rows, rows.variable(variable), h, direction, relative, normalize, common)

    def reallocate(
        self: Any,
        variable: str,
        amount: Any,
        source: str | None = None,
        target: str | None = None,
        at: Any = None,
        average: bool = True,
        *,
        ratio: bool | None = None,
        available: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The change in the response, by `part`, when `amount` (in the data's units) moves between two parts.

        Without `source` or `target`, that side is all the other parts, in proportion to their sizes. A list of amounts
        adds the column `amount`.

        `ratio=True` gives an outcome's odds, rate or hazard ratio in place of the change: over several rows their
        geometric mean, and without any offset. It is the default for Cox, here and in `contrasts`, `compare` and
        `scenario`.
        """
        rows = request(self.estimate, at, available, average, level).as_ratio(ratio)
        return reallocation.reallocate(rows, rows.variable(variable), amount, source, target)

    def contrasts(
        self: Any,
        variable: str,
        at: Any = None,
        average: bool = True,
        *,
        levels: Any = None,
        direction: str | None = None,
        ratio: bool | None = None,
        by: Any = None,
        difference: bool = False,
        available: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The change in the response, by `part` and `level`, from a factor's base level to each other level.

        `levels` lists the values to compare, the base first. For a numeric column they default to its distinct
        values or, if there are more than 12, to its minimum, quartiles and maximum. A by-part variable changes for
        the part that `direction` names, or for each in turn, which the column `term` shows.
        """
        rows = request(self.estimate, at, available, average, level, by, difference).as_ratio(ratio)
        return contrasts.contrasts(rows, rows.variable(variable), levels, direction)

    def compare(
        self: Any,
        before: Any,
        after: Any,
        *,
        average: bool | str = True,
        ratio: bool | None = None,
        by: Any = None,
        difference: bool = False,
        available: Any = None,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The change in the average response from one table of rows to another, by `part`.

        The two averages are in `before` and `after`, and `p_value` tests that they are equal. A part that is not on
        offer counts as 0. `available` applies to both tables, or is a tuple with one for each.

        With `average="aggregate"` they are market shares, as in `elasticities`. Both tables are weighted or neither
        is. Beside an outside good, a row that has lost all its lines is all outside.
        """
        if self.estimate.lines:
            _refuse(by=by, difference=difference, available=available, ratio=ratio)
            return unlabeled.compare(self.estimate, before, after, average, level)
        return comparisons.compare(self.estimate, before, after, average, by, difference, available, level, ratio)

    def survival(self: Any, at: Any, times: Any = None, *, level: float = 0.95) -> pd.DataFrame:
        """For a Cox fit, the chance of no event up to each of `times`, by `row` of `at` and `time`.

        By default the times are up to 100 of the events'. Those past the end of a stratum's follow-up are left out.
        `at="center"` gives a curve for each stratum.
        """
        return survival.survival(self.estimate, at, times, level)

    def diversion(
        self: Any, variable: str, at: Any = None, average: bool = True, *, available: Any = None, level: float = 0.95
    ) -> pd.DataFrame:
        """The fraction of what `term` loses, as its value of a by-part variable moves, that goes to each other `part`.

        The average covers the rows that offer both.
        """
        return demand.diversion(self.estimate, variable, at, average, available, level)

    def markups(
        self: Any, price: str, firm: Any, at: Any = None, *, available: Any = None, level: float = 0.95
    ) -> pd.DataFrame:
        """The Lerner index (price - cost) / price and the marginal `cost`, by `row` and `part`, under Bertrand pricing.

        `firm` is the column of a long table that names each line's owner, or a mapping from part to owner.
        """
        return demand.markups(self.estimate, price, firm, at, available, level)

    def surplus(
        self: Any, price: str, at: Any = None, average: bool = False, *, available: Any = None, level: float = 0.95
    ) -> pd.DataFrame:
        """Each `row`'s consumer surplus over the outside good alone, for a unit of the market, in the price's units."""
        return demand.surplus(self.estimate, price, at, average, available, level)

    def willingness_to_pay(self: Any, price: str, *, level: float = 0.95) -> pd.DataFrame:
        """Minus each other shared coefficient over that of the `price`, by `term`."""
        return demand.willingness_to_pay(self.estimate, price, level)


def _refuse(**options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise DataError(f"A fit with unlabeled parts takes no `{name}`. Choose the rows and lines in the table.")
