"""How a formula's terms become runs of design columns, before any value is computed."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxcoda.design.by_part import ByPartFactor
from jaxcoda.design.factors import Composition, Factor
from jaxcoda.design.formula import PART, Term, codings
from jaxcoda.errors import DataError

Factors = Mapping[str, Factor]
Codings = tuple[tuple[tuple[str, bool], ...], ...]
"""For each block of a term, its factors and whether each loses a level."""
INTERCEPT = Term(())


class Block(NamedTuple):
    """A run of design columns: the products of its factors' columns, the first factor varying fastest.

    If it lacks some of those products, `kept` has the positions of the others.
    """

    term: str
    factors: tuple[tuple[str, bool], ...]
    scale: float
    columns: range
    kept: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class ByPartTerms:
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


def row_blocks(terms: Sequence[Term], factors: Factors, start: int, absorbed: Sequence[Term]) -> list[Block]:
    """The blocks of terms with one value for each row, coded as if the terms `absorbed` were in the model."""
    own = [term for term in terms if term.factors or not absorbed]
    return _blocks(
        _codings(sorted([*own, *absorbed], key=lambda term: len(term.factors)), factors), own, factors, start
    )


def by_part_blocks(terms: Sequence[Term], beside: Sequence[Term], factors: Factors) -> tuple[list[Block], set[str]]:
    """The blocks of by-part terms, and the terms that have a coefficient for each part.

    What is the same for all the parts of a row moves no share, so a term that covers every part is coded as if that
    were in the model. A factor that lacks a part, such as the outside good, sums to something that does move shares,
    so it loses a level only to the row-level terms `beside` it, or to by-part terms that cover the same parts.
    """
    covering: dict[frozenset[int], list[Term]] = {}
    for term in sorted(terms, key=lambda term: len(_shared(term).factors)):
        _check_by_part(term, _shared(term), terms, factors)
        covering.setdefault(_lacking(term, factors), []).append(term)
    coded: dict[Term, Codings] = {}
    for lacking, own in covering.items():
        rests = (Term(tuple(f for f in _shared(t).factors if not isinstance(factors[f], ByPartFactor))) for t in own)
        common = [*beside] if lacking else [INTERCEPT, *rests]
        common += [Term((*term.factors, PART)) for term in beside]  # a row-level term has a coefficient for each part
        common += [_shared(term) for term in terms if PART in term.factors and term not in own]
        ordered = [entry for term in own for entry in (term, _shared(term))]
        found = _codings([*sorted(common, key=lambda term: len(term.factors)), *ordered], factors)
        for term in own:
            coded[term] = found[term]
            _check_moves_shares(term, found[term], factors, bool(lacking))
    return _blocks(coded, terms, factors, 0), {_label(term, factors) for term in terms if PART in term.factors}


def column_names(block: Block, factors: Factors) -> list[str]:
    names = [factors[name].names(reduced) for name, reduced in reversed(block.factors)]
    every = [":".join(reversed(pieces)) or "Intercept" for pieces in itertools.product(*names)]
    return every if block.kept is None else [every[i] for i in block.kept]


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
    columns = columns if block.kept is None else columns[np.array(block.kept)]
    return columns if block.scale == 1 else block.scale * columns


def _shared(term: Term) -> Term:
    """The term with one coefficient for all the parts."""
    return Term(tuple(name for name in term.factors if name != PART), term.scale)


def _lacking(term: Term, factors: Factors) -> frozenset[int]:
    """The positions of the parts for which a by-part term has no value."""
    varying = (factor for name in term.factors if isinstance(factor := factors.get(name), ByPartFactor))
    sources = (source for factor in varying for source in factor.cells.sources.values())
    return frozenset(j for source in sources for j, column in enumerate(source.columns) if column is None)


def _codings(terms: Sequence[Term], factors: Factors) -> dict[Term, Codings]:
    """How each term of a model is coded."""
    terms = tuple(dict.fromkeys(terms))
    spanning = frozenset(name for term in terms for name in term.factors if name != PART and factors[name].spanning)
    return dict(zip(terms, codings(terms, spanning), strict=True))


def _blocks(found: Mapping[Term, Codings], wanted: Sequence[Term], factors: Factors, start: int) -> list[Block]:
    blocks = []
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


def _check_moves_shares(term: Term, coded: Codings, factors: Factors, lacking: bool) -> None:
    """Refuse a coding in which some columns sum to one number for all the parts of a row."""
    for coding in coded:
        own = [(factors[name], reduced) for name, reduced in coding if isinstance(factors.get(name), ByPartFactor)]
        if not own or (not lacking and all(factor.spanning and not reduced for factor, reduced in own)):
            raise DataError(
                f"{_label(term, factors)} needs its lower-order terms. Keep the intercept, and add each of its "
                "variables that has one value for each row as a term of its own."
            )
