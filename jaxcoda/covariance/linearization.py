"""An estimate to first order in its rows: from any slopes of the cells to the change that they make in it.

Arrays have equations first and rows last. Between them may lie one axis for a batch of like fits, each with only
row-level terms; their scores then have it too, between the units and the parameters.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.covariance.algebra import membership, runs
from jaxcoda.covariance.inverses import MAX_DENSE, Solve, inverse
from jaxcoda.errors import DataError
from jaxcoda.host import host_jit
from jaxcoda.losses import Loss
from jaxcoda.losses.base import Fitted
from jaxcoda.models import Eta, Model
from jaxcoda.parameters import count, unflatten
from jaxcoda.rows import Rows, padded_size
from jaxcoda.special import MaybeNone, Values

Scores = Float[np.ndarray, "R ... m"]


class Slopes(NamedTuple):
    """The rows' weighted slopes: in the log shares, where they sum to zero over parts, and in the loss's own terms."""

    cells: Float[Values, "D ... n"]
    own: Float[Values, "e ... n"] | MaybeNone


@dataclass(frozen=True, eq=False)
class Linearization:
    """The scores and the inverse Hessian of a model. Both have a coordinate for each parameter that is not absorbed.

    Attributes:
        loss: The loss.
        model: The model.
        fit: The rows, and the model's values at them.
        slopes: The rows' own slopes.
        solve: Turns scores into influences, and may overwrite them.
        adjoints: With absorbed effects, those rows of the inverse Hessian. Scores are then influences already.
        curvature: With absorbed effects, each cell's weighted curvature.
    """

    loss: Loss
    model: Model
    fit: Fitted
    slopes: Slopes
    solve: Solve = np.asarray
    adjoints: Float[np.ndarray, "m P"] | MaybeNone = None
    curvature: Float[np.ndarray, "D n"] | MaybeNone = None

    @functools.cached_property
    def size(self) -> int:
        """How many coordinates there are."""
        return count(self.model) if self.adjoints is None else len(self.adjoints)

    @functools.cached_property
    def inverse(self) -> Float[np.ndarray, "m m"]:
        """The inverse Hessian's block for the coordinates."""
        if self.size > MAX_DENSE:
            raise DataError(f"This `vcov` takes at most {MAX_DENSE:,} parameters, not {self.size:,}. Use the default.")
        return self.solve(np.eye(self.size)) if self.adjoints is None else self.adjoints[:, : self.size]

    @property
    def basis(self) -> Float[np.ndarray, "m P"]:
        """The change in all parameters that goes with a unit change in each coordinate."""
        return np.eye(self.size) if self.adjoints is None else inverse(self.inverse) @ self.adjoints

    def by_row(self, slopes: Slopes) -> Iterator[tuple[slice, Float[np.ndarray, "m ... c"]]]:
        """Each row's score, in runs of rows, so that no rows x parameters array is held."""
        whole, eta = self.fit.rows, Eta(slopes.cells, slopes.cells)
        if not self.model.link.linear:
            eta = _pull_back(self.loss, self.model, whole, slopes.cells)
        eta = eta._replace(dispersion=slopes.own)
        for run in runs(whole.weights.shape[-1], max(self.size, len(whole.y)), least=512):
            rows, own = whole.take(run), Eta(*(a if a is None else a[..., run] for a in eta))
            if self.adjoints is None:
                yield run, self._row_scores(rows, own)
            else:
                yield run, np.array([_dot(model.eta(rows), own) for model in self._adjoint_models])

    def by_unit(self, slopes: Slopes, units: np.ndarray | None) -> Scores:
        """The scores, summed within numbered units; or each row's."""
        rows = self.fit.rows.weights.shape
        sums = np.zeros((rows[-1] if units is None else units.max() + 1, *rows[:-1], self.size))
        for run, scores in self.by_row(slopes):
            if units is None:
                sums[run] = scores.T
            else:
                first = units[run].min()
                sums[first : units[run].max() + 1] += membership(units[run] - first) @ scores.T
        return sums

    def crossed(
        self, slopes: np.ndarray, scale: Any, components: np.ndarray, portions: np.ndarray, among: Any
    ) -> Scores:
        """The score of each of some slopes under each of some components, without forming their products.

        Args:
            slopes: (K, D, ..., a), where D may be 1. They are multiplied by `scale`, (D, ..., a).
            scale: See `slopes`.
            components: (D, ..., r): a factor for each part.
            portions: (D, ..., a): how each row's sum over parts is taken off the parts.
            among: The positions of the rows.
        """
        rows, components = self.fit.rows.take(among), np.moveaxis(components, 0, -1)
        total = np.zeros((len(slopes), *components.shape[:-1], self.size))
        for run in runs(rows.weights.shape[-1], max(len(slopes), len(rows.x)) * len(rows.y) // 8, least=256):
            cells = np.moveaxis(slopes[..., run] * scale[..., run], 1, -2)
            self._add_crossed(total, cells, components, portions[..., run].T, rows.take(run))
        return np.moveaxis(total, -2, 1).reshape(-1, *components.shape[:-2], self.size)

    def own_crossed(self, slopes: np.ndarray, components: np.ndarray, among: Any) -> Scores:
        """The same for slopes in the loss's own terms."""
        design = self.model.dispersion.design(self.fit.rows.take(among))  # type: ignore[union-attr]
        own = np.einsum("ke...a,c...a,e...r->kr...ce", slopes, design, components)
        own = own.reshape(-1, *own.shape[2:-2], own.shape[-2] * own.shape[-1])
        if self.adjoints is not None:
            return own @ self.adjoints[:, self.size - own.shape[-1] : self.size].T
        return np.concatenate([np.zeros((*own.shape[:-1], self.size - own.shape[-1])), own], axis=-1)

    def _add_crossed(
        self, total: np.ndarray, cells: np.ndarray, components: np.ndarray, portions: Any, rows: Rows
    ) -> None:
        """Here a batch's axis comes second in `total`, (K, ..., r, m), and in `cells`, (K, ..., D, a)."""
        sums, portions = components @ cells, np.moveaxis(portions, 0, -2)

        def by_part(column: Float[np.ndarray, "D a"]) -> Float[np.ndarray, "K r D"]:
            return np.einsum("kda,da->kd", cells, column)[:, None] * components - sums @ (portions * column.T)

        if self.adjoints is not None or not self.model.link.linear:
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
        """For each coordinate, the score of a unit slope in each cell."""
        if self.adjoints is not None:
            return (model.eta(rows).linear for model in self._adjoint_models)
        n = len(rows.weights)  # padded, so that few shapes compile
        etas = _pull_back_cells(self.loss, self.model, rows.take(np.arange(padded_size(n)) % n))
        each = [
            self._row_scores(rows, Eta(*(a if a is None else a[j, :, :n] for a in etas))) for j in range(len(rows.y))
        ]
        return iter(np.stack(each, axis=1))

    def _row_scores(self, rows: Rows, slopes: Eta) -> np.ndarray:
        pieces = [own.row_scores(rows, getattr(slopes, target)) for _, target, own in self.model.predictors()]
        return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]

    @functools.cached_property
    def _adjoint_models(self) -> list[Model]:
        return [unflatten(self.model, adjoint) for adjoint in self.adjoints]  # type: ignore[union-attr]


def _dot(change: Eta, slopes: Eta) -> np.ndarray:
    product = np.einsum("dn,dn->n", change.linear, slopes.logits)
    return product if slopes.dispersion is None else product + np.sum(change.dispersion * slopes.dispersion, axis=0)


@host_jit(static_argnames="loss")
def _pull_back(loss: Loss, model: Model, rows: Rows, cells: Array) -> Eta:
    return loss.pull_back(model.link, model.eta(rows), rows, cells)


@host_jit(static_argnames="loss")
def _pull_back_cells(loss: Loss, model: Model, rows: Rows) -> Eta:
    """Stacked over the parts: what a unit slope in one part of every row gives."""
    linear = jax.linearize(functools.partial(loss.pull_back, model.link, model.eta(rows), rows), 0 * rows.y)[1]
    return jax.vmap(lambda unit: linear(unit[:, None] + 0 * rows.y))(np.eye(len(rows.y)))
