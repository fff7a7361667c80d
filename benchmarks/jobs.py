"""The work behind each row of speed.py. A function makes its data untimed, and returns the call to time."""

import contextlib
import io
import runpy
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import lasso
import numpy as np
import pandas as pd
import peers
import tables
from common import frame, simulate
from peers import Run
from scipy.special import softmax

import jaxcoda as jc

PARTS = {"y": "y*"}
LINES = jc.Long("market", "product", outside=True, unlabeled=True)


class Job(NamedTuple):
    call: Callable[[], Any]
    objective: Callable[[Any], float] | None = attrgetter("objective")
    """From the call's result, on the scale of the peers' objectives."""
    peers: Mapping[str, Callable[[], Run | None]] = {}
    remark: Callable[[Any], str] | None = None


def formula(p: int, rest: str = "") -> str:
    return "y ~ " + " + ".join(f"x{j}" for j in range(p)) + rest


def with_errors(*arguments: Any, **options: Any) -> jc.Fit:
    fit = jc.fit(*arguments, **options)
    if not np.isfinite(fit.tidy().std_error).all():
        raise RuntimeError("Some errors are not finite.")
    return fit


def all_converged(batch: Any) -> float:
    if not np.all(batch.converged):
        raise RuntimeError("Some fits failed.")
    return float(np.sum(batch.objective))


def bootstrap(fit: jc.Fit, replicates: int, kind: str) -> pd.DataFrame:
    result = fit.bootstrap(replicates, kind=kind)
    if result.failed:
        raise RuntimeError(f"{result.failed} fits failed.")
    return result.bse


def array_peers(y: np.ndarray, x: np.ndarray, method: str = "kl", kl_peer: str = "glmnet") -> dict[str, Any]:
    """The method's fastest peer, on one set of rows or on a stack of sets."""
    y, x = (y, x) if y.ndim == 3 else (y[None], x[None])
    known = peers.for_method(method)
    return {name: partial(known[name], y, x) for name in ([kl_peer] if method == "kl" else known)}


def arrays(y: np.ndarray, x: np.ndarray) -> Job:
    return Job(lambda: jc.fit_batch(y, x), all_converged, array_peers(y, x))


def single(y: np.ndarray, x: np.ndarray, method: str = "kl", fit: Callable[..., jc.Fit] = jc.fit) -> Job:
    call = partial(fit, formula(x.shape[1]), frame(y, x), parts=PARTS, method=method)
    return Job(call, peers=array_peers(y, x, method))


def many_parts(n: int, p: int, D: int, method: str) -> Job:
    return Job(partial(with_errors, formula(p), frame(*simulate(n, p, D)), parts=PARTS, method=method))


def changed_parts(n: int, p: int, D: int) -> Job:
    data = frame(*simulate(n, p, D))

    def call() -> jc.Fit:
        fit = jc.fit(formula(p), data, parts=PARTS, method="logratio")
        fit.changed_parts("x0")
        return fit

    return Job(call, peers={"lm": partial(peers.r_model, "lm", data)})


