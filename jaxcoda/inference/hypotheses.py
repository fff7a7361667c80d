"""Joint tests: of terms, of linear constraints, and of the ordinary logit."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.design.lines import WITHIN
from jaxcoda.errors import DataError, listing, warn
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.vcov import NeweyWest
from jaxcoda.estimation.warnings import needs_empty_cell
from jaxcoda.inference import coefficients, nulls
from jaxcoda.inference.constraints import read_constraints
from jaxcoda.inference.instruments import STRONG, InstrumentMoments
from jaxcoda.inference.inverses import MAX_DENSE
from jaxcoda.inference.terms import Chosen, choose, formula_terms
from jaxcoda.inference.weak import WeakInstruments
from jaxcoda.losses.base import Fitted
from jaxcoda.runtime.parameters import flatten
from jaxcoda.runtime.threads import quiet_blas
from jaxcoda.special import centered

FLIP = "sign-flip score"


@dataclass(frozen=True)
class Test:
    """The result of a joint test. `df` counts the constraints, and `test` names the procedure."""

    statistic: float
    df: int
    p_value: float
    test: str
    note: str = ""
    __test__ = False

    def __repr__(self) -> str:
        line = f"{self.test} test: statistic {self.statistic:.4g} on {self.df} df, p = {self.p_value:.3g}"
        return f"{line}\n{self.note}".strip()


def term_tests(estimate: Estimate) -> pd.DataFrame:
    estimate.require_errors()
    terms = {term: chosen for term, chosen in _terms(estimate).items() if term != "Intercept"}
    results = [_of_columns(estimate, chosen) for chosen in terms.values()]
    columns = ["df", "statistic", "p_value", "test"]
    for note in {result.note for result in results} - {""}:
        warn(note)
    return pd.DataFrame(
        [[getattr(r, name) for name in columns] for r in results], pd.Index(terms, name="term"), columns
    )


def joint_test(estimate: Estimate, terms: Any) -> Test:
    chosen = choose(estimate.spec.design, terms, _terms(estimate))
    estimate.require_testable(chosen.names(estimate.spec.design))
    result = _of_columns(estimate, chosen)
    if result.note:
        warn(result.note)
    return result


def wald_test(estimate: Estimate, constraints: Any) -> Test:
    design = estimate.spec.design
    terms = {term: list(dict.fromkeys(chosen.names(design))) for term, chosen in _terms(estimate).items()}
    if estimate.spec.response.censored:
        del terms["Intercept"]
    return _wald(estimate, *read_constraints(coefficients.labels(estimate), constraints, terms))


def iia_test(estimate: Estimate) -> Test:
    spec, nests = estimate.spec, estimate.spec.family.nests
    if estimate.lines is not None and estimate.lines.nests is not None:
        return dataclasses.replace(joint_test(estimate, WITHIN), note="The null hypothesis is lambda = 1.")
    if nests is None:
        raise DataError("iia_test() compares a nested logit with the ordinary one. Fit with nests= first.")
    q, note = len(estimate.model.dissimilarity.value), "The null hypothesis is lambda = 1 in every nest."
    if nests.between is None and spec.design.by_part is None:
        note += (
            " With the same covariates within and between nests, lambda is identified by functional form alone: "
            "a rejection may only mean that a nonlinear term is missing."
        )
    if nests.sequential or spec.imputed:
        result = _wald(estimate, np.eye(len(coefficients.labels(estimate)))[-q:], np.ones(q))
    elif estimate.uncertainty.vcov == "classical" and spec.weights is None:
        result = _likelihood_ratio(estimate, q)
    else:
        result = _flipped(nulls.at_ordinary_logit(estimate))
    return dataclasses.replace(result, note=f"{note} {result.note}".strip())


def first_stage(estimate: Estimate) -> pd.DataFrame:
    moments = _moments(estimate)
    columns = {"statistic": moments.strength(), "instruments": len(moments.stage.instruments)}
    return pd.DataFrame(columns, pd.Index(moments.stage.names, name="term"))


def overidentification_test(estimate: Estimate) -> Test:
    from scipy import special  # here, because it takes a tenth of a second to import

    statistic, df = _moments(estimate).hansen()
    name = "Sargan" if estimate.uncertainty.vcov == "classical" else "Hansen"
    note = "The null hypothesis is that all the instruments are valid."
    return Test(statistic, df, float(special.chdtrc(df, statistic)), name, note)


def _terms(estimate: Estimate) -> dict[str, Chosen]:
    """The formula's. In slots, each of its columns but an idle intercept has become a by-part term."""
    design, lines = estimate.spec.design, estimate.lines
    if lines is None or design.by_part is None:
        return formula_terms(design)
    idle, terms = len(lines.spec.design.columns) - len(design.by_part.columns), lines.spec.design.terms
    return {term: Chosen([], [c - idle for c in own]) for term, own in terms.items() if min(own, default=-1) >= idle}


