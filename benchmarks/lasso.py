"""A cross-validated lasso path beside R's cv.glmnet, on the same strengths and folds; and its memory on a wide design.

Run `python benchmarks/lasso.py`. Rscript, with glmnet and jsonlite, is found in $RSCRIPT or on PATH.
"""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import log_softmax, softmax, xlogy

import jaxcoda as jc

FORMULA, PARTS, FOLDS = "y ~ .", {"y": "y*"}, 10


def simulate(n: int, p: int, D: int) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal covariates, 5% of which move logistic-normal shares."""
    rng = np.random.default_rng(0)
    x, coef = rng.normal(size=(n, p)), np.zeros((p, D))
    coef[: p // 20] = 0.3 * rng.normal(size=(p // 20, D))
    return x, softmax(x @ coef + 0.5 * rng.normal(size=(n, D)), axis=1)


def cross_validate(x: np.ndarray, y: np.ndarray, grouped: bool) -> Any:
    data = pd.concat([pd.DataFrame(y).add_prefix("y"), pd.DataFrame(x).add_prefix("x")], axis=1)
    return jc.fit_path(FORMULA, data, grouped=grouped, folds=np.arange(len(x)) % FOLDS, parts=PARTS, progress=False)


def objectives(x: np.ndarray, y: np.ndarray, coef: np.ndarray, strengths: np.ndarray, grouped: bool) -> np.ndarray:
    """Mean KL divergence plus the penalty at each strength, from coefficients (strengths, 1 + p, D)."""
    standard = coef[:, 1:] * x.std(axis=0)[:, None]
    size = np.linalg.norm(standard, axis=2).sum(axis=1) if grouped else np.abs(standard).sum(axis=(1, 2))
    loss = [np.sum(xlogy(y, y) - y * log_softmax(b[0] + x @ b[1:], axis=1)) / len(x) for b in coef]
    return loss + strengths[: len(coef)] * size


def glmnet(x: np.ndarray, y: np.ndarray, strengths: np.ndarray, grouped: bool, repeats: int) -> dict[str, Any]:
    """cv.glmnet's best time and its objectives; or why it was `skipped`."""
    rscript = shutil.which(os.environ.get("RSCRIPT") or "Rscript")
    if rscript is None:
        return {"skipped": "Rscript was not found in $RSCRIPT or on PATH"}
    if subprocess.run([rscript, "-e", "library(glmnet); library(jsonlite)"], capture_output=True).returncode:
        return {"skipped": "R lacks glmnet or jsonlite"}
    (n, p), D = x.shape, y.shape[1]
    task = {"n": n, "p": p, "D": D, "grouped": grouped, "repeats": repeats, "strengths": strengths.tolist()}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        x.tofile(folder / "x.bin")
        y.tofile(folder / "y.bin")
        (folder / "task.json").write_text(json.dumps(task | {"folds": (np.arange(n) % FOLDS + 1).tolist()}))
        subprocess.run([rscript, str(Path(__file__).with_suffix(".R")), name], check=True)
        result = json.loads((folder / "result.json").read_text())
        coef = np.fromfile(folder / "coef.bin").reshape(D, result["strengths"], p + 1).transpose(1, 2, 0)
    return result | {"objectives": objectives(x, y, coef, strengths, grouped).tolist()}


def compare(n: int = 1000, p: int = 200, D: int = 10, repeats: int = 3) -> list[dict[str, Any]]:
    """One record for the ungrouped lasso and one for the grouped.

    Each has `grouped`; `ours` with `first_seconds` (compiling included), `seconds` (the best repeat), `cpu_seconds`,
    `one_se` and `objectives`; and `glmnet` with the last four, or with `skipped`. Unless it was skipped there are also
    `speedup`, `first_speedup` and `worst_excess`: the most by which our objective exceeds glmnet's, as a fraction.
    """
    records = []
    for grouped in (False, True):
        ours, strengths = _in_new_process(_time, n, p, D, grouped, repeats)
        peer = glmnet(*simulate(n, p, D), strengths, grouped, repeats)
        record = {"grouped": grouped, "ours": ours, "glmnet": peer}
        if "skipped" not in peer:
            theirs = np.array(peer["objectives"])
            record["speedup"] = peer["seconds"] / ours["seconds"]
            record["first_speedup"] = peer["seconds"] / ours["first_seconds"]
            record["worst_excess"] = float(np.max(ours["objectives"][: len(theirs)] / theirs - 1))
        records.append(record)
    return records


def memory(n: int = 1000, widths: tuple[int, ...] = (500, 1000, 2000), D: int = 10) -> list[dict[str, Any]]:
    """For each width `p`: the `peak_mb` of a new process that cross-validates, its `design_mb`, and its `seconds`."""
    return [_in_new_process(_peak, n, p, D) for p in widths]


def _time(n: int, p: int, D: int, grouped: bool, repeats: int) -> tuple[dict[str, Any], np.ndarray]:
    (x, y), times = simulate(n, p, D), []
    for _ in range(1 + repeats):
        wall, cpu = time.perf_counter(), time.process_time()
        path = cross_validate(x, y, grouped)
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    coef = path.coefficients.to_numpy().reshape(-1, p + 1, D)
    reached = objectives(x, y, coef, path.strengths, grouped).tolist()
    timing = dict(zip(("first_seconds", "seconds", "cpu_seconds"), (times[0][0], *min(times[1:])), strict=True))
    return timing | {"one_se": path.one_se, "objectives": reached}, path.strengths


def _peak(n: int, p: int, D: int) -> dict[str, Any]:
    import resource  # Unix only

    start = time.perf_counter()
    cross_validate(*simulate(n, p, D), grouped=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return {"p": p, "design_mb": 8 * n * p / 1e6, "peak_mb": peak, "seconds": time.perf_counter() - start}


def _in_new_process(fn: Callable[..., Any], *args: Any) -> Any:
    """Nothing is compiled in a new process, and its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def main() -> None:
    for record in compare():
        ours, peer = record["ours"], record["glmnet"]
        name = "grouped" if record["grouped"] else "ungrouped"
        print(f"{name}: jaxcoda {ours['seconds']:.2f} s ({ours['first_seconds']:.2f} s on the first call)")
        if "skipped" in peer:
            print(f"  cv.glmnet skipped: {peer['skipped']}")
        else:
            print(f"  cv.glmnet {peer['seconds']:.2f} s: {record['speedup']:.2f} times as long")
            print(f"  our objective exceeds its by at most {record['worst_excess']:.1e} of its value")
    print(pd.DataFrame(memory()).round(1).to_string(index=False))


if __name__ == "__main__":
    main()
