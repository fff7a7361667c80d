"""How well the default intervals and tests do, on designs that are drawn at random.

    python benchmarks/coverage.py [KIND ...] [--designs 20] [--replicates 60] [--seed 0] [--data FOLDER] [--write]

A KIND is the start of a name in the table. Each design's figures go to standard error, and with --csv to a file.
"""

import argparse
import itertools
import multiprocessing
import sys
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import explain, markdown, publish
from designs import KINDS, Columns, Design
from scipy import special

import jaxcoda as jc

MEASURES = {"Coverage": -1, "Width": 1, "Term test": 1, "False discoveries": 1, "Power": -1, "Less a t test's": -1}
"""With the direction in which each is worse."""
SCREEN = 6
"""From this many parts, discoveries and power are those of `changed_parts`."""


def fit(design: Design, y: np.ndarray, columns: Columns) -> jc.Fit:
    parts = y.shape[1] > 1
    data = pd.DataFrame({f"y{j}" if parts else "y": part for j, part in enumerate(y.T)} | columns)
    options = {option: name for option, name in [("cluster", "unit"), ("weights", "weight")] if name in columns}
    return jc.fit(design.formula, data, parts={"y": "y*"} if parts else None, method=design.traits["method"], **options)


def slopes(fitted: jc.Fit) -> pd.DataFrame:
    return fitted.tidy().loc[lambda table: table.term == "x"]


def t_test(design: Design, y: np.ndarray, columns: Columns) -> float:
    """The p-value of y0 in least squares on centered logarithms: Student's test, or with clusters Stata's."""
    x, weights, screen = columns.get("z", columns["x"]), columns.get("weight", np.ones(len(y))), y.shape[1] >= SCREEN
    if y.shape[1] > 1:
        y = np.log(np.where(y > 0, y, y[y > 0].min() / 2))
        y = y - y.mean(axis=1, keepdims=True)
    both = np.column_stack([x, y])
    for codes in [columns[name] for name in ("unit", "period") if name in design.formula] or [np.zeros(len(x), int)]:
        sums = np.column_stack([np.bincount(codes, weights * column) for column in both.T])
        both = both - (sums / np.bincount(codes, weights)[:, None])[codes]
    x, y = both[:, 0], both[:, 1:]
    influence = weights * x / (weights @ x**2)
    slope, residual = influence @ y, y[:, 0] - x * (influence @ y[:, 0])
    variance, df = (influence @ influence) * (residual @ residual) / (len(x) - 2), len(x) - 2
    if "unit" in columns:
        sums = np.bincount(columns["unit"], influence * residual)
        variance, df = sums @ sums * len(sums) / (len(sums) - 1), len(sums) - 1
    return 2 * special.stdtr(df, -abs(slope[0] - screen * np.median(slope)) / np.sqrt(variance + 1e-300))


