"""The two things that reading a table gives: the model's `Specification`, and the `Sample` of rows fitted."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxcoda.design.compositions import Parts
from jaxcoda.design.family import Family
from jaxcoda.design.formula import split_instruments
from jaxcoda.design.levels import is_short
from jaxcoda.design.long import Long
from jaxcoda.design.matrix import Design
from jaxcoda.design.response import Response
from jaxcoda.design.survey import Strata
from jaxcoda.losses.cox import risk_layout
from jaxcoda.special import is_whole
from jaxcoda.transforms.limits import BelowLimit
from jaxcoda.transforms.replacement import Replaced


@dataclass(frozen=True, eq=False)
class Specification:
    """What a model is, and how it reads any rows. It holds none of them.

    Attributes:
        formula: As the user wrote it.
        parts: The compositions that were declared.
        family: The loss and the link.
        response: The left side.
        design: What the model of the mean reads.
        precision: The design of the log precision, if the loss has one.
        weights: The name of the weights' column.
        cluster: The names of the clusters' columns: none, one or two.
        restricted: Whether the user declared which parts were on offer, so that new rows must too.
        replaced: The zero replacements made, by composition.
        taken: The columns that a `.` in the formula skips.
        long: The layout of a long table.
        strata: The name of the strata's column.
        frequencies: The name of the column by which the rows fitted were repeated.
        line_cluster: In place of `cluster`, the clusters' columns if they differ between the lines of a row.
        total: If some parts of the response are expressions, a design whose offset is their sum.
    """

    formula: str
    parts: Parts
    family: Family
    response: Response
    design: Design
    precision: Design | None
    weights: str | None
    cluster: tuple[str, ...]
    restricted: bool
    replaced: dict[str, Replaced]
    taken: tuple[str, ...]
    long: Long | None = None
    strata: str | None = None
    frequencies: str | None = None
    line_cluster: tuple[str, ...] = ()
    total: Design | None = None

    @property
    def instrumented(self) -> bool:
        return split_instruments(self.formula) is not None

    @property
    def imputed(self) -> dict[str, BelowLimit]:
        """The rule of each composition that had values under a detection limit."""
        return {name: own.rule for name, own in self.replaced.items() if own.count and isinstance(own.rule, BelowLimit)}

    @property
    def by_part(self) -> dict[str, tuple[str | None, ...]]:
        """The by-part variables that were declared, with their columns. `prepare` takes this as `by_part`."""
        return {name: source.columns for name, source in self.design.names.by_part.items()}


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows fitted.

    Attributes:
        frame: The rows, in the columns used. A long table has been pivoted, and rows repeated by their frequencies.
        kept: Which rows of the table given (or of its pivot) those are.
        dropped: The labels of the rows left out for a missing value or a weight of 0.
        y: The response as fitted: closed, and with any zeros replaced. A scalar response is one part.
        totals: Each row's total before it was closed.
        weights: Weights that sum to 1.
        available: Which parts were on offer, by `available` and by the lines of a long table.
        clusters: Each row's cluster number, in each of one or two ways.
        blanks: If blanks took most rows, the sentence that `naming_blanks` adds to errors.
        strata: A survey's strata.
        repeats: How often each row that was kept occurs in `frame`. A saved fit does not hold it.
        spells: For survival, each row's entry, exit and stratum's number.
    """

    frame: pd.DataFrame
    kept: Bool[np.ndarray, " given"]
    dropped: pd.Index
    y: Float[np.ndarray, "D n"]
    totals: Float[np.ndarray, " n"]
    weights: Float[np.ndarray, " n"]
    available: Bool[np.ndarray, "D n"] | None
    clusters: Int[np.ndarray, "ways n"] | None
    blanks: str = ""
    strata: Strata | None = None
    repeats: Int[np.ndarray, " kept"] | int = 1
    spells: Float[np.ndarray, "3 n"] | None = None

    @property
    def n(self) -> int:
        return len(self.frame)

    @functools.cached_property
    def risk(self) -> Int[np.ndarray, "2..4 n"] | None:
        """See `risk_layout`."""
        return None if self.spells is None else risk_layout(self.spells, self.y[0])

    @functools.cached_property
    def is_whole(self) -> bool:
        """Whether the response's amounts are whole numbers, as counts are."""
        return bool(is_whole(self.y * self.totals).all())

    @property
    def observed(self) -> Float[np.ndarray, "n D"]:
        return self.y.T

    @property
    def units(self) -> Int[np.ndarray, " n"]:
        """The number of each row's independent unit: its cluster in the first way, or itself."""
        return np.arange(self.n) if self.clusters is None else self.clusters[0]

    @property
    def sets(self) -> Int[np.ndarray, " n"] | None:
        """Each row's matched set: its baseline for survival, where those are as short as a short panel's units.

        A baseline of over √n rows would outweigh the others, and its rows are nearly independent, so each is a set.
        """
        if self.spells is None:
            return None
        sizes = np.bincount(baselines := self.spells[2].astype(int))
        if not (small := sizes**2 <= self.n).any() or not is_short(small.sum(), sizes @ small):
            return None
        return np.unique(np.where(small[baselines], baselines, len(sizes) + np.arange(self.n)), return_inverse=True)[1]

    @property
    def blocks(self) -> Int[np.ndarray, " n"]:
        """What folds and the bootstrap keep whole: the `units`; or, without clusters and strata, any `sets`."""
        return self.sets if self.sets is not None and self.clusters is None and self.strata is None else self.units
