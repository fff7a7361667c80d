"""Pinned parts: one that is zero, or never on offer, throughout a level has the share 0 there, the limit of the fit."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcoda.design.matrix import Design
from jaxcoda.errors import listing
from jaxcoda.estimation.projection import Factors, Projected, Projection, distinct_rows
from jaxcoda.models import level_sums
from jaxcoda.runtime.rows import Rows


class Level(NamedTuple):
    """A level of the row-level terms that lacks some `parts`. Those that were `available` there are observed zeros."""

    label: str
    rows: Bool[np.ndarray, " size"]
    parts: Bool[np.ndarray, " D"]
    available: Bool[np.ndarray, " D"]


@dataclass(frozen=True, eq=False)
class Separation:
    """The levels that lack a part: of the row-level terms, and for each absorbed factor as levels x parts."""

    levels: list[Level]
    absorbed: tuple[Bool[np.ndarray, "L D"], ...]
    factors: Factors

    @classmethod
    def of_factors(cls, rows: Rows, factors: Factors) -> "Separation":
        """That of the absorbed factors alone. A scalar response is lacking only where a level has no rows."""
        present = ((rows.y > 0) | (len(rows.y) == 1)) & (rows.weights > 0)
        pairs = zip(factors.codes, factors.sizes, strict=True)
        return cls([], tuple(level_sums(present, codes, size) == 0 for codes, size in pairs), factors)

    @classmethod
    def find(cls, design: Design, frame: pd.DataFrame, rows: Rows, factors: Factors) -> "Separation | None":
        """`rows.available` holds what the user declared."""
        if rows.y.all():
            return None
        present, size = (rows.y > 0) & (rows.weights > 0), len(rows.weights)
        own = cls.of_factors(rows, factors)
        available = (rows.cell_weights > 0) & ~own.absorbed_cells(rows)
        levels = []
        for label, names, codes in design.cells(frame):
            codes = np.pad(codes, (0, size - len(codes)), constant_values=codes[0])
            lacking, chances = level_sums(present, codes, len(names)) == 0, level_sums(available, codes, len(names)) > 0
            for i in np.flatnonzero(lacking.any(axis=1) & ~lacking.all(axis=1)):
                levels.append(Level(f"{label} = {names[i]!r}", codes == i, lacking[i], chances[i]))
        return cls(levels, own.absorbed, factors) if levels or any(map(np.any, own.absorbed)) else None

    def absorbed_cells(self, rows: Rows) -> Bool[np.ndarray, "D size"]:
        cells = np.zeros(rows.y.shape, bool)
        for lacking, codes in zip(self.absorbed, self.factors.codes, strict=True):
            cells |= lacking[codes].T
        return cells

    def pin(self, rows: Rows) -> "Pinned":
        """Pin the levels that the whitened design of `rows` can single out."""
        inside = np.array([level.rows for level in self.levels], float).reshape(-1, len(rows.weights))
        found = Projection(rows.x, self.factors, rows.weights)(inside)
        spanned = np.abs(found.residuals).max(axis=1) < 1e-6
        levels = [level for level, kept in zip(self.levels, spanned, strict=True) if kept]
        cells = self.absorbed_cells(rows)
        for level in levels:
            cells[np.ix_(level.parts, level.rows)] = True
        return Pinned(self, levels, Projected(*(a[spanned] for a in found)), cells)


@dataclass(frozen=True, eq=False)
class Pinned:
    """The `levels` at which a design pins parts, the coefficients of their `indicators`, and all pinned `cells`."""

    separation: Separation
    levels: list[Level]
    indicators: Projected
    cells: Bool[np.ndarray, "D size"]

    def unidentified(self, rows: Rows) -> Float[np.ndarray, "D k k"]:
        """For each part, the projector on the coefficients that only its pinned cells would determine.

        A column of zeros, such as one that a null model drops, is determined by no cells, and is left to the solver.
        """
        projectors, read = np.zeros((len(rows.y), len(rows.x), len(rows.x))), rows.x.any(axis=1)[:, None]
        for parts in distinct_rows(self.cells):
            if (cells := self.cells[parts[0]]).any():
                null = Projection(rows.x, self.separation.factors, rows.weights * ~cells).null * read
                projectors[parts] = null @ null.T
        return projectors

    def limits(self, projectors: np.ndarray, to_raw: np.ndarray) -> Float[np.ndarray, "c D"]:
        """For each raw coefficient: 0 if it is finite, the infinity to which it runs, or NaN if it is undetermined."""
        unit = to_raw / np.abs(to_raw).max(axis=1, keepdims=True, initial=1e-300)
        free = np.einsum("ca,dab,cb->cd", unit, projectors, unit, optimize=True) > 1e-12
        rising, falling, open_ended = np.zeros((3, *free.shape), bool)
        for level, coef in zip(self.levels, self.indicators.coef, strict=True):
            raw = unit @ coef / max(np.abs(coef).max(), 1e-6)
            falling |= np.outer(raw > 1e-6, level.parts & level.available)
            rising |= np.outer(raw < -1e-6, level.parts & level.available)
            open_ended |= np.outer(np.abs(raw) > 1e-6, level.parts & ~level.available)
        limit = np.where(open_ended | (rising == falling), np.nan, np.where(rising, np.inf, -np.inf))
        return np.where(free, limit, 0)

    def notice(self, parts: tuple[str, ...], absorbed: list[str]) -> str:
        places = [f"{parts[j]!r} where {level.label}" for level in self.levels for j in np.flatnonzero(level.parts)]
        for label, lacking in zip(absorbed, self.separation.absorbed, strict=True):
            counts = lacking.sum(axis=0)
            places += [f"{parts[j]!r} in {counts[j]:,} of the levels of {label}" for j in np.flatnonzero(counts)]
        shown = " Its coefficients there are infinite, or NaN if undetermined, and have no errors." * bool(self.levels)
        return (
            f"A part that is zero or never on offer throughout a level is fitted as exactly 0 there: {listing(places)}."
            f"{shown}"
        )
