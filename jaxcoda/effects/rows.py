"""The rows that a table covers, and the long layout that every table shares."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import numpy as np
import pandas as pd
from jaxtyping import Array, Int

from jaxcoda.design.frames import as_frame, as_names, missing_rows, select
from jaxcoda.design.points import Average, Points, as_wide, points
from jaxcoda.design.response import Response
from jaxcoda.effects.anchors import Anchored, anchors
from jaxcoda.effects.averages import Averages, Groups, wrapped
from jaxcoda.effects.center import center
from jaxcoda.effects.variables import Variable, find, fitted_rows, mean
from jaxcoda.errors import DataError, check_level, in_rows, listing, warn
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.delta import Sums
from jaxcoda.inference.intervals import Estimates
from jaxcoda.models import Identity

COLUMNS = ("estimate", "std_error", "conf_low", "conf_high")
"""The fields of `Estimates` in which a table ends."""


class Selected(eqx.Module):
    """A quantity of the parts at some `positions` only."""

    positions: Int[np.ndarray, " m"]
    quantity: Any

    def __call__(self, model: Any, row: Any) -> Array:
        return self.quantity(model, row)[..., self.positions]


@dataclass(frozen=True, eq=False)
class Request:
    """Where and how an estimate is evaluated.

    Attributes:
        estimate: The fit's record.
        rows: The rows.
        average: Whether they are averaged.
        level: The confidence level, or `None` for no errors.
        groups: The groups to average one by one, if any.
        selected: The positions of the response's parts that are wanted, or `None` for all.
        logarithmic: Whether log shares are wanted, which unlike shares need a short panel's corrected slopes.
        ratio: Whether the model gives an outcome's linear predictor, whose changes a table shows as ratios.
        chosen: Whether the user chose or grouped the rows.
    """

    estimate: Estimate
    rows: Points
    average: bool
    level: float | None
    groups: Groups | None = None
    selected: Int[np.ndarray, " m"] | None = None
    logarithmic: bool = False
    ratio: bool = False
    chosen: bool = False

    @property
    def source(self) -> Estimate:
        """The estimate whose parameters are read."""
        return self.estimate if self.logarithmic or self.estimate.anchored else self.estimate.for_shares

    @property
    def response(self) -> Response:
        return self.estimate.spec.response

    @property
    def parts(self) -> np.ndarray:
        """The names of the response's parts that are wanted."""
        return names(self.response.parts)[slice(None) if self.selected is None else self.selected]

    @property
    def measure(self) -> str:
        """What a change in a scalar response is called."""
        outcome = self.estimate.spec.family.outcome
        return f"{outcome.measure} ratio" if outcome and self.ratio else f"change in fitted {self.response.name}"

    def as_ratio(self, ratio: Any) -> "Request":
        """The request for odds, rate or hazard ratios, without any offset, if `ratio` is set. It is Cox's default."""
        estimate = self.estimate
        if not isinstance(ratio, bool | np.bool_ | None):
            raise DataError(f"`ratio` is True or False, not {ratio!r}.")
        if not (self.response.censored if ratio is None else ratio):
            return self
        if estimate.spec.family.outcome is None:
            raise DataError(
                "ratio=True gives odds, rate or hazard ratios, so it needs a 'logistic', 'poisson' or Cox fit."
            )
        return dataclasses.replace(
            self, estimate=estimate.replace(model=estimate.model.replace(link=Identity())), ratio=True, logarithmic=True
        )

    def variable(self, name: Any) -> Variable:
        variable = find(self.estimate, name, self.rows)
        if not self.chosen and (reason := variable.why_partial):
            raise DataError(f"{reason} Give `at` those rows, such as the treated ones; or group the rows with `by`.")
        if self.average and variable.why_partial:
            movable, counted = _nonzero(self.rows, variable, itself=False), self.rows.weights > 0
            if any(movable[own].any() and (counted & ~movable)[own].any() for own in self.sums.sets):
                warn(
                    f"{variable.why_partial} This average takes in rows where it can add nothing, such as the "
                    "controls. For the effect on the treated, give `at` only their rows."
                )
        return variable

    def where_acting(self, variable: Variable) -> "Request":
        """For a variable whose effect is partial, the average over the rows in which one of its terms is not 0."""
        if not variable.why_partial:
            return self
        rows = self.rows
        weights = rows.weights * _nonzero(rows, variable, itself=True)
        return dataclasses.replace(self, rows=dataclasses.replace(rows, weights=weights / weights.sum()))

    def require_testable(self, variable: Variable) -> None:
        """Refuse the effect of a variable that enters a withheld term, or whose slopes some part wholly lacks."""
        design, moved, limits = self.estimate.spec.design, set(variable.source.columns), self.estimate.limits
        columns = [c for block, _ in variable.blocks if block in design.blocks for c in block.columns]
        free = () if limits is None or not columns else np.flatnonzero((limits[columns] != 0).all(axis=0))
        if len(free) and not variable.why_discrete():
            raise DataError(
                f"The rows that hold {listing(repr(self.response.parts[j]) for j in free)} determine no slope on "
                f"{variable.name!r}, and every share depends on those slopes. Amalgamate such a part with another (see "
                "pool_rare), or leave it out."
            )
        self.estimate.require_testable(
            design.columns[block.columns.start]
            for block in design.blocks
            for name, _ in block.factors
            if block.columns and any(moved.intersection(source.columns) for source in design.names.used(name).values())
        )

    def evaluate(
        self, quantity: Any, inputs: Any, ratio: bool = False, of_means: bool = False, **options: Any
    ) -> Estimates:
        """A quantity of (inputs, available) with its errors. The first axis is the rows, the groups, or of length 1.

        For `ratio` and `of_means`, see `Averages`. A ratio takes none of the delta method's `options`.
        """
        quantity = quantity if self.selected is None else wrapped(partial(Selected, self.selected), quantity)
        inputs = inputs, self.rows.available
        if self.estimate.anchored:
            quantity, inputs = wrapped(Anchored, quantity), (inputs, anchors(self.estimate, self.rows.frame.index))
        averages = Averages(self.source, quantity, inputs, self.sums if self.average else None, self.level, of_means)
        return averages.ratios() if ratio else averages.evaluate(**options)

    @property
    def sums(self) -> Sums:
        """The averages that make the table's lines."""
        weights = self.rows.weights
        return Sums.of(weights) if self.groups is None else self.groups.sums._replace(weights=weights)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """Values by row, laid out as `evaluate` does where there are no groups."""
        return mean(self.rows, values)[None] if self.average else values

    def table(self, labels: Mapping[str, Any], values: Estimates, **last: np.ndarray) -> pd.DataFrame:
        """One line for each entry of `values`, against whose shape the labels, and the `last` columns, broadcast.

        An entry that is NaN, because a part is not on offer, is left out. A row with a missing covariate is kept.
        """
        if self.ratio:
            with np.errstate(over="ignore"):
                ratios, low, high = np.exp([values.estimate, values.conf_low, values.conf_high])
            values = Estimates(ratios, ratios * values.std_error, low, high, values.df)
        shape = values.estimate.shape
        given = {**labels, **{name: getattr(values, name) for name in COLUMNS}, **last}
        columns = {name: np.broadcast_to(array, shape) for name, array in given.items()}
        kept = ~np.isnan(values.estimate)
        if not self.average:
            complete = self.rows.complete
            nearest = np.maximum(np.cumsum(complete) - 1, 0)
            for name, array in columns.items():
                columns[name] = self.rows.spread(array) if np.ndim(given[name]) == len(shape) else array[nearest]
            kept = kept[nearest]
            kept[~complete] = True
        table = pd.DataFrame({name: array[kept] for name, array in columns.items()})
        counts = kept.reshape(len(kept), -1).sum(axis=1)
        if not self.average:
            table.insert(0, "row", self.rows.labels.to_flat_index().repeat(counts))
        elif self.groups is not None:
            for i, (name, column) in enumerate(self.groups.labels.items()):
                table.insert(i, f"{name}_group" if name in given else name, column.array.repeat(counts))
        return table


