"""The random designs of coverage.py: a layout of rows with a covariate x, and an outcome y0, y1, ... on those rows.

To add an outcome of one number, give `SCALARS` a line. To add an estimator, give `KINDS` a function like `instruments`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tables
from scipy import signal, special

import jaxcoda as jc

Generator = np.random.Generator
Columns = dict[str, np.ndarray]

PARTS = (3, 6, 20, 40)
FEW, MANY = (8, 64), (193, 320)
"""Each range of rows is padded to one size, and so shares its compiled programs."""
WITH_ZEROS, WITHOUT = ("kl",) * 6 + ("js", "hellinger", "chi2", "dirichlet_multinomial"), ("logratio", "dirichlet")

REAL = {name: span for name, (span, _) in tables.MODELS.items()} | {
    "uk_1992": "conservative:libdem",
    "uk_budget": "food:other",
    "castle": "homicide:motor",
    "rodents": "n_:",
    "crohn": "genus_:",
    "throat": "otu_:",
    "kola": "Ag:Zn",
}
"""The first and last part of each real table, or the start of their names."""


class Layout(NamedTuple):
    traits: dict[str, Any]
    columns: Columns
    noise: Callable[[Generator, int], np.ndarray] | None = None
    """Standard normals, rows by parts, if they are not independent."""
    absorbed: str = ""

    def normals(self, rng: Generator, parts: int) -> np.ndarray:
        return self.noise(rng, parts) if self.noise else rng.normal(size=(len(self.columns["x"]), parts))

    def design(self, traits: dict[str, Any], outcome: Callable[[Generator, float], np.ndarray]) -> "Design":
        return Design(self.traits | traits, lambda *args: (outcome(*args), self.columns), f"y ~ x{self.absorbed}")


class Design(NamedTuple):
    traits: dict[str, Any]
    """What was drawn. The `method` goes to the fit."""
    draw: Callable[[Generator, float], tuple[np.ndarray, Columns]]
    """The outcome and the other columns, for a slope of y0's logit in x. The fit reads any `unit` and `weight`."""
    formula: str
    slope: float = 0.0
    """That at which intervals are judged. At 0 every method has the same estimand."""


def pick(rng: Generator, choices: Sequence[Any]) -> Any:
    return choices[rng.integers(len(choices))]


