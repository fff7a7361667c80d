"""Joint tests: of each term, of linear constraints, of the ordinary logit; and the analysis of variance."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcoda.errors import DataError
from jaxcoda.inference.covariance import NeweyWest
from jaxcoda.methods.least_squares import LeastSquares
from jaxcoda.methods.nested import Nested, Sequential
from jaxcoda.optim.rows import flatten
from jaxcoda.results import coefficients
from jaxcoda.results.constraints import read_constraints
from jaxcoda.results.freedom import constraint_df
from jaxcoda.results.nulls import flip_lambdas, flip_term, ordinary_logit
from jaxcoda.results.uncertainty import require_errors, to_raw, why_no_errors

if TYPE_CHECKING:
    from jaxcoda.results.fit import Fit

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


def anova(fit: "Fit") -> pd.DataFrame:
    problem, method = fit._problem, fit.method
    if not isinstance(method, LeastSquares) or fit.penalty is not None:
        raise DataError(
            "anova() is for plain least squares (method='logratio' or a scalar response). Use term_tests()."
        )
    design, root, nu = problem.design, np.sqrt(problem.row_weights * problem.n), problem.n - problem.k
    residuals = np.asarray(method.residuals(fit._solution, problem.rows))[:, : problem.n] * root
    d, error = len(residuals), residuals @ residuals.T
    if nu < d:
        raise DataError(
            f"Pillai's test of {d} log-ratios needs {d + problem.k} rows, not {problem.n}. Use term_tests() with "
            "vcov='HC3'."
        )
    # Whitening is a QR factorization in the formula's order, so each whitened coefficient is a sequential effect.
    effects = np.sqrt(problem.n) * np.asarray(
        problem.rows.x * problem.rows.weights @ method.coordinates(problem.rows).T
    )
    basis, table = design.basis(design.spans[0]), {}
    for term, columns in design.terms.items():
        own = effects[np.abs(basis[columns]).sum(axis=0) > 0]
        h, hypothesis = len(own), own.T @ own
        if problem.response.compositional:
            pillai, s = np.trace(np.linalg.solve(hypothesis + error, hypothesis)), min(d, h)
            df1, df2 = d * h, s * (nu - d + s)
            table[term] = {"df": h, "pillai": pillai, "statistic": df2 / df1 * pillai / (s - pillai)}
        elif term != "Intercept":
            df1, df2 = h, nu
            table[term] = {
                "df": h,
                "sum_sq": hypothesis.item(),
                "statistic": hypothesis.item() / h / (error.item() / nu),
            }
        else:
            continue
        table[term] |= {"p_value": _f_tail(table[term]["statistic"], df1, df2), "num_df": df1, "den_df": df2}
    return pd.DataFrame.from_dict(table, "index").rename_axis("term")


def term_tests(fit: "Fit") -> pd.DataFrame:
    if reason := why_no_errors(fit):
        raise DataError(reason)
    terms = [term for term in fit._problem.design.terms if term != "Intercept"]
    classical = fit.vcov == "classical"
    results = [_wald_term(fit, term) if classical else Test(*flip_term(fit, term), FLIP) for term in terms]
    columns = ["df", "statistic", "p_value", "test"]
    return pd.DataFrame(
        [[getattr(r, name) for name in columns] for r in results], pd.Index(terms, name="term"), columns
    )


def wald_test(fit: "Fit", constraints: Any) -> Test:
    matrix, values = read_constraints(coefficients.labels(fit), constraints, fit._problem.response.compositional)
    return _wald(fit, matrix, values)


def iia_test(fit: "Fit") -> Test:
    method, problem = fit.method, fit._problem
    if not isinstance(method, Nested):
        raise DataError("iia_test() compares a nested logit with the ordinary one. Fit with nests= first.")
    if reason := why_no_errors(fit):
        raise DataError(reason)
    q = len(method.branching)
    note = "The null hypothesis is lambda = 1 in every nest."
    if method.between is None:
        note += (
            " With the same covariates within and between nests, lambda is identified by functional form alone: "
            "a rejection may only mean that a nonlinear term is missing."
        )
    if isinstance(method, Sequential):
        return dataclasses.replace(_wald(fit, np.eye(len(coefficients.labels(fit)))[-q:], np.ones(q)), note=note)
    if fit.vcov == "classical" and problem.weights is None:
        from scipy import special  # here, because it takes a tenth of a second to import

        null = ordinary_logit(fit)
        lower = method.likelihood(null.model, problem.rows, problem.n, problem.n * float(null.objective))
        statistic = max(0.0, 2 * (fit.llf - lower[0]))  # type: ignore[index,operator]
        return Test(statistic, q, float(special.chdtrc(q, statistic)), "likelihood ratio", note)
    return Test(*flip_lambdas(fit), FLIP, note)


def _wald(fit: "Fit", matrix: np.ndarray, values: np.ndarray) -> Test:
    """Wald's statistic for `matrix @ coefficients = values`, referred to an F distribution."""
    spread, vector = require_errors(fit), flatten(fit._raw)
    gap = matrix @ coefficients.stacked(fit, vector[None])[0] - values
    # Coefficients in clr space sum to zero, so some constraints may follow from the others.
    reachable = coefficients.stacked(fit, _free_directions(fit)).T
    size = np.abs(matrix) @ np.abs(reachable).max(axis=1) + 1e-300
    left, singular, _ = np.linalg.svd(matrix @ reachable / size[:, None], full_matrices=False)
    kept = left[:, singular > 1e-12]
    q, gap = kept.shape[1], gap / size
    if not q or np.abs(gap - kept @ (kept.T @ gap)).max() > 1e-7 * (1 + np.abs(gap).max()):
        raise DataError(
            "The constraints hold always or never: each term's coefficients sum to 0 over the parts. Check them."
        )
    moves = kept.T @ (matrix @ coefficients.stacked(fit, spread.root.T).T / size[:, None])
    left, singular, _ = np.linalg.svd(moves, full_matrices=False)
    classical, nu = fit.vcov == "classical", constraint_df(fit, coefficients.labels(fit), matrix)
    if not classical:
        units = int(min(nu, len(spread.draws) if spread.draws is not None else nu))
        units //= fit.vcov.lags + 1 if isinstance(fit.vcov, NeweyWest) else 1
        if q > max(1, units // 8):
            raise DataError(
                f"A robust Wald test of {q} constraints rejects far too often with so few independent "
                f"{'clusters' if fit._problem.cluster else 'rows'}; these support {max(1, units // 8)}. Test fewer, "
                "or use term_tests()."
            )
    d = q if not classical else _responses(fit, matrix, q) if fit.method.least_squares else 1
    if len(singular) < q or singular[-1] <= 1e-14 * singular[0] or nu < d + (d < q and d > 1):
        raise DataError(
            f"The data cannot estimate the covariance of {q} constraints. Test fewer, or use term_tests() with "
            "vcov='HC3'."
        )
    statistic = float(np.sum((left.T @ kept.T @ gap / singular) ** 2))
    # Lawley and Hotelling's trace for d responses and q / d columns. It is exact if either is 1.
    s = min(d, q / d)
    df2 = s * (nu - d - 1) + 2
    return Test(statistic, q, _f_tail(statistic / nu * df2 / (s * q), q, df2), "Wald")


def _responses(fit: "Fit", matrix: np.ndarray, q: int) -> int:
    """How many log-ratios of the response the constraints involve."""
    D, size = len(fit._problem.response.parts), len(fit._problem.design.columns)
    by_part, total = matrix[:, : size * D].reshape(-1, D), matrix[:, size * D :].reshape(len(matrix) * size, -1)
    ratios = np.hstack([by_part - by_part.mean(axis=1, keepdims=True), total])
    return 1 if D == 1 else min(q, int(np.linalg.matrix_rank(ratios)))


def _free_directions(fit: "Fit") -> np.ndarray:
    """Raw parameter vectors that span all that the model allows, one to a row."""
    return to_raw(fit, np.eye(len(flatten(fit._solution))))


def _wald_term(fit: "Fit", term: str) -> Test:
    design = fit._problem.design
    names = {design.columns[i] for i in design.terms[term]}
    chosen = coefficients.labels(fit).get_level_values("term").isin(names)
    return _wald(fit, np.eye(len(chosen))[chosen], np.zeros(chosen.sum()))


def _f_tail(statistic: float, df1: float, df2: float) -> float:
    from scipy import special  # here, because it takes a tenth of a second to import

    return float(special.fdtrc(df1, df2, statistic))
