"""The algebra of a formula's terms, by formulaic's grammar. Its own parser is not used, because that runs code."""

import ast
import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

MAX_PRODUCTS = 500_000
"""The most products that multiplying out one formula may take."""
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?|[\w.]+|\*\*|%in%|\s+|.""", re.DOTALL)
_NUMBER = re.compile(r"\d+\.?\d*|\.\d+")
_BINDING = {"+": 1, "-": 1, "*": 2, "/": 2, "%in%": 2, ":": 3, "**": 4, "^": 4}
_GROUPS = {"(": ")", "[": "]"}

_Sum = dict[frozenset[str], tuple[str, ...]]
"""Products of factors and numbers, each in the order in which it first came."""


@dataclass(frozen=True)
class Term:
    """A product of factor expressions, in aliases. The intercept has none."""

    factors: tuple[str, ...]
    scale: float = 1.0


@functools.lru_cache(maxsize=256)
def parse_terms(text: str, left: bool, strict: bool = True) -> tuple[Term, ...]:
    """The terms of one side, by degree. A `ValueError` or a `SyntaxError` says why there are none.

    A `strict` left side is a plain sum.
    """
    tokens = list(_tokens(text.strip().removeprefix("~")))
    if "|" in tokens:
        raise ValueError(
            "a formula has no random effects, and at most one |, outside all brackets. For errors that allow for a "
            "group's rows being alike, use cluster='id'; for an effect of each group, absorb it: 'y ~ x | id'."
        )
    if left and strict:
        parts = [token for token in tokens if token not in ("+", "(", ")")]
        if not _BINDING.keys().isdisjoint(parts):
            raise ValueError("the response is one expression, or parts joined by +. Put arithmetic in I(...).")
        if len(set(parts)) < len(parts):
            raise ValueError("a part is named twice.")
    reader = _Reader(["", *reversed(tokens), *([] if left else ["+", "1"] if tokens else ["1"])])
    terms: dict[tuple[str, ...], Term] = {}
    for product in reader.until("").values():
        factors = tuple(factor for factor in product if not _NUMBER.fullmatch(factor))
        if factors in terms or not (factors or product == ("1",)):
            raise ValueError("a number other than 0 or 1 can only scale a term, as in 2:x. Put arithmetic in I(...).")
        terms[factors] = Term(factors, math.prod((float(f) for f in product if _NUMBER.fullmatch(f)), start=1.0))
    return tuple(sorted(terms.values(), key=lambda term: len(term.factors)))


def _tokens(text: str) -> Iterator[str]:
    """Operators, brackets that group terms, numbers, and whole expressions in one spelling."""
    code, depth = list[str](), 0
    for token in [*_TOKEN.findall(text), " "]:
        word = token[0].isalnum() or token[0] in "_."
        if depth or word or token == "{" or (code and token in _GROUPS):
            code.append(token)
            depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
            continue
        if (whole := "".join(code)) == "0":
            yield from ("-", "1")
        elif whole.isidentifier() or _NUMBER.fullmatch(whole):
            yield whole
        elif whole:
            yield ast.unparse(ast.parse(f"({whole[1:-1]})" if code[0] + code[-1] == "{}" else whole, mode="eval"))
        code = []
        if token in _BINDING or token in ("(", ")", "[", "]", "|"):
            yield token
        elif token == "~":
            raise ValueError("a formula has one ~. Instruments go in brackets, as in 'y ~ w + [x ~ z] | unit'.")
        elif not token.isspace():
            raise _misplaced(token)
    if depth:
        raise ValueError("a bracket is not closed.")


@dataclass
class _Reader:
    """Multiplies out `tokens`, which are in reverse, after a "" for the end."""

    tokens: list[str]
    products: int = 0

    def until(self, end: str) -> _Sum:
        terms = self._binding(1)
        if (token := self.tokens.pop()) != end:
            raise _misplaced(token) if token else ValueError("a bracket is not closed.")
        return terms

    def _binding(self, least: int) -> _Sum:
        """The terms up to the first operator that binds less tightly."""
        terms = {} if least == 1 and self.tokens[-1] in ("+", "-") else self._operand()
        while (binding := _BINDING.get(self.tokens[-1], 0)) >= least:
            sign = self.tokens.pop()
            while binding == 1 and self.tokens[-1] in ("+", "-"):
                sign = "+" if self.tokens.pop() == sign else "-"
            terms = self._power(terms, sign) if binding == 4 else self._joined(terms, sign, self._binding(binding + 1))
        return terms

    def _operand(self) -> _Sum:
        if (token := self.tokens.pop()) in _GROUPS:
            return self.until(_GROUPS[token])
        if token in _BINDING or token in ("", *_GROUPS.values()):
            raise _misplaced(token) if token else ValueError("a term is missing at its end.")
        return {frozenset([token]): (token,)}

    def _joined(self, left: _Sum, sign: str, right: _Sum) -> _Sum:
        if sign == "-":
            for key in right:
                left.pop(key, None)
            return left
        if sign == ":":
            return self._crossed(left.values(), right)
        left, right = (right, left) if sign == "%in%" else (left, right)
        parents = left.values() if sign == "*" else [] if sign == "+" else [tuple(itertools.chain(*left.values()))]
        for key, product in [*(right.items() if sign in "+*" else ()), *self._crossed(parents, right).items()]:
            left.setdefault(key, product)
        return left

    def _power(self, base: _Sum, sign: str) -> _Sum:
        if len(exponent := "".join(itertools.chain(*self._operand().values()))) > 9 or not exponent.isdecimal():
            raise ValueError(
                f"{sign} crosses terms, as in (a + b)^2. Write I(x**2) for a power, and a:b for a crossing."
            )
        terms = base
        for _ in range(min(int(exponent), len(base)) - 1):
            terms = self._crossed(terms.values(), base)
        if 1 < int(exponent) < 10 and terms.keys() == base.keys():
            raise ValueError(
                f"{sign}{exponent} changes nothing: in a formula it crosses terms, as in (a + b)^2. For a power of a "
                "column, write I(x**2)."
            )
        return terms

    def _crossed(self, left: Iterable[tuple[str, ...]], right: _Sum) -> _Sum:
        terms: _Sum = {}
        for first, second in itertools.product(left, right.values()):
            self.products += len(first + second) // 2
            if self.products > MAX_PRODUCTS:
                raise ValueError(f"it multiplies out to more than {MAX_PRODUCTS:,} products. Cross fewer terms.")
            terms.setdefault(frozenset(first + second), tuple(dict.fromkeys(first + second)))
        return terms


def _misplaced(token: str) -> ValueError:
    return ValueError(
        f"{token} is out of place. Join terms with +, put a name with odd characters in `backticks`, and arithmetic "
        "in I(...)."
    )
