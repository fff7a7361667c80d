"""The simulated designs of coverage.py. Each draws amounts y0, y1, ... and a covariate x from a generator."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import iia
import numpy as np
import pandas as pd
from scipy import stats

import jaxcoda as jc

Generator = np.random.Generator
SLOPES = np.array([0.5, -0.2, -0.3])
WITH_ZEROS = ("kl", "js", "hellinger", "chi2", "tv", "dirichlet_multinomial")
CRIMES = ["robbery", "assault", "burglary", "larceny", "motor"]


def slopes(fit: jc.Fit) -> pd.DataFrame:
    return fit.tidy().query("term == 'x'")


def term_test(fit: jc.Fit) -> float:
    return fit.term_tests().p_value["x"]


class Design(NamedTuple):
    title: str
    draw: Callable[[Generator], pd.DataFrame]
    ask: Callable[[jc.Fit], Any] = slopes
    """A table of estimates with intervals, or a test's p-value."""
    right: str = "x"
    options: Mapping[str, Any] = {}
    reference: Callable[[], tuple[str, pd.DataFrame]] | None = None
    """The right side and the large table whose fit is a method's estimand. Without one, the estimand is 0."""
    methods: tuple[str, ...] | None = None
    """The methods that apply, if not all do."""
    share: float = 1.0
    """Of the replicates asked for."""


CLUSTERED = {"cluster": "unit"}


def table(logits: np.ndarray, **columns: Any) -> pd.DataFrame:
    """Shares whose means differ, around these logits."""
    amounts = np.exp(logits + np.linspace(-0.5, 0.5, logits.shape[1]))
    return pd.DataFrame(amounts / amounts.sum(axis=1, keepdims=True)).add_prefix("y").assign(**columns)


def quantiles(n: int) -> np.ndarray:
    """A symmetric sample of the standard normal."""
    return stats.norm.ppf((np.arange(n) + 0.5) / n)


def rows(rng: Generator, x: np.ndarray, parts: int = 3, noise: Any = 0.4, slope: Any = 0.0) -> pd.DataFrame:
    logits = x[:, None] * slope + noise * rng.normal(size=(len(x), parts))
    return table(logits, x=x, weight=rng.lognormal(size=len(x)))


def clusters(rng: Generator, x: np.ndarray, sizes: Any, within: Any = 0.0) -> pd.DataFrame:
    """Half of the noise is common to a cluster. `x` has a value for each cluster; `within` adds one for each row."""
    unit = np.repeat(np.arange(len(x)), sizes)
    noise = 0.3 * (rng.normal(size=(len(x), 3))[unit] + rng.normal(size=(len(unit), 3)))
    return table(noise, x=x[unit] + within, unit=unit)


def treated(count: int, within: Any = 0.0) -> Callable[[Generator], pd.DataFrame]:
    return partial(clusters, x=1.0 * (np.arange(20) < count), sizes=6, within=within)


def unequal(rng: Generator) -> pd.DataFrame:
    sizes = [90, 40, 20, 15] + [5] * 26
    return clusters(rng, rng.normal(size=30), sizes, rng.normal(size=sum(sizes)))


def two_periods(rng: Generator) -> pd.DataFrame:
    unit, period = np.divmod(np.arange(100), 2)
    logits = 0.5 * rng.normal(size=(50, 3))[unit] + 0.1 * rng.normal(size=(100, 3))
    return table(logits, x=period * (unit < 20), unit=unit, period=period)


def sparse(rng: Generator) -> pd.DataFrame:
    """Negative binomial counts; about half are 0, and a few are large."""
    counts = rng.poisson(rng.gamma(0.25, np.geomspace(8, 400, 40), (60, 40)))
    return pd.DataFrame(counts).add_prefix("y").assign(x=np.arange(60) % 2)