def _nonzero(rows: Points, variable: Variable, itself: bool) -> np.ndarray:
    """The rows in which one of a variable's terms is not 0; or, leaving the variable `itself` out, could be."""
    design, found = rows.design, np.zeros(len(rows.frame), bool)
    for block, _ in variable.blocks:
        factors = [f for f in block.factors if itself or variable.source not in design.names.used(f[0]).values()]
        cells = (design.factors[name].encode(rows.variables, rows.frame.index, reduced) for name, reduced in factors)
        found |= np.all([own.reshape(-1, len(found)).any(axis=0) for own in cells], axis=0)
    return found


def request(
    estimate: Estimate,
    at: Any,
    available: Any,
    average: Any,
    level: Any,
    by: Any = None,
    difference: Any = False,
    aggregate: bool = False,
) -> Request:
    """Check the arguments that every table takes. In an `aggregate`, rows count by their size."""
    if not isinstance(average, bool | np.bool_):
        raise DataError(f'`average` is True or False (or, for elasticities and compare, "aggregate"), not {average!r}.')
    check_grouping(by, difference, bool(average))
    level = None if level is None else check_level(level)
    rows = read_rows(estimate, at, available, "aggregate" if aggregate else bool(average))
    groups = None if by is None else Groups.of(group_keys(estimate, at, rows, by), rows.weights)
    groups = groups.less_first() if groups and difference else groups
    chosen = by is not None or not (at is None or isinstance(at, str))
    return Request(estimate, rows, bool(average), level, groups, chosen=chosen)


