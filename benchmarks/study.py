"""Alenazi's comparison of methods: the simulation grid (Tables 2-4), and real tables (Tables 6-8).

    python benchmarks/study.py grid [--replicates 500] [--write]
    python benchmarks/study.py tables FOLDER [--write]

Each finished cell of the grid is saved in benchmarks/results, and an interrupted run resumes from there.
"""

import argparse
import functools
import itertools
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import tables
from common import RESULTS, ROOT, duration, machine, markdown, publish, timed

import jaxcoda as jc

SIZES = (100, 300, 500, 1000, 2000, 3000, 5000)
# On data without zeros ZADR is Dirichlet regression, so one compiled program serves both.
METHODS = ["kl", "js", "hellinger", "chi2", "tv", "zadr"]
CASES = {"plain": {}, "zeros": {"with_zeros": True}, "outliers": {"with_outliers": True}}


def cell(n: int, D: int, p: int, case: str, replicates: int) -> pd.DataFrame:
    path = RESULTS / f"study-{replicates}" / f"{n}-{D}-{p}-{case}.csv"
    if not path.exists():
        start = time.perf_counter()
        table = jc.bias_study([n], [D], [p], METHODS, replicates=replicates, **CASES[case])
        path.parent.mkdir(parents=True, exist_ok=True)
        table.assign(case=case, seconds=time.perf_counter() - start).to_csv(path.with_suffix(".part"), index=False)
        path.with_suffix(".part").replace(path)
        print(f"{path.stem}: {duration(time.perf_counter() - start)}, {table.failed.sum()} failed", flush=True)
    return pd.read_csv(path)


def shape_cells(replicates: int, shape: tuple[int, int, int]) -> list[pd.DataFrame]:
    cells = [cell(*shape, case, replicates) for case in CASES if shape[2] == 3 or case != "outliers"]
    jax.clear_caches()  # no later cell has this shape, and each program holds memory maps
    return cells


def grid(replicates: int, workers: int, write: bool) -> None:
    # Each shape compiles six programs, mostly on one core, so several shapes run side by side.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        done = pool.map(functools.partial(shape_cells, replicates), itertools.product(SIZES[::-1], (10, 7, 4), (3, 1)))
        cells = [table for shape in done for table in shape]
    results, text = pd.concat(cells).sort_values(["n_covariates", "n_parts", "n"], kind="stable"), []
    for case, rows in results.groupby("case", sort=False):
        ends = rows[rows.n.isin((100, 5000))].set_index(["n_covariates", "n_parts", "method", "n"]).sort_index()
        values = ends.relative.where(ends.index.get_level_values("method") != "kl", ends.error).unstack("n")
        shown = values.map("{:.2f}".format).agg(" / ".join, axis=1).unstack("method")[METHODS]
        shown = shown.rename(columns={"kl": "KL's error", "zadr": "zadr" if case == "zeros" else "dirichlet"})
        text.append(f"**{case.capitalize()}**\n\n{markdown(shown.rename_axis(['Covariates', 'Parts']).reset_index())}")
    failed = ", ".join(f"{name} {count}" for name, count in results.groupby("method").failed.sum().items() if count)
    text.append(
        f"The {len(results) * replicates:,} fits took {duration(sum(c.seconds[0] for c in cells) / workers)} in each "
        f"of {workers} processes, compiling included ({machine()}). Failed fits: {failed or 'none'}."
    )
    publish("validation.md", "grid", "\n\n".join(text), write)
    if write:
        results.drop(columns="seconds").to_csv(ROOT / "docs" / "study.csv", index=False, float_format="%.4g")


def one_table(data: pd.DataFrame, parts: list[str], right: str) -> dict[str, dict[str, str]]:
    formula, options = f"y ~ {right}", {"parts": {"y": parts}}
    scores = jc.compare_methods(formula, data, METHODS, folds=10, repeats=10, **options)
    distances, costs, lost = {}, {}, {}
    for method in METHODS:
        try:
            fit, _, seconds = timed(lambda method=method: jc.fit(formula, data, method=method, **options), 0.3)
        except jc.DataError:
            continue
        boot = fit.bootstrap(500, kind="resample")
        gaps = boot.draws - fit.params.to_numpy()
        distances[method] = np.nanmean(np.linalg.norm(gaps - gaps[..., :1], axis=(1, 2)))
        costs[method], lost[method] = duration(seconds), boot.failed

    def shown(text: str, failed: int) -> str:
        return f"{text} ({failed} failed)" if failed else text

    ratios = scores[["kl", "js"]] / scores.loc["kl", ["kl", "js"]]
    return {
        "bootstrap": {m: shown(f"{distances[m] / distances['kl']:.2f}", lost[m]) for m in distances},
        "prediction": {m: shown(f"{ratios.kl[m]:.3f} / {ratios.js[m]:.3f}", scores.failed[m]) for m in distances},
        "cost": costs,
    }


def real_tables(folder: Path, write: bool) -> None:
    results = {}
    for name in tables.MODELS:
        if (table := tables.load(name, folder)) is None:
            print(f"{name}: skipped, not in {folder}")
            continue
        results[name] = one_table(*table)
        print(name, results[name], flush=True)
        jax.clear_caches()
    for key in ("bootstrap", "prediction", "cost"):
        shown = pd.DataFrame({name: result[key] for name, result in results.items()}).T[METHODS].fillna("no optimum")
        shown = shown if key == "cost" else shown.drop(columns="kl")  # the others are ratios to KL
        publish("validation.md", key, markdown(shown.reset_index(names="Table")), write)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["grid", "tables"])
    parser.add_argument("folder", nargs="?", type=Path, help="CSV files, named as in benchmarks/tables.py")
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--workers", type=int, default=2, help="processes for the grid")
    parser.add_argument("--write", action="store_true", help="update docs/validation.md")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)  # failures are counted in the tables
    if options.part == "grid":
        grid(options.replicates, options.workers, options.write)
    else:
        real_tables(options.folder, options.write)


if __name__ == "__main__":
    main()
