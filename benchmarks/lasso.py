"""The cross-validated lasso and R's cv.glmnet, for speed.py. Run by itself, it measures memory on wide designs.

python benchmarks/lasso.py
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import frame, in_new_process, peak
from peers import Run, r_output, rscript_with
from scipy.special import log_softmax, softmax, xlogy

import jaxcoda as jc

FORMULA, PARTS, FOLDS = "y ~ .", {"y": "y*"}, 10


def simulate(n: int, p: int, D: int) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal covariates, 5% of which move logistic-normal shares."""
    rng = np.random.default_rng(0)
    x, coef = rng.normal(size=(n, p)), np.zeros((p, D))
    coef[: p // 20] = 0.3 * rng.normal(size=(p // 20, D))
    return x, softmax(x @ coef + 0.5 * rng.normal(size=(n, D)), axis=1)


def cross_validate(data: pd.DataFrame, grouped: bool) -> Any:
    folds = np.arange(len(data)) % FOLDS
    return jc.fit_path(FORMULA, data, grouped=grouped, folds=folds, parts=PARTS, progress=False)


def objectives(x: np.ndarray, y: np.ndarray, coef: np.ndarray, strengths: np.ndarray, grouped: bool) -> np.ndarray:
    """Mean KL divergence plus the penalty at each strength, from coefficients (strengths, 1 + p, D)."""
    standard = coef[:, 1:] * x.std(axis=0)[:, None]
    size = np.linalg.norm(standard, axis=2).sum(axis=1) if grouped else np.abs(standard).sum(axis=(1, 2))
    loss = [np.sum(xlogy(y, y) - y * log_softmax(b[0] + x @ b[1:], axis=1)) / len(x) for b in coef]
    return loss + strengths[: len(coef)] * size


def reached(x: np.ndarray, y: np.ndarray, path: Any, grouped: bool) -> np.ndarray:
    """Our objective at each strength."""
    coef = path.coefficients.to_numpy().reshape(-1, x.shape[1] + 1, y.shape[1])
    return objectives(x, y, coef, path.strengths, grouped)


def glmnet(x: np.ndarray, y: np.ndarray, grouped: bool) -> Run | None:
    """cv.glmnet on our strengths and folds. Where its path ends early, it is credited with our objectives."""
    if (rscript := rscript_with("glmnet", "jsonlite")) is None:
        return None
    (n, p), D, path = x.shape, y.shape[1], cross_validate(frame(y, x), grouped)
    task = {"n": n, "p": p, "D": D, "grouped": grouped, "strengths": path.strengths.tolist()}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        x.tofile(folder / "x.bin")
        y.tofile(folder / "y.bin")
        (folder / "task.json").write_text(json.dumps(task | {"folds": (np.arange(n) % FOLDS + 1).tolist()}))
        r_output(rscript, "lasso.R", name)
        result = json.loads((folder / "result.json").read_text())
        coef = np.fromfile(folder / "coef.bin").reshape(D, result["strengths"], p + 1).transpose(1, 2, 0)
    total = objectives(x, y, coef, path.strengths, grouped).sum() + reached(x, y, path, grouped)[len(coef) :].sum()
    return Run(result["seconds"], total, result["version"])


def memory(n: int, p: int, D: int) -> dict[str, Any]:
    x, y = simulate(n, p, D)
    start = time.perf_counter()
    cross_validate(frame(y, x), grouped=False)
    return {"p": p, "design_mb": x.nbytes / 1e6, "peak_mb": peak(), "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    runs = [in_new_process(memory, 1000, p, 10) for p in (500, 1000, 2000)]
    print(pd.DataFrame(runs).round(1).to_string(index=False))
