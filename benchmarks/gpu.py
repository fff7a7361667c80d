"""Checks JAX's default device against the CPU, and times the batch work and the tall fit on both.

    python benchmarks/gpu.py [--write]

It needs only the core dependencies, and without a GPU it compares the CPU with itself. Each device gets a process of
its own, one after the other, and 225 seconds, so the whole takes under eight minutes. The exit status is 1 if a result
differs, fails or was not reached in that time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import tables
from common import duration, explain, frame, machine, markdown, publish, simulate, timed

import jaxcoda as jc

LIMIT = 225
TOLERANCE, TV_TOLERANCE = 1e-5, 1e-3
"""Of each result's largest entry. TV's objective is piecewise linear and nearly flat around its optimum."""
METHODS = ["kl", "js", "hellinger", "chi2", "tv", "logratio", "dirichlet", "zadr", "dirichlet_multinomial"]
FORMULA, PARTS = "y ~ x0 + x1", {"y": "y*"}

Call = Callable[[], list[Any]]
"""Returns the arrays to compare."""


def sample(method: str = "kl") -> pd.DataFrame:
    y, x = simulate(300, 2, 4)
    if method == "zadr":
        y[::5, 0] = 0
    if method == "dirichlet_multinomial":
        y = np.random.default_rng(0).multinomial(200, y)
    return frame(y, x).assign(unit=np.arange(300) // 10)


def single(method: str, formula: str = FORMULA, **options: Any) -> list[Any]:
    fit = jc.fit(formula, sample(method), parts=PARTS, method=method, **options)
    if method == "tv":  # its errors are a bootstrap of 1,000 fits
        return [fit.objective, fit.fittedvalues]
    table = fit.tidy()
    return [fit.objective, fit.fittedvalues, table.estimate, table.std_error]


def elasticities() -> list[Any]:
    table = jc.fit(FORMULA, sample(), parts=PARTS).elasticities("x0", kind="eydx")
    return [table.estimate, table.std_error]


def travel() -> jc.Fit:
    options = {"long": jc.Long(row="individual", part="mode"), "by_part": ["gcost", "wait"]}
    return jc.fit("choice ~ gcost + wait + income", jc.datasets.load("travel_mode"), **options)


def choices() -> list[Any]:
    table = travel().tidy()
    return [table.estimate, table.std_error]


def batch(y: np.ndarray, x: np.ndarray, method: str = "kl") -> list[Any]:
    result = jc.fit_batch(y, x, method)
    return [result.objective, result.params]


def stacked(sets: int, n: int, p: int, D: int) -> list[np.ndarray]:
    return [values.reshape(sets, n, -1) for values in simulate(sets * n, p, D)]


def bootstrap(data: pd.DataFrame, replicates: int, kind: str) -> list[Any]:
    return [jc.fit("y ~ .", data, parts=PARTS).bootstrap(replicates, kind=kind).bse]


def nested(replicates: int) -> list[Any]:
    nests = {f"nest{i}": [f"y{d}" for d in range(4 * i, 4 * i + 4)] for i in range(3)}
    fit = jc.fit(FORMULA, frame(*simulate(1000, 2, 12)), parts=PARTS, nests=nests)
    return [fit.bootstrap(replicates).tidy().std_error]


def checks() -> dict[str, Call]:
    return {
        **{method: partial(single, method) for method in METHODS},
        "absorbed effects, clustered": partial(single, "kl", f"{FORMULA} | unit", cluster="unit"),
        "nested logit": partial(single, "kl", nests={"first": ["y0", "y1"], "second": ["y2", "y3"]}),
        "by-part terms": choices,
        "elasticities": elasticities,
        "lasso": lambda: [jc.fit(FORMULA, sample(), parts=PARTS, penalty=jc.Lasso(0.01)).fittedvalues],
        "bootstrap by weights": partial(bootstrap, sample().drop(columns="unit"), 200, "weights"),
        **{f"{method}, 50 fits": partial(batch, *stacked(50, 300, 2, 4), method) for method in ("js", "dirichlet")},
    }


def timings() -> dict[str, Call]:
    tall, lake = frame(*simulate(200_000, 20, 10)), frame(*tables.arrays("arctic_lake", None))
    groups = frame(*simulate(50_000, 2, 3)).assign(group=np.arange(50_000) // 50)
    return {
        "kl, 200,000 x 20 x 10": lambda: [jc.fit("y ~ .", tall, parts=PARTS).params],
        "500 kl fits of 1,000 x 3 x 7": partial(batch, *stacked(500, 1000, 3, 7)),
        "2,000 resampled fits of arctic_lake": partial(bootstrap, lake, 2000, "resample"),
        "2,000 resampled fits of 144 x 8 x 5": partial(bootstrap, frame(*simulate(144, 8, 5)), 2000, "resample"),
        "2,000 bootstrap fits with by-part terms": lambda: [travel().bootstrap(2000).tidy().std_error],
        "128 nested bootstrap fits of 1,000 x 2 x 12": partial(nested, 128),
        "1,000 groups of 50 x 2 x 3, with errors": lambda: [
            jc.fit_groups(FORMULA, groups, "group", parts=PARTS, progress=False).tidy()[["estimate", "std_error"]]
        ],
    }


def work(file: Path) -> None:
    """Write a line for each result as it comes, so that a process that is stopped leaves what it finished."""
    warnings.simplefilter("ignore", UserWarning)
    clocked = timings()
    with file.open("w", buffering=1) as lines:
        print(json.dumps({"name": "device", "kind": jax.devices()[0].device_kind, "machine": machine()}), file=lines)
        for name, call in (checks() | clocked).items():
            try:
                arrays, *seconds = timed(call, budget=1) if name in clocked else (call(),)
                record = {"values": [np.ravel(array).tolist() for array in arrays], "seconds": seconds}
            except Exception as error:
                record = {"error": explain(error)}
            print(json.dumps({"name": name} | record), file=lines)
            print(f"{jax.default_backend()}: {name} {record.get('error', '')}", file=sys.stderr)


def run(**environment: str) -> dict[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "results"
        file.touch()
        try:
            subprocess.run([sys.executable, __file__, "--into", file], env=os.environ | environment, timeout=LIMIT)
        except subprocess.TimeoutExpired:
            print(f"Stopped after {LIMIT} s.", file=sys.stderr)
        whole_lines = file.read_text().split("\n")[:-1]
    return {record["name"]: record for record in map(json.loads, whole_lines)}


def compare(name: str, device: dict[str, Any], cpu: dict[str, Any]) -> tuple[bool, str]:
    for record in (device, cpu):
        if "values" not in record:
            return False, record.get("error", "not reached")
    pairs = zip(device["values"], cpu["values"], strict=True)
    gap = np.max([np.abs(np.subtract(got, want)).max() / np.abs(want).max() for got, want in pairs])
    return bool(gap <= (TV_TOLERANCE if name == "tv" else TOLERANCE)), f"{gap:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md, if a GPU ran and all agree")
    options = parser.parse_args()
    if options.into:
        work(options.into)
        return
    device, cpu = run(), run(JAX_PLATFORMS="cpu")
    if not device or not cpu:
        sys.exit("JAX did not start.")
    clocked, rows = timings(), []
    verdicts = {name: compare(name, device.get(name, {}), cpu.get(name, {})) for name in [*checks(), *clocked]}
    for name, (agrees, gap) in verdicts.items():
        print(f"{'ok' if agrees else 'FAILED':<8}{name:<44}{gap}")
    for name in (name for name in clocked if all("seconds" in side.get(name, {}) for side in (device, cpu))):
        ours, base = device[name]["seconds"], cpu[name]["seconds"]
        rows.append([name, *map(duration, (*ours, *base)), f"{base[1] / ours[1]:.1f}x"])
    columns = ["Work", "Device, first call", "Device, repeat", "CPU, first call", "CPU, repeat", "Ratio"]
    passed, accelerated = sum(agrees for agrees, _ in verdicts.values()), device["device"] != cpu["device"]
    text = (
        f"{markdown(pd.DataFrame(rows, columns=columns))}\n\n{passed} of {len(verdicts)} results agree with the CPU's. "
        f"Measured on {device['device']['machine']}.{'' if accelerated else ' No GPU: both sides are the CPU.'}"
    )
    publish("performance.md", "gpu", text, options.write and accelerated and passed == len(verdicts))
    sys.exit(passed < len(verdicts))


if __name__ == "__main__":
    main()
