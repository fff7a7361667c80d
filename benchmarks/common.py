"""What the benchmark scripts share: clocks, the machine's description, and writing a table into a docs page."""

import contextlib
import multiprocessing
import os
import platform
import re
import statistics
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"


def timed(call: Callable[[], Any], budget: float = 0.5) -> tuple[Any, float, float]:
    """The result, the first call's seconds, and the median of the repeats that fit the budget.

    There are at least three repeats, unless fewer take a second.
    """
    start = time.perf_counter()
    result, first, repeats = call(), time.perf_counter() - start, []
    while sum(repeats) < (1 if len(repeats) < 3 else budget) and len(repeats) < 200:
        del result  # so that the peak memory is that of one call
        start = time.perf_counter()
        result = call()
        repeats.append(time.perf_counter() - start)
    return result, first, statistics.median(repeats)


def peak() -> float:
    """This process's highest resident memory so far, in MB; NaN where the system does not publish it as Linux does."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 / 1e6 if found else np.nan


@contextlib.contextmanager
def empty_store() -> Iterator[None]:
    """The first process that is started in here finds no compiled program, and later ones find those that it kept."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"JAXCODA_CACHE_DIR": folder, "JAXCODA_NO_CACHE": "", "JAX_ENABLE_COMPILATION_CACHE": "false"}
        with mock.patch.dict(os.environ, settings):
            yield


def in_new_process(fn: Callable[..., Any], *args: Any) -> Any:
    """A new process has no program in memory, and its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def explain(error: BaseException) -> str:
    """An exception on one short line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 200)


def frame(y: np.ndarray, x: np.ndarray) -> pd.DataFrame:
    """Shares y0, y1, ... beside covariates x0, x1, ..."""
    return pd.concat([pd.DataFrame(y).add_prefix("y"), pd.DataFrame(x).add_prefix("x")], axis=1)


def simulate(n: int, p: int, D: int) -> tuple[np.ndarray, np.ndarray]:
    """Logistic-normal shares and standard normal covariates, made in blocks so that they alone set the peak memory."""
    rng = np.random.default_rng(0)
    intercepts, slopes = rng.normal(size=D), rng.normal(size=(p, D)) / np.sqrt(p)
    y, x = np.empty((n, D)), rng.normal(size=(n, p))
    for rows in (slice(start, start + 1000) for start in range(0, n, 1000)):
        amounts = np.exp(intercepts + x[rows] @ slopes + 0.5 * rng.normal(size=y[rows].shape))
        y[rows] = amounts / amounts.sum(axis=1, keepdims=True)
    return y, x


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:.1f} min"


def machine(*packages: str) -> str:
    import jax

    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    device = "" if jax.default_backend() == "cpu" else f", {jax.devices()[0].device_kind}"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "numpy", *packages))
    processor = model[1] if model else platform.processor()
    return f"{os.cpu_count()} cores of {processor}{device}; Python {platform.python_version()}, {versions}"


def markdown(table: pd.DataFrame, aligned: bool = False) -> str:
    """`aligned` pads the cells, so that the columns line up on a terminal."""
    rows = [list(map(str, table.columns)), ["---"] * table.shape[1], *table.astype(str).to_numpy().tolist()]
    widths = [aligned * max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, map(str, row), widths))} |" for row in rows)


def publish(page: str, name: str, text: str, write: bool = True) -> None:
    """Print `text`, and put it between the page's `<!-- name -->` and `<!-- /name -->`."""
    print(f"\n{text}\n", flush=True)
    if write:
        path = ROOT / "docs" / page
        before, rest = path.read_text(encoding="utf-8").split(f"<!-- {name} -->")
        after = rest.split(f"<!-- /{name} -->")[1]
        path.write_text(f"{before}<!-- {name} -->\n\n{text}\n\n<!-- /{name} -->{after}", encoding="utf-8")
