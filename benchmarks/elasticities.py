"""Time and memory of average elasticities with errors on many rows, and of a wide table of share ratios.

python benchmarks/elasticities.py [--rows 1000000] [--covariates 10] [--parts 5] [--wide 22]
"""

import argparse
import os
import platform
import threading
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxcoda as jc


def resident() -> float:
    """This process's resident memory in MB, or NaN where the system does not publish it as Linux does."""
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6 if status.exists() else np.nan


def measure(label: str, job: Callable[[], object]) -> object:
    """Print a job's time, and the most memory that it held above what was in use when it began."""
    samples, done = [resident()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(resident())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start = time.perf_counter()
    result = job()
    seconds = time.perf_counter() - start
    done.set()
    watcher.join()
    print(f"{label:<52}{seconds:8.2f} s{max(*samples, resident()) - samples[0]:8.0f} MB", flush=True)
    return result


def simulate(rows: int, covariates: int, parts: int) -> pd.DataFrame:
    """Positive covariates x0, x1, ... and amounts y0, y1, ... that follow a logit in their logarithms."""
    rng = np.random.default_rng(0)
    logs = 0.5 * rng.normal(size=(rows, covariates))
    amounts = np.exp(logs @ rng.normal(0, 0.3, (covariates, parts)) + 0.3 * rng.normal(size=(rows, parts)))
    columns = [f"x{j}" for j in range(covariates)] + [f"y{j}" for j in range(parts)]
    return pd.DataFrame(np.hstack([np.exp(logs), amounts]), columns=columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("rows", 1_000_000), ("covariates", 10), ("parts", 5), ("wide", 22)):
        parser.add_argument(f"--{name}", type=int, default=default)
    size = parser.parse_args()
    print(f"{platform.machine()}, {os.cpu_count()} cores, JAX {jax.__version__} on {jax.default_backend()}")

    data, names = simulate(size.rows, size.covariates, size.parts), [f"x{j}" for j in range(size.covariates)]
    megabytes = data.memory_usage().sum() / 1e6
    print(f"\n{size.rows:,} rows, {size.covariates} covariates, {size.parts} parts ({megabytes:.0f} MB of data)")
    fit = measure("fit", lambda: jc.fit("y ~ " + " + ".join(names), data, parts={"y": "y*"}))
    measure("covariance", fit.cov_params)
    measure("average elasticities, one covariate, with compiling", lambda: fit.elasticities(names[0]))
    measure("average elasticities, one covariate", lambda: fit.elasticities(names[-1]))
    measure("average elasticities, every covariate", lambda: [fit.elasticities(name) for name in names])

    print(f"\n2,000 rows, {size.wide} parts on each side")
    wide = jc.fit("y ~ x", simulate(2000, size.wide, size.wide), parts={"y": "y*", "x": "x*"})
    measure("covariance", wide.cov_params)
    measure("average elasticities, with compiling", lambda: wide.elasticities("x"))
    measure("share-ratio elasticities, with compiling", lambda: wide.share_ratio_elasticities("x"))


if __name__ == "__main__":
    main()
