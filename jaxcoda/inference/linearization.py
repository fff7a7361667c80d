"""An estimate to first order in its rows: from any scores of the cells to the change that they make in it.

Arrays have equations first and rows last. Between them may lie one axis for a batch of like fits, each with only
row-level terms; their sums then have it too, between the units and the parameters.
"""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcoda.errors import DataError
from jaxcoda.inference.algebra import membership, runs
from jaxcoda.inference.inverses import MAX_DENSE, Solve
from jaxcoda.losses import Loss
from jaxcoda.losses.base import Fitted
from jaxcoda.models import Eta, Model
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.parameters import count, unflatten
from jaxcoda.runtime.rows import Rows, padded_size
from jaxcoda.special import MaybeNone, Values

Sums = Float[np.ndarray, "R ... m"]


class Scores(NamedTuple):
    """The rows' weighted gradients: in the log shares, where they sum to 0 over parts; and in the loss's terms."""

    cells: Float[Values, "D ... n"]
    own: Float[Values, "e ... n"] | MaybeNone


@dataclass(frozen=True, eq=False)
class Linearization:
    """The scores and the inverse Hessian of a model.

    A unit's influence is H^-1 times its summed score. Its coordinates are the parameters; or, after `along`, some
    quantities with gradients g, whose adjoints H^-1 g are solved for first. Absorbed effects need the second form.

    Attributes:
        loss: The loss.
        model: The model.
        fit: The rows, and the model's values at them.
        scores: The rows' own scores.
        solve: Turns summed scores into influences, and may overwrite them.
        gradients: Those of the quantities.
        adjoints: Those of the quantities. Summed scores are then influences already.
        unit: That of the scores, and so of the influences.
        rest: For a loss that is no sum over rows, what each row's score has beside its columns times its cell's.
    """

    loss: Loss
    model: Model
    fit: Fitted
    scores: Scores
    solve: Solve = np.asarray
    gradients: Float[np.ndarray, "m P"] | None = None
    adjoints: Float[np.ndarray, "m P"] | None = None
    unit: float = 1.0
    rest: Float[np.ndarray, "P n"] | None = None

    def rescaled(self) -> "Linearization":
        """With scores of at most 1, whose squares and fourth powers stay within float64 in any units."""
        unit = max(self.scores.cells.max(), -self.scores.cells.min()) or 1.0
        *scores, rest = (a if a is None else a / unit for a in (*self.scores, self.rest))
        return dataclasses.replace(self, scores=Scores._make(scores), rest=rest, unit=unit)

    def along(self, gradients: Float[np.ndarray, "m P"]) -> "Linearization":
        return dataclasses.replace(self, solve=np.asarray, gradients=gradients, adjoints=self.solve(gradients.copy()))

    @functools.cached_property
    def size(self) -> int:
        """How many coordinates there are."""
        return count(self.model) if self.adjoints is None else len(self.adjoints)

    @functools.cached_property
    def columns(self) -> int:
        """How many parameters are not absorbed effects. They come first."""
        return count(self.model) - count(self.model.absorbed)

    @functools.cached_property
    def inverse(self) -> Float[np.ndarray, "m m"]:
        """The inverse Hessian, in the coordinates."""
        if self.size > MAX_DENSE:
            raise DataError(f"This `vcov` takes at most {MAX_DENSE:,} parameters, not {self.size:,}. Use the default.")
        return self.solve(np.eye(self.size)) if self.gradients is None else self.adjoints @ self.gradients.T

    def by_row(self, scores: Scores) -> Iterator[tuple[slice, Float[np.ndarray, "m ... c"]]]:
        """Each row's score in the coordinates, in runs of rows, so that no rows x parameters array is held."""
        whole, eta = self.fit.rows, Eta(scores.cells, scores.cells)
        if not self.model.link.linear:
            eta = _pull_back(self.loss, self.model, whole, scores.cells)
        eta = eta._replace(dispersion=scores.own)
        for run in runs(whole.weights.shape[-1], max(self.size, self.columns, len(whole.y)), least=512):
            rows, own = whole.take(run), Eta(*(a if a is None else a[..., run] for a in eta))
            found = self._row_scores(rows, own)
            if self.rest is not None:
                found = found + self.rest[:, run]
            if self.adjoints is not None:
                found = (self._through_levels(rows.levels, own.logits) + found.T @ self.adjoints[:, : self.columns].T).T
            yield run, found

    def by_unit(self, scores: Scores, units: Int[np.ndarray, " n"] | None) -> Sums:
        """The same, summed within numbered units; or each row's."""
        rows = self.fit.rows.weights.shape
        sums = np.zeros((rows[-1] if units is None else units.max() + 1, *rows[:-1], self.size))
        for run, found in self.by_row(scores):
            if units is None:
                sums[run] = found.T
            else:
                first = units[run].min()
                sums[first : units[run].max() + 1] += membership(units[run] - first) @ found.T
        return sums

    def in_runs(self, scores: Scores, units: Int[np.ndarray, " n"] | None) -> Iterator[Float[np.ndarray, "m c"]]:
        """The same for one run of units after another."""
        return (found for _, found in self.by_row(scores)) if units is None else iter([self.by_unit(scores, units).T])

    def sensitivities(self, adjoints: Float[np.ndarray, "Q P"]) -> Scores:
        """How the quantities with these adjoints move with a unit score in each cell. They lie on a first axis."""
        etas = [unflatten(self.model, adjoint).eta(self.fit.rows) for adjoint in adjoints]
        own = None if self.scores.own is None else np.array([eta.dispersion for eta in etas])
        return Scores(np.array([eta.linear for eta in etas]), own)

    def crossed(self, scores: np.ndarray, components: np.ndarray, portions: np.ndarray) -> Sums:
        """The sum of each of some scores under each of some components, without forming their products.

        Args:
            scores: (K, D, ..., n).
            components: (D, ..., r): a factor for each part. The result has all K for one component, then the next.
            portions: (D, ..., n): how each row's sum over parts is taken off the parts.
        """
        rows, components = self.fit.rows, np.moveaxis(components, 0, -1)
        total = np.zeros((len(scores), *components.shape[:-1], self.size))
        for run in runs(rows.weights.shape[-1], max(len(scores), len(rows.x)) * len(rows.y) // 8, least=256):
            cells = np.moveaxis(scores[..., run], 1, -2)
            self._add_crossed(total, cells, components, portions[..., run].T, rows.take(run))
        return np.moveaxis(total, -2, 0).reshape(-1, *components.shape[:-2], self.size)

    def own_crossed(self, scores: np.ndarray, components: np.ndarray) -> Sums:
        """The same for scores in the loss's own terms."""
        own = np.einsum("ke...a,c...a,e...r->kr...ce", scores, self.model.dispersion.design(self.fit.rows), components)
        own = own.reshape(-1, *own.shape[2:-2], own.shape[-2] * own.shape[-1])
        return np.concatenate([np.zeros((*own.shape[:-1], self.size - own.shape[-1])), own], axis=-1)

    def _add_crossed(
        self, total: np.ndarray, cells: np.ndarray, components: np.ndarray, portions: np.ndarray, rows: Rows
    ) -> None:
        """Here a batch's axis comes second in `total`, (K, ..., r, m), and in `cells`, (K, ..., D, a)."""
        sums, portions = components @ cells, np.moveaxis(portions, 0, -2)

        def by_part(column: Float[np.ndarray, "D a"]) -> Float[np.ndarray, "K r D"]:
            return np.einsum("kda,da->kd", cells, column)[:, None] * components - sums @ (portions * column.T)

        if not self.model.link.linear:
            for p, column in enumerate(self._cell_scores(rows)):
                total[..., p] += by_part(column).sum(axis=-1)
            return
        x, free = np.moveaxis(rows.x, 0, -1), slice(None) if self.model.dense.free is None else self.model.dense.free
        own = (cells[..., free, :] @ x).mT[..., None, :, :] * components[..., None, free]
        both = x[..., None] * portions[..., None, free]
        stop = both.shape[-2] * both.shape[-1]
        total[..., :stop] += own.reshape(*own.shape[:-2], stop)
        both = both.reshape(*both.shape[:-2], stop)
        total[..., :stop] -= sums @ both if x.ndim > 2 else np.tensordot(sums, both, 1)
        for c, column in enumerate(() if rows.by_part is None else rows.by_part):
            scores = by_part(column)
            scores = scores.sum(axis=-1, keepdims=True) if c < len(self.model.by_part.shared) else scores  # type: ignore[union-attr]
            total[..., stop : (stop := stop + scores.shape[-1])] += scores

    def _cell_scores(self, rows: Rows) -> Iterator[Float[np.ndarray, "D a"]]:
        """For each coordinate, the score of a unit score in each cell."""
        n = len(rows.weights)  # padded, so that few shapes compile
        etas = _pull_back_cells(self.loss, self.model, rows.take(np.arange(padded_size(n)) % n))
        each = [
            self._row_scores(rows, Eta(*(a if a is None else a[j, :, :n] for a in etas))) for j in range(len(rows.y))
        ]
        return iter(np.stack(each, axis=1))

    def _row_scores(self, rows: Rows, scores: Eta) -> np.ndarray:
        model = self.model.replace(absorbed=None)
        pieces = [own.row_scores(rows, getattr(scores, target)) for _, target, own in model.predictors()]
        return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]

    def _through_levels(self, levels: Int[np.ndarray, "F c"], cells: np.ndarray) -> Float[np.ndarray, "c m"]:
        """Each row's scores times the adjoints' effects at its levels."""
        D, sizes = len(cells), [len(effects) for effects in self.model.absorbed.effects]
        positions = (levels + np.cumsum([0, *sizes[:-1]])[:, None])[:, None] * D + np.arange(D)[:, None]
        reading = membership(positions, cells).T
        return reading @ self._level_adjoints[: reading.shape[1]]

    @functools.cached_property
    def _level_adjoints(self) -> Float[np.ndarray, "L*D m"]:
        return np.ascontiguousarray(self.adjoints[:, self.columns :].T)  # type: ignore[index]


@host_jit(static_argnames="loss")
def _pull_back(loss: Loss, model: Model, rows: Rows, cells: Array) -> Eta:
    return loss.pull_back(model.link, model.eta(rows), rows, cells)


@host_jit(static_argnames="loss")
def _pull_back_cells(loss: Loss, model: Model, rows: Rows) -> Eta:
    """Stacked over the parts: what a unit score in one part of every row gives."""
    linear = jax.linearize(functools.partial(loss.pull_back, model.link, model.eta(rows), rows), 0 * rows.y)[1]
    return jax.vmap(lambda unit: linear(unit[:, None] + 0 * rows.y))(np.eye(len(rows.y)))
