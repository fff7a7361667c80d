"""The peers. Most take stacked shares (sets, n, D) and covariates (sets, n, p), and fit the sets in a loop.

They get every advantage that a careful user would give them: standardized covariates, a start at the mean shares
where they take one, and no charge for preparing their input. Objectives are recomputed from their fitted shares.
"""

import importlib.util
import os
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from common import timed
from scipy import optimize, special


class Run(NamedTuple):
    seconds: float
    objective: float
    version: str


Peer = Callable[[np.ndarray, np.ndarray], Run | None]

PACKAGES = {
    "cv.glmnet": "glmnet",
    "fepois": "fixest",
    "feols": "fixest",
    "lm": "stats",
    "lrEM": "zCompositions",
    "coxph": "survival",
    "feglm": "fixest",
    "MNLogit": "statsmodels",
}
"""Where a peer is not named after its package."""


def standardized(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(axis=-2, keepdims=True)) / x.std(axis=-2, keepdims=True)


def with_intercept(x: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones((*x.shape[:-1], 1)), standardized(x)], axis=-1)


def mean_start(y: np.ndarray, k: int) -> np.ndarray:
    """Coefficients (k, D - 1) against the first part that give the mean shares."""
    return np.eye(k, 1) * np.log(y.mean(axis=0)[1:] / y.mean(axis=0)[0])


def kl(y: np.ndarray, m: Any) -> float:
    return float(special.rel_entr(y, np.asarray(m)).sum())


def statsmodels(y: np.ndarray, x: np.ndarray, errors: bool = False) -> Run | None:
    if importlib.util.find_spec("statsmodels") is None:
        return None
    from statsmodels.discrete.discrete_model import MNLogit

    sets = [(a, b, mean_start(a, b.shape[1]).ravel("F")) for a, b in zip(y, with_intercept(x), strict=True)]

    def fit(shares: np.ndarray, design: np.ndarray, start: np.ndarray) -> Any:
        result = MNLogit(shares, design).fit(start, disp=0, skip_hessian=not errors)
        return result, (result.pvalues, result.conf_int()) if errors else None

    with warnings.catch_warnings(action="ignore"):
        fits, _, seconds = timed(lambda: [fit(*one) for one in sets])
    return Run(seconds, kl(y, [result.predict() for result, _ in fits]), metadata.version("statsmodels"))


def pyblp(cars: pd.DataFrame) -> Run | None:
    """The logit by two-stage least squares, and every market's matrix of elasticities."""
    if importlib.util.find_spec("pyblp") is None:
        return None
    import pyblp

    pyblp.options.verbose = False
    names = {"market": "market_ids", "share": "shares", "price": "prices"}
    data = cars.rename(columns=names | {f"z{i}": f"demand_instruments{i}" for i in range(8)})

    def fit() -> Any:
        result = pyblp.Problem(pyblp.Formulation("1 + hpwt + air + mpd + space + prices"), data).solve(method="1s")
        result.compute_elasticities()
        return result

    result, _, seconds = timed(fit)
    return Run(seconds, float(np.sum(result.xi**2)), metadata.version("pyblp"))


def rscript_with(*packages: str) -> str | None:
    """The first Rscript that has the packages, among those in $RSCRIPT (separated as in PATH) and the one on PATH."""
    code = "; ".join(f"find.package({package!r})" for package in packages)
    for name in [*os.environ.get("RSCRIPT", "").split(os.pathsep), "Rscript"]:
        if (path := shutil.which(name)) and not subprocess.run([path, "-e", code], capture_output=True).returncode:
            return path
    return None


