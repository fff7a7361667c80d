"""`fit`: one regression from a formula and a table."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import optax

from jaxcoda.api.fit import Fit
from jaxcoda.design.compositions import Parts
from jaxcoda.design.line_clusters import prepare_clustered
from jaxcoda.design.long import Long
from jaxcoda.design.nests import Nests
from jaxcoda.design.unlabeled import prepare_unlabeled
from jaxcoda.errors import DataError, check_count, check_flag
from jaxcoda.estimation.columns import check_design
from jaxcoda.estimation.estimate import Estimate
from jaxcoda.estimation.penalized_fit import check_penalty
from jaxcoda.estimation.vcov import NeweyWest, takes_default_cluster, with_default_cluster
from jaxcoda.inference.problems import estimate_problem
from jaxcoda.losses import Loss
from jaxcoda.transforms.replacement import Rule


def fit(
    formula: str,
    data: Any,
    *,
    parts: Parts | None = None,
    method: str | Loss | None = None,
    weights: str | None = None,
    vcov: str | NeweyWest | None = None,
    cluster: str | Sequence[str] | Literal[False] | None = None,
    zeros: Rule | Mapping[str, Rule] | None = None,
    available: Any = None,
    nests: Mapping[str, Any] | Nests | str | None = None,
    by_part: Any = None,
    long: Long | None = None,
    penalty: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    debias: bool = True,
    frequencies: str | None = None,
    strata: str | None = None,
) -> Fit:
    """Regress shares, or one number per row, on scalar, factor and compositional covariates.

    Rows with a missing value in any column used are dropped together, with one warning.

    Args:
        formula: In formulaic's syntax. The left side is a name from `parts`, parts joined by `+`, or one expression.
            The right side takes columns, transforms, factors, interactions, names from `parts` and `log_total(name)`.
            Factors after a `|` are absorbed: each of their levels has its own intercept for each part.
            `[x ~ z1 + z2]` makes x endogenous, with those instruments.
        data: A pandas, Polars or Arrow table. It is never changed.
        parts: Each composition's name with its columns, as a list or a glob. Rows are closed, so any units will do.
        method: "kl" (the default), "js", "hellinger", "chi2", "tv", "logratio", "dirichlet", "zadr", "multinomial" or
            "dirichlet_multinomial"; or a `Loss` such as `LogRatio(total=True)`. A scalar response is fitted by least
            squares, "logistic" or "poisson", and `Surv(time, event)` by Cox's model. Those three take `offset(...)`.
        weights: A column of weights, on any scale. Weight 0 drops the row.
        vcov: "robust" (the default; "bootstrap" for "tv"); or one of the textbook formulas "classical", "HC0", "HC1",
            "HC2", "CR2", "HC3" and `NeweyWest(lags)`.
        cluster: A column of cluster labels, or a list of two, for clustered errors. By default it is the first
            absorbed factor, unless `vcov` is a textbook formula. `False` takes the rows as independent.
        zeros: A `ZeroReplacement`, which applies only under a logarithm, or a `BelowLimit` for values under a
            detection limit; or one for each composition by name.
        available: A boolean frame with the response's columns, "nonzero" or "nonblank": the parts on offer.
        nests: Each nest's name with its parts, or `Nests`, for a nested logit. With unlabeled parts, a column.
        by_part: The variables with one value for each part. In a wide table, each name with its columns: a glob or
            a list, matched to the parts by name, or a mapping from part to column. In a long table, a list of columns.
        long: A `Long`, if the table has one line for each row and part.
        penalty: `Lasso`, `Ridge` or `ElasticNet`. It excludes `vcov`, `cluster`, `nests` and `optimizer`.
        optimizer: Any optax optimizer, in place of the default. Where it stops, the default confirms the optimum.
        max_steps: The most steps: by default 300, or 20,000 with an `optimizer` or a `penalty`.
        debias: Whether to correct the slopes of a short panel for their bias. `False` gives the plain optimum.
        frequencies: A column of whole numbers. Every result is that of repeating each row so often.
        strata: A column of a survey's strata. Cluster labels are read within them; without any, the rows are the units.

    Raises:
        DataError: The input cannot be used, or has no finite optimum.
        ConvergenceError: The solver stopped short.

    >>> import pandas as pd
    >>> data = pd.DataFrame({"a": [1, 2, 4, 3], "b": [4, 4, 1, 2], "x": [0, 1, 2, 4]})
    >>> fit("a + b ~ x", data).params.round(2).loc["x"].tolist()
    [0.23, -0.23]
    """
    max_steps = None if max_steps is None else check_count("max_steps", max_steps)
    check_flag("debias", debias)
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise DataError(f"`optimizer` must be an optax optimizer, such as optax.lbfgs(); not {optimizer!r}.")
    if penalty is not None:
        check_penalty(
            penalty, vcov=vcov, cluster=None if cluster is False else cluster, strata=strata, optimizer=optimizer
        )
    reading: dict[str, Any] = {"parts": parts, "method": method, "weights": weights, "cluster": cluster, "zeros": zeros}
    reading |= {
        "available": available,
        "nests": nests,
        "by_part": by_part,
        "long": long,
        "frequencies": frequencies,
        "strata": strata,
        "penalized": penalty is not None,
    }
    limit = check_design if penalty is None else None

    def estimate() -> Estimate:
        if isinstance(long, Long) and long.unlabeled:
            if isinstance(vcov, NeweyWest):
                raise DataError("NeweyWest needs rows in time order, and not unlabeled lines. Cluster by the part.")
            by_row = takes_default_cluster(cluster, vcov)
            problem, lines = prepare_unlabeled(formula, data, by_row=by_row, limit=limit, **reading)
            if problem.spec.imputed:
                raise DataError("BelowLimit cannot be combined with unlabeled parts. Use a ZeroReplacement.")
        else:
            problem, lines = prepare_clustered(formula, data, limit=limit, **reading), None
        problem = with_default_cluster(problem, cluster, vcov) if penalty is None else problem
        found = estimate_problem(problem, vcov, penalty, max_steps, optimizer, debias=debias)
        return found.replace(lines=lines, anchored=problem.first is not None and long is not None)

    return Fit.of(estimate)