def read_rows(estimate: Estimate, at: Any, available: Any, average: Average, what: str = "at") -> Points:
    """The rows that the argument called `what` stands for: a table, "center", or `None` for those fitted."""
    if estimate.lines is not None:
        raise DataError(
            "This needs parts with labels. For unlabeled ones use elasticities(), diversion(), markups() or surplus(); "
            "or change a copy of the table, and `compare` the two."
        )
    if at is None:
        return fitted_rows(estimate, available, average)
    if isinstance(at, str):
        if at != "center":
            raise DataError(f'`{what}` is a table of rows or "center", not {at!r}.')
        return center(estimate, available)
    rows = points(estimate.spec, estimate.sample, as_frame(at, what), available, average=average)
    if not len(rows.labels):
        raise DataError(f"`{what}` has no rows. Give at least one, or None for the rows fitted.")
    if not rows.complete.all():
        where = f"a missing value in {listing(map(repr, rows.blank))} {in_rows(rows.labels[~rows.complete])}"
        if not rows.complete.any():
            raise DataError(f"`{what}` has {where}, and no complete row. Fill in those cells.")
        if average:
            left = f"{np.sum(~rows.complete):,} of {len(rows.labels):,}"
            warn(f"The average leaves out {left} rows: `{what}` has {where}.")
    for factor in rows.design.factors.values():  # refuses rows that a traced map would turn into NaN
        factor.encode(rows.variables, rows.frame.index, False)
    rows.design.check_reached(rows.variables, rows.frame.index)
    return rows


def check_grouping(by: Any, difference: Any, average: bool = True) -> None:
    if not isinstance(difference, bool | np.bool_):
        raise DataError(f"`difference` is True or False, not {difference!r}.")
    if difference and by is None:
        raise DataError("difference=True compares groups. Name their column with `by`.")
    if by is not None and not average:
        raise DataError("`by` gives an average for each group. Leave out `by` or average=False.")


def group_keys(estimate: Estimate, at: Any, rows: Points, by: Any) -> pd.DataFrame:
    """The columns that `by` names, in the complete rows."""
    if not (wanted := as_names(by, "`by`")):
        raise DataError("`by` names at least one column.")
    if set(wanted) <= set(rows.frame.columns):
        return select(rows.frame, wanted)
    spec, own = estimate.spec, at is None or isinstance(at, str)
    if varying := [name for name in wanted if name in spec.by_part or (spec.long and name == spec.long.part)]:
        raise DataError(f"`by` groups whole rows, and {varying[0]!r} differs between a row's parts. Choose another.")
    table = (
        rows.frame
        if isinstance(at, str)
        else as_wide(spec, estimate.require_sample().frame if own else as_frame(at), wanted)
    )
    if own and not set(wanted) <= set(table.columns):
        raise DataError(
            f"A fit keeps only the columns that it uses, so it cannot group by {listing(map(repr, wanted))}. Give "
            "the rows as a table that has those columns, such as at=data."
        )
    keys = select(table, wanted)[rows.complete]
    if (missing := missing_rows(keys)).any():
        raise DataError(
            f"The group ({listing(map(repr, wanted))}) is missing {in_rows(keys.index[missing])}. Fill in those "
            "cells, or drop those rows."
        )
    return keys


def names(labels: Any) -> np.ndarray:
    """Labels as an array that keeps each one's type."""
    return np.fromiter(labels, object)
