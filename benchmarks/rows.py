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
    headline: bool = False
    """Whether the README shows it."""


def real(method: str, table: str) -> Row:
    title, shown = f"{method} on {table}", method in ("kl", "dirichlet")
    return Row(title, "fit", lambda folder: jobs.single(*tables.arrays(table, folder), method), headline=shown)


def counts(n: int, D: int) -> Row:
    title = f"dirichlet_multinomial with errors, {n:,} x 1 x {D}, the covariate in the precision too"
    return Row(title, "fit, tidy", lambda _: jobs.counts(n, D), "8x MGLM", headline=True)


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
    "dirichlet-fish": real("dirichlet", "fish"),
    "tall": Row(
        "kl with errors, 100,000 x 8 x 6 (glmnet gives none)",
        "fit, tidy",
        lambda _: jobs.single(*simulate(100_000, 8, 6), fit=jobs.with_errors),
        "2.5x glmnet",
        headline=True,
    ),
    "wide": Row("kl, 500 x 5 x 100", "fit", lambda _: jobs.single(*simulate(500, 5, 100)), "5x glmnet"),
    "changed-parts": Row(
        "the parts that change, 300 x 2 x 600", "fit, changed_parts", lambda _: jobs.changed_parts(300, 2, 600), "2x lm"
    ),
    "factor": Row(
        "kl with errors, 20,000 x 2 x 5 and a factor of 100 levels",
        "fit, tidy",
        lambda _: jobs.factor(20_000, 2, 5, levels=100),
        "2x fepois",
    ),
    "panel-kl": Row(
        "kl with clustered errors, 90,000 x 2 x 4, 15,000 units in 6 periods",
        "fit, tidy",
        lambda _: jobs.panel(90_000, 2, 4, units=15_000, fepois=True),
        "4x fepois",
        headline=True,
    ),
    "panel-logratio": Row(
        "logratio with clustered errors, 300,000 x 3 x 4, 30,000 units in 10 periods",
        "fit, tidy",
        lambda _: jobs.linear_panel(300_000, 3, 4, units=30_000),
        "2x feols",
        headline=True,
    ),
    "panel-scalar": Row(
        "a scalar response with clustered errors, 300,000 x 3, 30,000 units in 10 periods",
        "fit, tidy",
        lambda _: jobs.linear_panel(300_000, 3, 4, units=30_000, scalar=True),
        "1.5x feols",
    ),
    "juice": Row(
        "price and deal on orange_juice's 106,000 lines, with errors",
        "fit, tidy",
        jobs.juice,
        "6x fepois",
        headline=True,
    ),
    "cars": Row(
        "an instrumented logit on automobiles, and its 20 matrices of elasticities with intervals",
        "fit, elasticities",
        jobs.cars,
        "2x pyblp",
    ),
    "demand": Row(
        "1,000,000 lines in 10,000 markets, 50,000 products absorbed, 10 instruments, clustered errors",
        "fit, tidy",
        lambda _: jobs.demand(10_000, 100, 50_000, 10),
        "1.5x feols",
    ),
    "counts-small": counts(200, 20),
    "counts-large": counts(2000, 10),
    "explore": Row(
        "center, variation and principal components, 100,000 rows and 50 parts",
        "explore",
        lambda _: jobs.explore(100_000, 50),
        "2x compositions",
    ),
    "impute": Row("values under a limit on kola, three of 17 parts half hidden", "impute", jobs.impute, "10x lrEM"),
    "lasso-small": Row(
        "10-fold lasso, 150 x 20 x 5", "fit_path", lambda _: jobs.lasso_path(150, 20, 5), "2x cv.glmnet"
    ),
    "lasso-large": Row(
        "10-fold lasso, 1,000 x 200 x 10", "fit_path", lambda _: jobs.lasso_path(1000, 200, 10), headline=True
    ),
    "lasso-grouped": Row(
        "10-fold grouped lasso, 150 x 20 x 5", "fit_path", lambda _: jobs.lasso_path(150, 20, 5, grouped=True)
    ),
    "lasso-log-contrast": Row(
        "10-fold log-contrast lasso, 200 rows and 500 parts (glmnet's is unconstrained)",
        "fit_path",
        lambda _: jobs.log_contrast(200, 500),
        "1.5x cv.glmnet",
    ),
    **{
        method: Row(
            f"{method.title()} with robust errors, 100,000 rows and 10 columns",
            "fit, tidy",
            lambda _, method=method: jobs.outcome(100_000, 10, method),
            "4x coxph" if method == "cox" else "3x feglm",
        )
        for method in jobs.OUTCOMES
    },
    **{
        f"lasso-{method}": Row(
            f"10-fold {method.title()} log-contrast lasso, 1,000 rows and 100 parts (glmnet's is unconstrained)",
            "fit_path",
            lambda _, method=method: jobs.signature(1000, 100, method),
            "2x cv.glmnet",
        )
        for method in jobs.OUTCOMES
    },
    "groups": Row(
        "1,000 groups of 50 x 2 x 3, with errors",
        "fit_groups, tidy",
        lambda _: jobs.groups(1000, 50, 2, 3),
        "5x MNLogit",
    ),
    "resamples": Row(
        "2,000 resampled fits of arctic_lake",
        "fit, bootstrap",
        lambda _: jobs.resamples(*tables.arrays("arctic_lake", None)),
        "200x MNLogit",
        headline=True,
    ),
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
    "cox-million": Row(
        "Cox with robust errors, 1,000,000 rows and 10 columns",
        "fit, tidy",
        lambda _: jobs.outcome(1_000_000, 10, "cox", alone=True),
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
    "bootstrap-absorbed": Row(
        "200 clustered bootstrap fits of castle, with state and year absorbed",
        "bootstrap",
        lambda _: jobs.panel_bootstrap(),
    ),
}

ROWS = BESIDE_PEERS | ALONE
