"""Coverage and width of the default 95% intervals, and the size of the default tests, by simulation.

    python benchmarks/coverage.py [CASE ...] [--methods METHOD ...] [--replicates 200] [--widths] [--list] [--write]

A CASE is a name from --list, or a pattern such as 'panel-*'. The first table has ordinary designs, and the second short
panels with absorbed effects. Each method is judged on its own estimand: 0 where x has no effect, and otherwise its fit
to a very large sample or a very long panel. Width is the median interval over the ideal one, 2 x 1.96 standard
deviations of the estimates; the last column has the largest among the methods. Bold marks coverage under 93% or a size
over 7%, by more than two Monte Carlo errors. Costly cases take a share of the replicates.
"""

import argparse
import fnmatch
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from common import duration, explain, markdown, publish
from designs import DESIGNS, INTERVALS, PANELS, POWERS, SIZES, Design

import jaxcoda as jc

METHODS = ["kl", "js", "hellinger", "chi2", "logratio", "dirichlet", "dirichlet_multinomial"]
ON_REQUEST = ["zadr", "tv"]
"""Without zeros ZADR is Dirichlet regression, and each TV replicate is a whole bootstrap."""
LEAST_COVERAGE, LARGEST_SIZE = 93, 7


class Cell(NamedTuple):
    percent: float = np.nan
    """Of intervals that cover, or of tests that reject."""
    error: float = np.nan
    """Its Monte Carlo standard error."""
    width: float = np.nan
    failed: float = 0.0
    """The share of replicates that were refused or did not converge."""
    reason: str = ""


def fit(right: str, data: pd.DataFrame, method: str, **options: Any) -> jc.Fit:
    amounts = data.filter(regex=r"^y\d")
    if method == "dirichlet_multinomial" and amounts.dtypes.iloc[0].kind == "f":
        data = data.assign(**amounts.div(amounts.sum(axis=1) / 2000, axis=0).round().astype(int))
    return jc.fit(f"y ~ {right}", data, parts={"y": "y*"}, method=method, **options)


@cache
def estimand(reference: Callable[[], tuple[str, pd.DataFrame]], ask: Callable, method: str) -> np.ndarray:
    return ask(fit(*reference(), method)).estimate.to_numpy()


def judge_intervals(answers: list[pd.DataFrame], truth: Any) -> Cell:
    """A coefficient that runs off to infinity has no interval, and is left out."""
    estimate, low, high = np.array([answer[["estimate", "conf_low", "conf_high"]] for answer in answers]).transpose(
        2, 0, 1
    )
    finite = np.isfinite(estimate)
    covered = 100 * np.mean((low <= truth) & (truth <= high), axis=1, where=finite)
    ideal = 2 * 1.96 * np.std(estimate, axis=0, ddof=1, where=finite)
    width = np.median(((high - low) / ideal)[finite])
    return Cell(covered.mean(), covered.std(ddof=1) / np.sqrt(len(covered)), width)


def judge_tests(p_values: list[float]) -> Cell:
    """A test that gives no p-value has not rejected."""
    rejected = 100 * (np.array(p_values, float) < 0.05)
    return Cell(rejected.mean(), rejected.std(ddof=1) / np.sqrt(len(rejected)))


def simulate(design: Design, method: str, replicates: int) -> Cell:
    answers, reason, count = [], "", max(round(replicates * design.share), 5)
    for seed in range(count):
        data = design.draw(np.random.default_rng(seed))
        try:
            answers.append(design.ask(fit(design.right, data, method, **design.options)))
        except (jc.DataError, jc.ConvergenceError) as error:
            reason = explain(error)
    failures = {"failed": 1 - len(answers) / count, "reason": reason}
    if len(answers) < count / 2:
        return Cell(**failures)
    if not isinstance(answers[0], pd.DataFrame):
        return judge_tests(answers)._replace(**failures)
    truth = estimand(design.reference, design.ask, method) if design.reference else 0.0
    return judge_intervals(answers, truth)._replace(**failures)


