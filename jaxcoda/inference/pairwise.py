"""KL's slopes without any unit's effect, from the pairs of rows within units (Liang, 1987).

For a unit's rows t and s and parts j and k, y_tj y_sk and y_tk y_sj have means in the ratio exp(u), where
u = (eta_tj - eta_tk) - (eta_sj - eta_sk). The unit's effects cancel in u, so the slopes are those of a logistic
regression on all such comparisons. With two choices to a unit it is the conditional logit.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.errors import DataError
from jaxcoda.inference.algebra import membership, part_grams, runs, summed, unit_scale
from jaxcoda.inference.inverses import inverse
from jaxcoda.inference.leverage import Cells, Codes
from jaxcoda.inference.linearization import Linearization, Scores
from jaxcoda.models import Eta, Model
from jaxcoda.models.absorbed import is_nested
from jaxcoda.runtime.parameters import flatten, positions
from jaxcoda.runtime.rows import Rows

MAX_STEPS = 60


class Expanded(NamedTuple):
    """The pairwise loss at some coefficients: its gradient in each cell's logit, and its Hessian in them."""

    coef: Float[np.ndarray, " m"]
    cells: Float[np.ndarray, "D n"]
    hessian: Float[np.ndarray, "m m"]


def both_parts(cells: Cells, total: float = 0.0) -> Cells:
    """The cells, where an event's one part is joined by the other: the rest of a `total` of 1, or a logit of 0."""
    return cells if len(cells) > 1 else np.vstack([cells, total * (total - cells)])