def one_subject(rng: Generator) -> pd.DataFrame:
    rare = np.pad(1 + rng.geometric(0.02, 2), (0, 78))
    counts = pd.DataFrame(rng.poisson(1000, (80, 3))).add_prefix("y")
    return counts.assign(y3=rare, x=np.arange(80) % 2, unit=np.arange(80) // 2)


def rare_part_test(fit: jc.Fit) -> float:
    """No p-value is no evidence."""
    return fit.tidy("alr", reference="y0").query("term == 'x' and part == 'y3'").p_value.fillna(1).item()


def castle(rng: Generator, factor: float) -> pd.DataFrame:
    """The real crime rates with the laws dealt to states at random, and burglary multiplied where they hold."""
    data = jc.datasets.load("castle")
    x = rng.permutation(data.post.to_numpy().reshape(50, 11)).ravel()
    rates = data.assign(burglary=data.burglary * factor**x)[CRIMES].set_axis(range(5), axis=1).add_prefix("y")
    return rates.assign(x=x, unit=data.state, period=data.year)


def nested(rng: Generator) -> pd.DataFrame:
    data = iia.draw(int(rng.integers(2**32)), 1.0, "logratio")
    return data.rename(columns={part: f"y{j}" for j, part in enumerate("abcd")})


def sloped(rng: Generator) -> pd.DataFrame:
    return rows(rng, quantiles(300), slope=SLOPES)


def many_sloped() -> tuple[str, pd.DataFrame]:
    return "x", rows(np.random.default_rng(0), np.tile(quantiles(300), 1000), slope=SLOPES)


@cache
def tastes() -> np.ndarray:
    return 0.7 * np.random.default_rng(0).normal(size=(50, 3))


def panel(normals: np.ndarray, noise: float) -> pd.DataFrame:
    """From standard normals (units, periods, 4). Units have one of 50 tastes, with which x is correlated."""
    units, periods, _ = normals.shape
    (unit, period), normals = np.divmod(np.arange(units * periods), periods), normals.reshape(-1, 4)
    taste = tastes()[unit % 50]
    x = 0.5 * taste[:, 0] + normals[:, 0]
    return table(taste + np.outer(x, SLOPES) + noise * normals[:, 1:], x=x, unit=unit, period=period)


def long_panel(noise: float) -> tuple[str, pd.DataFrame]:
    """4,096 periods of each taste leave the effects no bias, and Sobol points leave little Monte Carlo error."""
    normals = [stats.qmc.MultivariateNormalQMC(np.zeros(4), seed=taste).random(4096) for taste in range(50)]
    return "x | unit", panel(np.array(normals), noise)


def short_panel(units: int, periods: int, name: str, noise: float) -> Design:
    return Design(
        f"{units:,} units, {periods} periods, {name}",
        lambda rng: panel(rng.normal(size=(units, periods, 4)), noise),
        right="x | unit + period",
        options=CLUSTERED,
        reference=LONG_PANELS[name],
        share=1.0 if units == 50 else 0.2,
    )


def clustered(title: str, draw: Callable[[Generator], pd.DataFrame], **rest: Any) -> Design:
    return Design(title, draw, options=CLUSTERED, **rest)


def as_test(design: Design) -> Design:
    return design._replace(ask=term_test)


DUMMIES = "x + C(unit) + C(period)"
INTERVALS = {
    "slope": Design("300 rows, a slope", sloped, reference=many_sloped),
    "elasticity": Design(
        "300 rows, an average elasticity", sloped, lambda fit: fit.elasticities("x", kind="eydx"), reference=many_sloped
    ),
    "few-rows": Design("40 rows", partial(rows, x=quantiles(40))),
    "weights": Design("lognormal weights", partial(rows, x=quantiles(300)), options={"weights": "weight"}),
    "noisy-part": Design("one noisy part", partial(rows, x=quantiles(300), noise=np.array([1, 0.1, 0.1]))),
    "spread": Design(
        "a spread that grows toward both ends of x",
        partial(rows, x=quantiles(300), noise=0.1 + 0.3 * np.abs(quantiles(300))[:, None]),
    ),
    "rare-level": Design("a level of five rows", partial(rows, x=1.0 * (np.arange(120) < 5))),
    "one-treated": clustered("one treated cluster of 20", treated(1)),
    "one-nudged": clustered("the same, with one untreated cell at 0.001", treated(1, 0.001 * (np.arange(120) == 50))),
    "five-treated": clustered("five treated clusters of 20", treated(5)),
    "unequal": clustered("30 clusters of unequal size", unequal),
    "skewed": clustered("12 clusters, a skewed covariate", partial(clusters, x=np.exp(quantiles(12)), sizes=10)),
    "two-periods": clustered("dummies nested in the clusters, two periods", two_periods, right=DUMMIES, share=0.5),
    "sparse": Design("sparse counts of 40 parts", sparse, methods=WITH_ZEROS, share=0.5),
}
SIZES = {
    **{f"test-{name}": as_test(INTERVALS[name]) for name in ("few-rows", "weights", "unequal")},
    "test-sparse": as_test(INTERVALS["sparse"])._replace(share=2.0),
    "test-five-clusters": as_test(clustered("five clusters", partial(clusters, x=quantiles(5), sizes=24))),
    "test-26-parts": as_test(Design("26 parts, 75 rows", partial(rows, x=quantiles(75), parts=26))),
    "test-castle": as_test(
        clustered("castle with dummies, placebo laws", partial(castle, factor=1.0), right=DUMMIES, share=0.5)
    ),
    "test-one-subject": clustered(
        "a part seen in one subject only", one_subject, ask=rare_part_test, methods=WITH_ZEROS, share=0.5
    ),
    "test-iia": Design(
        "the sequential IIA test",
        nested,
        lambda fit: fit.iia_test().p_value,
        right="x + z",
        options={"nests": jc.Nests({"first": ["y0", "y1"], "second": ["y2", "y3"]}, sequential=True)},
        methods=("logratio",),
        share=2.5,
    ),
}
POWERS = {
    "power-castle": as_test(
        clustered("castle with dummies, burglary doubled", partial(castle, factor=2.0), right=DUMMIES, share=0.1)
    )
}
NOISES = {"quiet": 0.1, "noisy": 0.8}
LONG_PANELS = {name: partial(long_panel, noise) for name, noise in NOISES.items()}
PANELS = {
    f"panel-{units}-{periods}-{name}": short_panel(units, periods, name, noise)
    for units in (50, 2000)
    for name, noise in NOISES.items()
    for periods in (2, 3, 5, 10)
}
DESIGNS = INTERVALS | SIZES | POWERS | PANELS
