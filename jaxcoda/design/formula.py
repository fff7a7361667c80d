"""Parsing a formula after every name in it has been swapped for a plain alias.

The aliases let a column be called `C`, `yield` or `a.b c`, and mean that no label from a table is ever evaluated.
"""

import builtins
import functools
import keyword
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import formulaic
import pandas as pd
from formulaic.transforms import TRANSFORMS

from jaxcoda.design.compositions import Parts, resolve_parts
from jaxcoda.design.terms import MAX_PRODUCTS, Term, parse_terms
from jaxcoda.errors import DataError, unknown

ALIAS = re.compile(r"\b_v\d+_\b")
PART = "_part_"
"""The alias of `part`, as in `log(price):part`."""
_NAME = r"`[^`]+`|[^\W\d][\w.]*"
_KNOWN = {*TRANSFORMS, "sqrt", "Surv", "offset", "strata", *keyword.kwlist, *dir(builtins)}
_ELSEWHERE = {
    **dict.fromkeys(("factor", "as.factor", "i", "relevel"), "C(g), or C(g, Treatment(base))"),
    "ln": "log(x)",
    "ns": "cr(x, df=3)",
    "ifelse": "np.where(x > 0, a, b)",
    "cbind": "the parts as a + b + c",
}
"""Other programs' functions, and what to write here."""


@dataclass(frozen=True)
class Source:
    """What an alias stands for.

    Attributes:
        kind: A column, a composition, the log of a composition's total, a variable with a value for each part, or a
            column of an absorbed factor.
        name: The name in the formula.
        columns: The columns that hold it. A by-part variable has one for each part, or `None` for a part left out.
        parts: The response's parts, for a by-part variable.
    """

    kind: Literal["column", "composition", "total", "by_part", "absorbed"]
    name: str
    columns: tuple[Any, ...]
    parts: tuple[str, ...] = ()

    @property
    def needed(self) -> list[str]:
        return [column for column in self.columns if column is not None]

    def __str__(self) -> str:
        """The name as it is written inside an expression."""
        quoted = self.name if self.name.replace(".", "_").isidentifier() else f"`{self.name}`"
        return f"log_total({quoted})" if self.kind == "total" else quoted


class Stored(str):
    """A formula that was read from a file, and so may hold no code."""


class Format1(Stored):
    """One that was saved in format 1, and keeps the meaning that it had there."""


