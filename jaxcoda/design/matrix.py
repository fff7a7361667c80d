"""A `Design`: the right side of a formula as learned on the data, which turns any rows into design columns."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxcoda.design.absorbed import AbsorbedFactor
from jaxcoda.design.blocks import (
    INTERCEPT,
    Block,
    ByPartTerms,
    by_part_blocks,
    column_names,
    is_by_part,
    product,
    row_blocks,
    term_columns,
)
from jaxcoda.design.by_part import ByPartFactor, Cells, as_column, read_cells
from jaxcoda.design.columns import Columns
from jaxcoda.design.compositions import locate, read_amounts
from jaxcoda.design.empty import Nonzero, check_reached, undetermined, without_empty
from jaxcoda.design.expressions import Variables
from jaxcoda.design.factors import Categorical, Composition, Factor, Numeric, learn_factor
from jaxcoda.design.formula import PART, Names, Source, Term
from jaxcoda.design.frames import check_values, combinations
from jaxcoda.design.levels import Factors
from jaxcoda.errors import DataError
from jaxcoda.runtime.threads import one_at_a_time
from jaxcoda.simplex import helmert_basis
from jaxcoda.transforms.limits import read_limits
from jaxcoda.transforms.replacement import Replaced, Rule

Offered = Bool[np.ndarray, "D n"] | None


@dataclass(eq=False)
class Design:
    """One or more right-hand sides, side by side.

    Attributes:
        names: The aliases, and what they stand for.
        replaced: The zero replacement of each covariate composition that has one.
        reading: How each column of the table is read.
        factors: Each factor, by its expression.
        blocks: The runs of the columns that have one value for each row.
        columns: The names of the columns. A composition has one for each part.
        spans: The columns of each right-hand side.
        by_part: The terms that have a value for each part, if there are any.
        absorbed: The absorbed factors.
        null_effects: Effects of their levels that change no row fitted, if the rows do not link them all.
        empty: The cells of each interaction that no row fitted reaches.
        offsets: The factors that are added to the linear predictor as they are.
    """

    names: Names
    replaced: dict[str, Replaced] = field(default_factory=dict)
    reading: Columns = field(default_factory=Columns)
    factors: dict[str, Factor] = field(default_factory=dict)
    blocks: list[Block] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    spans: list[range] = field(default_factory=list)
    by_part: ByPartTerms | None = None
    absorbed: list[AbsorbedFactor] = field(default_factory=list)
    null_effects: Float[np.ndarray, " L"] | None = None
    empty: list[Block] = field(default_factory=list)
    offsets: list[str] = field(default_factory=list)

    def learn(
        self,
        sides: Sequence[Sequence[Term]],
        frame: pd.DataFrame,
        offered: Offered = None,
        limit: Callable[["Design"], None] | None = None,
        penalized: bool = False,
        absorbed: Sequence[Sequence[str]] = (),
    ) -> Variables:
        """Learn levels and transform states from the rows to be fitted, and return those rows' variables.

        `limit` is given the design as each side is added, and may refuse it before any column is made. A `penalized`
        design keeps the columns of its empty cells, since the penalty determines their coefficients. `absorbed` has
        the aliases that each absorbed factor crosses.
        """
        used = (factor for terms in sides for term in terms for factor in term.factors if factor != PART)
        expressions = list(dict.fromkeys([*used, *self.offsets]))
        for expression in expressions:
            self._check_compositions(expression)

        @functools.cache
        def cells(source: Source) -> pd.Series:
            return as_column(source, frame, offered) if source.kind == "by_part" else frame[source.name]

        self.reading.learn(self.names, expressions, cells)
        variables = self.variables(frame, offered)
        self.reading.learn_values(self.names, variables)
        for expression in expressions:
            self.factors[expression] = self._learn_factor(expression, variables, len(frame))
        for factor in (self.factors[name] for name in self.offsets):
            if not isinstance(factor, Numeric) or factor.fields is not None:
                raise DataError(f"The offset {factor.label} must give one number for each row.")
        for terms in sides:
            spanned = [] if penalized or self.spans else self._spanned(terms, absorbed, variables)
            nonzero = None if penalized else self._nonzero(variables, frame.index)
            self._add_side(terms, spanned, len(frame), limit, nonzero)
        return variables

    def variables(self, frame: pd.DataFrame, offered: Offered = None) -> Variables:
        """Read and check what the formulas use, from rows that are blank only for parts that are not `offered`."""
        variables = self._row_variables(frame)
        for alias, source in self.names.sources.items():
            if source.kind == "by_part":
                variables[alias] = read_cells(source, frame, offered, alias in self.reading.numeric)
        return variables

    def row(self, variables: Variables, index: pd.Index) -> Float[np.ndarray, "c+qD+F n"]:
        """What a model reads: `matrix`, each by-part column for all the parts, the level numbers, any offset."""
        pieces = [self.matrix(variables, index)]
        if self.by_part is not None:
            pieces += list(self.by_part_matrix(variables, index))
        if self.absorbed:
            pieces.append(self.levels(variables, index))
        pieces += self.offset(variables, index)
        return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]

    def offset(self, variables: Variables, index: pd.Index) -> list[Float[np.ndarray, "1 n"]]:
        """The sum of the offsets, or nothing."""
        each = [self.factors[name].encode(variables, index, False) for name in self.offsets]
        return [np.sum(each, axis=0)] if each else []

    def matrix(self, variables: Variables, index: pd.Index, out: np.ndarray | None = None) -> Float[np.ndarray, "c n"]:
        """The columns that have one value for each row, with rows on the last axis."""
        self.check_reached(variables, index)
        out = np.empty((len(self.columns), len(index))) if out is None else out
        encode = functools.lru_cache(4)(lambda name, reduced: self.factors[name].encode(variables, index, reduced))
        with np.errstate(over="ignore"):
            for block in self.blocks:
                out[block.columns.start : block.columns.stop] = product(block, encode)
        return out

    def by_part_matrix(
        self, variables: Variables, index: pd.Index, out: np.ndarray | None = None
    ) -> Float[np.ndarray, "q D n"]:
        """The by-part columns. They are 0 for a part that is not on offer, is left out, or is the outside good."""
        assert self.by_part is not None
        out = np.empty((len(self.by_part.columns), len(self.parts), len(index))) if out is None else out

        def encode(name: str, reduced: bool) -> np.ndarray:
            values = self.factors[name].encode(variables, index, reduced)
            return values if values.ndim == 3 else values[:, None]

        with np.errstate(over="ignore"):
            for block in self.by_part.blocks:
                out[block.columns.start : block.columns.stop] = product(block, encode)
        return out

    def check_reached(self, variables: Variables, index: pd.Index, moving: Collection[str] = ()) -> None:
        """Refuse rows that lie in an empty cell, or would once the variables `moving` have changed a little."""
        check_reached(self.empty, self.factors, self._nonzero(variables, index, moving), index)

    def levels(self, variables: Variables, index: pd.Index) -> Int[np.ndarray, "F n"]:
        """Each row's level of each absorbed factor, in a combination whose effect the rows fitted identify."""
        codes = np.array([factor.codes(variables, index) for factor in self.absorbed], np.int32)
        if self.null_effects is not None:
            self.factors_of(codes).check_identified(self.null_effects, index)
        return codes

    def link_levels(self, codes: Int[np.ndarray, "F n"]) -> Factors:
        """Learn which absorbed levels the rows fitted link, from their level numbers."""
        factors = self.factors_of(codes)
        self.null_effects = factors.null_effects()
        return factors

    @property
    def all_columns(self) -> list[str]:
        """The names of the row-level columns, and then of the by-part ones."""
        return [*self.columns, *(self.by_part.columns if self.by_part else ())]

    @property
    def parts(self) -> tuple[str, ...]:
        """The response's parts, if there are by-part variables."""
        return next((source.parts for source in self.names.by_part.values()), ())

    def covered(self, block: Block) -> list[int]:
        """The positions of the parts that have all the variables of a by-part block."""
        sources = [source for name, _ in block.factors for source in self.names.used(name).values()]
        columns = [source.columns for source in sources if source.kind == "by_part"]
        return [j for j in range(len(self.parts)) if all(names[j] is not None for names in columns)]

    def basis(self, span: range, without: Collection[int] = ()) -> Float[np.ndarray, "c k"]:
        """An orthonormal basis of the coefficients that a side's columns allow: a composition's sum to zero.

        The blocks that begin at the columns `without` are left out.
        """

        def own(name: str, reduced: bool) -> np.ndarray:
            size = len(self.factors[name].names(reduced))
            return helmert_basis(size) if isinstance(self.factors[name], Composition) else np.eye(size)

        def allowed(block: Block) -> np.ndarray:
            whole: np.ndarray = np.eye(1)
            for factor in block.factors:
                whole = np.kron(own(*factor), whole)
            return whole if block.kept is None else (kept := whole[list(block.kept)])[:, kept.any(axis=0)]

        blocks = [block for block in self.blocks if block.columns.start in span and block.columns.start not in without]
        pieces = list(map(allowed, blocks))
        basis, row, column = np.zeros(np.sum([(0, 0), *(piece.shape for piece in pieces)], axis=0)), 0, 0
        for piece in pieces:
            basis[row : (row := row + len(piece)), column : (column := column + piece.shape[1])] = piece
        return basis

    @functools.cached_property
    def terms(self) -> dict[str, list[int]]:
        """The columns of each formula term, in the formula's order."""
        return term_columns(self.blocks)

    @functools.cached_property
    def undetermined(self) -> list[str]:
        """The columns that compare with an empty cell, as all of an event study's do if its base period has none."""
        return undetermined(self.empty, [*self.blocks, *(self.by_part.blocks if self.by_part else ())], self.factors)

    @property
    def categorical(self) -> list[Categorical]:
        return [factor for factor in self.factors.values() if isinstance(factor, Categorical)]

    @one_at_a_time
    def groupings(self, frame: pd.DataFrame) -> list[tuple[str, Any, np.ndarray]]:
        """The label, levels and rows' level numbers of each factor, and of each numeric term with just two values."""
        binary = [factor for factor in self.factors.values() if isinstance(factor, Numeric) and factor.two_valued]
        if not (self.categorical or binary):
            return []
        variables, index = self._row_variables(frame), frame.index
        found: list[Any] = [(f.label, f.levels, f.codes(variables, index)) for f in self.categorical]
        for factor in binary:
            levels, codes = np.unique(factor.encode(variables, index, False)[0], return_inverse=True)
            found.append((factor.label, levels.tolist(), codes))
        return found

    def main_factors(self, frame: pd.DataFrame, without: Collection[str] = ()) -> list[tuple[str, np.ndarray]]:
        """Each factor that is a term by itself, with the rows' level numbers."""
        alone = {factor.label for factor in self.categorical} & (self.terms.keys() - without)
        return [(label, codes) for label, _, codes in (self.groupings(frame) if alone else []) if label in alone]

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

    def factors_of(self, codes: Int[np.ndarray, "F n"]) -> Factors:
        return Factors(codes, tuple(len(f.levels) for f in self.absorbed), tuple(f.label for f in self.absorbed))

    def _nonzero(self, variables: Variables, index: pd.Index, moving: Collection[str] = ()) -> Nonzero:
        @functools.cache
        def nonzero(name: str) -> np.ndarray:
            factor = self.factors[name]
            marks = factor.encode(variables, index, False) != 0
            if not self.names.used(name).keys().isdisjoint(moving) and len(marks) == 1:
                marks[:] = factor.cells.counted(variables) if isinstance(factor, ByPartFactor) else True
            return marks if marks.ndim == 3 else marks[:, None]

        return nonzero

    def _row_variables(self, frame: pd.DataFrame) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        wholes = {source.name: source.columns for source in self.names.sources.values() if source.kind == "composition"}
        frame, rules = read_limits(frame, {name: own.rule for name, own in self.replaced.items()}, wholes)
        for alias, source in self.names.sources.items():
            if source.kind == "composition":
                variables[alias] = self._positive(source.name, source.columns, frame, rules.get(source.name))
            elif source.kind == "total":
                variables[alias] = pd.Series(np.log(read_amounts(frame, source.columns).sum(axis=0)))
            elif source.kind != "by_part":
                variables[alias] = self.reading.read(alias, frame[source.name], source)
        return variables

    def _learn_factor(self, expression: str, variables: Variables, n: int) -> Factor:
        sources, label = self.names.used(expression), self.names.show(expression)
        if expression in sources and sources[expression].kind == "composition":
            return Composition(expression, label, parts=sources[expression].columns)
        if all(source.kind != "by_part" for source in sources.values()):
            return learn_factor(self.names, expression, self.reading.as_labels(expression, variables), n)
        cells = Cells(sources, self.reading)
        counted = cells.counted(variables)
        if not counted.any():
            raise DataError(f"{label} has a value for no part on offer. Correct `by_part`, or leave the term out.")
        flat = self.reading.as_labels(expression, cells.variables(variables, counted))
        inner = learn_factor(self.names, expression, flat, counted.sum())
        return ByPartFactor(expression, label, inner=inner, cells=cells)

    def _check_compositions(self, expression: str) -> None:
        for alias, source in self.names.used(expression).items():
            if source.kind == "composition" and alias != expression:
                raise DataError(
                    f"{source.name!r} is a composition, and cannot stand inside {self.names.show(expression)}. It "
                    f"enters by its log-ratios: write {source} alone or in an interaction, or log_total({source})."
                )

    def _positive(self, name: str, parts: tuple[str, ...], frame: pd.DataFrame, rule: Rule | None) -> np.ndarray:
        amounts = read_amounts(frame, parts)
        if rule is not None:
            self.replaced[name].check_units(name, amounts, frame.index)
            return rule.apply(amounts, parts, frame.index)
        if not amounts.all():
            raise DataError(
                f"The covariate composition {name!r} enters by logarithms, but has zeros: "
                f"{locate(amounts == 0, parts, frame.index)}. Fit with a rule for it in its own units, "
                f"zeros={{{name!r}: ZeroReplacement(value=...)}}, or amalgamate parts."
            )
        return amounts

    def _spanned(self, terms: Sequence[Term], absorbed: Sequence[Sequence[str]], variables: Variables) -> list[Term]:
        """The lower-order terms that absorbed effects span: a unit's span the `treated` of `treated:C(year)`."""
        crossings = [term for term in terms if len(term.factors) > 1 and not is_by_part(term, self.factors)]
        crossings = [term for term in crossings if any(self.factors[name].spanning for name in term.factors)]
        found = {frozenset(term.factors): term for term in terms}
        used = {alias for term in crossings for name in term.factors for alias in self.names.used(name)}
        for aliases in absorbed if crossings else ():
            codes = combinations([variables[alias] for alias in aliases])[0]
            first = np.unique(codes, return_index=True)[1][codes]
            fixed = {alias for alias in used if np.all((own := np.asarray(variables[alias]))[..., first] == own)}
            for term in crossings:
                within = tuple(name for name in term.factors if self.names.used(name).keys() <= fixed)
                if within and all(name in within or self.factors[name].spanning for name in term.factors):
                    found.setdefault(frozenset(within), Term(within))
        return [term for term in found.values() if term not in terms]

    def _add_side(
        self,
        terms: Sequence[Term],
        spanned: Sequence[Term],
        n: int,
        limit: Callable[["Design"], None] | None,
        nonzero: Nonzero | None,
    ) -> None:
        start, first = len(self.columns), not self.spans
        absorbed = {source.name for source in self.names.sources.values() if first and source.kind == "absorbed"}
        varying = [term for term in terms if is_by_part(term, self.factors)]
        by_row = [term for term in terms if term not in varying]
        blocks = row_blocks(by_row, self.factors, start, [INTERCEPT] * bool(absorbed) + [*spanned])
        if not (blocks or varying or absorbed):
            raise DataError("The formula has no terms on its right side. For the mean alone, write '~ 1'.")
        for block in blocks:
            check_values(f"With {block.term}, the design", block.columns.stop, n)
        if varying:
            if not first:
                raise DataError("A by-part term belongs in the fit's own formula, not in `between`.")
            reads = {f.expression: {s.name for s in self.names.used(f.expression).values()} for f in self.categorical}
            effects = [Term((name,)) for name, columns in reads.items() if columns <= absorbed]
            self._add_by_part(varying, [*[INTERCEPT] * bool(absorbed), *effects, *by_row], n, nonzero)
        if limit is not None:
            span = range(start, blocks[-1].columns.stop if blocks else start)
            limit(dataclasses.replace(self, blocks=[*self.blocks, *blocks], spans=[*self.spans, span]))
        self.blocks += (blocks := self._reached(blocks, nonzero))
        self.columns += [name for block in blocks for name in column_names(block, self.factors)]
        self.spans.append(range(start, len(self.columns)))

    def _add_by_part(self, terms: Sequence[Term], beside: Sequence[Term], n: int, nonzero: Nonzero | None) -> None:
        blocks, separate = by_part_blocks(terms, beside, self.factors)
        for block in blocks:
            check_values(f"With {block.term} for every part, the design", block.columns.stop * len(self.parts), n)
        columns, each = [], []
        for block in (blocks := self._reached(blocks, nonzero)):
            columns += [name + ":part" * (block.term in separate) for name in column_names(block, self.factors)]
            each += [block.term in separate] * len(block.columns)
        self.by_part = ByPartTerms(tuple(blocks), tuple(columns), tuple(each))

    def _reached(self, blocks: list[Block], nonzero: Nonzero | None) -> list[Block]:
        if nonzero is None:
            return blocks
        blocks, empty = without_empty(blocks, self.factors, nonzero)
        self.empty += empty
        return blocks