def between(rng: Generator, low: float, high: float) -> float:
    """Uniform on the log scale."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def groups(rng: Generator, rows: tuple[int, int], least: float) -> Layout:
    n = round(between(rng, *rows))
    treated = max(round(n * between(rng, least, 0.5)), 3)
    return Layout({"rows": n, "treated": treated}, {"x": 1.0 * (np.arange(n) < treated)})


small_groups, small_among_many = partial(groups, rows=FEW, least=0.3), partial(groups, rows=MANY, least=0.02)


def covariate(rng: Generator) -> Layout:
    """A skewed covariate, and in half of the designs lognormal weights."""
    n, skew, weights = round(between(rng, *pick(rng, [(20, 64), MANY]))), rng.uniform(), max(rng.uniform(-1.2, 1.2), 0)
    x = np.exp(skew * rng.normal(size=n))
    columns = {"x": (x - x.mean()) / x.std(), "weight": rng.lognormal(0, weights, n)}
    return Layout({"rows": n, "skew": skew, "weights": weights}, columns)


def clusters(rng: Generator) -> Layout:
    count, unequal, common = round(between(rng, 6, 60)), rng.uniform(0, 1.2), rng.uniform(0, 0.8)
    treated, within = round(between(rng, 1, count / 2)), pick(rng, [0, 0, 0, 0.5])
    unit = np.repeat(np.arange(count), 1 + rng.multinomial(250, special.softmax(unequal * rng.normal(size=count))))

    def noise(rng: Generator, parts: int) -> np.ndarray:
        shared, own = rng.normal(size=(count, parts))[unit], rng.normal(size=(len(unit), parts))
        return np.sqrt(common) * shared + np.sqrt(1 - common) * own

    traits = {"clusters": count, "treated": treated, "unequal": unequal, "common": common, "within": within}
    return Layout(traits, {"x": (unit < treated) + within * rng.normal(size=len(unit)), "unit": unit}, noise)


def panel(rng: Generator) -> Layout:
    """A difference in differences with staggered starts, and noise that persists."""
    units, periods, persistence = 30, rng.integers(8, 11), rng.uniform(0, 0.9)
    treated, (unit, period) = round(between(rng, 1, 20)), np.divmod(np.arange(units * periods), periods)
    x = 1.0 * ((unit < treated) & (period >= rng.integers(2, periods - 1, units)[unit]))

    def noise(rng: Generator, parts: int) -> np.ndarray:
        shocks = rng.normal(size=(units, periods, parts))
        shocks[:, 1:] *= np.sqrt(1 - persistence**2)
        return signal.lfilter([1], [1, -persistence], shocks, axis=1).reshape(-1, parts)

    traits = {"periods": periods, "treated": treated, "persistence": persistence}
    return Layout(traits, {"x": x, "unit": unit, "period": period}, noise, " | unit + period")


def simulated(lay: Callable[[Generator], Layout], rng: Generator, _: Path | None) -> Design:
    """Lognormal amounts, perhaps with heavier tails, with zeros, or counted at a depth that may follow x."""
    layout, method = lay(rng), pick(rng, WITH_ZEROS + WITHOUT + WITHOUT[:1])
    method = pick(rng, ["kl", "kl", "logratio"]) if layout.absorbed else method
    parts = pick(rng, PARTS) if method in ("kl", "logratio") and not layout.absorbed else 6
    spread, tails, sparse = between(rng, 0.2, 2), pick(rng, [0, 0, 0.15]), method in WITH_ZEROS
    zeros = sparse * pick(rng, [0, rng.uniform(0, 0.7)])
    depth = sparse * pick(rng, [method == "dirichlet_multinomial", 1]) * round(parts * between(rng, 5, 500))
    shallower, x = between(rng, 1, 5) if depth and method == "kl" else 1, layout.columns["x"]
    means, spreads = rng.normal(size=parts), spread * rng.lognormal(0, 0.25, parts)

    def outcome(rng: Generator, slope: float) -> np.ndarray:
        normals = layout.normals(rng, parts)
        logits = means + spreads * (np.sinh(normals * tails**0.5) / tails**0.5 if tails else normals)
        logits[:, 0] += slope * x
        logits[rng.random(logits.shape) < zeros * np.linspace(0, 1, parts)] = -np.inf
        shares, depths = special.softmax(logits, axis=1), depth * rng.lognormal(0, 0.5, len(x)) / shallower ** (x > 0)
        return rng.multinomial(1 + depths.astype(int), shares) if depth else shares

    traits = {"method": method, "parts": parts, "spread": spread, "tails": tails, "zeros": zeros, "depth": depth}
    return layout.design(traits | {"shallower": shallower}, outcome)


def real(rng: Generator, folder: Path | None) -> Design:
    """Rows of a real table with shuffled labels. The parts beyond those that are kept are summed."""
    bundled = jc.datasets.names()
    name = pick(rng, [name for name in REAL if name in bundled or (folder and (folder / f"{name}.csv").exists())])
    data = jc.datasets.load(name) if name in bundled else tables.read(f"{name}.csv", folder)
    first, last = REAL[name].split(":")
    table = (data.loc[:, first:last] if first in data else data.filter(regex=f"^{first}")).dropna().to_numpy()
    table = table[table.any(axis=1)][:, np.argsort(-(table > 0).sum(axis=0), stable=True)]
    method = pick(rng, ["kl"] if (table == 0).any() else ["kl", "kl", "logratio"])
    parts = max(count for count in PARTS if count <= table.shape[1])
    table = np.column_stack([table[:, : parts - 1], table[:, parts - 1 :].sum(axis=1)])
    many = len(table) >= MANY[1] and rng.integers(2)
    layout = small_among_many(rng) if many else small_groups(rng, rows=(8, min(len(table), 64)))

    def outcome(rng: Generator, slope: float) -> np.ndarray:
        x = layout.columns["x"]
        y, kept = rng.permutation(table)[: len(x)], np.exp(slope * (x - 1))
        y[:, 0] = rng.binomial(y[:, 0], kept) if y.dtype.kind == "i" else y[:, 0] * kept
        return y

    return layout.design({"method": method, "parts": parts, "table": name}, outcome)


SCALARS: Mapping[str | None, Callable[[Generator, np.ndarray], np.ndarray]] = {
    None: lambda rng, eta: eta,
    "logistic": lambda rng, eta: rng.binomial(1, special.expit(eta)),
    "poisson": lambda rng, eta: rng.poisson(np.exp(np.minimum(eta, 20))),
    "cox": lambda rng, eta: np.maximum(eta + rng.gumbel(size=len(eta)), 0),
}
"""For each method, its outcome from a noisy linear predictor. Cox's is minus the log of a time, censored at 1."""