def column(names: list[str], replicates: int, method: str) -> dict[str, Cell]:
    """One method's cells. They share a process, and so their compiled programs."""
    warnings.simplefilter("ignore")
    cells = {}
    for name in (name for name in names if method in (DESIGNS[name].methods or [method])):
        start = time.perf_counter()
        try:
            cell = simulate(DESIGNS[name], method, replicates)
        except Exception as error:
            cell = Cell(reason=explain(error))
        cells[name] = cell
        told = f"{cell.percent:.1f}% +- {cell.error:.1f}" + f", width {cell.width:.2f}" * bool(cell.width > 0)
        told += f", {cell.failed:.0%} failed" * bool(cell.failed)
        print(f"{name} {method} ({duration(time.perf_counter() - start)}): {told} {cell.reason}", file=sys.stderr)
    jax.clear_caches()
    return cells


def shown(name: str, cell: Cell | None, widths: bool) -> str:
    if cell is None:
        return ""
    if np.isnan(cell.percent):
        return "refused" if cell.failed > 0.5 else "error"
    if name in SIZES or name in POWERS:
        text, off = f"{cell.percent:.0f}", name in SIZES and cell.percent - 2 * cell.error > LARGEST_SIZE
    elif widths:
        text, off = f"{cell.width:.2f}", False
    else:
        text, off = f"{cell.percent:.0f}", cell.percent + 2 * cell.error < LEAST_COVERAGE
    return (f"**{text}**" if off else text) + "†" * (cell.failed > 0.02)


def table(blocks: dict[str, list[str]], columns: dict[str, dict[str, Cell]], widths: bool) -> str:
    rows = []
    for heading, names in blocks.items():
        rows += [[f"*{heading}*", *[""] * (len(columns) + 1)]] * bool(names)
        for name in names:
            cells = [cells.get(name) for cells in columns.values()]
            widest = max((cell.width for cell in cells if cell and cell.width > 0), default=None)
            last = f"{widest:.2f}" if widest else ""
            rows.append([DESIGNS[name].title, *(shown(name, cell, widths) for cell in cells), last])
    text = markdown(pd.DataFrame(rows, columns=["Case", *columns, "Width"]), aligned=True)
    return text + "\n\n† Over 2% of the fits were refused or failed, and are left out." * ("†" in text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--methods", nargs="+", choices=METHODS + ON_REQUEST, default=METHODS, metavar="METHOD")
    parser.add_argument("--replicates", type=int, default=200)
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes")
    parser.add_argument("--widths", action="store_true", help="show each method's width in place of its coverage")
    parser.add_argument("--list", action="store_true", help="name the cases")
    parser.add_argument("--write", action="store_true", help="update docs/inference.md and docs/panels.md")
    options = parser.parse_args()
    if options.list:
        print("\n".join(f"{name:<22}{design.title}" for name, design in DESIGNS.items()))
        return
    if unknown := [pattern for pattern in options.cases if not fnmatch.filter(DESIGNS, pattern)]:
        parser.error(f"no case matches {', '.join(unknown)}; see --list")
    names = [name for name in DESIGNS if any(fnmatch.fnmatch(name, pattern) for pattern in options.cases or ["*"])]
    first = "Width over the ideal" if options.widths else "95% intervals that cover, %"
    sections = {
        ("inference.md", "coverage"): {
            first: INTERVALS,
            "True nulls rejected at 5%, %": SIZES,
            "False nulls rejected, %": POWERS,
        },
        ("panels.md", "short-panels"): {first: PANELS},
    }
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        started = {}
        for place, groups in sections.items():
            blocks = {heading: [name for name in group if name in names] for heading, group in groups.items()}
            if chosen := [name for block in blocks.values() for name in block]:
                started[place] = blocks, pool.map(partial(column, chosen, options.replicates), options.methods)
        for place, (blocks, results) in started.items():
            columns = dict(zip(options.methods, results, strict=True))
            publish(*place, table(blocks, columns, options.widths), options.write)


if __name__ == "__main__":
    main()
