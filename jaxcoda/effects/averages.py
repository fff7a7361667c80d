"""Sums, differences and ratios of averages over sets of rows, each with one joint error."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Bool, Float, Int

from jaxcoda.errors import DataError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.delta import evaluate
from jaxcoda.inference.intervals import Estimates


class Subset(NamedTuple):
    """The `positions` of some rows, and the `sign` with which their average enters a sum."""

    sign: int
    positions: Int[np.ndarray, " m"]


class Groups(NamedTuple):
    """The lines of a table by group: their `labels`, and the subsets whose averages each one sums."""

    labels: pd.DataFrame
    sums: list[list[Subset]]

    @classmethod
    def of(cls, keys: pd.DataFrame) -> "Groups":
        """A group for each distinct row of `keys`, in sorted order."""
        keys = keys.reset_index(drop=True)  # a long table's index has the names of columns
        numbers = keys.groupby(list(keys), observed=True).ngroup().to_numpy()
        members = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
        return cls(keys.iloc[[rows[0] for rows in members]], [[Subset(1, rows)] for rows in members])

    def less_first(self) -> "Groups":
        """Each later group less the first."""
        if len(self.sums) < 2:
            raise DataError("difference=True compares groups, and these rows have only one. Choose another `by`.")
        first = [Subset(-sign, positions) for sign, positions in self.sums[0]]
        return Groups(self.labels.iloc[1:], [[*subsets, *first] for subsets in self.sums[1:]])


class BySubset(eqx.Module):
    """A quantity with a new first axis for the subsets. It is NaN, which averages skip, in all but the row's own."""

    quantity: Any

    def __call__(self, model: Any, row: tuple[Any, Array]) -> Array:
        inputs, member = row
        value = self.quantity(model, inputs)
        return jnp.where(member.reshape(-1, *[1] * value.ndim), value[None], jnp.nan)


@dataclasses.dataclass(frozen=True, eq=False)
class Averages:
    """A quantity, or a list of them, over weighted rows of `inputs`. A `level` of `None` asks for no errors.

    One that is `of_means` reads only `model.mean`, and its intervals allow for the bounds on pinned shares.
    """

    estimate: Estimate
    quantity: Any
    inputs: Any
    weights: Float[np.ndarray, " n"] | None
    level: float | None
    of_means: bool = False

    @property
    def axes(self) -> int:
        """How many axes one result has."""
        return 2 if isinstance(self.quantity, list) else 1

    def evaluate(self, **options: Any) -> Estimates:
        """The average over all the rows or, without `weights`, each row's own value."""
        covariance = None if self.level is None else self.estimate.covariance
        options |= {"weights": self.weights, "level": self.level or 0.95}
        options["absences"] = self.estimate.absences if self.of_means and covariance else None
        with np.errstate(invalid="ignore"):  # NaN marks a part that is not on offer
            return evaluate(self.quantity, self.estimate.model, self.inputs, covariance, **options)

    def summed(self, subsets: Sequence[Subset], ratio: bool = False) -> Estimates:
        """The signed sum of the subsets' averages.

        With `ratio`, the quantity's first axis holds a numerator and a denominator, and it is the ratios R = A / B of
        their averages that are summed. The error of R is that of its linear form, (dA - R dB) / B. R is NaN unless
        B is positive.
        """
        apart, own_axes = self.apart(subsets), self.axes
        factors = np.reshape([subset.sign for subset in subsets], (-1, *[1] * own_axes))
        offset = 0.0
        if ratio:
            top, bottom = np.moveaxis(dataclasses.replace(apart, level=None).evaluate().estimate, 1, 0)
            bottom = np.where(bottom > 0, bottom, np.nan)
            with np.errstate(invalid="ignore"):
                offset = np.sum(factors * top / bottom, axis=0)
                factors = np.stack([factors / bottom, -factors * (top / bottom) / bottom], axis=1)
        values = apart.evaluate(then=lambda varied: np.sum(varied * factors, tuple(range(-factors.ndim, -own_axes))))
        return values._replace(
            **{name: getattr(values, name) + offset for name in ("estimate", "conf_low", "conf_high")}
        )

    def apart(self, subsets: Sequence[Subset]) -> "Averages":
        """The same with a new first axis for the subsets."""
        inputs, member, weights = self.gathered(subsets)
        quantity = wrapped(BySubset, self.quantity)
        return Averages(self.estimate, quantity, (inputs, member), weights, self.level, self.of_means)

    def gathered(self, subsets: Sequence[Subset]) -> tuple[Any, Bool[np.ndarray, "m S"], Float[np.ndarray, " m"]]:
        """The subsets' inputs one after another, which subset each row is in, and their weights."""
        assert self.weights is not None
        chosen = [subset.positions for subset in subsets]
        positions = np.concatenate(chosen)
        member = np.repeat(np.eye(len(chosen), dtype=bool), list(map(len, chosen)), axis=0)
        return jax.tree.map(lambda leaf: leaf[positions], self.inputs), member, self.weights[positions]


def wrapped(wrapper: Callable[[Any], Any], quantity: Any) -> Any:
    """A quantity, or each of a list, inside another."""
    return list(map(wrapper, quantity)) if isinstance(quantity, list) else wrapper(quantity)


def stacked(results: Sequence[Estimates], axis: int) -> Estimates:
    return Estimates(*(np.stack(arrays, axis) for arrays in zip(*results, strict=True)))