def scalar(method: str | None, rng: Generator, _: Path | None) -> Design:
    layout, spread = pick(rng, [small_groups, small_among_many, covariate, clusters])(rng), between(rng, 0.2, 1.5)
    base, x = rng.uniform(-1.5, 1), layout.columns["x"]

    def outcome(rng: Generator, slope: float) -> np.ndarray:
        return SCALARS[method](rng, base + slope * x + spread * layout.normals(rng, 1)[:, 0])[:, None]

    design = layout.design({"method": method, "parts": 1, "spread": spread, "base": base}, outcome)
    return design._replace(formula="Surv(exp(-y), y > 0) ~ x") if method == "cox" else design


def instruments(rng: Generator, _: Path | None) -> Design:
    layout, strength, confounding = pick(rng, [covariate, clusters])(rng), between(rng, 10, 300), rng.uniform(0, 0.9)
    z = layout.columns["x"]

    def draw(rng: Generator, slope: float) -> tuple[np.ndarray, Columns]:
        first, second = layout.normals(rng, 2).T
        x = z * np.sqrt(strength / len(z)) / z.std() + first
        y = slope * x + confounding * first + np.sqrt(1 - confounding**2) * second
        return y[:, None], layout.columns | {"x": x, "z": z}

    traits = {"method": None, "parts": 1, "strength": strength, "confounding": confounding}
    return Design(layout.traits | traits, draw, "y ~ [x ~ z]")


def short_panel(rng: Generator, _: Path | None) -> Design:
    """x follows the units' tastes. The noise is of the kind under which the method estimates the true slope."""
    periods, precision = pick(rng, [2, 4]), between(rng, 5, 100)
    method, choices = pick(rng, [("kl", 0), ("kl", 1), ("kl", 5), ("dirichlet", 0), ("logratio", 0)])
    unit = np.arange(1152) // periods
    tastes = 0.7 * rng.normal(size=(1152, 3))[unit]
    x = 0.5 * tastes[:, 0] + rng.normal(size=1152)

    def outcome(rng: Generator, slope: float) -> np.ndarray:
        mean = special.softmax(tastes + np.outer(x, [slope, 0, 0]), axis=1)
        if method == "logratio":
            return mean * rng.lognormal(0, np.sqrt(3 / precision), mean.shape)
        return rng.multinomial(choices, mean) if choices else rng.gamma(precision * mean) + 1e-300

    layout = Layout({"periods": periods, "precision": precision}, {"x": x, "unit": unit}, absorbed=" | unit")
    design = layout.design({"method": method, "parts": 3, "choices": choices}, outcome)
    return design._replace(slope=rng.uniform(0.2, 1))


KINDS: Mapping[str, Callable[[Generator, Path | None], Design]] = {
    "Two small groups": partial(simulated, small_groups),
    "A small group among many": partial(simulated, small_among_many),
    "A skewed covariate, weights": partial(simulated, covariate),
    "Clusters": partial(simulated, clusters),
    "Panels, persistent noise": partial(simulated, panel),
    "Short panels": short_panel,
    "Real tables, shuffled": real,
    **{f"One outcome: {method or 'least squares'}": partial(scalar, method) for method in SCALARS},
    "Instruments": instruments,
}
