"""Sums, differences and ratios of averages over sets of rows, each with one joint error."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.errors import DataError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.delta import Sums, evaluate
from jaxcoda.inference.intervals import Estimates


class Groups(NamedTuple):
    """The lines of a table by group: their `labels`, and the averages that each one adds or subtracts."""

    labels: pd.DataFrame
    sums: Sums

    @classmethod
    def of(cls, keys: pd.DataFrame, weights: Float[np.ndarray, " n"]) -> "Groups":
        """A group for each distinct row of `keys`, in sorted order. Without keys, all the rows are one group."""
        keys = keys.reset_index(drop=True)  # a long table's index has the names of columns
        numbers = keys.groupby(list(keys) or np.zeros(len(keys)), observed=True).ngroup().to_numpy()
        members = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
        return cls(keys.iloc[[rows[0] for rows in members]], Sums.of(weights, members))

    def less_first(self) -> "Groups":
        """Each later group less the first."""
        weights, sets, terms, signs = self.sums
        if not weights[sets[0]].any():
            raise DataError("difference=True compares with the first group, whose rows have weight 0. Leave them out.")
        if len(terms) < 2:
            raise DataError("difference=True compares groups, and these rows have only one. Choose another `by`.")
        terms, signs = (np.hstack(np.broadcast_arrays(a[1:], sign * a[:1])) for a, sign in ((terms, 1), (signs, -1)))
        return Groups(self.labels.iloc[1:], self.sums._replace(terms=terms, factors=signs))


@dataclasses.dataclass(frozen=True, eq=False)
class Averages:
    """A quantity, or a list of them, in `sums` over the rows of `inputs`. A `level` of `None` asks for no errors.

    One that is `of_means` reads only `model.mean`, and its intervals allow for the bounds on pinned shares.
    """

    estimate: Estimate
    quantity: Any
    inputs: Any
    sums: Sums | None
    level: float | None
    of_means: bool = False

    def evaluate(self, **options: Any) -> Estimates:
        """The value of each line or, without `sums`, of each row."""
        covariance = None if self.level is None else self.estimate.covariance
        options |= {"sums": self.sums, "level": self.level or 0.95}
        options["absences"] = self.estimate.absences if self.of_means and covariance else None
        with np.errstate(invalid="ignore"):  # NaN marks a part that is not on offer
            return evaluate(self.quantity, self.estimate.model, self.inputs, covariance, **options)

    def ratios(self) -> Estimates:
        """The signed sums of R = A / B, for the averages of a quantity whose first axis holds A and B.

        The error of R is that of its linear form, (dA - R dB) / B. R is NaN unless B is positive.
        """
        assert self.sums is not None
        weights, sets, terms, signs = self.sums
        apart = dataclasses.replace(self, sums=Sums.of(weights, sets), level=None)
        top, bottom = np.moveaxis(apart.evaluate().estimate[terms], 2, 0)
        signs, bottom = signs.reshape(*terms.shape, *[1] * (top.ndim - 2)), np.where(bottom > 0, bottom, np.nan)
        with np.errstate(invalid="ignore"):
            offset = np.sum(signs * top / bottom, axis=1)
            factors = np.stack([signs / bottom, -signs * (top / bottom) / bottom], axis=2)
        linear = dataclasses.replace(self, sums=self.sums._replace(factors=factors))
        values = linear.evaluate(then=lambda varied: varied.sum(axis=1 - top.ndim))
        return values._replace(
            **{name: getattr(values, name) + offset for name in ("estimate", "conf_low", "conf_high")}
        )


def wrapped(wrapper: Callable[[Any], Any], quantity: Any) -> Any:
    """A quantity, or each of a list, inside another."""
    return list(map(wrapper, quantity)) if isinstance(quantity, list) else wrapper(quantity)


def stacked(results: Sequence[Estimates], axis: int) -> Estimates:
    return Estimates(*(np.stack(arrays, axis) for arrays in zip(*results, strict=True)))