@dataclass
class Names:
    """The aliases of one set of formulas.

    Attributes:
        columns: The table's columns.
        parts: The compositions declared.
        sources: What each alias stands for.
        by_part: The by-part variables declared.
        part_column: The column that names the parts in a long table.
        format_1: Whether the formulas are `Format1`.
    """

    columns: Sequence[str]
    parts: Parts
    sources: dict[str, Source] = field(default_factory=dict)
    by_part: dict[str, Source] = field(default_factory=dict)
    part_column: str | None = None
    format_1: bool = False

    def terms(self, text: str, *, left: bool = False, taken: Collection[str] = ()) -> tuple[Term, ...]:
        """The terms of one side of a formula. A lone `.` stands for all columns that are not `taken`."""
        aliased = self._aliased(unicodedata.normalize("NFC", text))
        if not left and len(pieces := re.split(r"(?<![\w.)\]])\.(?![\w.])", aliased)) > 1:
            if (len(pieces) - 2) * len(self.columns) > MAX_PRODUCTS:
                raise DataError(f"With each . written out, the formula has over {MAX_PRODUCTS:,} terms. Use fewer.")
            aliased = f"({self._rest(taken)})".join(pieces)
        try:
            terms = parse_terms(aliased, left, not self.format_1)
        except (SyntaxError, RecursionError, MemoryError) as error:  # Python's parser raises each of these
            reason = (
                f"{getattr(error, 'msg', 'it is nested too deeply')}. Put a name with odd characters in `backticks`."
            )
            raise DataError(f"Cannot read {text.strip()!r} in the formula: {reason}") from None
        except ValueError as error:
            raise DataError(f"Cannot read {text.strip()!r} in the formula: {self.show(str(error))}") from None
        for expression in (expression for term in terms for expression in term.factors):
            if expression != PART and re.search(rf"\b{PART}\b", expression):
                raise DataError(
                    f"Cannot use {self.show(expression)}: the part stands only in an interaction, such as "
                    "log(price):part. Make anything else that depends on the part a by-part variable."
                )
            if expression.isidentifier() and expression not in self.sources and expression != PART:
                raise self._unknown(expression)
        return terms

    def show(self, expression: str) -> str:
        """An expression with the user's names back in place."""
        if expression in self.sources and self.sources[expression].kind != "total":
            return self.sources[expression].name
        expression = expression.replace(PART, self.part_column or "part")
        return ALIAS.sub(lambda match: str(self.sources.get(match[0], match[0])), expression)

    def used(self, expression: str) -> dict[str, Source]:
        """The sources that an expression reads."""
        return {alias: self.sources[alias] for alias in ALIAS.findall(expression) if alias in self.sources}

    def needed(self) -> list[str]:
        """The columns that the formulas read."""
        return list(dict.fromkeys(column for source in self.sources.values() for column in source.needed))

    def by_row(self) -> list[str]:
        """The columns that need a value in every row: all but those read only as by-part variables."""
        return [column for source in self.sources.values() if source.kind != "by_part" for column in source.columns]

    def varying(self) -> list[str]:
        """The by-part variables that the formulas read."""
        return [source.name for source in self.sources.values() if source.kind == "by_part"]

    def alias(self, source: Source) -> str:
        """The alias of a source, which is given one if it has none."""
        if source not in self._aliases:
            self._aliases[source] = f"_v{len(self.sources)}_"
            self.sources[self._aliases[source]] = source
        return self._aliases[source]

    def _aliased(self, text: str) -> str:
        names = (*self.columns, *self.parts, *self.by_part, *["part"] * bool(self.by_part))
        known = {unicodedata.normalize("NFC", name): name for name in names}
        spaced = sorted((name for name in known if " " in name and name in text), key=len, reverse=True)
        spaced = [re.escape(name) + r"(?!\w)" for name in spaced if re.fullmatch(r"\w[\w. ]*\w", name)]
        name = "|".join([*spaced, _NAME])
        token = (
            rf"""\bQ\(\s*(?P<mark>["'])(?P<quoted>(?:(?!(?P=mark)).)*+)(?P=mark)\s*\)|"[^"]*"|'[^']*'"""
            rf"|\blog_total\(\s*(?P<total>{name})\s*\)|(?<![\w.])(?P<name>{name})(?=(?P<next>\s*\(|\s*=(?!=))?)"
        )

        def lookup(name: str, total: bool = False) -> str:
            if name not in known or (total and known[name] not in self.parts):
                raise unknown("composition (a name from `parts`)", name, self.parts) if total else self._unknown(name)
            return self._alias(known[name], total)

        def swap(match: re.Match[str]) -> str:
            word = match["name"]
            if match["total"]:
                return lookup(match["total"].strip("`"), total=True)
            if match["quoted"] or (word or "").startswith("`"):
                return lookup(match["quoted"] or word[1:-1])
            if word is None or "=" in (match["next"] or ""):
                return match[0]
            if word in known and not match["next"]:
                return lookup(word)
            first = word.partition(".")[0]
            heads = [name for name in known if word.startswith(f"{name}.")] if first != word else []
            if heads and first not in ("np", "contr"):  # a method of a column: x.clip(0)
                return lookup(head := max(heads, key=len)) + word[len(head) :]
            if match["next"] and word in _ELSEWHERE:
                raise DataError(f"Unknown function {word!r}. Write {_ELSEWHERE[word]}.")
            if first not in _KNOWN:
                raise (
                    unknown("function", word, [*TRANSFORMS, "sqrt", "log_total"])
                    if match["next"]
                    else self._unknown(word)
                )
            return word

        return re.sub(token, swap, text)

    def _alias(self, name: str, total: bool = False) -> str:
        if name in self.parts:
            columns = resolve_parts(name, self.parts[name], self.columns)
            return self.alias(Source("total" if total else "composition", name, columns))
        if name in self.by_part:
            return self.alias(self.by_part[name])
        if name == self.part_column:
            return PART
        if name == "part" and self.by_part:
            if name in self.columns:
                raise DataError("With `by_part`, the word part in a formula means the parts. Rename the column 'part'.")
            return PART
        return self.alias(Source("column", name, (name,)))

    @functools.cached_property
    def _aliases(self) -> dict[Source, str]:
        return {}

    def _rest(self, taken: Collection[str]) -> str:
        groups = {name: resolve_parts(name, given, self.columns) for name, given in self.parts.items()}
        inside, taken = {column for columns in groups.values() for column in columns}, set(taken)
        names = [name for name, columns in groups.items() if taken.isdisjoint(columns)]
        names += [name for name in self.by_part if name not in taken]
        inside |= {column for name, source in self.by_part.items() for column in (name, *source.needed)}
        names += [column for column in self.columns if column not in inside and column not in taken]
        return " + ".join(map(self._alias, names)) or "1"

    def _unknown(self, name: str) -> DataError:
        return unknown("column", name, dict.fromkeys([*self.columns, *self.parts, *self.by_part]))


