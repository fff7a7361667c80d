"""Coverage of the default 95% intervals, and the size of `term_tests`, by simulation.

Usage: python benchmarks/coverage.py [--replicates 1000] [--only CASE ...] [--write]

Each method is judged on its own estimand: its fit to one very large sample. Average elasticities hold the covariates
fixed, so theirs is the large-sample model's average over each replicate's own rows. Finished cells are kept in
benchmarks/results/coverage, and a run resumes from them.
"""

import argparse
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from common import RESULTS, markdown, publish
from scipy.special import softmax

import jaxcoda as jc

METHODS = ["kl", "js", "hellinger", "chi2", "tv", "logratio", "dirichlet", "zadr"]


@dataclass(frozen=True)
class Case:
    n: int = 300
    parts: int = 3
    weights: bool = False
    clusters: int = 0
    by_cluster: bool = False
    rare: int = 0
    wrong_family: bool = False


CASES = {
    "n = 300": Case(),
    "n = 40": Case(n=40),
    "lognormal weights": Case(weights=True),
    "10 clusters": Case(clusters=10),
    "10 clusters, covariates constant in each": Case(clusters=10, by_cluster=True),
    "a level of 3 rows": Case(rare=3),
    "a level in 1 of 20 clusters": Case(clusters=20, rare=15),
    "26 parts, n = 75": Case(n=75, parts=26),
    "the other noise": Case(wrong_family=True),
}


def draw(case: Case, method: str, seed: int, scale: int = 1) -> pd.DataFrame:
    """Shares that depend on x and not on z: Dirichlet for the two likelihoods, logistic-normal for the others."""
    rng, n, D = np.random.default_rng(seed), case.n * scale, case.parts
    group = np.arange(n) % (case.clusters * scale or n)
    x, z, *shared = rng.normal(size=(2 + D, n))[:, group] * (0.5 if case.clusters else 0)
    x, z = np.array([x, z]) + rng.normal(size=(2, n))[:, group if case.by_cluster else slice(None)]
    logits = np.linspace(-0.5, 0.5, D) + np.outer(x, np.linspace(0.5, -0.5, D)) + 0.5 * np.transpose(shared)
    if (method in ("dirichlet", "zadr")) != case.wrong_family:
        y = rng.gamma(10 * D * softmax(logits, axis=1))
    else:
        y = np.exp(
            logits
            + rng.normal(size=(n, D)) * np.linspace(0.2, 0.6, D)
            + rng.normal(size=(n, 1)) * np.linspace(-0.3, 0.3, D)
        )
    if method == "zadr":
        lost = np.flatnonzero(rng.random(n) < 0.2)
        if not case.wrong_family:  # the rest are Dirichlet with the same precision
            logits[lost, 0] = -np.inf
            y[lost] = rng.gamma(10 * D * softmax(logits[lost], axis=1))
        y[lost, 0] = 0
    rare = group < scale if case.clusters else np.arange(n) < case.rare * scale
    level = np.where(rare & bool(case.rare), "rare", "common")
    return pd.DataFrame(y).add_prefix("p").assign(x=x, z=z, level=level, group=group, w=rng.lognormal(size=n))


def fit(case: Case, method: str, data: pd.DataFrame) -> jc.Fit:
    options = {"weights": "w" if case.weights else None, "cluster": "group" if case.clusters else None}
    return jc.fit("y ~ x + z" + " + level" * bool(case.rare), data, parts={"y": "p*"}, method=method, **options)


def measure(case: Case, method: str, replicates: int) -> dict[str, float]:
    truth = fit(case, method, draw(case, method, 10**6, 1_200_000 // case.n // case.parts)).params
    terms = ["level[T.rare]"] if case.rare else list(truth.index)
    hits: dict[str, list[float]] = {"coefficients": [], "elasticities": [], "size": []}
    failed = 0
    for seed in range(replicates):
        data = draw(case, method, seed)
        try:
            result = fit(case, method, data)
            bounds, effects = result.conf_int().loc[terms], result.elasticities("x", kind="eydx")
            p_value = result.term_tests().p_value["level" if case.rare else "z"]
        except (jc.DataError, jc.ConvergenceError):
            failed += 1
            continue
        design = np.c_[np.ones(case.n), data.x, data.z, data.level == "rare"][:, : len(truth)]
        mean = np.average(softmax(design @ truth.to_numpy(), axis=1), axis=0, weights=data.w if case.weights else None)
        for name, table, target in [
            ("coefficients", bounds, truth.loc[terms].to_numpy().ravel()),
            ("elasticities", effects, (truth.loc["x"] - mean @ truth.loc["x"]).to_numpy()),
        ]:
            hits[name].append(np.mean((table.conf_low <= target) & (target <= table.conf_high)))
        hits["size"].append(p_value < 0.05)
    return {name: 100 * np.mean(values) for name, values in hits.items()} | {"failed": failed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=1000, help="halved in the hard cases; fewer for TV")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--write", action="store_true", help="update docs/inference.md")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    folder, table = RESULTS / "coverage", {}
    folder.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        table[name] = {}
        for method in options.methods:
            fractions = (0.3, 0.06) if method == "tv" else (1, 0.5)  # each TV replicate is 1,000 refits
            replicates = round(options.replicates * fractions[CASES[name] != Case()])
            path = folder / f"{name} {method} {replicates}.json"
            if not path.exists():
                pd.Series(measure(CASES[name], method, replicates)).to_json(path)
            got = pd.read_json(path, typ="series")
            failed = f" ({got.failed:.0f} failed)" if got.failed else ""
            table[name][method] = f"{got.coefficients:.1f} / {got.elasticities:.1f} / {got['size']:.1f}{failed}"
            print(name, method, table[name][method], flush=True)
    publish("inference.md", "coverage", markdown(pd.DataFrame(table).reset_index(names="Method")), options.write)


if __name__ == "__main__":
    main()
