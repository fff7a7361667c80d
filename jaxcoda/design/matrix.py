"""A `Design`: the right side of a formula as learned on the data, which turns any rows into design columns."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.design.columns import Columns
from jaxcoda.design.compositions import locate, read_amounts
from jaxcoda.design.factors import Categorical, Composition, Factor, Numeric, Variables, learn_factor
from jaxcoda.design.formula import Names, Term, codings
from jaxcoda.design.replacement import Replaced
from jaxcoda.errors import DataError
from jaxcoda.simplex import helmert_basis

MAX_VALUES = 500_000_000
"""The most values in a design or a response: 4 GB."""


class Block(NamedTuple):
    """A run of design columns: the products of its factors' columns, the first factor varying fastest."""

    term: str
    factors: tuple[tuple[str, bool], ...]
    scale: float
    columns: range


@dataclass(eq=False)
class Design:
    """One or more right-hand sides, side by side.

    Attributes:
        names: The aliases, and what they stand for.
        replaced: The zero replacement of each covariate composition that has one.
        reading: How each column of the table is read.
        factors: Each factor, by its expression.
        blocks: The runs of columns.
        columns: The names of the columns. A composition has one for each part.
        spans: The columns of each right-hand side.
    """

    names: Names
    replaced: dict[str, Replaced] = field(default_factory=dict)
    reading: Columns = field(default_factory=Columns)
    factors: dict[str, Factor] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)

    def learn(self, sides: Sequence[Sequence[Term]], frame: pd.DataFrame) -> Variables:
        """Learn levels and transform states from the rows to be fitted, and return those rows' variables."""
        expressions = list(dict.fromkeys(factor for terms in sides for term in terms for factor in term.factors))
        for expression in expressions:
            self._check_compositions(expression)
        self.reading.learn(self.names, expressions, frame)
        variables = self.variables(frame)
        for expression in expressions:
            source, label = self.names.sources.get(expression), self.names.show(expression)
            if source is not None and source.kind == "composition":
                self.factors[expression] = Composition(expression, label, parts=source.columns)
            else:
                labeled = self.reading.as_labels(expression, variables)
                self.factors[expression] = learn_factor(expression, label, labeled, len(frame))
        for terms in sides:
            self._add_side(tuple(terms), len(frame))
        return variables

    def variables(self, frame: pd.DataFrame) -> Variables:
        """Read and check what the formulas use, from rows that have no missing cell."""
        variables: dict[str, Any] = {}
        for alias, source in self.names.sources.items():
            if source.kind == "composition":
                variables[alias] = self._positive(source.name, source.columns, frame)
            elif source.kind == "total":
                variables[alias] = pd.Series(np.log(read_amounts(frame, source.columns).sum(axis=0)))
            else:
                variables[alias] = self.reading.read(alias, frame[source.name], source)
        return variables

    def matrix(self, variables: Variables, index: pd.Index, out: np.ndarray | None = None) -> Float[np.ndarray, "c n"]:
        """The design, with rows on the last axis."""
        out = np.empty((len(self.columns), len(index))) if out is None else out
        encode = functools.lru_cache(4)(lambda name, reduced: self.factors[name].encode(variables, index, reduced))
        with np.errstate(over="ignore"):
            for block in self.blocks:
                out[block.columns.start : block.columns.stop] = product(block, encode)
        return out

    def basis(self, span: range) -> Float[np.ndarray, "c k"]:
        """An orthonormal basis of the coefficients that a side's columns allow: a composition's sum to zero."""

        def own(name: str, reduced: bool) -> np.ndarray:
            size = len(self.factors[name].names(reduced))
            return helmert_basis(size) if isinstance(self.factors[name], Composition) else np.eye(size)

        blocks = [block for block in self.blocks if block.columns.start in span]
        kron: Any = np.kron
        pieces = [functools.reduce(kron, (own(*f) for f in reversed(b.factors)), np.eye(1)) for b in blocks]
        basis, column = np.zeros((len(span), sum(piece.shape[1] for piece in pieces))), 0
        for block, piece in zip(blocks, pieces, strict=True):
            row = block.columns.start - span.start
            basis[row : row + len(piece), column : column + piece.shape[1]] = piece
            column += piece.shape[1]
        return basis

    @functools.cached_property
    def terms(self) -> dict[str, list[int]]:
        """The columns of each formula term, in the formula's order."""
        terms: dict[str, list[int]] = {}
        for block in self.blocks:
            terms.setdefault(block.term, []).extend(block.columns)
        return terms

    @property
    def categorical(self) -> list[Categorical]:
        return [factor for factor in self.factors.values() if isinstance(factor, Categorical)]

    def groupings(self, frame: pd.DataFrame) -> list[tuple[str, Any, np.ndarray]]:
        """The label, levels and rows' level numbers of each factor, and of each numeric term with just two values."""
        binary = [factor for factor in self.factors.values() if isinstance(factor, Numeric) and factor.two_valued]
        if not (self.categorical or binary):
            return []
        variables, index = self.variables(frame), frame.index
        found: list[Any] = [(f.label, f.levels, f.codes(variables, index)) for f in self.categorical]
        for factor in binary:
            levels, codes = np.unique(factor.encode(variables, index, False)[0], return_inverse=True)
            found.append((factor.label, levels.tolist(), codes))
        return found

    def cells(self, frame: pd.DataFrame) -> list[tuple[str, Any, np.ndarray]]:
        """`groupings`, and in the same form the combinations of levels that occur where a term crosses several."""
        found = {label: (label, levels, codes) for label, levels, codes in self.groupings(frame)}
        for block in self.blocks:
            crossed = [found[label] for name, _ in block.factors if (label := self.factors[name].label) in found]
            if len(crossed) > 1 and (label := ":".join(entry[0] for entry in crossed)) not in found:
                pairs, codes = np.unique([entry[2] for entry in crossed], axis=1, return_inverse=True)
                levels = [tuple(entry[1][i] for entry, i in zip(crossed, pair, strict=True)) for pair in pairs.T]
                found[label] = (label, levels, codes.ravel())
        return list(found.values())

    def _check_compositions(self, expression: str) -> None:
        for alias, source in self.names.used(expression).items():
            if source.kind == "composition" and alias != expression:
                raise DataError(
                    f"{source.name!r} is a composition, and cannot stand inside {self.names.show(expression)}. It "
                    f"enters by its log-ratios: write {source} alone or in an interaction, or log_total({source})."
                )

    def _positive(self, name: str, parts: tuple[str, ...], frame: pd.DataFrame) -> np.ndarray:
        amounts = read_amounts(frame, parts)
        if name in self.replaced:
            self.replaced[name].check_units(name, amounts, frame.index)
            return self.replaced[name].rule.apply(amounts, parts, frame.index)
        if not amounts.all():
            raise DataError(
                f"The covariate composition {name!r} enters by logarithms, but has zeros: "
                f"{locate(amounts == 0, parts, frame.index)}. Fit with a rule for it in its own units, "
                f"zeros={{{name!r}: ZeroReplacement(value=...)}}, or amalgamate parts."
            )
        return amounts

    def _add_side(self, terms: tuple[Term, ...], n: int) -> None:
        start = len(self.columns)
        spanning = frozenset(f for term in terms for f in term.factors if self.factors[f].spanning)
        for term, blocks in zip(terms, codings(terms, spanning), strict=True):
            label = ":".join(self.factors[name].label for name in term.factors) or "Intercept"
            for block in blocks:
                names = [self.factors[name].names(reduced) for name, reduced in block]
                stop = len(self.columns) + math.prod(map(len, names))
                if stop * n > MAX_VALUES:
                    raise DataError(
                        f"With {label}, the design has {stop:,} columns for {n:,} rows, and the limit is "
                        f"{MAX_VALUES:,} values (4 GB). Use fewer levels, terms or rows."
                    )
                self.blocks.append(Block(label, block, term.scale, range(len(self.columns), stop)))
                self.columns += [":".join(reversed(c)) or "Intercept" for c in itertools.product(*reversed(names))]
        if len(self.columns) == start:
            raise DataError("The formula has no terms on its right side. For the mean alone, write '~ 1'.")
        self.spans.append(range(start, len(self.columns)))


def product(block: Block, encode: Callable[[str, bool], Any]) -> Any:
    """A block's columns from its factors' columns, which lie on the first axis of NumPy or JAX arrays."""
    if not block.factors:
        return block.scale
    columns = encode(*block.factors[0])
    for factor in block.factors[1:]:
        outer = encode(*factor)[:, None] * columns[None]
        columns = outer.reshape(outer.shape[0] * outer.shape[1], *outer.shape[2:])
    return columns if block.scale == 1 else block.scale * columns