def _moments(estimate: Estimate) -> InstrumentMoments:
    if not estimate.spec.instrumented:
        raise DataError("This fit has no instruments. Name them in the formula, as in 'y ~ w + [x ~ z1 + z2]'.")
    return InstrumentMoments(estimate.solved or estimate.require_solved(), estimate.uncertainty.vcov)


def f_tail(statistic: float, df1: float, df2: float) -> float:
    from scipy import special  # here, because it takes a tenth of a second to import

    return float(special.fdtrc(df1, df2, statistic))


def _of_columns(estimate: Estimate, chosen: Chosen) -> Test:
    """Wald's test under classical errors or strata, where it can be had; otherwise sign flips of the null's scores.

    Flips take the differences between strata for noise, so they are cautious there.
    """
    spec = estimate.spec
    if not estimate.withheld.keys().isdisjoint(chosen.names(spec.design)):
        return Test(np.nan, 0, np.nan, "none: the rows' depth follows it, and zeros were replaced")
    if needy := set(spec.design.undetermined).intersection(names := chosen.names(spec.design)):
        # Flips can test whole interactions, since the model without them does not depend on the coding.
        terms = formula_terms(spec.design)
        crossed = {name for block in spec.design.empty for name in terms[block.term].names(spec.design)}
        if not crossed <= set(names) or spec.instrumented or spec.line_cluster or spec.imputed:
            return Test(np.nan, 0, np.nan, "none: it compares with an empty cell", needs_empty_cell(sorted(needy)))
    only_wald = estimate.uncertainty.vcov == "classical" or spec.instrumented or spec.line_cluster or spec.imputed
    if only_wald or spec.strata:
        tested = coefficients.labels(estimate).get_level_values("term").isin(chosen.names(estimate.spec.design))
        if not coefficients.stacked_limits(estimate)[tested].any():
            matrix = 1.0 * (np.flatnonzero(tested)[:, None] == np.arange(len(tested)))
            with contextlib.suppress(*() if only_wald else [DataError]):  # too many constraints for the clusters
                return _wald(estimate, matrix, np.zeros(len(matrix)))
    with quiet_blas(estimate.parameters):
        return _flipped(nulls.without(estimate, chosen))


def _flipped(null: nulls.Null) -> Test:
    if not null.df:
        return Test(np.nan, 0, np.nan, "none: the parts on offer determine none of its coefficients")
    statistic, p_value, units = null.flip()
    if (least := 2.0 ** (1 - units)) < 0.05:
        return Test(statistic, null.df, p_value, FLIP)
    note = (
        f"With {units} independent units, a sign-flip test cannot reject at 5%: its smallest p-value is {least:.3g}. "
        "See the intervals of tidy()."
    )
    return Test(statistic, null.df, p_value, f"{FLIP} (cannot reach 5%)", note)


def _likelihood_ratio(estimate: Estimate, q: int) -> Test:
    from scipy import special  # here, because it takes a tenth of a second to import

    null, setup, fit = nulls.ordinary_logit(estimate), estimate.require_solved().setup, estimate.fitted
    n = setup.sample.n
    lower = Fitted(fit.rows, null.model.fitted(setup.rows)[:, :n], None, n * float(null.objective), fit.columns)
    statistic = max(0.0, 2 * (setup.loss.likelihood(fit)[0] - setup.loss.likelihood(lower)[0]))  # type: ignore[index]
    return Test(statistic, q, float(special.chdtrc(q, statistic)), "likelihood ratio")


