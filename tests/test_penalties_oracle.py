"""The KKT conditions of a penalized fit, in NumPy and SciPy alone. The other tests of penalties import this."""

import numpy as np
import pandas as pd
import pytest
from samples import close
from scipy import optimize, special

import jaxcoda as jc

PARTS = {"y": list("abcd"), "mix": ["m0", "m1", "m2"]}
SCALARS = ["x0", "x1", "x2", "x3", "x4"]
PLAIN = "y ~ " + " + ".join(SCALARS)
MIXED = "y ~ x0 + x1 + mix"


def table(n=60, seed=0, zeros=False):
    """Four parts that follow x0, x1 and a log-ratio of `mix`. The covariates differ widely in scale."""
    rng = np.random.default_rng(seed)
    x, mix = rng.normal(size=(n, 5)), close(np.exp(rng.normal(size=(n, 3))))
    drivers = np.column_stack([x[:, :2], np.log(mix[:, 0] / mix[:, 1])])
    effects = np.array([[0.6, 0, -0.4, 0.1], [0, 0.3, 0, 0], [0.2, 0, 0, -0.2]])
    y = np.exp(drivers @ effects + [0, 0.5, -0.5, -1] + 0.3 * rng.normal(size=(n, 4)))
    if zeros:
        y[::7, 2] = y[3::11, 3] = 0
    columns = np.column_stack([close(y), x * [1, 100, 0.01, 5, 1] + [0, 500, 0, -3, 0], mix])
    frame = pd.DataFrame(columns, columns=[*PARTS["y"], *SCALARS, *PARTS["mix"]])
    return frame.assign(w=rng.uniform(0.2, 3, n), level=3 + drivers @ [1, -0.5, 0.7] + 0.3 * rng.normal(size=n))


def clr(values):
    logs = np.log(np.asarray(values, float))
    return logs - logs.mean(axis=1, keepdims=True)


def slopes(method, y, m, phi):
    """The derivative of each row's loss in its linear predictors."""
    if method is None:
        return m - y
    if method == "logratio":
        return clr(m) - clr(y)
    if method == "zadr":
        m = close(m * (y > 0))
    with np.errstate(all="ignore"):
        by_share = {
            "kl": lambda: -y / m,
            "js": lambda: np.log(2 * m / (y + m)),
            "hellinger": lambda: 1 - np.sqrt(y / m),
            "chi2": lambda: 1 - (y / m) ** 2,
            "tv": lambda: np.sign(m - y) * (np.abs(m - y) > 1e-6),
            "dirichlet": lambda: phi * (special.digamma(phi * m) - np.log(y)),
        }["dirichlet" if method == "zadr" else method]()
        u = np.where(m > 0, m * by_share, 0)
    return u - m * u.sum(axis=1, keepdims=True)


def kkt_residual(fit, x, y, method="kl", weights=None, sums=(), intercept=True, available=True):
    """The least violation of the KKT conditions over all multipliers and subgradients, on the standardized scale.

    `x` is the design without its intercept, and `sums` lists the columns of each zero-sum constraint.
    """
    x, y, penalty = np.asarray(x, float), np.asarray(y, float).reshape(len(x), -1), fit.penalty
    w = close(np.ones(len(x)) if weights is None else weights)
    b = fit.penalized_params.to_numpy()
    eta = (np.column_stack([np.ones(len(x)), x]) if intercept else x) @ b
    m = eta if method is None else special.softmax(np.where(available, eta, -np.inf), axis=1)
    np.testing.assert_allclose(np.reshape(fit.fittedvalues, m.shape), m, rtol=1e-8, atol=1e-12)

    scale = np.sqrt(w @ (x - w @ x) ** 2)
    normals = np.zeros((len(sums), x.shape[1]))
    for row, columns in zip(normals, sums, strict=True):
        row[columns], scale[columns] = 1, 1
    z, b = (x - intercept * (w @ x)) / scale, b[int(intercept) :] * scale[:, None]
    assert np.abs(normals @ b).max(initial=0) < 1e-11
    strength = np.full((len(b), 1), penalty.strength)
    if intercept:
        z, b = np.column_stack([np.ones(len(z)), z]), np.vstack([np.ones(b.shape[1]), b])
        strength, normals = np.vstack([0, strength]), np.pad(normals, ((0, 0), (1, 0)))
    l1, l2 = strength * penalty.l1_ratio, strength * (1 - penalty.l1_ratio)
    size = np.linalg.norm(b, axis=1, keepdims=True) + 0 * b if penalty.grouped else np.abs(b)
    phi = None if fit.precision is None else np.reshape(np.asarray(fit.precision), (-1, 1))
    known = (z.T * w) @ slopes(method, y, m, phi) + l2 * b + l1 * b / np.where(size > 0, size, 1)

    parts = np.eye(b.shape[1])
    unknown = [(np.outer(row, part), (None, None)) for row in normals for part in parts]
    if method == "tv":  # a cell that is fitted exactly may take any slope from -1 to 1
        cells = np.argwhere(np.abs(m - y) <= 1e-6)
        unknown += [(np.outer(w[i] * z[i], m[i, d] * (parts[d] - m[i])), (-1, 1)) for i, d in cells]
    free = np.broadcast_to(fit.penalized_params.columns != penalty.reference, b.shape)
    moves = np.reshape([move for move, _ in unknown], (len(unknown), *b.shape))
    linear, room = moves[:, free].T, np.where(size > 0, 0, l1)[free]
    least = optimize.linprog(
        np.append(np.zeros(len(unknown)), 1),
        np.column_stack([np.vstack([linear, -linear]), -np.ones(2 * len(linear))]),
        np.concatenate([room - known[free], room + known[free]]),
        bounds=[*(bounds for _, bounds in unknown), (0, None)],
        options={"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10},
    )
    total = np.abs(known + np.tensordot(least.x[:-1], moves, 1)) * free
    force = np.linalg.norm(total, axis=1, keepdims=True) if penalty.grouped else total
    return np.where(size > 0, total, force - l1).max()


@pytest.mark.parametrize("wrong", [jc.Lasso(0.0101), jc.ElasticNet(0.01, 0.99), jc.Lasso(0.01, grouped=True)], ids=str)
def test_the_oracle_tells_a_solution_from_that_of_another_penalty(wrong):
    data = table()
    fit = jc.fit(PLAIN, data, parts=PARTS, penalty=jc.Lasso(0.01))
    assert kkt_residual(fit, data[SCALARS], data[PARTS["y"]]) < 1e-9
    fit = jc.Fit(fit.estimate.replace(penalty=wrong))
    assert kkt_residual(fit, data[SCALARS], data[PARTS["y"]]) > 1e-5
