"""Finding the design columns that a user names."""

from typing import Any, NamedTuple

from jaxcoda.design.frames import as_names
from jaxcoda.design.matrix import Design
from jaxcoda.errors import DataError, unknown
from jaxcoda.inference.constraints import spelling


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


def choose(design: Design, given: Any) -> Chosen:
    """The columns of some terms or single columns, however they are spaced, quoted or ordered in an interaction."""
    known: dict[str, Chosen] = {}
    for i, name in enumerate(design.columns):
        known.setdefault(name, Chosen([], [])).columns.append(i)
    known |= {name: Chosen([], [i]) for i, name in enumerate(design.by_part.columns if design.by_part else ())}
    known |= formula_terms(design)
    spelled = {_unordered(name): name for name in known}
    if not (names := as_names(given, "The terms")):
        raise DataError("Name at least one term or design column.")
    for name in names:
        if name not in known and _unordered(name) not in spelled:
            raise unknown("term", name, known)
    found = [known[name if name in known else spelled[_unordered(name)]] for name in names]
    return Chosen(*(sorted({i for positions in kind for i in positions}) for kind in zip(*found, strict=True)))


def _unordered(name: str) -> tuple[str, ...]:
    return tuple(sorted(spelling(name).split(":")))
