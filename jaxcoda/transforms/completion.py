"""Completed copies of a problem that has values under a detection limit."""

import dataclasses
from collections.abc import Collection, Iterator

import numpy as np
from jaxtyping import Float, Int

from jaxcoda.design.compositions import read_amounts
from jaxcoda.design.frames import check_values
from jaxcoda.design.problem import Problem, padded_design
from jaxcoda.design.wholes import compositions
from jaxcoda.errors import DataError
from jaxcoda.losses.cox import RiskSets
from jaxcoda.runtime.rows import Rows
from jaxcoda.transforms.limits import fit_censored


def completed_tables(problem: Problem) -> Iterator[Problem]:
    """The problem with each draw of the hidden values.

    All censored compositions share one model, which knows whatever else the fit reads. A covariate's values are thus
    drawn given the response, or their coefficients would shrink toward 0.
    """
    spec, sample, frame = problem.spec, problem.sample, problem.sample.frame
    wholes = compositions(spec.response, *(design.names for design in (spec.design, spec.precision) if design))
    logs: dict[str, np.ndarray] = {}
    for name, rule in spec.imputed.items():
        found = rule.logs(read_amounts(frame, wholes[name]), wholes[name], frame.index)
        logs.update(zip(wholes[name], found, strict=True))
    parts, z = list(logs), np.array(list(logs.values()))
    amounts = read_amounts(frame, parts)
    hidden = amounts == 0
    own, rules = hidden.any(axis=1), spec.imputed.values()
    others, groups = _predictors(problem, parts, z[~own])
    count, seed = max(rule.draws for rule in rules), max(rule.seed for rule in rules)
    check_values(f"With {count:,} completed tables, the data", count * (len(problem.x) + len(sample.y)), sample.n)
    for drawn in fit_censored(z, hidden, parts, others).draw(count, seed, groups):
        amounts[hidden] = np.exp(drawn[hidden[own]])
        table = frame.assign(**{part: amounts[j].copy() for j, part in enumerate(parts) if own[j]})
        rows = sample
        if spec.response.name in spec.imputed:
            y = read_amounts(table, spec.response.columns)
            rows = dataclasses.replace(sample, y=y / y.sum(axis=0), totals=y.sum(axis=0))
        x, dispersion = (
            design and padded_design(design, design.variables(table, sample.available), table, problem.x.shape[1])
            for design in (spec.design, spec.precision)
        )
        yield dataclasses.replace(problem, sample=rows, x=x, dispersion=dispersion)  # type: ignore[arg-type]


def _predictors(
    problem: Problem, parts: Collection[str], recorded: Float[np.ndarray, "r n"]
) -> tuple[Float[np.ndarray, "c n"], Int[np.ndarray, " n"] | None]:
    """What predicts the hidden values, beside the logarithms `recorded`; and the groups that get random intercepts."""
    spec, sample, design, y = problem.spec, problem.sample, problem.spec.design, problem.sample.y
    if spec.response.name in spec.imputed:
        y = y[:0]
    elif spec.response.compositional and y.all():
        y = np.log(y[1:] / y[0])
    columns = [y, np.log(sample.weights)[None]]
    if problem.offset is not None:
        columns += [offset := problem.offset[: sample.n], np.exp(offset - offset.max())]
    if spec.family.name == "poisson":  # on the scale of the linear predictor
        columns.append(np.log(y + y[y > 0].min() / 2))
    if sample.risk is not None:  # a time enters by its cumulative hazard (White and Royston, 2009)
        rows = Rows(None, sample.y, sample.weights, risk=sample.risk)
        columns.append(RiskSets(rows, np.zeros(sample.n)).exposure() / sample.weights)
    for block in design.blocks:
        sources = [source for name, _ in block.factors for source in design.names.used(name).values()]
        if not any(column in parts for source in sources for column in source.columns):
            columns.append(problem.x[block.columns, : sample.n])
        elif len(block.factors) > 1:  # one normal model for all the rows would shrink the interaction
            raise DataError(
                f"A composition with values under a limit (BelowLimit) cannot be in an interaction, as in "
                f"{block.term}. Fit each group by itself with fit_groups, or leave the censored parts out."
            )
    groups, levels = None if sample.clusters is None else sample.clusters[0], problem.factors.codes[:, : sample.n]
    # The first absorbed factor has random intercepts around a regression on its levels' means (Mundlak 1978).
    random = len(levels) > 0 and (groups is None or spec.cluster[0] == problem.factors.labels[0])
    for codes, size in zip(levels[random:], problem.factors.sizes[random:], strict=True):
        check_values("With a column for each absorbed level, the model of the hidden values", size, sample.n)
        columns.append(codes == np.arange(size)[:, None])
    if random:
        groups = levels[0]
        columns.append(
            [(np.bincount(groups, x) / np.bincount(groups))[groups] for x in np.vstack([*columns, recorded])]
        )
    return np.vstack(columns), None if groups is None else np.unique(groups, return_inverse=True)[1]
