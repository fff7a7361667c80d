"""A factor of many levels that is a term by itself: the solver absorbs it, and its effects become its coefficients."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.design.matrix import Design
from jaxcoda.design.problem import Problem

MANY_LEVELS = 40
"""From this many levels, absorbing a factor is faster than carrying its dummies."""


class Fold(NamedTuple):
    """The factor's term, its dummy `columns`, any `intercept` that stands for its first level, and the rows' levels."""

    term: str
    columns: range
    intercept: int | None
    codes: Int[np.ndarray, " size"]
    problem: Problem

    @property
    def levels(self) -> int:
        return len(self.columns) + (self.intercept is not None)

    @property
    def replaced(self) -> list[int]:
        """The columns that the effects stand for."""
        return [*self.columns, *([] if self.intercept is None else [self.intercept])]

    def place(self, effects: Float[np.ndarray, "... L d"], coef: Float[np.ndarray, "... c d"]) -> None:
        """Write the levels' effects into the raw coefficients."""
        if self.intercept is not None:
            coef[..., self.intercept, :] = effects[..., 0, :]
            effects = effects[..., 1:, :] - effects[..., :1, :]
        coef[..., self.columns.start : self.columns.stop, :] = effects

    def gather(self, gradient: Float[np.ndarray, "... c d"]) -> Float[np.ndarray, "... L d"]:
        """The transpose of `place`."""
        own = gradient[..., self.columns.start : self.columns.stop, :]
        if self.intercept is None:
            return own
        return np.concatenate([gradient[..., [self.intercept], :] - own.sum(axis=-2, keepdims=True), own], axis=-2)


def largest_factor(design: Design) -> tuple[str, range]:
    """The term and the columns of the largest factor of many levels that stands alone; or no columns."""
    labels = {factor.label for factor in design.categorical}
    alone = [(b.term, b.columns) for b in design.blocks if b.term in labels and len(b.columns) >= MANY_LEVELS - 1]
    return max(alone, key=lambda entry: len(entry[1]), default=("", range(0)))


def find_fold(problem: Problem) -> Fold | None:
    """The factor to absorb, if its columns are plain dummies."""
    design, family = problem.spec.design, problem.spec.family
    term, columns = largest_factor(design)
    if not columns or design.absorbed or not (family.loss.smooth and family.link.linear) or family.loss.models_total:
        return None
    if not family.loss.separable:
        return None
    dummies, intercept = problem.x[columns.start : columns.stop], design.terms.get("Intercept", [None])[0]
    counts, codes = np.array([np.ones(len(columns)), np.arange(1, len(columns) + 1)]) @ dummies
    if np.count_nonzero(dummies) != counts.sum() or not np.isin(counts, (0, 1)).all() or dummies.max() != 1:
        return None
    fold = Fold(term, columns, intercept, codes.astype(np.int32) - (intercept is None), problem)
    if fold.codes.min() < 0 or not np.bincount(fold.codes, minlength=fold.levels).all():
        return None
    return fold if intercept is None or problem.x[intercept, 0] == 1 else None