def r_output(rscript: str, script: str, *arguments: str) -> list[str]:
    """The words that one of this folder's R scripts prints."""
    command = [os.path.abspath(rscript), script, *arguments]
    return subprocess.run(
        command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.split()


def r_model(model: str, data: pd.DataFrame, *arguments: str) -> Run | None:
    """One of the models in models.R, on a table of numbers."""
    if (rscript := rscript_with(package := PACKAGES.get(model, model))) is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        data.to_numpy(float).tofile(Path(folder) / "data.bin")
        (Path(folder) / "columns.txt").write_text("".join(f"{name}\n" for name in data))
        seconds, objective, version = r_output(rscript, "models.R", package, folder, model, *arguments)[-3:]
    return Run(float(seconds), float(objective), version)


def fepois(data: pd.DataFrame, right: str, cluster: str = "row") -> Run | None:
    """KL on shares y0, y1, ... is a Poisson fit to the stacked cells, with an effect for each row."""
    parts = list(data.filter(regex=r"^y\d"))
    cells = data.assign(row=np.arange(len(data)))
    cells = cells.melt(list(cells.columns.drop(parts)), parts, var_name="part", value_name="share")
    return r_model("fepois", cells.assign(part=pd.factorize(cells.part)[0]), f"share ~ {right}", cluster)


def r_package(package: str, y: np.ndarray, x: np.ndarray) -> Run | None:
    if (rscript := rscript_with(package)) is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        y.tofile(Path(folder) / "y.bin")
        standardized(x).tofile(Path(folder) / "x.bin")
        seconds, precision, version = r_output(rscript, "peers.R", package, folder, *map(str, (*x.shape, y.shape[-1])))
        m = np.fromfile(Path(folder) / "m.bin").reshape(y.shape)
    objective = kl(y, m) if precision == "NA" else dirichlet(y[0], m[0], float(precision))[0]
    return Run(float(seconds), objective, version)


def dirichlet(y: np.ndarray, m: np.ndarray, phi: float) -> tuple[float, np.ndarray, float]:
    """Minus the log-likelihood on the non-zero parts, with its slopes in log m and in log phi."""
    alpha, log_y = np.where(y > 0, phi * m, 1), np.log(np.where(y > 0, y, 1))
    slopes = (y > 0) * alpha * (special.digamma(alpha) - log_y)
    value = np.sum(special.gammaln(alpha) - (alpha - 1) * log_y) - len(y) * special.gammaln(phi)
    return value, slopes, slopes.sum() - len(y) * phi * special.digamma(phi)


LOSSES = {
    "js": lambda y, m: (kl(y, (y + m) / 2) + kl(m, (y + m) / 2), special.rel_entr(m, (y + m) / 2)),
    "hellinger": lambda y, m: (np.sum((np.sqrt(y) - np.sqrt(m)) ** 2), m - np.sqrt(y * m)),
    "chi2": lambda y, m: (np.sum((y - m) ** 2 / m), m - y * y / m),
    "tv": lambda y, m: (np.abs(y - m).sum(), m * np.sign(m - y)),
}
"""Each loss with its slopes in log m."""


def bfgs(method: str, y: np.ndarray, x: np.ndarray) -> Run:
    """SciPy's BFGS with an analytic gradient: the baseline where no package has the method."""
    y, x, zadr = y[0], with_intercept(x[0]), method == "zadr"
    start = mean_start(y, x.shape[1])

    def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
        logits = np.pad(x @ vector[: start.size].reshape(start.shape), ((0, 0), (1, 0)))
        m = special.softmax(np.where(y > 0, logits, -np.inf) if zadr else logits, axis=1)
        value, slopes, *rest = dirichlet(y, m, np.exp(vector[-1])) if zadr else LOSSES[method](y, m)
        return value, np.append(x.T @ (slopes - slopes.sum(axis=1, keepdims=True) * m)[:, 1:], rest)

    with np.errstate(all="ignore"):
        result, _, seconds = timed(
            lambda: optimize.minimize(objective, np.append(start, [3.0] * zadr), jac=True, method="BFGS")
        )
    patterns = np.unique(y > 0, axis=0, return_counts=True)[1]
    return Run(seconds, result.fun - zadr * patterns @ np.log(patterns / len(y)), metadata.version("scipy"))


def for_method(method: str) -> dict[str, Peer]:
    if method == "kl":
        return {"glmnet": partial(r_package, "glmnet"), "MNLogit": statsmodels}
    if method == "dirichlet":
        return {"DirichletReg": partial(r_package, "DirichletReg")}
    return {"SciPy BFGS": partial(bfgs, method)}
