"""The rows of speed.py by name. A shape is rows x covariates x parts."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jobs
import tables
from common import simulate


class Row(NamedTuple):
    title: str
    call: str
    """The public call that is timed."""
    prepare: Callable[[Path | None], jobs.Job]
    """From the folder of real tables."""
    target: str = ""
    """The peer's time over ours that we aim for."""


def real(method: str, table: str) -> Row:
    return Row(f"{method} on {table}", "fit", lambda folder: jobs.single(*tables.arrays(table, folder), method))


def resampled(table: str, target: str) -> Row:
    title = f"2,000 resampled fits of {table}"
    return Row(title, "fit, bootstrap", lambda folder: jobs.resamples(*tables.arrays(table, folder)), target)


def wide_errors(method: str) -> Row:
    title = f"{method} with errors, 500 x 20 x 2,000"
    return Row(title, "fit, tidy", lambda _: jobs.many_parts(500, 20, 2000, method))


def intervals(method: str) -> Row:
    title = f"{method} prediction intervals, 1,000 x 2 x 20"
    return Row(title, "predict_interval", lambda _: jobs.prediction_intervals(1000, 20, method))


BESIDE_PEERS = {
    "gemas-arrays": Row(
        "kl on gemas, from arrays",
        "fit_batch",
        lambda folder: jobs.arrays(*tables.arrays("gemas", folder)),
        "6x glmnet",
    ),
    **{f"gemas-{method}": real(method, "gemas") for method in ("kl", "js", "hellinger", "chi2", "zadr", "tv")},
    **{f"dirichlet-{table}": real("dirichlet", table) for table in ("cars", "fish")},
    "tall": Row(
        "kl, 200,000 x 20 x 10",
        "fit",
        lambda _: jobs.single(*simulate(200_000, 20, 10), only=("glmnet", "MNLogit", "scikit-learn lbfgs")),
        "8x glmnet",
    ),
    "wide": Row(
        "kl, 500 x 5 x 100", "fit", lambda _: jobs.single(*simulate(500, 5, 100), only=("glmnet",)), "5x glmnet"
    ),
    "logratio": Row(
        "logratio with errors, 500 x 5 x 250",
        "fit, tidy",
        lambda _: jobs.many_parts(500, 5, 250, "logratio", lm=True),
        "2x lm",
    ),
    "factor": Row(
        "kl with errors, 20,000 x 2 x 5 and a factor of 100 levels",
        "fit, tidy",
        lambda _: jobs.factor(20_000, 2, 5, levels=100),
        "2x fepois",
    ),
    "panel": Row(
        "kl with clustered errors, 100,000 x 1 x 4, 20,000 units in 5 periods",
        "fit, tidy",
        lambda _: jobs.panel(100_000, 1, 4, units=20_000, fepois=True),
        "3x fepois",
    ),
    "juice": Row("own prices on orange_juice with errors, from the long table", "fit, tidy", jobs.juice, "6x fepois"),
    "counts": Row("dirichlet_multinomial with errors on throat's common taxa", "fit, tidy", jobs.counts, "8x MGLM"),
    "explore": Row(
        "center, variation and principal components, 100,000 rows and 50 parts",
        "explore",
        lambda _: jobs.explore(100_000, 50),
        "2x compositions",
    ),
    "lasso-small": Row(
        "10-fold lasso, 150 x 20 x 5", "fit_path", lambda _: jobs.lasso_path(150, 20, 5), "2x cv.glmnet"
    ),
    "lasso-large": Row("10-fold lasso, 1,000 x 200 x 10", "fit_path", lambda _: jobs.lasso_path(1000, 200, 10)),
    "lasso-grouped": Row(
        "10-fold grouped lasso, 1,000 x 200 x 10", "fit_path", lambda _: jobs.lasso_path(1000, 200, 10, grouped=True)
    ),
    "lasso-log-contrast": Row(
        "10-fold log-contrast lasso, 200 rows and 500 parts (glmnet's is unconstrained)",
        "fit_path",
        lambda _: jobs.log_contrast(200, 500),
        "1x cv.glmnet",
    ),
    "groups": Row(
        "1,000 groups of 50 x 2 x 3, with errors",
        "fit_groups, tidy",
        lambda _: jobs.groups(1000, 50, 2, 3),
        "5x MNLogit",
    ),
    "resamples-lake": resampled("arctic_lake", "200x MNLogit"),
    "resamples-cars": resampled("cars", "60x MNLogit"),
    "batch": Row(
        "500 kl fits of 1,000 x 3 x 7",
        "fit_batch",
        lambda _: jobs.arrays(*(values.reshape(500, 1000, -1) for values in simulate(500_000, 3, 7))),
    ),
}

ALONE = {
    "million": Row(
        "kl with clustered errors, 1,000,000 x 2 x 5, 100,000 units in 10 periods",
        "fit, tidy",
        lambda _: jobs.panel(1_000_000, 2, 5, units=100_000),
    ),
    "markets": Row(
        "own prices with errors, 200 parts in 5,000 markets, from the long table",
        "fit, tidy",
        lambda _: jobs.markets(5000, 200),
    ),
    **{f"errors-{method}": wide_errors(method) for method in ("kl", "logratio")},
    "report": Row("the report, 500 x 3 x 200", "jaxcoda fit --report", lambda _: jobs.report(500, 3, 200)),
    "contrasts": Row(
        "contrasts of 500 levels, 5,000 x 1 x 3", "fit, contrasts", lambda _: jobs.contrasts(5000, 3, levels=500)
    ),
    **{f"intervals-{method}": intervals(method) for method in ("dirichlet", "logratio")},
    "bootstrap-dummies": Row(
        "200 clustered bootstrap fits of castle, with state and year dummies",
        "bootstrap",
        lambda _: jobs.panel_bootstrap("+ C(state) + C(year)"),
    ),
    "bootstrap-absorbed": Row(
        "200 clustered bootstrap fits of castle, with state and year absorbed",
        "bootstrap",
        lambda _: jobs.panel_bootstrap("| state + year"),
    ),
}

ROWS = BESIDE_PEERS | ALONE
