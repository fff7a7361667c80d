"""An estimate to first order in its rows: from any slopes of the cells to the change that they make in it."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcoda.covariance.inverses import by_elimination, by_woodbury, inverse
from jaxcoda.curvature.kernel import border_rows
from jaxcoda.curvature.objective import MANY_PARTS, Objective
from jaxcoda.errors import DataError
from jaxcoda.estimation.search import widened
from jaxcoda.host import host_jit
from jaxcoda.links import Eta
from jaxcoda.losses import Loss
from jaxcoda.losses.base import Fitted
from jaxcoda.model import Model
from jaxcoda.parameters import count, flatten, positions, unflatten
from jaxcoda.rows import Rows, row_sum

MAX_DENSE = 5000
"""The most parameters for which a parameters x parameters matrix is formed."""

MAX_VALUES = 150_000_000
"""The most values in the directions of a covariance."""


class Slopes(NamedTuple):
    """Weighted slopes of the rows' losses in the log shares, which sum to zero over parts, and in the loss's own terms."""

    cells: Float[np.ndarray, "D n"]
    own: Float[np.ndarray, "e n"] | None


def size_limit(loss: Loss, model: Model, n: int) -> str | None:
    """Why a fit is too large for errors, or `None` if it is not."""
    size, reported = count(model), count(model.replace(absorbed=None))
    if model.absorbed is not None:
        if reported <= MAX_DENSE and reported * size <= MAX_VALUES:
            return None
        return f"With absorbed effects, coefficients x all parameters is limited to {MAX_VALUES:,} for errors."
    if size <= MAX_DENSE or (loss.fused and model.link.linear and n * size <= MAX_VALUES):
        return None
    return f"Past {MAX_DENSE:,} parameters, rows x parameters is limited to {MAX_VALUES:,} for errors; this fit has {size:,}."


class Linearization:
    """The scores and the inverse Hessian of a model at its `n` rows.

    Influences have one coordinate for each parameter that is not absorbed; `basis` gives their absorbed effects.

    Attributes:
        fit: The rows without padding, and the model's values at them.
        slopes: The rows' own slopes.
        size: How many coordinates an influence has.
    """

    def __init__(self, loss: Loss, model: Model, rows: Rows, n: int, columns: int, expected: bool = False) -> None:
        """With `expected`, the Hessian is that of a response equal to its fitted value, which is never indefinite."""
        self.loss, self.model, self.size = loss, model, count(model.replace(absorbed=None))
        self._adjoints, self._curvature = None, None
        if model.absorbed is not None:
            read = np.flatnonzero(flatten(_read(model, rows)))
            slopes, self._curvature, found, sound = _adjoints(loss, model, rows, np.resize(read, max(len(read), 1)))
            if not sound[: len(read)].all():
                raise DataError(
                    "The rows do not determine every coefficient beside the absorbed effects. Use fewer terms."
                )
            self._adjoints = np.zeros((self.size, count(model)))
            self._adjoints[read] = found[: len(read)]
            self.solve = np.asarray
        elif self._is_wide(rows, n):
            expansion, border = _expansion(loss, model, rows)
            slopes, expansion = (expansion.slopes, expansion.dispersion), jax.tree.map(lambda a: a[:, :n], expansion)
            self.solve = by_woodbury(model.dense, rows.x[:, :n], expansion, border)
        else:
            wide, wide_rows = widened(model, rows)
            slopes, hessian = _dense(loss, wide, wide_rows)
            if expected:
                hessian = _dense(loss, wide, wide_rows.replace(y=model.link.mean(model.fitted(rows))))[1]
                of_mean = np.arange(len(hessian)) < count(wide.replace(dispersion=None))
                hessian = hessian * of_mean * of_mean[:, None]  # without residuals, the loss's own parameters have none
            where = positions(wide)
            kept = np.concatenate(
                [where.dense.coef[: len(rows.x)].ravel(), np.arange(wide.dense.coef.size, len(hessian))]
            )
            # A null model can leave a lambda determined by rounding error alone.
            self.solve = by_elimination(hessian[np.ix_(kept, kept)], 1e-11 * expected)
        rows = rows.take(slice(n))
        self.slopes = Slopes(*jax.tree.map(lambda a: a[:, :n], slopes))
        self.fit = Fitted(rows, model.fitted(rows), model.dispersion and model.dispersion(rows), np.nan, columns)

    @property
    def curvature(self) -> Float[np.ndarray, "D n"]:
        """With absorbed effects, each cell's weighted curvature."""
        return np.abs(self._curvature[:, : self.slopes.cells.shape[1]])

    @functools.cached_property
    def inverse(self) -> Float[np.ndarray, "m m"]:
        """The inverse Hessian's block for the coordinates."""
        if self.size > MAX_DENSE:
            raise DataError(
                f"This covariance is limited to {MAX_DENSE:,} parameters, and the fit has {self.size:,}. Use the default."
            )
        return self.solve(np.eye(self.size)) if self._adjoints is None else self._adjoints[:, : self.size]

    @property
    def basis(self) -> Float[np.ndarray, "m P"]:
        """The change in all parameters that goes with a unit change in each coordinate."""
        return np.eye(self.size) if self._adjoints is None else inverse(self.inverse) @ self._adjoints

    def totals(self, patterns: Iterable[Slopes], among: Any = slice(None)) -> Float[np.ndarray, "R m"]:
        """The score of each pattern of slopes, which covers the rows `among`. `solve` turns scores into influences."""
        rows = self.fit.rows.take(among)
        found = [flatten(self.model.backward(rows, self._in_eta(slopes, rows))) for slopes in patterns]
        scores = np.reshape(found, (len(found), count(self.model)))
        return scores if self._adjoints is None else scores @ self._adjoints.T

    def by_row(self, slopes: Slopes) -> Iterator[tuple[slice, Float[np.ndarray, "m c"]]]:
        """Each row's score, in runs of rows, so that no rows x parameters array is held."""
        whole, eta = self.fit.rows, self._in_eta(slopes, self.fit.rows)
        step = max(512, (1 << 19) // max(self.size, len(whole.y)))
        for run in (slice(start, start + step) for start in range(0, len(whole.weights), step)):
            rows, own = whole.take(run), Eta(*(a if a is None else a[:, run] for a in eta))
            if self._adjoints is None:
                pieces = [p.row_scores(rows, getattr(own, target)) for _, target, p in self.model.predictors()]
                yield run, np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
            else:
                yield run, np.array([_dot(unflatten(self.model, adjoint).eta(rows), own) for adjoint in self._adjoints])

    def by_unit(self, slopes: Slopes, units: np.ndarray | None) -> Float[np.ndarray, "G m"]:
        """The scores, summed within numbered units; or each row's."""
        if units is None:
            return np.concatenate([scores.T for _, scores in self.by_row(slopes)])
        sums = np.zeros((units.max() + 1, self.size))
        for run, scores in self.by_row(slopes):
            first = units[run].min()
            sums[first : units[run].max() + 1] += membership(units[run] - first) @ scores.T
        return sums

    def _in_eta(self, slopes: Slopes, rows: Rows) -> Eta:
        if self.model.link.linear:
            return Eta(slopes.cells, slopes.cells, dispersion=slopes.own)
        return _pull_back(self.loss, self.model, rows, slopes.cells)._replace(dispersion=slopes.own)

    def _is_wide(self, rows: Rows, n: int) -> bool:
        """Whether Woodbury's identity is the cheaper way."""
        if not (self.loss.fused and self.model.link.linear and len(rows.y) > 1):
            return False
        kronecker = self.loss.quadratic and rows.available is None
        return self.size > MAX_DENSE or (len(rows.y) > MANY_PARTS and (kronecker or 3 * n < self.size))


def membership(units: np.ndarray, values: Any = 1.0) -> Any:
    """A sparse matrix of units x rows, with `values` where a row belongs to the unit."""
    from scipy import sparse  # here, because it takes a tenth of a second to import

    entries = np.broadcast_to(values, units.shape).astype(float)
    return sparse.csc_array(
        (entries.T.ravel(), units.T.ravel(), np.arange(0, units.size + 1, units.size // units.shape[-1]))
    )


def _dot(change: Eta, slopes: Eta) -> np.ndarray:
    product = np.einsum("dn,dn->n", change.linear, slopes.logits)
    return product if slopes.dispersion is None else product + np.sum(change.dispersion * slopes.dispersion, axis=0)


def _read(model: Model, rows: Rows) -> Model:
    """Ones for the parameters, other than the absorbed, whose column is not all zero."""
    sizes = rows.replace(x=np.abs(rows.x), by_part=None if rows.by_part is None else np.abs(rows.by_part))
    sizes = sizes.replace(dispersion=None if rows.dispersion is None else np.abs(rows.dispersion))
    cells = np.broadcast_to(rows.weights, rows.y.shape)
    return model.replace(absorbed=None).backward(sizes, Eta(cells, cells, dispersion=cells[:1]))


def _slopes(loss: Loss, model: Model, rows: Rows) -> tuple[Array, Any]:
    eta = model.eta(rows)
    found = loss.slopes(rows, eta.linear if model.link.linear else model.link(eta, rows.available), eta.dispersion)[1]
    return found.logits, found.dispersion


@host_jit(static_argnames="loss")
def _pull_back(loss: Loss, model: Model, rows: Rows, cells: Array) -> Eta:
    return loss.pull_back(model.link, model.eta(rows), rows, cells)


@host_jit(static_argnames="loss")
def _dense(loss: Loss, model: Model, rows: Rows) -> tuple[Any, Array]:
    """The slopes, and the derivative of the estimating equations."""
    if model.link.linear:
        return _slopes(loss, model, rows), Objective(loss, model, rows, False).derivatives(flatten(model))[2].matrix  # type: ignore[union-attr]

    def equations(vector: Array, rows: Rows) -> Array:
        at = unflatten(model, vector)
        cells, own = _slopes(loss, at, rows)
        return flatten(at.backward(rows, loss.pull_back(at.link, at.eta(rows), rows, cells)._replace(dispersion=own)))

    return _slopes(loss, model, rows), row_sum(
        jax.jacfwd(equations), flatten(model), rows, 8 * count(model) * len(rows.y)
    )


@host_jit(static_argnames="loss")
def _expansion(loss: Loss, model: Model, rows: Rows) -> tuple[Any, Any]:
    expansion = Objective.of(loss, model, rows).expand(flatten(model))[1]
    return expansion, border_rows(model, rows, expansion)


@host_jit(static_argnames="loss")
def _adjoints(loss: Loss, model: Model, rows: Rows, wanted: Array) -> tuple[Any, ...]:
    """The slopes; the cells' curvature; and some rows of the inverse Hessian, with whether each could be found."""
    objective, vector = Objective.of(loss, model, rows), flatten(model)
    curvature = objective.derivatives(vector).curvature
    found = jax.lax.map(lambda p: curvature.direction(-1.0 * (jnp.arange(len(vector)) == p), tol=1e-7), wanted)
    return (
        _slopes(loss, model, rows),
        objective.cell_curvature(vector),
        found.step,
        (found.pivot > 0) & (found.damping == 0),
    )
