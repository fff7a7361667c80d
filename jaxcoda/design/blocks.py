"""How a formula's terms become runs of design columns, before any value is computed."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxcoda.design.by_part import ByPartFactor
from jaxcoda.design.factors import Composition, Factor
from jaxcoda.design.formula import PART, Term, codings
from jaxcoda.errors import DataError

Factors = Mapping[str, Factor]
INTERCEPT = Term(())


class Block(NamedTuple):
    """A run of design columns: the products of its factors' columns, the first factor varying fastest."""

    term: str
    factors: tuple[tuple[str, bool], ...]
    scale: float
    columns: range


@dataclass(frozen=True, eq=False)
class ByPart:
    """The terms that have a value for each part.

    Attributes:
        blocks: The runs of columns.
        columns: The names of the columns.
        each: Whether each column has a coefficient for each part, and not one that all parts share.
    """

    blocks: tuple[Block, ...]
    columns: tuple[str, ...]
    each: tuple[bool, ...]

    @functools.cached_property
    def terms(self) -> dict[str, list[int]]:
        """The columns of each formula term."""
        return term_columns(self.blocks)


def is_by_part(term: Term, factors: Factors) -> bool:
    return any(name == PART or isinstance(factors[name], ByPartFactor) for name in term.factors)


def row_blocks(terms: Sequence[Term], factors: Factors, start: int, absorbed: bool) -> list[Block]:
    """The blocks of terms with one value for each row. Absorbed factors take the place of the intercept."""
    own = [term for term in terms if term.factors or not absorbed]
    return _blocks([INTERCEPT] * absorbed + own, own, factors, start)


def by_part_blocks(terms: Sequence[Term], factors: Factors) -> tuple[list[Block], list[bool]]:
    """The blocks of by-part terms, and whether each has a coefficient for each part.

    What is the same for all the parts of a row moves no share, so the terms are coded as if it were in the model.
    """
    common, ordered = [INTERCEPT], []
    for term in sorted(terms, key=lambda term: len(set(term.factors) - {PART})):
        shared = Term(tuple(name for name in term.factors if name != PART))
        _check_by_part(term, shared, terms, factors)
        common.append(Term(tuple(name for name in term.factors if not isinstance(factors.get(name), ByPartFactor))))
        ordered += [term, shared] if PART in term.factors else [term]
    blocks = _blocks([*dict.fromkeys(sorted(common, key=lambda t: len(t.factors))), *ordered], terms, factors, 0)
    each = {_label(term, factors) for term in terms if PART in term.factors}
    return blocks, [block.term in each for block in blocks]


def column_names(block: Block, factors: Factors) -> list[str]:
    names = [factors[name].names(reduced) for name, reduced in reversed(block.factors)]
    return [":".join(reversed(pieces)) or "Intercept" for pieces in itertools.product(*names)]


def term_columns(blocks: Iterable[Block]) -> dict[str, list[int]]:
    terms: dict[str, list[int]] = {}
    for block in blocks:
        terms.setdefault(block.term, []).extend(block.columns)
    return terms


def product(block: Block, encode: Callable[[str, bool], Any]) -> Any:
    """A block's columns from its factors' columns, which lie on the first axis of NumPy or JAX arrays."""
    if not block.factors:
        return block.scale
    columns = encode(*block.factors[0])
    for factor in block.factors[1:]:
        outer = encode(*factor)[:, None] * columns[None]
        columns = outer.reshape(outer.shape[0] * outer.shape[1], *outer.shape[2:])
    return columns if block.scale == 1 else block.scale * columns


def _blocks(coded: Sequence[Term], wanted: Sequence[Term], factors: Factors, start: int) -> list[Block]:
    """The blocks of the `wanted` terms, in a model that has the terms `coded`."""
    spanning = frozenset(name for term in coded for name in term.factors if name != PART and factors[name].spanning)
    found, blocks = dict(zip(coded, codings(tuple(coded), spanning), strict=True)), []
    for term in wanted:
        for coding in found[term]:
            coding = tuple(entry for entry in coding if entry[0] != PART)
            stop = start + math.prod(len(factors[name].names(reduced)) for name, reduced in coding)
            blocks.append(Block(_label(term, factors), coding, term.scale, range(start, stop)))
            start = stop
    return blocks


def _label(term: Term, factors: Factors) -> str:
    labels = [factors[name].label for name in term.factors if name != PART]
    return ":".join(labels + ["part"] * (PART in term.factors)) or "Intercept"


def _check_by_part(term: Term, shared: Term, terms: Sequence[Term], factors: Factors) -> None:
    label = _label(term, factors)
    if not is_by_part(shared, factors):
        raise DataError(
            f"The term {label} has no by-part variable. Every part already has its own intercept, and its own "
            "coefficient on a column with one value for each row. Cross only by-part variables: log(price):part."
        )
    if any(isinstance(factors[name], Composition) for name in shared.factors):
        raise DataError(f"The term {label} crosses a by-part variable with a composition. Use one of its log-ratios.")
    if PART in term.factors and any(set(other.factors) == set(shared.factors) for other in terms):
        raise DataError(f"{label} gives each part its own coefficient, so leave out {_label(shared, factors)}.")