def grouped_rows(n: int, p: int, D: int, units: int) -> pd.DataFrame:
    """Each unit has its own intercepts and n / units rows, numbered by `period`."""
    (y, x), (unit, period) = simulate(n, p, D), np.divmod(np.arange(n), n // units)
    y *= np.random.default_rng(1).lognormal(0, 0.5, (units, D))[unit]
    return frame(y / y.sum(axis=1, keepdims=True), x).assign(unit=unit, period=period)


def slopes(p: int) -> str:
    """fixest's terms for a slope on each covariate for each part but the first."""
    return " + ".join(f"i(part, x{j}, ref = 0)" for j in range(p))


def factor(n: int, p: int, D: int, levels: int) -> Job:
    data = grouped_rows(n, p, D, levels)
    peer = partial(peers.fepois, data, f"{slopes(p)} | row + unit^part")
    return Job(partial(with_errors, formula(p, " + C(unit)"), data, parts=PARTS), peers={"fepois": peer})


def panel(n: int, p: int, D: int, units: int, fepois: bool = False) -> Job:
    data = grouped_rows(n, p, D, units)
    peer = partial(peers.fepois, data, f"{slopes(p)} | row + unit^part + period^part", "unit")
    call = partial(with_errors, formula(p, " | unit + period"), data, parts=PARTS, cluster="unit")
    return Job(call, peers={"fepois": peer} if fepois else {})


def linear_panel(n: int, p: int, D: int, units: int, scalar: bool = False) -> Job:
    """feols gets the log-ratios to the first part as its outcomes. The `scalar` response is the first of them."""
    data = grouped_rows(n, p, D, units)
    ratios = {f"z{d}": np.log(data[f"y{d}"] / data.y0) for d in range(1, D)}
    data, right = data.assign(**ratios), formula(p, " | unit + period").removeprefix("y")
    peer = partial(peers.r_model, "feols", data, ("z1" if scalar else f"c({', '.join(ratios)})") + right, "unit")
    options = {} if scalar else {"parts": PARTS, "method": "logratio"}
    call = partial(with_errors, ("z1" if scalar else "y") + right, data, cluster="unit", **options)
    return Job(call, peers={"feols": peer})


def juice(folder: Path | None) -> Job:
    data = tables.read("orange_juice.csv.gz", folder)
    row = data.groupby(["store", "week"]).ngroup()
    share = data.ounces / data.ounces.groupby(row).transform("sum")
    cells = data[["price", "deal"]].assign(row=row, share=share, brand=pd.factorize(data.brand)[0])
    peer = partial(peers.r_model, "fepois", cells, "share ~ log(price) + deal | row + brand", "row")
    options = {"long": jc.Long(row=["store", "week"], part="brand"), "by_part": ["price", "deal"]}
    return Job(partial(with_errors, "ounces ~ log(price) + deal", data, **options), peers={"fepois": peer})


def cars(folder: Path | None) -> Job:
    """pyblp's elasticities have no intervals, and no row for the outside good."""
    data = tables.read("automobiles.csv.gz", folder)
    right = f"hpwt + air + mpd + space + [price ~ {' + '.join(f'z{i}' for i in range(8))}]"

    def call() -> tuple[jc.Fit, pd.DataFrame]:
        fit = jc.fit(f"share ~ {right}", data, long=LINES, vcov="HC0")
        return fit, fit.elasticities("price", average=False)

    return Job(call, lambda found: found[0].objective, {"pyblp": partial(peers.pyblp, data)})


def demand(markets: int, lines: int, products: int, instruments: int) -> Job:
    """Each market has `lines` of the products. feols gets the log-ratios to the outside good."""
    rng, n = np.random.default_rng(0), markets * lines
    product = (rng.integers(products, size=(markets, 1)) + np.arange(lines) * (products // lines)).ravel() % products
    z, (size, quality) = rng.normal(size=(n, instruments)), rng.normal(size=(2, n))
    price = 5 + 0.1 * z.sum(axis=1) + 0.3 * quality
    odds = np.exp(rng.normal(size=products)[product] + 0.5 * size - price + 0.5 * quality).reshape(markets, lines)
    share = (odds / (1 + odds.sum(axis=1, keepdims=True))).ravel()
    data = pd.DataFrame(z).add_prefix("z")
    excluded = " + ".join(data)
    data = data.assign(market=np.arange(n) // lines, product=product, size=size, price=price, share=share)
    ratios = data.assign(ratio=np.log(odds).ravel())
    peer = partial(peers.r_model, "feols", ratios, f"ratio ~ size | product | price ~ {excluded}", "product")
    call = partial(with_errors, f"share ~ size + [price ~ {excluded}] | product", data, long=LINES)
    return Job(call, peers={"feols": peer})


def markets(n: int, D: int) -> Job:
    rng = np.random.default_rng(0)
    price, deal, income = rng.lognormal(0, 0.2, (n, D)), 1.0 * (rng.random((n, D)) < 0.2), rng.normal(size=(n, 1))
    logits = rng.normal(size=D) - 2 * np.log(price) + 0.3 * deal + income * rng.normal(0, 0.2, D)
    sales = softmax(logits + rng.normal(0, 0.5, (n, D)), axis=1)
    columns = {"market": np.arange(n)[:, None], "brand": np.char.add("b", np.arange(D).astype(str)), "sales": sales}
    columns |= {"price": price, "deal": deal, "income": income}
    data = pd.DataFrame({name: np.broadcast_to(values, (n, D)).ravel() for name, values in columns.items()})

    def call() -> jc.Fit:
        options = {"long": jc.Long(row="market", part="brand"), "by_part": ["price", "deal"]}
        return with_errors("sales ~ log(price) + deal + income", data, **options)

    return Job(call)


def counts(n: int, D: int) -> Job:
    """MGLM gives each part's alpha its own slope. With two groups, that is our model with x0 in the precision too."""
    rng, x = np.random.default_rng(0), np.arange(n)[:, None] % 2
    shares = rng.gamma(np.exp(rng.normal(size=D) + x * rng.normal(0.3, 0.5, D)))
    data = frame(rng.multinomial(rng.integers(200, 2000, n), shares / shares.sum(axis=1, keepdims=True)), x)
    return Job(
        lambda: with_errors("y ~ x0", data, parts=PARTS, method=jc.DirichletMultinomial(precision="x0")),
        lambda fit: -fit.llf,
        {"MGLM": partial(peers.r_model, "MGLM", data)},
    )


def explore(n: int, D: int) -> Job:
    """The center, the variation matrix and the components with their scores. The objective is the total variance."""
    data = frame(*simulate(n, 2, D))
    peer = partial(peers.r_model, "compositions", data)
    return Job(partial(jc.explore, data, "y*"), attrgetter("total_variance"), {"compositions": peer})


def impute(folder: Path | None, censored: tuple[str, ...] = ("Co", "Cu", "Ni")) -> Job:
    """Each censored part's limit is its median. The objective is the mean squared error of the hidden logarithms."""
    true = tables.read("kola.csv", folder)[tables.METALS].dropna()
    limits = true[list(censored)].median()
    seen = true.mask(true < limits.reindex(true.columns), 0)

    def error(filled: pd.DataFrame) -> float:
        return np.mean(np.log(filled / true).to_numpy()[seen == 0] ** 2)

    peer = partial(peers.r_model, "lrEM", frame(seen.to_numpy(), true.to_numpy()))
    return Job(partial(jc.impute, seen, limits), error, {"lrEM": peer})


def lasso_path(n: int, p: int, D: int, grouped: bool = False) -> Job:
    x, y = lasso.simulate(n, p, D)
    return Job(
        partial(lasso.cross_validate, frame(y, x), grouped),
        lambda path: lasso.reached(x, y, path, grouped).sum(),
        {"cv.glmnet": partial(lasso.glmnet, x, y, grouped)},
    )


def log_contrast(n: int, D: int) -> Job:
    """Six parts move a scalar response. glmnet's lasso on the logarithms has no sum-to-zero constraint."""
    rng = np.random.default_rng(0)
    x = softmax(rng.normal(size=(n, D)), axis=1)
    data = frame(np.log(x[:, :6]) @ [1, -0.8, 0.6, -1.5, -0.5, 1.2] + rng.normal(0, 0.5, n), x)
    call = partial(jc.fit_path, "y0 ~ x", data, parts={"x": "x*"}, folds=np.arange(n) % 10, progress=False)
    return Job(call, None, {"cv.glmnet": partial(peers.r_model, "cv.glmnet", data)})


OUTCOMES = {"logistic": "dead", "poisson": "visits", "cox": "Surv(time, dead)"}


def people(n: int, p: int) -> pd.DataFrame:
    """Five of the columns move a count, and a time in whole days at which about a third have died."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, p))
    rate = np.exp(x[:, :5] @ [0.5, -0.4, 0.3, -0.2, -0.2])
    death, end = rng.exponential(4000 / rate), rng.uniform(0, 3650, n)
    outcomes = {"time": np.ceil(np.minimum(death, end)), "dead": 1 * (death < end), "visits": rng.poisson(rate)}
    return pd.DataFrame(x).add_prefix("x").assign(**outcomes)


def outcome(n: int, p: int, method: str, alone: bool = False) -> Job:
    data, text = people(n, p), OUTCOMES[method] + formula(p).removeprefix("y")
    peer = "coxph" if method == "cox" else "feglm"
    others = {} if alone else {peer: partial(peers.r_model, peer, data, text, method)}
    return Job(partial(with_errors, text, data, method=method), peers=others)


def signature(n: int, D: int, method: str) -> Job:
    """glmnet's lasso on the logarithms has no sum-to-zero constraint."""
    data = people(n, D)
    data = data.assign(**np.exp(data.filter(regex="^x")))
    options = {"parts": {"x": "x*"}, "method": method, "folds": np.arange(n) % 10, "progress": False}
    peer = partial(peers.r_model, "cv.glmnet", data, OUTCOMES[method], method)
    return Job(partial(jc.fit_path, f"{OUTCOMES[method]} ~ x", data, **options), None, {"cv.glmnet": peer})


def groups(count: int, n: int, p: int, D: int) -> Job:
    y, x = simulate(count * n, p, D)
    data = frame(y, x).assign(group=np.arange(count * n) // n)

    def call() -> Any:
        fits = jc.fit_groups(formula(p), data, "group", parts=PARTS, progress=False)
        if fits.tidy().group.nunique() < count:
            raise RuntimeError("Some groups failed.")
        return fits

    peer = partial(peers.statsmodels, y.reshape(count, n, D), x.reshape(count, n, p), errors=True)
    return Job(call, lambda fits: sum(fit.objective for fit in fits.values()), {"MNLogit": peer})


def resamples(y: np.ndarray, x: np.ndarray, replicates: int = 2000) -> Job:
    rows, data = np.random.default_rng(0).integers(len(y), size=(replicates, len(y))), frame(y, x)
    return Job(
        lambda: bootstrap(jc.fit(formula(x.shape[1]), data, parts=PARTS), replicates, "resample"),
        None,
        array_peers(y[rows], x[rows], kl_peer="MNLogit"),
    )


def panel_bootstrap() -> Job:
    crimes = {"crime": ["robbery", "assault", "burglary", "larceny", "motor"]}
    fit = jc.fit(
        "crime ~ post + unemployment | state + year", jc.datasets.load("castle"), parts=crimes, cluster="state"
    )
    return Job(partial(bootstrap, fit, 200, "weights"), None)


def contrasts(n: int, D: int, levels: int) -> Job:
    data = grouped_rows(n, 1, D, levels)
    return Job(lambda: jc.fit("y ~ x0 + C(unit)", data, parts=PARTS).contrasts("unit"), None)


def prediction_intervals(n: int, D: int, method: str) -> Job:
    data = frame(*simulate(n, 2, D))
    fit = jc.fit(formula(2), data, parts=PARTS, method=method)
    return Job(lambda: fit.predict_interval(data, kind="prediction"), None)


def report(n: int, p: int, D: int) -> Job:
    """The command runs in this process, so that its imports are not timed and its memory is seen."""
    data = frame(*simulate(n, p, D))

    def call() -> int:
        with tempfile.TemporaryDirectory() as folder:
            file, page = Path(folder) / "data.csv", Path(folder) / "report.html"
            data.to_csv(file, index=False)
            command = ["jaxcoda", "fit", str(file), formula(p), "--parts", "y=y*", "--report", str(page)]
            quiet = contextlib.redirect_stdout(io.StringIO())
            with mock.patch.object(sys, "argv", command), quiet, contextlib.suppress(SystemExit):
                runpy.run_module("jaxcoda", run_name="__main__")
            if not page.exists():
                raise RuntimeError("The command wrote no report.")
            return page.stat().st_size

    return Job(call, None, remark=lambda size: f"a file of {size / 1e6:.1f} MB")
