"""`Factors`: the rows' levels in the absorbed factors, how the rows link those levels, and least squares on them."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcoda.errors import DataError, in_rows, listing
from jaxcoda.models.absorbed import level_preconditioner
from jaxcoda.models.predictor import reciprocal
from jaxcoda.optim.curvature import Implicit
from jaxcoda.special import Values

if TYPE_CHECKING:  # SciPy's sparse matrices take a tenth of a second to import
    from scipy.sparse import coo_array, csr_array

MANY_LAYERS = 128
"""Conjugate gradients cross one layer of levels in each iteration. From this many, solving along them saves time."""


def is_short(levels: Any, n: Any) -> Any:
    """Whether a factor has at least four times as many levels as rows per level.

    Below that, the bias that their effects give the slopes is under about 0.4 standard errors.
    """
    return levels**2 >= 4 * n


@dataclass(frozen=True, eq=False)
class Factors:
    """Each row's level in each absorbed factor, of which there may be none. Effects are listed factor by factor."""

    codes: Int[np.ndarray, "F n"]
    sizes: tuple[int, ...]
    labels: tuple[str, ...] = ()

    def split(self, effects: Float[np.ndarray, "... L"]) -> list[np.ndarray]:
        return np.split(effects, np.cumsum(self.sizes), axis=-1)[:-1]

    def only(self, factor: int) -> "Factors":
        return Factors(self.codes[factor, None], (self.sizes[factor],))

    def at_rows(self, values: np.ndarray) -> np.ndarray:
        """For a value of each level, each row's in each factor."""
        return values.take(self._positions)

    @functools.cached_property
    def rank(self) -> int:
        """How many independent columns the factors stand for.

        Two factors lose one for each set of levels that no row links to the rest (Abowd, Creecy and Kramarz, 2002).
        The losses of pairs that form no cycle add up. A dependence that takes three factors to see, as between age,
        period and cohort, is not counted, which leaves too few degrees of freedom rather than too many.
        """
        if len(self.sizes) < 2:
            return sum(self.sizes)
        from scipy.sparse import csgraph

        lost = np.zeros((len(self.sizes), len(self.sizes)))
        for a, b in itertools.combinations(range(len(self.sizes)), 2):
            table, others = self._table(a, b, None), sum(self.sizes) - self.sizes[a] - self.sizes[b]
            # A level that meets all of the other factor's links them all, as one complete unit of a panel does.
            linked = isinstance(table, np.ndarray) and (table.all(axis=0).any() or table.all(axis=1).any())
            lost[a, b] = linked or csgraph.connected_components(self._links(a, b), directed=False)[0] - others
        return sum(self.sizes) + int(csgraph.minimum_spanning_tree(-lost).sum())

    def null_effects(self) -> Float[np.ndarray, " L"] | None:
        """Random effects that sum to 0 in every row; or `None` if only a constant for each factor does.

        With probability 1, they sum to 0 at another combination of levels just where the rows identify its effect.
        """
        if len(self.sizes) < 2 or (len(self.sizes) == 2 and self.rank == sum(self.sizes) - 1):
            return None
        drawn = np.random.default_rng(0).normal(size=sum(self.sizes))
        null = drawn - self.demean((self._dummies @ drawn)[None], np.ones(self.codes.shape[1]))[1][0]
        return null if any(np.ptp(own) > 1e-7 for own in self.split(null)) else None

    def check_identified(self, null_effects: Float[np.ndarray, " L"], index: pd.Index) -> None:
        """Refuse the rows whose effect would change with the `null_effects` of the rows fitted."""
        if (free := np.abs(self.at_rows(null_effects).sum(axis=0)) > 1e-7).any():
            raise DataError(
                f"The levels of {listing(self.labels)} {in_rows(index[free])} are not linked by the rows fitted, so "
                "the sum of their effects is not identified. Use levels that occur together, or that a chain of rows "
                "fitted links; or drop those rows."
            )

    @functools.cached_property
    def layers(self) -> Int[np.ndarray, " L"] | None:
        """Where the two largest factors form long chains, each of their levels' place along those; otherwise `None`.

        A place is the number of rows that lead from a far end, so each row joins two adjacent layers. Sets of levels
        that no row links follow one another, from layer 1. The levels of other factors have 0.
        """
        if len(self.sizes) < 2 or 2 * sorted(self.sizes)[-2] < MANY_LAYERS:
            return None
        from scipy.sparse import csgraph

        links = self._links(*np.argsort(self.sizes)[-2:]).tocsr()
        component = csgraph.connected_components(links, directed=False)[1]
        last, depth = np.cumsum(np.bincount(component)) - 1, np.zeros(len(component))
        for _ in range(2):  # the level farthest from any other is at an end
            ends = np.lexsort([depth, component])[last]
            depth = csgraph.dijkstra(links, directed=False, indices=ends, unweighted=True, min_only=True)
            if 2 * depth.max() < MANY_LAYERS:
                return None
        longest = depth[np.lexsort([depth, component])[last]]
        lengths = np.where(longest > 0, longest + 1, 0)
        return np.where(longest[component] > 0, 1 + (np.cumsum(lengths) - lengths)[component] + depth, 0).astype(
            np.int32
        )

    def demean(self, values: Float[np.ndarray, "m n"], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the factors leave of each row of `values`, and the effects that they take."""
        left = np.array(values, float) if self.sizes else values
        return left, self.take_out(left, weights)

    def take_out(self, values: Float[np.ndarray, "m n"], weights: np.ndarray) -> Float[np.ndarray, "m L"]:
        """The same in place, which gives the effects."""
        effects = np.zeros((len(values), sum(self.sizes)))
        if not effects.size:
            return effects
        sums, solve, weighted = self._dummies.T, self._normal_equations(weights), np.empty(len(weights))
        for row, found in zip(values, effects, strict=True):
            size = max(row.max(), -row.min()) or 1.0  # squares then neither overflow nor underflow
            np.multiply(weights, np.divide(row, size, out=weighted), out=weighted)
            found[:] = size * solve(sums @ weighted, 1e-26 * (weighted @ row) / size)
            row -= self._dummies @ found
        return effects

    def _normal_equations(self, weights: np.ndarray) -> Callable[[np.ndarray, float], np.ndarray]:
        """The map from the levels' weighted sums to their effects, up to a target for the squared error.

        The largest factor's block of the equations is diagonal, and is eliminated. That halves the iterations.
        """
        mass, layers, first = self._dummies.T @ weights, self.layers, int(np.argmax(self.sizes))
        others, in_first = (
            np.delete(range(len(self.sizes)), first),
            np.repeat(range(len(self.sizes)), self.sizes) == first,
        )
        inverse = reciprocal(mass * in_first)
        spans = [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *self.sizes]))]
        to_first = {(first, other): self._table(first, other, weights) for other in others}
        from_first = {(b, a): table.T for (a, b), table in to_first.items()}
        among = {(a, b): self._table(a, b, weights) for a, b in itertools.permutations(others, 2)}
        joining = None if layers is None else np.bincount(self.at_rows(layers).max(axis=0), weights, len(mass) + 1)
        precondition = level_preconditioner(mass, layers, joining)

        def times(blocks: dict[tuple[int, int], "np.ndarray | coo_array"], vector: Values) -> Values:
            product = np.zeros_like(vector)
            for (a, b), table in blocks.items():
                product[spans[a]] += table @ vector[spans[b]]
            return product

        reduced = Implicit(
            lambda a: mass * a + times(among, a) - times(from_first, inverse * times(to_first, a)),
            lambda residual: ~in_first * precondition(residual),
        )

        @np.errstate(all="ignore")
        def solve(sums: np.ndarray, target: float) -> np.ndarray:
            rest = reduced.solve(~in_first * sums - times(from_first, inverse * sums), target)
            if not rest.pivot:
                raise DataError("The absorbed factors are linked by too few rows to be told apart. Absorb fewer.")
            return rest.step + inverse * (sums - times(to_first, rest.step))

        return solve

    @functools.cached_property
    def _positions(self) -> Int[np.ndarray, "F n"]:
        """The levels' positions among all the effects."""
        return self.codes + np.cumsum([0, *self.sizes[:-1]], dtype=np.int32)[:, None]

    @functools.cached_property
    def _dummies(self) -> "csr_array":
        """Rows x levels."""
        from scipy.sparse import csr_array

        (F, n), columns = self.codes.shape, np.empty(self.codes.size, np.int32)
        for f, start in enumerate(np.cumsum([0, *self.sizes[:-1]], dtype=np.int32)):
            np.add(self.codes[f], start, out=columns[f::F], casting="unsafe")
        starts = np.arange(0, F * n + 1, F, dtype=np.int32)
        return csr_array((np.ones(F * n), columns, starts), (n, sum(self.sizes)))

    def _table(self, a: int, b: int, weights: np.ndarray | None) -> "np.ndarray | coo_array":
        """The weight of the rows that each level of factor `a` shares with each of `b`; sparse if most share none."""
        from scipy.sparse import coo_array

        first, second, shape = self.codes[a], self.codes[b], (self.sizes[a], self.sizes[b])
        if (cells := shape[0] * shape[1]) <= 2 * len(first):
            return np.bincount(first * np.int64(shape[1]) + second, weights, cells).reshape(shape)
        return coo_array((np.ones(len(first)) if weights is None else weights, (first, second)), shape)

    def _links(self, a: int, b: int) -> "coo_array":
        """The graph of all the levels, in which each row joins its level of factor `a` to that of `b`."""
        from scipy.sparse import coo_array

        ends = self._positions[a], self._positions[b]
        return coo_array((np.ones(self.codes.shape[1]), ends), 2 * (sum(self.sizes),))