def split_formula(formula: str) -> tuple[str, str]:
    """The response and the covariates."""
    # A ~ that follows a bracket or an operator negates a boolean.
    pattern = r"((?:`[^`]*`|[^~`]|(?<=[(,&|*])~|(?<=[(,&|*] )~)*+)~(.*)"
    sides = re.fullmatch(pattern, formula, re.DOTALL) if isinstance(formula, str) else None
    if sides is None or not sides[1].strip() or not sides[2].strip():
        raise DataError(f"A formula reads 'response ~ covariates', such as 'a + b + c ~ x'; not {formula!r}.")
    return sides[1], sides[2]


def split_absorbed(right: str) -> tuple[str, str | None]:
    """The covariates, and the text after a | that stands outside all brackets and quotes, if there is one."""
    depth = 0
    for token in re.finditer(r"""`[^`]*`|"[^"]*"|'[^']*'|[(\[{}\])|]""", right):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "|" and not depth:
            return right[: token.start()].strip() or "1", right[token.end() :].strip() or "1"
    return right, None


class Stages(NamedTuple):
    """A formula with x for each `[x ~ z]`, that of its first stage, with z, and the sum of all those x and z."""

    structural: str
    first: str
    bracketed: str


def split_instruments(formula: str) -> Stages | None:
    """The stages of a formula, if it has instruments."""
    left, right = split_formula(formula)
    opened: list[int] = []
    tilde, done, structural, first, bracketed = 0, 0, "", "", list[str]()
    for token in re.finditer(r"""`[^`]*`|"[^"]*"|'[^']*'|[(\[{}\])~]""", right):
        if token[0] in "([{":
            opened.append(token.start())
        elif token[0] == "~" and opened and right[opened[-1]] == "[" and not tilde:
            # Any other ~ negates a boolean.
            tilde = token.start() if re.search(r"[\w`)}\]]\s*$", right[: token.start()]) else 0
        elif token[0] in ")]}" and opened and (start := opened.pop()) < tilde:
            own, instruments = right[start + 1 : tilde], right[tilde + 1 : token.start()]
            structural += f"{right[done:start]}({own})"
            first += f"{right[done:start]}({instruments if instruments.strip() else f'({own}) - ({own})'})"
            bracketed += filter(str.strip, (own, instruments))
            tilde, done = 0, token.end()
    if not done:
        return None
    structural, first = (type(formula)(f"{left}~{side}{right[done:]}") for side in (structural, first))
    return Stages(structural, first, " + ".join(bracketed))


@functools.lru_cache(maxsize=256)
def codings(terms: tuple[Term, ...], spanning: frozenset[str]) -> tuple[tuple[tuple[tuple[str, bool], ...], ...], ...]:
    """For each term, its blocks of (factor, whether it loses a level), as formulaic keeps a design at full rank.

    `spanning` are the factors whose columns sum to a constant. Formulaic is asked on a two-row stand-in.
    """
    involved = [term for term in terms if not term.factors or any(map(spanning.__contains__, term.factors))]
    rests = {frozenset(term.factors) - spanning for term in involved}
    involved = [term for term in terms if term in involved or frozenset(term.factors) in rests]
    found = {}
    if spanning:
        factors = list(dict.fromkeys(factor for term in involved for factor in term.factors))
        stand_in = pd.DataFrame({f"f{i}": ["a", "b"] if f in spanning else [0.0, 1.0] for i, f in enumerate(factors)})
        spec = [":".join(f"f{factors.index(factor)}" for factor in term.factors) or "1" for term in involved]
        structure = formulaic.Formula(spec, _ordering="none").get_model_matrix(stand_in).model_spec.structure
        for term, row in zip(involved, structure, strict=True):
            found[term] = tuple(
                tuple((factors[int(scoped.factor.expr[1:])], scoped.reduced) for scoped in block.factors)
                for block in row.scoped_terms
            )
    return tuple(found.get(term, (tuple((factor, False) for factor in term.factors),)) for term in terms)
