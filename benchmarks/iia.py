"""The size and power of `iia_test` at the 5% level, by simulation.

Usage: python benchmarks/iia.py [--replicates 500] [--write]
"""

import argparse

import numpy as np
import pandas as pd
from common import markdown, publish
from scipy.special import expit

import jaxcoda as jc

NESTS = {"first": ["a", "b"], "second": ["c", "d"]}
ESTIMATORS = {
    "logratio, joint (sign flips)": ("logratio", False, None),
    "logratio, joint, classical (likelihood ratio)": ("logratio", False, "classical"),
    "logratio, sequential (Wald)": ("logratio", True, None),
    "dirichlet (sign flips)": ("dirichlet", False, None),
    "dirichlet, classical (likelihood ratio)": ("dirichlet", False, "classical"),
    "kl (sign flips)": ("kl", False, None),
    "js (sign flips)": ("js", False, None),
}


def draw(seed: int, dissimilarity: float, method: str, n: int = 300) -> pd.DataFrame:
    """Two nests of two parts, with logistic-normal noise for least squares and Dirichlet noise otherwise."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    within = np.array([0.3 + 1.2 * x - 0.3 * z, -0.2 + 0.2 * x + 1.2 * z])
    inclusive = np.logaddexp(within, 0)
    first = expit(0.2 * x - 0.2 * z + dissimilarity * (inclusive[0] - inclusive[1]))
    mean = (np.repeat([first, 1 - first], 2, axis=0) * expit(np.repeat(within, 2, axis=0) * [[1], [-1], [1], [-1]])).T
    y = mean * rng.lognormal(0, 0.25, mean.shape) if method == "logratio" else rng.gamma(100 * mean)
    return pd.DataFrame(y, columns=list("abcd")).assign(x=x, z=z)


def rejections(method: str, sequential: bool, vcov: str | None, dissimilarity: float, replicates: int) -> str:
    p_values = []
    for seed in range(replicates):
        try:
            data = draw(seed, dissimilarity, method)
            nests = jc.Nests(NESTS, sequential=sequential)
            fit = jc.fit("a + b + c + d ~ x + z", data, method=method, nests=nests, vcov=vcov)
            p_values.append(fit.iia_test().p_value)
        except (jc.DataError, jc.ConvergenceError):
            continue
    failed = replicates - len(p_values)
    return f"{100 * np.mean(np.array(p_values) < 0.05):.1f}%" + (f" ({failed} failed)" if failed else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=500, help="for the size; the power takes a fifth as many")
    parser.add_argument("--write", action="store_true", help="update docs/validation.md")
    options = parser.parse_args()
    rows = [
        {"Estimator (test)": name}
        | {
            f"lambda = {value:g}": rejections(*estimator, value, options.replicates // (1 if value == 1 else 5))
            for value in (1, 0.85, 0.7)
        }
        for name, estimator in ESTIMATORS.items()
    ]
    publish("validation.md", "iia", markdown(pd.DataFrame(rows)), options.write)


if __name__ == "__main__":
    main()