def measure(design: Design, rng: np.random.Generator, replicates: int) -> dict[str, float | str]:
    """Each measure's mean, and its Monte Carlo variance. The term test and power take a third as many replicates."""
    parts, found, bounds, reasons = design.traits["parts"], {name: [] for name in MEASURES}, [], []
    truth = design.slope * (np.eye(parts)[0] - (parts > 1) / parts)
    for i in range(replicates):
        try:
            table = slopes(fitted := fit(design, *design.draw(rng, design.slope)))
            if parts >= SCREEN:
                found["False discoveries"].append((fitted.changed_parts("x").q_value < 0.05).any())
            if not design.slope and i % 3 == 0:
                found["Term test"].append(fitted.term_tests().p_value.iloc[-1] < 0.05)
            bounds.append(table[["estimate", "conf_low", "conf_high"]].to_numpy().T - truth)
        except (jc.DataError, jc.ConvergenceError) as error:
            reasons.append(explain(error))
    failures = {"Refused": len(reasons) / replicates, "reason": max(reasons, key=reasons.count, default="")}
    if len(bounds) < replicates / 2:
        return failures
    error, low, high = np.moveaxis(bounds, 1, 0)
    finite = np.ma.masked_invalid(np.abs(error))
    ideal = np.nanquantile(finite.filled(np.nan), 0.95, axis=0, method="median_unbiased")
    found["Coverage"] = 1 - ((low > 0) | (high < 0)).mean(axis=1)
    width = np.nanmedian(np.where(finite.mask, np.nan, (high - low) / (2 * ideal)))

    # The ideal interval would find this slope about six times in ten. The t test is held to a size of 5%.
    slope = 1.15 * ideal[0] / (1 - (1 < parts < SCREEN) / parts)
    alpha = min(np.quantile([t_test(design, *design.draw(rng, 0)) for _ in range(3 * replicates)], 0.05), 0.05)
    for _ in range(replicates // 3):
        try:
            fitted = fit(design, *(sample := design.draw(rng, slope)))
            table = fitted.changed_parts("x") if parts >= SCREEN else slopes(fitted)
            found["Power"].append(table.p_value.iloc[0] < 0.05)
        except (jc.DataError, jc.ConvergenceError):
            found["Power"].append(False)
        found["Less a t test's"].append(1 * found["Power"][-1] - (t_test(design, *sample) < alpha))
    means = {name: 100 * np.mean(values) for name, values in found.items() if len(values)}
    noise = {f"{name} noise": 100**2 * np.var(found[name], ddof=1) / len(found[name]) for name in means}
    # The 95% quantile of r absolute normals has the relative variance 0.9 / r.
    return means | noise | {"Width": width, "Width noise": 0.9 * width**2 / error.size} | failures


def run(options: argparse.Namespace, job: tuple[int, str]) -> dict[str, float | str]:
    """A design depends on the seed, its kind and its number alone."""
    warnings.simplefilter("ignore")
    number, kind = job
    rng = np.random.default_rng([options.seed, zlib.crc32(kind.encode()), number])
    design = KINDS[kind](rng, options.data)
    row = {"Kind": kind} | design.traits | measure(design, rng, options.replicates)
    print(number, pd.Series(row).to_json(double_precision=3), file=sys.stderr)
    return row


def summary(designs: pd.DataFrame, name: str) -> str:
    """The median, and the mean of the worst tenth, with the spread that Monte Carlo error explains taken out."""
    if name not in designs or (values := designs[name].dropna()).empty:
        return ""
    usual = values[np.isfinite(values)]
    real = np.sqrt(max(1 - designs[f"{name} noise"][usual.index].mean() / np.fmax(usual.var(), 1e-9), 0))
    values = usual.mean() + max(real, 1e-9) * (values - usual.mean())
    worst = values.sort_values(ascending=MEASURES[name] < 0)[: -(-len(values) // 10)].mean()
    return "{:z.{digits}f} ({:z.{digits}f})".format(values.median(), worst, digits=2 * (name == "Width"))


def table(results: pd.DataFrame, by: pd.Series) -> str:
    rows = [
        {by.name: label, "Designs": len(designs)}
        | {name: summary(designs, name) for name in MEASURES}
        | {"Refused": f"{100 * designs.Refused.mean():.0f}"}
        for label, designs in results.groupby(by, sort=False)
    ]
    return markdown(pd.DataFrame(rows), aligned=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", default=[""], help="default: all")
    parser.add_argument("--designs", type=int, default=20, help="of each kind")
    parser.add_argument("--replicates", type=int, default=60, help="of each design")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, help="processes; default: one for each core")
    parser.add_argument("--data", type=Path, help="a folder of further real tables, named as in designs.REAL")
    parser.add_argument("--csv", type=Path, help="for each design's traits and figures")
    parser.add_argument("--write", action="store_true", help="update docs/inference.md and docs/panels.md")
    options = parser.parse_args()
    if not (kinds := [kind for kind in KINDS if kind.startswith(tuple(options.kinds))]):
        parser.error(f"the kinds are: {'; '.join(KINDS)}")
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        results = pd.DataFrame(pool.map(partial(run, options), itertools.product(range(options.designs), kinds)))
    if options.csv:
        results.to_csv(options.csv, index=False)
    note = f"Seed {options.seed}, with {options.replicates} replicates of each design."
    shares, short = results[results.parts > 1], results[results.Kind == "Short panels"].dropna(axis=1, how="all")
    tables = [table(results, results.Kind), table(shares, shares.method.rename("Method, for shares")), note]
    publish("inference.md", "coverage", "\n\n".join(tables), options.write)
    if len(short):
        label = short.method + short.choices.map(lambda count: f", choices: {count:.0f}" if count else "")
        publish("panels.md", "short-panels", f"{table(short, label.rename('Method'))}\n\n{note}", options.write)


if __name__ == "__main__":
    main()