class Pairs:
    """The pairs of rows within the `units`, and all that varies within those: columns, and other factors' dummies.

    A pair weighs 2 w_t w_s over its unit's total, which gives a row's scores the scale of KL's own.

    Args:
        rows: The rows, without padding.
        units: Each row's unit.
        others: The rows' levels in the other absorbed factors.
        shared: How many of the by-part columns have one coefficient for all parts.
    """

    def __init__(self, rows: Rows, units: Codes, others: list[Codes], shared: int) -> None:
        self.parts, rows = len(rows.y), rows.replace(y=both_parts(rows.y, 1))
        (D, n), sizes, order = rows.y.shape, np.bincount(units), np.argsort(units, stable=True)
        later = np.cumsum(sizes)[units[order]] - 1 - np.arange(n)
        first = np.repeat(np.arange(n), later)
        second = first + 1 + np.arange(len(first)) - np.repeat(np.cumsum(later) - later, later)
        self.rows, self.units, self.first, self.second = rows, units, order[first], order[second]
        self.weighted = rows.y * (rows.weights * np.sqrt(2 / np.bincount(units, rows.weights))[units])

        def within(values: Cells) -> Cells:
            return values - summed(membership(units, 1 / sizes[units]), values).take(units, -1)

        x = within(np.concatenate([rows.x, *(codes == np.arange(1, codes.max() + 1)[:, None] for codes in others)]))
        values, vectors = np.linalg.eigh(x @ x.T / n)
        self.x = (vectors[:, values > 1e-10] / np.sqrt(values[values > 1e-10])).T @ x
        self.by_part = np.zeros((0, D, n)) if rows.by_part is None else within(rows.by_part)

        # From the coefficients to one for every column and part. A row-level column holds its last part at 0.
        k, K = len(self.x), len(self.x) + len(self.by_part)
        each = np.eye(K * D).reshape(K, D, K * D)
        self.ties = np.vstack([*each[:k, :-1], each[k : k + shared].sum(axis=1), *each[k + shared :]])

    def logits(self, coef: Float[np.ndarray, " m"]) -> Float[np.ndarray, "D n"]:
        dense, by_part = np.split((coef @ self.ties).reshape(-1, len(self.rows.y)), [len(self.x)])
        read = dense.any(axis=1)  # `linearized` asks for one column at a time
        cells = dense.T @ self.x if read.sum() != 1 else dense[read].T * self.x[read.argmax()]
        return sum((own[:, None] * column for own, column in zip(by_part, self.by_part, strict=True)), cells)

    def gradient(self, cells: Float[np.ndarray, "D n"]) -> Float[np.ndarray, " m"]:
        """The transpose of `logits`."""
        return self.ties @ np.vstack([self.x @ cells.T, np.einsum("qdn,dn->qd", self.by_part, cells)]).ravel()

    def minimize(self, start: Float[np.ndarray, "D n"]) -> Expanded:
        """The coefficients to add to the logits `start`. A Newton step is halved until it shortens the next."""
        at = self.expand(start, np.zeros(len(self.ties)))
        inverted, length = inverse(at.hessian, 1e-11), 1.0
        for _ in range(MAX_STEPS):
            step = -inverted @ self.gradient(at.cells)
            if np.abs(step).max(initial=0) < 3e-4:  # what is left after this step is about its square
                return at._replace(coef=at.coef + step)
            trial = self.expand(start, at.coef + length * step)
            gradient = self.gradient(trial.cells)
            if gradient @ inverted @ gradient < step @ at.hessian @ step:
                at, inverted, length = trial, inverse(trial.hessian, 1e-11), 1.0
            else:
                length /= 2
        raise DataError(
            "This panel is short, and its units' pairs of rows give the slopes no finite value. Use fewer terms, or "
            "pass debias=False for the uncorrected slopes."
        )

    def expand(self, start: Float[np.ndarray, "D n"], coef: Float[np.ndarray, " m"]) -> Expanded:
        logits, y, available = both_parts(start) + self.logits(coef), self.weighted, self.rows.available
        D, K = len(y), len(self.x) + len(self.by_part)
        j, k = np.triu_indices(D, 1)
        signs = membership(np.stack([j, k]), np.array([[1.0], [-1.0]])).tocsr()
        scores, grams = np.empty((D, len(self.first))), np.zeros((len(j) + D, K, K))
        left, right, touching = np.r_[j, :D], np.r_[k, :D], abs(signs)
        for run in runs(len(self.first), 8 * len(j) * (K if len(self.by_part) else 1), least=32):
            t, s = self.first[run], self.second[run]
            early, late = y.take(t, 1), y.take(s, 1)
            if available is not None:  # a comparison needs both parts on offer in both rows
                early, late = early * available.take(s, 1), late * available.take(t, 1)
            change = logits.take(t, 1) - logits.take(s, 1)
            odds = np.exp(np.maximum(change - change.max(axis=0), -600))
            chance = odds[j] / (odds[j] + odds[k])
            observed = early[j] * late[k]
            expected = (observed + early[k] * late[j]) * chance
            scores[:, run] = signs @ (expected - observed)
            curvature = expected * (1 - chance)
            x = self.x.take(t, 1) - self.x.take(s, 1)
            if len(self.by_part):
                own = self.by_part.take(t, 2) - self.by_part.take(s, 2)
                x = np.concatenate([np.broadcast_to(x[:, None], (len(x), *own.shape[1:])), own]).swapaxes(0, 1)
                grams += (x[left] * np.vstack([-curvature, touching @ curvature])[:, None]) @ x[right].mT
            else:
                grams[: len(j)] -= part_grams(x, curvature)
        if not len(self.by_part):  # all parts have the same columns, so a part's own block is the sum of its others
            grams[len(j) :] = -(touching @ grams[: len(j)].reshape(len(j), -1)).reshape(D, K, K)
        hessian = np.zeros((K, D, K, D))
        hessian[:, left, :, right], hessian[:, right, :, left] = grams, grams.mT
        n = y.shape[1]
        cells = np.array([np.bincount(self.first, own, n) - np.bincount(self.second, own, n) for own in scores])
        return Expanded(coef, cells, self.ties @ hessian.reshape(K * D, K * D) @ self.ties.T)

    def linearized(self, linear: Linearization, at: Expanded) -> tuple[Linearization, Float[np.ndarray, " P"]]:
        """KL's linearization with these scores and this curvature in the slopes; and the step to these slopes.

        The units' effects follow the slopes as they do under KL. With Z the map from the parameters to coordinates in
        which the pairwise Hessian is 1, G = Z H^-1 and S = (G Z')^-1, the inverse Hessian gains G' (S S - S) G.
        """
        scale = unit_scale(at.hessian)
        values, vectors = np.linalg.eigh(at.hessian / scale / scale[:, None])
        root = (vectors * np.sqrt(np.abs(values))).T[values > 1e-11] * scale
        model, rows, moved = self._within_units(linear)
        moments, gram = [], []
        for unit in np.eye(len(self.ties)):  # Z regresses the logits on the columns
            cells = self.logits(unit)
            cells -= cells.mean(axis=0)
            moments.append(flatten(model.backward(rows, Eta(own := cells[: self.parts], own))))
            gram.append(self.gradient(cells))
        Z, G = root @ inverse(np.array(gram), 1e-11) @ np.array(moments), np.zeros((len(root), linear.size))
        G[:, moved] = Z
        G = linear.solve(G)
        S = inverse(G[:, moved] @ Z.T, 1e-11)

        def solve(scores: np.ndarray) -> np.ndarray:
            further = scores @ G.T @ (S @ S - S) @ G  # first, since `solve` may overwrite the scores
            return linear.solve(scores) + further

        scores = Scores(at.cells[: self.parts], None)
        return dataclasses.replace(linear, scores=scores, solve=solve), root @ at.coef @ S @ G

    def _within_units(self, linear: Linearization) -> tuple[Model, Rows, Int[np.ndarray, " p"]]:
        """The model without the factors that are constant within units, its rows, and its parameters' places."""
        model, rows, places = linear.model, linear.fit.rows, np.arange(linear.columns)
        if model.absorbed is None:
            return model, rows, places
        kept = [f for f, codes in enumerate(rows.levels) if not is_nested(self.units, codes)]
        effects, own = model.absorbed.effects, positions(model).absorbed.effects
        absorbed = model.absorbed.replace(effects=tuple(effects[f] for f in kept)) if kept else None
        places = np.concatenate([places, *(own[f].ravel() for f in kept)])
        return model.replace(absorbed=absorbed), rows.replace(levels=rows.levels[kept]), places
