"""The sequential analysis of variance of a least-squares fit."""

from typing import Any

import numpy as np
import pandas as pd

from jaxcoda.errors import DataError
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.inference.hypotheses import f_tail


def anova(estimate: Estimate) -> pd.DataFrame:
    loss: Any = estimate.spec.family.loss
    design, fit = estimate.spec.design, estimate.fitted
    if estimate.spec.instrumented:
        raise DataError("anova() takes no instruments. Use term_tests().")
    if not loss.quadratic or estimate.penalty or design.by_part or fit.rows.available is not None:
        raise DataError(
            "anova() is for plain least squares (method='logratio' or a scalar response) on row-level terms, with "
            "every part on offer. Use term_tests()."
        )
    n, weights = len(fit.rows.weights), fit.rows.weights
    residuals, nu = loss.coordinates(fit) * np.sqrt(weights * n), n - estimate.columns
    d, error = len(residuals), residuals @ residuals.T
    if nu < d:
        raise DataError(
            f"Pillai's test of {d} log-ratios needs {d + estimate.columns} rows, not {n}. Use term_tests()."
        )
    # Whitening is a QR factorization in the formula's order, so each whitened coefficient is a sequential effect.
    x = estimate.require_solved().setup.unfolded().rows.x[:, :n]
    effects = (
        np.sqrt(n) * (x * weights) @ loss.coordinates(fit._replace(fitted=np.zeros(()), dispersion=np.zeros((1, 1)))).T
    )
    basis, table = design.basis(design.spans[0]), {}
    for term, columns in design.terms.items():
        own = effects[np.abs(basis[columns]).sum(axis=0) > 0]
        h, hypothesis = len(own), own.T @ own
        if estimate.spec.response.compositional:
            pillai, s = np.trace(np.linalg.lstsq(hypothesis + error, hypothesis)[0]), min(d, h)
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
        table[term] |= {"p_value": f_tail(table[term]["statistic"], df1, df2), "num_df": df1, "den_df": df2}
        if design.columns[columns[0]] in estimate.withheld:
            table[term] |= {"statistic": np.nan, "p_value": np.nan}
    return pd.DataFrame.from_dict(table, "index").rename_axis("term")
