"""An `Outline`: a fit's formulas and arguments checked against a table's columns, before its rows are read."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxcoda.design.absorbed import absorbed_terms
from jaxcoda.design.compositions import Parts
from jaxcoda.design.expressions import vet
from jaxcoda.design.family import Family, choose_family
from jaxcoda.design.formula import (
    Format1,
    Names,
    Source,
    Stages,
    Stored,
    Term,
    split_absorbed,
    split_formula,
    split_instruments,
)
from jaxcoda.design.frames import as_names, select
from jaxcoda.design.long import Long, long_columns, long_parts, pivot, wide_names
from jaxcoda.design.outcomes import arguments, split_terms
from jaxcoda.design.pairing import wide_sources, with_unchosen
from jaxcoda.design.response import Response, describe_long_response, describe_response
from jaxcoda.errors import DataError, unknown
from jaxcoda.losses import Outcome, find_loss

Terms = tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Outline:
    """The parsed model. `Specification` describes the members that the two share.

    Attributes:
        outcome: The aliases of the left side, whose terms are `left`.
        covariates: The aliases of the mean, whose right-hand sides are `sides`.
        absorbed: The aliases that each absorbed factor crosses.
        nuisance: The aliases of the log precision, whose terms are `precision`.
        by_row: The columns that need a value in every row fitted.
        offsets: The expressions that are added to an outcome's linear predictor.
    """

    parts: Parts
    family: Family
    response: Response
    long: Long | None
    cluster: tuple[str, ...]
    taken: tuple[str, ...]
    outcome: Names
    left: Terms
    covariates: Names
    sides: list[Terms]
    absorbed: list[tuple[str, ...]]
    nuisance: Names
    precision: Terms | None
    by_row: list[str]
    offsets: list[str]

    def used(self, table: pd.DataFrame) -> pd.DataFrame:
        """The columns that the model reads, with one line for each row."""
        if self.long is None:
            return select(table, [*self.taken, *self.covariates.needed(), *self.by_row])
        parts = self.response.parts[: len(self.response.columns)]
        wide = pivot(self.long, table, parts, self.covariates.varying(), self.by_row, self.response.name)
        lines = wide_names(self.long.part, parts)
        return select(wide, [*lines, *self.response.columns, *self.covariates.needed(), *self.by_row])


def outline(
    formula: str,
    table: pd.DataFrame,
    *,
    parts: Parts | None = None,
    method: Any = None,
    weights: str | None = None,
    frequencies: str | None = None,
    strata: str | None = None,
    cluster: str | Sequence[str] | Literal[False] | None = None,
    available: Any = None,
    nests: Any = None,
    by_part: Any = None,
    long: Long | None = None,
    reserved: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    stages: Stages | None = None,
) -> Outline:
    """Parse the model. The arguments are those of `prepare`."""
    left, right = split_formula(formula)
    if split_instruments(formula) or getattr(long, "unlabeled", False):
        raise DataError("Instruments and unlabeled parts serve one fit at a time. Use jaxcoda.fit, with no penalty.")
    right, effects = split_absorbed(right)
    parts, cluster = _checked_parts(parts), _checked_cluster(cluster)
    named = {"weights": weights, "frequencies": frequencies, "strata": strata}
    for role, given in named.items():
        if given is not None and not isinstance(given, str):
            raise DataError(f"`{role}` is the name of a column, not {type(given).__name__}. Add it to the table.")
    if strata is not None and len(cluster) > 1:
        raise DataError("With `strata`, `cluster` is one column: the units that were sampled first.")
    if long is not None and not isinstance(long, Long):
        raise DataError(f"`long` describes a long table, as in long=Long(row='market', part='brand'); not {long!r}.")
    if columns is None:
        columns = table.columns.tolist() if long is None else long_columns(long, table)
    outcome = Names(list(columns), parts, format_1=isinstance(formula, Format1))
    left_terms = outcome.terms(left, left=True)
    if long is None:
        scalar = isinstance(find_loss(method, outcomes=True), Outcome)
        response = with_unchosen(describe_response(outcome, left_terms, table, scalar), by_part, outcome.columns)
    else:
        response = describe_long_response(outcome, left_terms, long, long_parts(long, table))
    family = choose_family(method, response, available, nests)
    formulas = dict(family.formulas)
    for role, text in formulas.items():
        if not isinstance(text, str) or not text.strip():
            raise DataError(f"`{role}` is the right side of a formula, such as 'x + z' or '1'; not {text!r}.")

    part_column = None if long is None else long.part
    sources = _by_part(by_part, response, long, outcome, pivoted=part_column not in table)
    covariates, nuisance = (
        dataclasses.replace(outcome, sources={}, by_part=sources, part_column=part_column) for _ in range(2)
    )
    absorbed = [] if effects is None else absorbed_terms(covariates, effects)
    roles = [name for name in (*named.values(), *cluster) if name is not None]
    labels = [name for name in reserved if long is None or name not in (response.name, long.part)]
    taken = tuple(dict.fromkeys([*outcome.needed(), *labels, *roles]))
    apart = dataclasses.replace(covariates, sources={})
    if stages:
        apart.terms(stages.bracketed, taken=columns)
    skipped = [
        *taken,
        *covariates.needed(),
        *apart.needed(),
        *apart.varying(),
        *([] if long is None else [*long.keys, long.part]),
    ]
    precision = nuisance.terms(formulas.pop("precision"), taken=skipped) if "precision" in formulas else None
    sides = [covariates.terms(text, taken=skipped) for text in (right, *formulas.values())]
    if isinstance(formula, Stored):
        for names, terms in [(outcome, left_terms), (nuisance, precision), *((covariates, side) for side in sides)]:
            vet(names, terms or ())
    elif not stages or formula == stages.first:  # an endogenous term may read the response
        _check_apart(outcome, left_terms, covariates, [term for side in sides for term in side])
        for name in {*roles, *(source.name for source in covariates.sources.values() if source.kind == "absorbed")}:
            if name in response.columns:
                raise on_both_sides(name, "weights or groups the rows")
    sides[0], offsets, baselines = split_terms(sides[0], covariates, outcome, family.outcome)
    response = dataclasses.replace(response, strata=baselines)
    if response.censored and absorbed:
        raise DataError("A Cox fit absorbs no effects. Give each level a baseline hazard: '~ x + strata(unit)'.")

    own = [] if response.columns else outcome.needed()
    by_row = [*own, *(name for name in labels if name not in outcome.needed()), *roles]
    by_row += [*covariates.by_row(), *nuisance.by_row()]
    fields = (outcome, left_terms, covariates, sides, absorbed, nuisance, precision, by_row, offsets)
    return Outline(parts, family, response, long, cluster, taken, *fields)


def _check_apart(outcome: Names, left: Terms, covariates: Names, right: Sequence[Term]) -> None:
    """Refuse a covariate or an instrument that reads the response. The sum of all its parts says nothing of them."""

    def reads(names: Names, factor: str) -> set[str]:
        sources = [source for source in names.used(factor).values() if source.kind != "total"]
        return {name for s in sources for name in (*s.needed, *[s.name] * (s.kind == "by_part"))}

    # `I(n - a)` does not make n a part, but `Surv(time, event)` leaves neither column to a composition.
    each = [reads(outcome, factor) for term in left for factor in term.factors]
    whole = any(source.kind == "composition" for source in outcome.sources.values())
    own, read = set().union(*(found for found in each if whole or len(found) == 1)), set().union(*each)
    if spell := arguments(left[0], "Surv"):  # the entry is known beforehand, unlike the exit and the event
        *entry, exit, event = [set[str]()] + [reads(outcome, text) for text in spell]
        own = set().union(*(found for found in (exit.difference(*entry), event) if len(found) == 1))
    for factor in dict.fromkeys(factor for term in right for factor in term.factors):
        found, source = reads(covariates, factor), covariates.sources.get(factor)
        if source is not None and source.kind == "composition":
            shared = set() if len(each) == 1 and not whole and found <= read else found & read
        else:
            shared = set() if len(read) > 1 and read <= found and len(each) + whole > 1 else own & found
        if shared:
            raise on_both_sides(min(shared), f"in the term {covariates.show(factor)}")


def on_both_sides(column: str, use: str) -> DataError:
    """The error for a column of the response that has another `use`."""
    return DataError(
        f"{column!r} is in the response, and also {use}, so it would explain itself. Leave it out of one. If a "
        "pattern took it for a part, list the parts instead."
    )


def _checked_parts(parts: Any) -> Parts:
    parts = {} if parts is None else parts
    if not isinstance(parts, Mapping) or not all(isinstance(k, str) and np.iterable(v) for k, v in parts.items()):
        raise DataError("`parts` maps each composition's name to its columns: parts={'vote': ['left', 'right']}.")
    return {name: given if isinstance(given, str) else list(map(str, given)) for name, given in parts.items()}


def _checked_cluster(cluster: Any) -> tuple[str, ...]:
    names = (
        ()
        if cluster is None or cluster is False
        else tuple(cluster)
        if isinstance(cluster, list | tuple)
        else (cluster,)
    )
    if not all(isinstance(name, str) for name in names):
        raise DataError(f"`cluster` is the name of a column, not {type(cluster).__name__}. Add it to the table.")
    if len(names) > 2 or len(set(names)) < len(names):
        raise DataError("`cluster` is the name of a column, or a list of two different names.")
    return names


def _by_part(given: Any, response: Response, long: Long | None, names: Names, pivoted: bool) -> dict[str, Source]:
    if given is None or (isinstance(given, Mapping | list | tuple) and not given):
        return {}
    if not response.compositional:
        raise DataError(f"`by_part` needs a composition on the left, and {response.name!r} is one number per row.")
    if long is None:
        sources = wide_sources(given, response, names.columns)
    else:
        inside, sources = response.parts[: len(response.columns)], {}
        known = [name for name in names.columns if name not in (*long.keys, long.part)]
        for name in as_names(given, "`by_part`"):
            if name not in known and not pivoted:  # a pivot holds only the variables that the formula reads
                raise unknown("column in `by_part`", name, known)
            columns: Any = (*wide_names(name, inside), *[None] * long.outside)
            sources[name] = Source("by_part", name, columns, response.parts)
    for name in sources.keys() & names.parts.keys():
        raise DataError(f"{name!r} is in both `parts` and `by_part`. Prices and the like belong in `by_part` only.")
    return sources
