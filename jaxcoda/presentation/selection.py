"""What a summary, a plot or a report shows of a large model: its largest parts, and no factor of many levels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcoda.design.blocks import Block
from jaxcoda.design.factors import Categorical
from jaxcoda.design.formula import Source
from jaxcoda.design.frames import as_names
from jaxcoda.design.matrix import Design
from jaxcoda.errors import unknown
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.constraints import spelling
from jaxcoda.inference.terms import formula_terms

MAX_PARTS = 20
"""The most parts of a response that are all shown."""

TOP_PARTS = 8
"""How many are shown of more: as many as there are distinct colors."""

MAX_LEVELS = 24
"""A factor with more columns than this is taken to be a control."""


class Series(NamedTuple):
    """Columns that compare the numeric levels of a factor, such as periods, with a `base` level."""

    name: str
    base: float
    levels: dict[str, float]

    @property
    def is_event_study(self) -> bool:
        """Whether the levels count from an event."""
        return min(self.base, *self.levels.values()) < 0 <= max(self.levels.values())


def largest_parts(estimate: Estimate, most: int | None = None) -> list[str]:
    """Up to `most` parts are all kept. Of more, those with the largest mean shares or, without the rows, the first."""
    parts, sample = estimate.spec.response.parts, estimate.sample
    if len(parts) <= (most or MAX_PARTS):
        return list(parts)
    means = np.zeros(len(parts)) if sample is None else sample.y @ sample.weights
    return [parts[j] for j in np.sort(np.argsort(-means, kind="stable")[:TOP_PARTS])]


def columns_of(design: Design, terms: Iterable[str]) -> list[str]:
    """The names of some formula terms' columns."""
    known = formula_terms(design)
    return [column for term in terms for column in known[term].names(design)]


def terms_of(design: Design, source: Source) -> list[str]:
    """The formula terms that a variable enters."""
    blocks = [*design.blocks, *(design.by_part.blocks if design.by_part else ())]
    return [b.term for b in blocks if any(source in design.names.used(name).values() for name, _ in b.factors)]


def named_terms(design: Design, variables: Mapping[str, Source]) -> dict[str, list[str]]:
    """The formula terms that each name stands for: a variable's are all those that it enters."""
    return {term: [term] for term in formula_terms(design)} | {
        name: terms_of(design, source) for name, source in variables.items()
    }


def look_up(known: Mapping[str, list[str]], given: Any, what: str) -> list[str]:
    """What some names stand for, however they are spaced or quoted."""
    spelled, found = {spelling(name): own for name, own in known.items()}, []
    for name in as_names(given, what):
        if spelling(name) not in spelled:
            raise unknown("term or variable", name, known)
        found += known.get(name) or spelled[spelling(name)]
    return list(dict.fromkeys(found))


def find_parts(given: Any, known: Sequence[str]) -> list[str]:
    """The names in an argument `parts`: at least one, and each once."""
    parts = list(dict.fromkeys(as_names(given, "`parts`")))
    for part in parts or [given]:
        if part not in known:
            raise unknown("part", part, known)
    return parts


def crowded_terms(design: Design) -> list[str]:
    """The terms with a factor of many levels, other than event studies; none if the model has no other term."""
    studies = [term for term, own in series(design).items() if own.is_event_study]
    with_levels = {block.term for block in design.blocks if factors_of(design, block)} - set(studies)
    crowded = [term for term, columns in design.terms.items() if term in with_levels and len(columns) > MAX_LEVELS]
    return crowded if formula_terms(design).keys() - {"Intercept", *crowded} else []


def series(design: Design) -> dict[str, Series]:
    """The terms that have a column for each of four or more numeric levels of one factor, but for its base."""
    found = {}
    for block in design.blocks:
        factors = factors_of(design, block)
        if block.kept or len(factors) != 1 or len(block.columns) != len(factors[0].levels) - 1:
            continue
        factor, levels = factors[0], np.array(factors[0].levels, object)
        if len(levels) < 4 or not all(isinstance(level, int | float) for level in levels):
            continue
        coding = np.asarray(factor.contrasts.get_coding_matrix(list(levels), reduced_rank=True))
        if np.count_nonzero(coding) == coding.sum() == len(levels) - 1:  # treatment coding
            name = ", ".join(source.name for source in design.names.used(factor.expression).values())
            columns = dict(zip((design.columns[i] for i in block.columns), levels[coding.argmax(axis=0)], strict=True))
            found[block.term] = Series(name, levels[coding.any(axis=1).argmin()], columns)
    return found


def factors_of(design: Design, block: Block) -> list[Categorical]:
    return [factor for name, _ in block.factors if isinstance(factor := design.factors[name], Categorical)]
