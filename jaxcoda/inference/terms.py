"""Finding the design columns that a user names."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.design.factors import Categorical
from jaxcoda.design.frames import as_names
from jaxcoda.design.matrix import Design
from jaxcoda.errors import DataError, listing, unknown
from jaxcoda.inference.constraints import read_constraints, spelling


class Chosen(NamedTuple):
    """Positions among the row-level columns, and among the by-part columns."""

    columns: list[int]
    by_part: list[int]

    def names(self, design: Design) -> list[str]:
        return [design.columns[i] for i in self.columns] + [design.by_part.columns[i] for i in self.by_part]  # type: ignore[union-attr]


def formula_terms(design: Design) -> dict[str, Chosen]:
    """The columns of each term of the formula."""
    found = {term: Chosen(columns, []) for term, columns in design.terms.items()}
    return found | {
        term: Chosen([], columns) for term, columns in (design.by_part.terms.items() if design.by_part else ())
    }


def choose(design: Design, given: Any, terms: dict[str, Chosen] | None = None) -> Chosen:
    """The columns of some terms or single columns, however they are spaced, quoted or ordered in an interaction."""
    known: dict[str, Chosen] = {}
    for i, name in enumerate(design.columns):
        known.setdefault(name, Chosen([], [])).columns.append(i)
    known |= {name: Chosen([], [i]) for i, name in enumerate(design.by_part.columns if design.by_part else ())}
    known |= terms or formula_terms(design)
    spelled = {_unordered(name): name for name in known}
    if not (names := as_names(given, "The terms")):
        raise DataError("Name at least one term or design column.")
    for name in names:
        if name not in known and _unordered(name) not in spelled:
            raise unknown("term", name, known)
    found = [known[name if name in known else spelled[_unordered(name)]] for name in names]
    return Chosen(*(sorted({i for positions in kind for i in positions}) for kind in zip(*found, strict=True)))


def factor_levels(design: Design, term: object) -> dict[str, Float[np.ndarray, " c"]]:
    """If the term is one factor, each level's row-level columns under the name `factor[level]`; else nothing."""
    for block in design.blocks:
        if len(block.factors) == 1 and block.kept is None and spelling(block.term) == spelling(str(term)):
            ((name, reduced),) = block.factors
            if isinstance(factor := design.factors[name], Categorical):
                rows = np.zeros((len(factor.levels), len(design.columns)))
                rows[:, block.columns] = factor.contrasts.get_coding_matrix(list(factor.levels), reduced_rank=reduced)
                return {
                    f"{block.term}[{level}]": block.scale * row for level, row in zip(factor.levels, rows, strict=True)
                }
    return {}


def combination(design: Design, text: str) -> Float[np.ndarray, " c"]:
    """The weights of the row-level columns in one of them, or in a sum such as "a + a:b" or "g[b] - g[a]"."""
    try:
        chosen = choose(design, text)
    except DataError:
        if not isinstance(text, str) or not set(text) & set("+-*/["):
            raise
        return _sum_of_columns(design, text)
    if chosen.by_part:
        raise DataError(
            f"{text!r} belongs to a part, not to a row. See its coefficient in tidy(), or its elasticities."
        )
    if len(chosen.columns) > 1:
        raise DataError(
            f"{text!r} has several columns. Name one, or a sum of some: {listing(chosen.names(design), 12)}."
        )
    return 1.0 * (np.arange(len(design.columns)) == chosen.columns[0])


def _sum_of_columns(design: Design, text: str) -> Float[np.ndarray, " c"]:
    columns = dict(zip(design.columns, np.eye(len(design.columns)), strict=True))
    known = {name: row for term in design.terms for name, row in factor_levels(design, term).items()}
    known |= {term: columns[design.columns[own[0]]] for term, own in design.terms.items() if len(own) == 1}
    known |= {":".join(name.split(":")[::-1]): row for name, row in columns.items()} | columns
    unread = DataError(f"Cannot read {text!r} as a column, or as a sum of multiples of: {listing(design.columns, 12)}.")
    try:
        weights, constant = read_constraints(pd.MultiIndex.from_product([known, [""]]), text, {})
    except DataError:
        raise unread from None
    if len(weights) > 1 or constant.any():
        raise unread
    if not (found := weights[0] @ np.array(list(known.values()))).any():
        raise DataError(f"{text!r} is always 0. Name a level other than the base, or the difference of two.")
    return found


def _unordered(name: str) -> tuple[str, ...]:
    return tuple(sorted(spelling(name).split(":")))
