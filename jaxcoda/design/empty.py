"""The empty cells of interactions: combinations of levels that no row reaches, and so have no coefficient.

A term with all its lower-order terms spans one column for each cell. An empty cell's column is 0 in the rows fitted,
so it ties the coded columns together, and one of those must go. Under a coding without a base level it is the cell's
own. Whichever goes, the fit is the same, and only a row in that cell has no prediction. The other columns of the tie
then make other comparisons than their names say, so their coefficients are not reported.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxcoda.design.blocks import Block, Factors, column_names, product
from jaxcoda.design.by_part import ByPartFactor
from jaxcoda.design.factors import Categorical, Composition, Factor
from jaxcoda.errors import DataError, in_rows, listing

Nonzero = Callable[[str], Bool[np.ndarray, "k D n"]]
"""Where a factor's columns are not 0, with no level lost. D is 1 unless it has a value for each part."""


def without_empty(blocks: Sequence[Block], factors: Factors, nonzero: Nonzero) -> tuple[list[Block], list[Block]]:
    """The blocks less a column for each empty cell; and for each term that has such cells, a block of just those."""
    kept: list[Block] = []
    empty, start = [], blocks[0].columns.start if blocks else 0
    for term, group in itertools.groupby(blocks, lambda block: block.term):
        own = list(group)
        names = list(dict.fromkeys(name for block in own[::-1] for name, _ in block.factors))
        sizes = [len(factors[name].names(False)) for name in names]
        whole = Block(term, tuple((name, False) for name in names), 1, range(0))
        needed = np.ones(sum(len(block.columns) for block in own), bool)
        if len(names) > 1 and max(sizes) > 1 and len(cells := _unreached(whole, sizes, factors, nonzero)):
            levels = dict(zip(names, np.unravel_index(cells, sizes, order="F"), strict=True))
            ties = np.concatenate([_coordinates(block, levels, factors) for block in own])
            if not (tied := _last_tied(ties)).all():  # a term with nothing left is refused, as any constant is
                needed = ~tied
                empty.append(whole._replace(columns=range(len(cells)), kept=tuple(cells.tolist())))
        for block, marks in zip(own, np.split(needed, np.cumsum([len(b.columns) for b in own])), strict=False):
            if size := int(marks.sum()):
                positions = None if marks.all() else tuple(np.flatnonzero(marks).tolist())
                kept.append(block._replace(columns=range(start, start := start + size), kept=positions))
    return kept, empty


def undetermined(empty: Sequence[Block], blocks: Sequence[Block], factors: Factors) -> list[str]:
    """The columns whose coefficients, as they are named, would need a row in an empty cell."""
    found: list[str] = []
    for cells in empty:
        names = [name for name, _ in cells.factors]
        sizes = [len(factors[name].names(False)) for name in names]
        levels = dict(zip(names, np.unravel_index(np.array(cells.kept), sizes, order="F"), strict=True))
        numbers = {name for name in names if not factors[name].spanning}  # a block without them has no part in the tie
        for block in (block for block in blocks if numbers <= dict(block.factors).keys() <= levels.keys()):
            ties = np.broadcast_to(_coordinates(block, levels, factors), (len(block.columns), len(cells.columns)))
            found += itertools.compress(column_names(block, factors), (np.abs(ties) > 1e-10).any(axis=1))
    return list(dict.fromkeys(found))


def check_reached(empty: Sequence[Block], factors: Factors, nonzero: Nonzero, index: pd.Index) -> None:
    """Refuse rows that lie in an empty cell."""
    for block in empty:
        if (inside := product(block, lambda name, _: nonzero(name)).any(axis=1)).any():
            cells = listing(itertools.compress(column_names(block, factors), inside.any(axis=1)), 3)
            raise DataError(
                f"No row fitted lies in {cells}, so there is no prediction {in_rows(index[inside.any(axis=0)])}. Leave "
                "those rows out. For the effect of a treatment, give `at` the treated rows."
            )


def _unreached(whole: Block, sizes: list[int], factors: Factors, nonzero: Nonzero) -> Int[np.ndarray, " cells"]:
    """The positions of the empty cells. A composition's columns sum to 0, so they stay or go together."""
    reached = product(whole, lambda name, _: nonzero(name)).any(axis=(1, 2)).reshape(sizes, order="F")
    together = tuple(i for i, (name, _) in enumerate(whole.factors) if isinstance(factors[name], Composition))
    return np.flatnonzero(~np.broadcast_to(reached.any(together, keepdims=True), sizes).ravel(order="F"))


def _coordinates(block: Block, levels: dict[str, np.ndarray], factors: Factors) -> Float[np.ndarray, "c cells"]:
    """The coefficients of a block's columns in the sum that gives each cell's own column."""
    coded = dict(block.factors)

    def own(name: str, reduced: bool) -> np.ndarray:
        return _inverse_coding(factors[name], reduced)[1:, levels[name]]

    absent = (_inverse_coding(factors[name], True)[0, at] for name, at in levels.items() if name not in coded)
    return functools.reduce(np.multiply, absent, product(block._replace(scale=1), own))


def _inverse_coding(factor: Factor, reduced: bool) -> Float[np.ndarray, "1+k L"]:
    """Each of a factor's full columns as a sum of the constant and of its coded columns."""
    factor = factor.inner if isinstance(factor, ByPartFactor) else factor
    size = len(factor.names(False))
    if len(factor.names(reduced)) == size:
        return np.eye(size + 1, size, -1)
    coding = np.eye(size)[:, 1:]
    if isinstance(factor, Categorical):
        coding = np.asarray(factor.contrasts.get_coding_matrix(list(factor.levels), reduced_rank=True), float)
    return np.linalg.inv(np.column_stack([np.ones(size), coding]))


def _last_tied(ties: Float[np.ndarray, "c cells"]) -> Bool[np.ndarray, " c"]:
    """The columns that the ties express by earlier ones, by Gaussian elimination from the last column."""
    tied = np.zeros(len(ties), bool)
    for j in reversed(range(len(ties))):
        if len(cells := np.flatnonzero(np.abs(ties[j]) > 1e-10)):
            pivot, tied[j] = np.abs(ties[j]).argmax(), True
            ties[:, cells] -= np.outer(ties[:, pivot], ties[j, cells] / ties[j, pivot])
    return tied
