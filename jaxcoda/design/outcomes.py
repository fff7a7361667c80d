"""What the formula of an outcome adds: `Surv(...)` on the left, and `offset(...)` and `strata(...)` on the right."""

import ast
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcoda.design.expressions import parsed
from jaxcoda.design.formula import Names, Term
from jaxcoda.design.frames import combinations
from jaxcoda.errors import DataError, in_rows, listing
from jaxcoda.losses import Outcome


def arguments(term: Term, function: str) -> list[str] | None:
    """Those of a term that is just one call of this function."""
    if len(term.factors) != 1 or term.scale != 1 or not term.factors[0].startswith(f"{function}("):
        return None
    call = parsed(term.factors[0])
    if not isinstance(call, ast.Call) or ast.unparse(call.func) != function:
        return None
    if call.keywords:
        raise DataError(f"{function}(...) takes its arguments in order, without names such as {call.keywords[0].arg}=.")
    return [ast.unparse(argument) for argument in call.args] or None


def split_terms(
    terms: Sequence[Term], covariates: Names, left: Names, outcome: Outcome | None
) -> tuple[tuple[Term, ...], list[str], tuple[str, ...]]:
    """The terms that have coefficients, the offsets' expressions, and the strata's columns, which `left` then reads."""
    offsets = {term: found for term in terms if (found := arguments(term, "offset"))}
    strata = {term: found for term in terms if (found := arguments(term, "strata"))}
    kept = [term for term in terms if term not in offsets and term not in strata]
    cox = outcome is not None and not outcome.separable
    if offsets and outcome is None:
        raise DataError("offset() belongs to 'poisson', 'logistic' and Cox fits. Otherwise subtract it on the left.")
    if any(len(found) > 1 for found in offsets.values()):
        raise DataError("offset() takes one expression, as in offset(log(years)).")
    if strata and not cox:
        raise DataError("strata() in a formula belongs to Surv(...) on the left. A survey's go in the option `strata`.")
    aliases = list(dict.fromkeys(alias for found in strata.values() for alias in found))
    for alias in aliases:
        if alias not in covariates.sources or covariates.sources[alias].kind != "column":
            raise DataError(f"strata() takes columns, not {covariates.show(alias)}. Compute it as a column first.")
    columns = tuple(left.sources[left.alias(covariates.sources[alias])].name for alias in aliases)
    expressions = [found[0] for found in offsets.values()]
    read = " ".join([*expressions, *(factor for term in kept for factor in term.factors)])
    for alias in aliases:
        if alias not in covariates.used(read):
            del covariates.sources[alias]
    # Cox's intercept is no parameter. It puts the hazard at the center of the data at 1.
    return tuple(dict.fromkeys([Term(())] * cox + kept)), expressions, columns


def check_outcome(outcome: Outcome, name: str, y: Float[np.ndarray, " n"], index: pd.Index, repeated: bool) -> None:
    """Refuse values that the outcome cannot take, and an outcome that never varies from one of its bounds."""
    if outcome.separable:
        odd, allowed = (y < 0) | (y > outcome.largest), "from 0 to 1" if outcome.largest == 1 else "of 0 or more"
    else:
        odd, allowed = (y != 0) & (y != 1), "of 1 for an event and 0 for none"
    if odd.any():
        raise DataError(
            f"A {outcome.name!r} fit needs values {allowed}, but {name} has "
            f"{listing(f'{value:g}' for value in pd.unique(y[odd]))} {in_rows(index[odd])}. Correct them, or say which "
            "value is the event, as in I(status == 2)."
        )
    if repeated and not outcome.assumes_distribution(y):
        raise DataError(
            f"With `frequencies`, {name} is each case's own outcome, but it is not whole {in_rows(index[y % 1 > 0])}. "
            "A group's mean, repeated, would give errors that are far too small. Pass the groups' sizes as `weights`; "
            "or fit their counts, by 'multinomial' on events + others or by 'poisson' with an offset."
        )
    if not y.any() or (outcome.separable and (y == outcome.largest).all()):
        raise DataError(f"{name} is {y[0]:g} in every row fitted, so there is nothing to explain. Check its coding.")


def read_spells(names: list[str], values: Float[np.ndarray, "1|2 n"], strata: pd.DataFrame) -> Float[np.ndarray, "3 n"]:
    """Each row's entry, exit and stratum, from the `values` of the exit, or of the entry and the exit."""
    # Times that were computed, such as age + months / 12, are tied if they differ by rounding alone.
    distinct, positions = np.unique(values, return_inverse=True)
    first = np.diff(distinct, prepend=-np.inf) > 1e-13 * np.abs(distinct)
    values = distinct[first][np.cumsum(first) - 1][positions.reshape(values.shape)]
    if (odd := values[0] < 0 if len(names) == 1 else values[1] <= values[0]).any():
        fault = "is negative" if len(names) == 1 else f"is not later than the entry, {names[0]},"
        raise DataError(f"The time {names[-1]} {fault} {in_rows(strata.index[odd])}. Correct or drop those rows.")
    entry = values[0] if len(names) > 1 else np.full(len(strata), -np.inf)
    codes = combinations([column for _, column in strata.items()])[0] if strata.shape[1] else np.zeros(len(strata))
    return np.array([entry, values[-1], codes])
