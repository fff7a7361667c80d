"""A problem's `Estimate`, and the same model's under other zero replacements."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import pandas as pd

from jaxcoda.design.blanks import naming_blanks
from jaxcoda.design.line_clusters import prepare_clustered
from jaxcoda.design.problem import Problem
from jaxcoda.errors import kept_notices
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.instruments import two_stages
from jaxcoda.estimation.penalized_fit import fit_penalized
from jaxcoda.estimation.setup import Setup, set_up
from jaxcoda.estimation.standardizing import for_penalty
from jaxcoda.estimation.unpenalized import finish, solve
from jaxcoda.estimation.vcov import choose_vcov
from jaxcoda.inference.coefficients import tidy
from jaxcoda.inference.computed import with_errors
from jaxcoda.inference.debiasing import debiased, penalized
from jaxcoda.inference.imputed import estimate_imputed
from jaxcoda.optim.loop import Solution
from jaxcoda.runtime.threads import quiet_blas
from jaxcoda.transforms.replacement import varied_rules


def estimate_problem(
    problem: Problem, vcov: Any, penalty: Any, max_steps: int | None, optimizer: Any = None, *, debias: bool = False
) -> Estimate:
    def run(setup: Setup) -> Solution:
        return solve(setup.loss, setup.template, setup.rows, optimizer, max_steps, setup.factors)

    with naming_blanks(problem.sample.blanks):
        if penalty is not None:
            return (penalized if debias else fit_penalized)(for_penalty(problem), penalty, max_steps)
        vcov = choose_vcov(problem.spec, problem.sample, vcov)
        with quiet_blas(len(problem.x) * len(problem.sample.y)):
            if problem.spec.imputed:
                return estimate_imputed(problem, vcov, max_steps, optimizer, debias)
            if problem.first is None:
                solution = run(setup := set_up(problem, may_fold=True))
            else:
                setup, solution = two_stages(problem, run)
            estimate = with_errors(finish(setup, solution, vcov, max_steps if optimizer is None else None), vcov)
            return debiased(estimate) if debias else estimate


def zero_sensitivity(estimate: Estimate, values: Iterable[float], composition: str | None) -> pd.DataFrame:
    tables = []
    for value, rules in varied_rules(estimate.spec.replaced, values, composition):
        with kept_notices() as notices:
            refit = estimate_problem(
                read_again(estimate, rules),
                estimate.uncertainty.vcov,
                estimate.penalty,
                estimate.max_steps,
                debias=estimate.optimum is not None,
            )
        uncertainty = dataclasses.replace(refit.uncertainty, resampling=estimate.uncertainty.resampling)
        tables.append(tidy(refit.replace(uncertainty=uncertainty, notices=tuple(notices))).assign(value=value))
    return pd.concat(tables, ignore_index=True)[["value", *tables[0].columns[:-1]]]


def read_again(estimate: Estimate, zeros: Any) -> Problem:
    """The problem of the rows fitted, under these zero rules. Any frequencies have been applied to them."""
    spec, sample = estimate.spec, estimate.require_sample()
    offered = None
    if spec.restricted and sample.available is not None:
        offered = pd.DataFrame(sample.available.T, sample.frame.index, list(spec.response.parts))
    by_part = (
        list(spec.by_part)
        if spec.long
        else {
            name: {
                part: column for part, column in zip(spec.response.parts, columns, strict=True) if column is not None
            }
            for name, columns in spec.by_part.items()
        }
    )
    by_first = bool(spec.cluster) and not spec.strata
    by_first &= list(spec.cluster) == [factor.label for factor in spec.design.absorbed[:1] if len(factor.levels) > 2]
    problem = prepare_clustered(
        spec.formula,
        sample.frame,
        parts=spec.parts,
        method=spec.family.method,
        weights=spec.weights,
        cluster=None if by_first else spec.cluster or spec.line_cluster,  # a crossing of columns is no column
        strata=spec.strata,
        zeros=zeros,
        available=offered,
        nests=spec.family.nests,
        by_part=by_part,
        long=spec.long,
        penalized=estimate.penalty is not None,
        reserved=spec.taken,
        columns=spec.design.names.columns,
    )
    if sample.strata is not None and problem.sample.strata is not None:  # units without a row fitted still count
        strata = problem.sample.strata._replace(sampled=sample.strata.sampled)
        return dataclasses.replace(problem, sample=dataclasses.replace(problem.sample, strata=strata))
    return problem.clustered_by_first_factor() if by_first else problem
