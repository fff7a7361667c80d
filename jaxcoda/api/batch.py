"""`fit_batch`: many fits of one shape, from arrays."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxcoda.errors import DataError, check_count, in_rows
from jaxcoda.estimation.columns import check_size
from jaxcoda.estimation.members import OwnRows, plain_rows, working_set
from jaxcoda.estimation.search import MAX_STEPS
from jaxcoda.estimation.unpenalized import solve
from jaxcoda.estimation.whitening import whiten
from jaxcoda.losses import Loss, find_loss
from jaxcoda.models import Model, Softmax, template
from jaxcoda.runtime.batches import map_members, warn_of_failures
from jaxcoda.runtime.host import empty
from jaxcoda.runtime.rows import Rows, padded_size
from jaxcoda.runtime.threads import quiet_blas
from jaxcoda.special import centered


@dataclass(frozen=True, eq=False)
class BatchFit:
    """The results of `fit_batch`. Every array begins with the batch's leading axes.

    Attributes:
        params: Coefficients in clr space, (..., p + 1, D), with the intercept first. NaN where the fit failed.
        objective: As `Fit.objective`. NaN where the fit failed.
        converged: Which fits succeeded.
        steps: The solver's steps.
    """

    params: np.ndarray
    objective: np.ndarray
    converged: np.ndarray
    steps: np.ndarray

    @property
    def failed(self) -> int:
        """How many fits failed."""
        return int(np.sum(~self.converged))


def fit_batch(
    y: Any,
    x: Any,
    method: str | Loss = "kl",
    weights: Any = None,
    *,
    max_steps: int = MAX_STEPS,
    progress: bool = True,
) -> BatchFit:
    """Fit many data sets of one shape in compiled batches. Leading axes broadcast, and may be absent.

    A member fails if a row of positive weight is invalid, its design is collinear, or it has no finite optimum. It is
    then flagged and spoils no other. If every member has invalid rows, that is an error.

    Args:
        y: Amounts, (..., n, D). Rows are closed.
        x: Covariates, (..., n, p), without an intercept column.
        method: As in `fit`, without precision covariates or a total.
        weights: Row weights, (..., n). Weight 0 drops a row, so shorter data sets can be padded.
        max_steps: The most steps for each fit.
        progress: Show a bar on a terminal or in a notebook.

    >>> y, x = [[1, 4], [2, 4], [4, 1], [3, 2]], [[0], [1], [2], [4]]
    >>> fit_batch(y, x, weights=[[1, 1, 1, 1], [1, 1, 1, 0]]).params[:, 1, 0].round(2)
    array([0.23, 0.71])
    """
    loss, max_steps = find_loss(method), check_count("max_steps", max_steps)
    if str(loss.precision_formula or "1").strip() != "1" or loss.models_total:
        raise DataError("fit_batch takes no precision covariates and no total. Use fit_groups with a formula.")
    y, x, weights, shape = _arrays(y, x, weights)
    with quiet_blas(x.shape[-1] * y.shape[-1]):
        result = _fit(loss, y, x, weights, shape, max_steps, progress)
    warn_of_failures(result.failed, result.converged.size, "fits")
    return result


def _fit(
    loss: Loss,
    y: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
    shape: tuple[int, ...],
    max_steps: int,
    progress: bool,
) -> BatchFit:
    (n, D), k = y.shape[-2:], x.shape[-1] + 1
    check_size(k, D)
    size = -(-n // 8) * 8 if shape and n <= 320 else padded_size(n)
    design, shares, totals, w, valid = _checked(y, x, weights, size, loss.needs_positive)
    whitening = whiten(design, _for_design(w, design), np.eye(k), True)
    rows = plain_rows(loss, design, shares, w, totals)
    loss.check(rows)
    model = template(loss, Softmax(), rows)
    solution = (
        _run(loss, model, rows, shape, max_steps, progress) if shape else solve(loss, model, rows, None, max_steps)
    )
    converged = np.asarray(valid & ~whitening.collinear & solution.converged & np.isfinite(solution.objective))
    params = whitening.to_raw @ np.where(
        converged[..., None, None], centered(solution.model.dense.full, axis=-1), np.nan
    )
    objective = np.where(converged, solution.objective * np.count_nonzero(w, axis=-1), np.nan)
    result = BatchFit(params, objective, converged, np.array(solution.steps))
    # A shared design was whitened with rows that this member drops, and one of them may be what made it fail.
    again = valid & ~converged & (weights == 0).any(axis=-1)
    if again.any() and _for_design(w, design).shape != w.shape:
        own = (np.broadcast_to(a, shape + a.shape[len(shape) :])[again] for a in (y, x, weights))
        for name, values in vars(_fit(loss, *own, (int(again.sum()),), max_steps, False)).items():  # type: ignore[call-arg]
            getattr(result, name)[again] = values
    return result


def _arrays(y: Any, x: Any, weights: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[int, ...]]:
    """Float arrays with the same number of leading axes, and the shape to which those broadcast."""
    try:
        y, x, weights = (
            np.ma.filled(a.astype(float), np.nan) if np.ma.isMaskedArray(a) else a for a in (y, x, weights)
        )
        y, x = np.asarray(y, float), np.asarray(x, float)
        weights = np.ones(y.shape[-2:-1]) if weights is None else np.asarray(weights, float)
    except (TypeError, ValueError) as error:
        raise DataError(f"`y`, `x` and `weights` must be arrays of numbers: {error}.") from error
    wanted = "`y` must be (..., n, D) with at least two parts, `x` (..., n, p) and `weights` (..., n)"
    problem = DataError(
        f"{wanted}, with leading axes that broadcast. They are {y.shape}, {x.shape} and {weights.shape}."
    )
    if min(y.ndim, x.ndim) < 2 or y.shape[-1] < 2 or not y.shape[-2:-1] == x.shape[-2:-1] == weights.shape[-1:]:
        raise problem
    try:
        shape = np.broadcast_shapes(y.shape[:-2], x.shape[:-2], weights.shape[:-1])
    except ValueError:
        raise problem from None
    if 0 in shape or y.shape[-2] <= x.shape[-1] + 1:
        raise DataError(f"A batch needs a member, and more rows than its {x.shape[-1] + 1} columns; `y` is {y.shape}.")
    y, x, weights = (
        a.reshape((1,) * (len(shape) + own - a.ndim) + a.shape) for a, own in ((y, 2), (x, 2), (weights, 1))
    )
    return y, x, weights, shape


def _checked(y: np.ndarray, x: np.ndarray, weights: np.ndarray, size: int, positive: bool) -> tuple[np.ndarray, ...]:
    """The padded design, closed shares, totals and scaled weights, free of invalid rows; and the valid members."""
    n, D = y.shape[-2:]
    design, shares = empty((*x.shape[:-2], x.shape[-1] + 1, size)), empty((*y.shape[:-2], D, size))
    design[..., 0, :], design[..., 1:, n:], shares[..., n:] = 1, 0, 1
    for start in range(0, n, 1024):  # a transpose in blocks stays in cache
        rows = slice(start, min(start + 1024, n))
        design[..., 1:, rows], shares[..., rows] = x[..., rows, :].mT, y[..., rows, :].mT
    with np.errstate(all="ignore"):
        totals, least = shares.sum(axis=-2), shares.min(axis=-2)
        faults = {
            "`x` is missing or infinite": ~np.isfinite(design.sum(axis=-2)),
            "`y` is missing, infinite, negative or all 0": ~(np.isfinite(totals) & (totals > 0) & (least >= 0)),
            "`y` has zeros, which this method cannot take (use 'kl' or 'zadr', or replace_zeros),": positive
            & (least == 0),
        }
        shares /= totals[..., None, :]
    w = np.zeros((*weights.shape[:-1], size))
    w[..., :n] = weights
    odd = ~((w >= 0) & (w < np.inf)) | ~(w > 0).any(axis=-1, keepdims=True)
    w[odd], valid = 1, np.ones((), bool)
    for what, bad in (faults | {"`weights` is missing, negative or all 0": odd}).items():
        if bad.any():
            counted = bad & (w > 0)
            valid = valid & ~counted.any(axis=-1)
            if counted.any(axis=-1).all():
                where = in_rows(np.flatnonzero(counted.reshape(-1, size)[0, :n]))
                raise DataError(f"{what} {where}. Correct those rows, or give them weight 0.")
    bad_x, bad_y, zero_y = faults.values()
    bad_x |= _for_design(w, design) == 0  # a dropped row may hold any filler, however large
    for array, bad, fill in ((design[..., 1:, :n], bad_x[..., :n], 0), (shares, bad_y | zero_y, 1 / D)):
        if bad.any():
            np.copyto(array, fill, where=bad[..., None, :])
    totals[bad_y | zero_y] = D
    w /= w.max(axis=-1, keepdims=True)
    return (
        design,
        shares,
        totals,
        w / w.sum(axis=-1, keepdims=True),
        valid & (shares @ w[..., None] > 0).all(axis=(-2, -1)),
    )


def _for_design(w: np.ndarray, design: np.ndarray) -> np.ndarray:
    """The weights averaged over the members that share a design."""
    return w.mean(axis=tuple(axis for axis in range(w.ndim - 1) if design.shape[axis] == 1), keepdims=True)


def _run(loss: Loss, model: Model, rows: Rows, shape: tuple[int, ...], max_steps: int, progress: bool) -> Any:
    """Fit each member. An array that is broadcast is indexed chunk by chunk, never copied whole."""
    axes, work = len(shape), working_set(loss, model, rows.weights.shape[-1])
    same, varying = eqx.partition(
        rows, jax.tree.map(lambda a: a.shape[:axes] == (1,) * axes, rows).replace(weights=False)
    )

    def own(numbers: np.ndarray) -> tuple[None, Rows]:
        index = np.unravel_index(numbers, shape)
        return None, jax.tree.map(lambda a: np.broadcast_to(a, shape + a.shape[axes:])[index], varying)

    shared = (model, jax.tree.map(lambda a: a.reshape(a.shape[axes:]), same), max_steps)
    solution = map_members(OwnRows(loss), shared, own, int(np.prod(shape)), work, progress=progress)
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), solution)
