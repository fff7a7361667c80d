"""Formulas for the bundled tables, and simulated tables. Tests that share a shape share its compiled programs."""

import numpy as np
import pandas as pd

LAKE = "sand + silt + clay ~ log(depth)"
SEDIMENT = ["sand", "silt", "clay"]
VOTE = ["conservative", "labour", "libdem"]
UK_PARTS = {"vote": VOTE, "previous": "previous_*"}
GOODS = ["food", "fuel", "clothing", "alcohol", "transport", "other"]
SMOOTH = ["kl", "js", "hellinger", "chi2"]
METHODS = [*SMOOTH, "tv", "logratio", "dirichlet", "zadr"]


def close(values):
    values = np.asarray(values, float)
    return values / values.sum(axis=-1, keepdims=True)


def simulated(n=50, seed=0, noise=0.4):
    """Parts a, b, c that follow a logistic-normal model in x, beside a covariate z that has no effect."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    y = close(np.exp(np.outer(x, [0.6, 0, -0.4]) + np.array([0, 0.5, -0.5]) + noise * rng.normal(size=(n, 3))))
    return pd.DataFrame(y, columns=list("abc")).assign(x=x, z=z)