def _wald(estimate: Estimate, matrix: np.ndarray, values: np.ndarray) -> Test:
    """Wald's statistic for `matrix @ coefficients = values`, referred to an F distribution."""
    covariance, index = estimate.require_covariance(), coefficients.labels(estimate)
    estimate.require_testable(term for term, part in index[matrix.any(axis=0)] if part != coefficients.LOG_TOTAL)
    if len(odd := index[matrix.any(axis=0) & (coefficients.stacked_limits(estimate) != 0)]):
        names = listing(f"{term}[{part}]" for term, part in odd)
        raise DataError(f"A Wald test needs finite coefficients, and these are not: {names}. Use joint_test().")
    if len(matrix) > MAX_DENSE:
        raise DataError(
            f"A Wald test takes at most {MAX_DENSE:,} constraints. Use the default `vcov` and term_tests()."
        )
    # Coefficients in clr space sum to zero, so some constraints may follow from the others.
    reachable, size = _on_allowed(estimate, matrix), np.abs(matrix).max(axis=1) + 1e-300
    left, singular, _ = np.linalg.svd(reachable / size[:, None], full_matrices=False)
    kept = left[:, singular > 1e-10]
    q, gap = kept.shape[1], (matrix @ coefficients.stacked(estimate, flatten(estimate.model)[None])[0] - values) / size
    if not q or np.abs(gap - kept @ (kept.T @ gap)).max() > 1e-7 * (1 + np.abs(gap).max()):
        raise DataError(
            "The constraints hold always or never: each term's coefficients sum to 0 over the parts. Check them."
        )

    def constrained(vectors: np.ndarray) -> np.ndarray:
        return coefficients.stacked(estimate, vectors)[:, (used := matrix.any(axis=0))] @ (matrix.T / size)[used]

    root = coefficients.joint_root(estimate, constrained)
    if np.isnan(root).any():
        raise DataError("A Wald test needs coefficients that have errors; see `bse`. Use joint_test().")
    scale = np.linalg.norm(root, axis=0) + 1e-300
    _, singular, right = np.linalg.svd(root / scale, full_matrices=False)
    classical, nu = estimate.uncertainty.vcov == "classical", covariance.df
    if not classical:
        _check_supported(estimate, q)
    d = q if not classical else _responses(estimate, matrix, q) if estimate.spec.family.loss.quadratic else 1
    if len(singular) < q or singular[q - 1] <= 1e-14 * singular[0] or nu < d + (d < q and d > 1):
        raise DataError(
            f"The data cannot estimate the covariance of {q} constraints. "
            "Test fewer, or use term_tests() with the default `vcov`."
        )
    standardize = right[:q].T / singular[:q] / scale[:, None]
    if estimate.uncertainty.vcov in ("robust", "bootstrap", "CR2") or estimate.spec.imputed:
        # A unit's share of q squared contrasts varies less than its share of one, by the ratio of their kurtoses.
        _, df, design_df, _ = covariance.errors(constrained(covariance.directions(jointly=True)) @ standardize)
        nu = max(min(max(1.5 * q / (q + 2), 1) / np.mean(1 / df), 1 / np.mean(1 / design_df)), q)
    statistic = float(np.sum((gap @ standardize) ** 2))
    if isinstance(covariance, WeakInstruments):
        changes = constrained(covariance.weakness.moves) @ standardize
        if q == 1:
            statistic = float(covariance.statistic(gap @ standardize, changes, np.ones(1))[0] ** 2)
            return Test(statistic, q, f_tail(statistic, 1, float(df[0])), "weak-instrument robust")
        if covariance.strength < STRONG:
            raise DataError(f"The instruments are weak (F under {STRONG}), so test one constraint at a time.")
    # Lawley and Hotelling's trace for d responses and q / d columns. It is exact if either is 1.
    s = min(d, q / d)
    df2 = s * (nu - d - 1) + 2
    return Test(statistic, q, f_tail(statistic / nu * df2 / (s * q), q, df2), "Wald")


def _check_supported(estimate: Estimate, q: int) -> None:
    covariance, vcov = estimate.require_covariance(), estimate.uncertainty.vcov
    units = int(covariance.df if covariance.draws is None else min(covariance.df, len(covariance.draws)))
    if q > (most := max(1, units // (vcov.lags + 1 if isinstance(vcov, NeweyWest) else 1) // 8)):
        raise DataError(
            f"A robust Wald test of {q} constraints rejects far too often with so few independent "
            f"{'clusters' if estimate.spec.cluster else 'rows'}; these support {most}. Test fewer, or use "
            + ("vcov='classical'." if estimate.spec.imputed else "term_tests() or joint_test().")
        )


def _on_allowed(estimate: Estimate, matrix: np.ndarray) -> np.ndarray:
    """Constraints on coordinates of the coefficients that the model allows."""
    pieces, start = [], 0
    for table in coefficients.tables(estimate):
        shape = (len(table.terms), len(table.parts))
        own = matrix[:, start : (start := start + shape[0] * shape[1])].reshape(len(matrix), *shape)
        with np.errstate(invalid="ignore"):
            own = centered(own, np.broadcast_to(np.equal(table.limits, 0), shape), -1) if table.relative else own
        pieces.append(
            (own if table.span is None else estimate.spec.design.basis(table.span).T @ own).reshape(len(own), -1)
        )
    return np.hstack(pieces)


def _responses(estimate: Estimate, matrix: np.ndarray, q: int) -> int:
    """How many log-ratios of the response the constraints involve."""
    spec = estimate.spec
    D, size = len(spec.response.parts), len(spec.design.columns)
    if D == 1 or not matrix[:, : size * D].any():
        return 1
    ratios = centered(matrix[:, : size * D].reshape(-1, D), axis=1)
    total = [matrix[:, -size:].reshape(-1, 1)] * spec.family.loss.models_total
    return max(1, min(q, int(np.linalg.matrix_rank(np.hstack([ratios, *total])))))
