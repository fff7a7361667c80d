"""CR2 errors, with the degrees of freedom of Bell and McCaffrey (2002), as Pustejovsky and Tipton (2018) extend them.

With the hat matrix H = X (X'WX)^-1 X'W, cluster g's residuals are multiplied by A_g, the generalized inverse root of
its block of (I - H)(I - H)'. The working model is noise that is independent and alike in all rows, whatever their
weights. Every equation takes the hat matrix of its weighted design, as under least squares.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcoda.errors import DataError
from jaxcoda.estimation.covariance import Covariance, Errors
from jaxcoda.inference.adjoint import MAX_WORK
from jaxcoda.inference.algebra import gram, largest_eigenpairs, runs, squared, stacked_rows
from jaxcoda.inference.formed import Formed, Stack
from jaxcoda.inference.leverage import MAX_RANK, Cells, Codes
from jaxcoda.inference.linearization import Linearization, Scores


class Blocks(NamedTuple):
    """For columns with X'WX = I and U = [X, WX], (I - H)(I - H)' is I + U C U'. A block needs at most 2k directions.

    Attributes:
        core: C.
        spans: For the clusters of each size, U_g along those directions.
        adjusted: Likewise, A_g W_g X_g.
    """

    core: Float[np.ndarray, "2k 2k"]
    spans: list[Float[np.ndarray, "G m 2k"]]
    adjusted: list[Float[np.ndarray, "G m k"]]

    def terms(self, weights: Float[np.ndarray, "r k Q"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """d, Z and Z C, where diag(d) + Z C Z' is the working covariance of the clusters' influences on a quantity."""
        own = [adjusted[:, None] @ weights for adjusted in self.adjusted]
        z = np.concatenate([span.mT[:, None] @ a for span, a in zip(self.spans, own, strict=True)])
        z, zc = (a.transpose(3, 0, 1, 2).reshape(a.shape[-1], len(a), -1) for a in (z, self.core @ z))
        return np.concatenate([np.sum(a**2, axis=(1, 2)) for a in own]).T, z, zc


class CR2(Formed):
    """The covariance of a `cr2_stack`, in which each quantity's degrees of freedom take a pass over the clusters."""

    def for_many(self, quantities: int) -> Covariance:
        rows, clusters, _ = self.ways[0]
        if quantities > (most := max(MAX_WORK // (4 * clusters * (rows.stop - clusters)), 100)):
            raise DataError(
                f"Under vcov='CR2' with {clusters:,} clusters, one call gives at most {most:,} intervals; this one "
                f"asks for {quantities:,}. Ask for fewer rows or for their average, or use the default errors."
            )
        return self


def cr2_stack(linear: Linearization, units: Codes) -> Stack:
    """The clusters' influences; then those of noise along each column, which show a quantity's weights on them."""
    rows, (cells, own) = linear.fit.rows, linear.scores
    cells, mean = _adjust(cells, rows.x, rows.weights, units)
    columns = np.broadcast_to((rows.x * rows.weights)[:, None], (len(rows.x), *cells.shape))
    blocks, noises = [mean], [linear.crossed(columns, _components(cells), np.zeros_like(cells))]
    if own is not None:
        design = linear.model.dispersion.design(rows)
        own, further = _adjust(own, design, rows.weights, units)
        blocks.append(further)
        noises.append(linear.own_crossed((design * rows.weights)[:, None], _components(own)))
    scores, (clusters, *places) = stacked_rows([linear.by_unit(Scores(cells, own), units), *noises])
    return Stack(linear.solve(scores), clusters.stop, functools.partial(_errors, blocks, places))


def _adjust(scores: Cells, x: Cells, weights: Cells, units: Codes) -> tuple[Cells, Blocks]:
    """The weighted residuals W e turned into W A e, for whitened columns `x`."""
    k, n = x.shape
    u = np.concatenate([x, x * weights * n]) / np.sqrt(n)
    blocks = Blocks(np.block([[gram(u[k:], u[k:]), -np.eye(k)], [-np.eye(k), np.zeros((k, k))]]), [], [])
    order, sizes, residuals = np.argsort(units, stable=True), np.bincount(units), (scores / weights).T.copy()
    for size in np.unique(sizes):
        members = order[(np.cumsum(sizes) - sizes)[sizes == size, None] + np.arange(size)]
        basis, span = np.linalg.qr(u.T[members])
        values, vectors = np.linalg.eigh(np.eye(span.shape[1]) + span @ blocks.core @ span.mT)
        root = (vectors * ((values > 1e-10) / np.sqrt(np.maximum(values, 1e-10)))[:, None]) @ vectors.mT
        along = basis.mT @ residuals[members]
        residuals[members] += basis @ (root @ along - along)
        blocks.spans.append(span)
        blocks.adjusted.append(root @ span[..., k:])
    return residuals.T * weights, blocks


def _components(scores: Float[np.ndarray, "D n"]) -> Float[np.ndarray, "D r"]:
    """A root of the covariance across equations. It matters only to a quantity that mixes columns and equations."""
    values, vectors = largest_eigenpairs(gram(scores, scores), min(MAX_RANK, max(len(scores) - 1, 1)))
    return vectors * np.sqrt(np.abs(values))


def _errors(blocks: Sequence[Blocks], places: Sequence[slice], rows: Float[np.ndarray, "R Q"]) -> Errors:
    """Satterthwaite's degrees of freedom are tr(P)^2 / tr(P^2), for the working covariance P of `Blocks.terms`."""
    G, df = places[0].start, np.empty(rows.shape[1])
    for run in runs(len(df), 2 * G * (len(rows) - G)):
        own = (rows[place, run] for place in places)
        terms = [b.terms(a.reshape(-1, len(b.core) // 2, a.shape[1])) for b, a in zip(blocks, own, strict=True)]
        d, z, zc = sum(t[0] for t in terms), *(np.concatenate([t[i] for t in terms], -1) for i in (1, 2))
        diagonal, product = np.vecdot(z, zc), zc @ z.mT if z.shape[-1] >= G else z.mT @ zc
        squares = np.vecdot(d, d + 2 * diagonal) + np.sum(product * product.mT, axis=(1, 2))
        df[run] = np.sum(d + diagonal, axis=1) ** 2 / np.maximum(squares, 1e-300)
    return Errors.textbook(np.sqrt(squared(rows[:G])), np.clip(df, 1, G))
