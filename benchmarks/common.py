"""What the benchmark scripts share: clocks, the machine's description, and writing a table into a docs page."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"


def timed(call: Callable[[], Any], budget: float = 2.0) -> tuple[Any, float, float]:
    """The result, the first call's seconds, and the median of as many repeats as fit the budget (at least three)."""
    start = time.perf_counter()
    result, first, repeats = call(), time.perf_counter() - start, []
    while len(repeats) < 3 or (sum(repeats) < budget and len(repeats) < 200):
        start = time.perf_counter()
        call()
        repeats.append(time.perf_counter() - start)
    return result, first, statistics.median(repeats)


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


def markdown(table: pd.DataFrame) -> str:
    rows = [list(table.columns), ["---"] * table.shape[1], *table.astype(str).to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def publish(page: str, name: str, text: str, write: bool = True) -> None:
    """Print `text`, and put it between the page's `<!-- name -->` and `<!-- /name -->`."""
    print(f"\n{text}\n", flush=True)
    if write:
        path = ROOT / "docs" / page
        before, rest = path.read_text(encoding="utf-8").split(f"<!-- {name} -->")
        after = rest.split(f"<!-- /{name} -->")[1]
        path.write_text(f"{before}<!-- {name} -->\n\n{text}\n\n<!-- /{name} -->{after}", encoding="utf-8")
