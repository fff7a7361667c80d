"""Formulas with instruments: `[x ~ z]` is read as two problems on the same rows, one with x and one with z."""

import dataclasses
from collections.abc import Collection
from typing import Any

import pandas as pd

from jaxcoda.design.formula import split_instruments
from jaxcoda.design.matrix import Design
from jaxcoda.design.problem import Problem, prepare
from jaxcoda.errors import DataError, collect_notices, listing, warn
from jaxcoda.losses.least_squares import LeastSquares, LogRatio

_REFUSED = {"penalized": "penalty", **{name: name for name in ("nests", "frequencies", "strata")}}


def prepare_instrumented(formula: str, data: Any, **options: Any) -> Problem:
    """`prepare` for a formula that may have instruments. The problem then has a `first` stage."""
    if (stages := split_instruments(formula)) is None:
        return prepare(formula, data, **options)
    for name, shown in _REFUSED.items():
        if options.get(name) not in (None, False):
            remedy = " Name the nests by a column, with Long(..., unlabeled=True)." * (name == "nests")
            raise DataError(f"A fit with instruments takes no `{shown}`.{remedy}")
    formulas, options["stages"] = (stages.structural, stages.first), stages
    with collect_notices() as notices:
        main, first = (prepare(text, data, **options) for text in formulas)
    unnamed = options.get("method") is None and main.spec.response.compositional
    if unnamed or not (main.sample.kept.all() and first.sample.kept.all()):
        # A blank in either costs its row in both.
        needed = [*options.get("reserved", ()), *main.spec.design.names.by_row(), *first.spec.design.names.by_row()]
        options |= {"reserved": needed} | ({"method": "logratio"} if unnamed else {})
        with collect_notices() as notices:
            main, first = (prepare(text, data, **options) for text in formulas)
    for notice in dict.fromkeys(notices):
        warn(notice)
    if main.spec.family.loss not in (LeastSquares(), LogRatio()):
        raise DataError(
            f"Instruments need least squares, on a scalar response or under plain method='logratio'; not "
            f"{main.spec.family.name!r} with these options. Leave out `method`."
        )
    if main.spec.imputed or first.spec.imputed:
        raise DataError("Instruments cannot be combined with BelowLimit. Use a ZeroReplacement, or leave the part out.")
    _check_exogenous(main.spec.design, first.spec.design)
    frame, further = main.sample.frame, first.sample.frame
    frame = pd.concat([frame, further[further.columns.difference(frame.columns, sort=False)]], axis=1)
    spec = dataclasses.replace(main.spec, formula=formula, replaced=first.spec.replaced | main.spec.replaced)
    return dataclasses.replace(main, spec=spec, sample=dataclasses.replace(main.sample, frame=frame), first=first)


def own_columns(design: Design, other: Design) -> list[int]:
    """The positions in `all_columns` of the terms that the `other` design lacks."""
    return [c for columns in _own_terms(design, other).values() for c in columns]


def _own_terms(design: Design, other: Design) -> dict[str, list[int]]:
    known = {frozenset(term.split(":")) for term in _terms(other)}
    return {term: columns for term, columns in _terms(design).items() if frozenset(term.split(":")) not in known}


def _terms(design: Design) -> dict[str, list[int]]:
    by_part = design.by_part.terms if design.by_part else {}
    return design.terms | {term: [len(design.columns) + c for c in columns] for term, columns in by_part.items()}


def _check_exogenous(main: Design, first: Design) -> None:
    """Refuse an endogenous term that is made only of variables which the formula also takes as exogenous."""

    def reads(design: Design, terms: Collection[str]) -> set[str]:
        blocks = (*design.blocks, *(design.by_part.blocks if design.by_part else ()))
        factors = {name for block in blocks if block.term in terms for name, _ in block.factors}
        return {source.name for name in factors for source in design.names.used(name).values()}

    endogenous, exogenous = _own_terms(main, first), reads(first, _terms(first))
    if (both := [term for term in endogenous if reads(main, [term]) <= exogenous]) or not endogenous:
        raise DataError(
            f"{listing(both) or 'The term before the ~ in [ ]'} is endogenous, but is also read by an exogenous term "
            "or an instrument. Put every term that reads it before the ~, as in [x + x:w ~ z + z:w]."
        )
    if len({len(a.all_columns) - len(own_columns(a, b)) for a, b in ((main, first), (first, main))}) > 1:
        raise DataError(
            "A term in [ ] overlaps the exogenous terms, which are their own instruments already. Keep the intercept, "
            "and leave out of [ ] what those terms span, as g:w spans w."
        )
