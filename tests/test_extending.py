"""A new loss with a parameter of its own is one class, and gets everything."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import close, simulated
from scipy import optimize, special

import jaxcoda as jc

DATA = simulated().assign(unit=np.arange(50) % 5)
Y, X = close(DATA[list("abc")]), np.c_[np.ones(50), DATA.x, DATA.z]


@dataclass(frozen=True)
class Spherical(jc.losses.Loss):
    """A von Mises-Fisher distribution of the roots of three shares, whose concentration is its own parameter."""

    precision: str = "1"
    name = "spherical"

    def row_loss(self, row, fitted, dispersion):
        cosine = jnp.sqrt(row.y) @ jnp.exp(fitted / 2)
        return jnp.exp(dispersion[0]) * (1 - cosine) - dispersion[0]


def row_losses(vector):
    shares = special.softmax(X @ np.c_[vector[:6].reshape(3, 2), np.zeros(3)], axis=1)
    return np.exp(vector[6]) * (1 - np.sqrt(Y * shares).sum(axis=1)) - vector[6]


@pytest.fixture(scope="module")
def fit():
    return jc.fit("a + b + c ~ x + z", DATA, method=Spherical())


def test_it_is_fitted(fit):
    want = optimize.minimize(lambda v: row_losses(v).sum(), np.zeros(7), tol=1e-9)
    assert_allclose(fit.objective, want.fun, rtol=1e-9)
    assert_allclose(fit.precision, np.exp(want.x[6]), rtol=1e-4)


def test_it_has_errors_elasticities_and_a_bootstrap(fit):
    """With a constant concentration its mean is that of the Hellinger distance."""
    twin = jc.fit("a + b + c ~ x + z", DATA, method="hellinger")
    assert_allclose(fit.bse, twin.bse, rtol=1e-6)
    numbers = ["estimate", "std_error"]
    assert_allclose(fit.elasticities("x", "eydx")[numbers], twin.elasticities("x", "eydx")[numbers], rtol=1e-6)
    assert_allclose(fit.bootstrap(100).draws, twin.bootstrap(100).draws, atol=1e-6)


def test_it_takes_a_lasso():
    fit = jc.fit("a + b + c ~ x + z", DATA, method=Spherical(), penalty=jc.Lasso(0.5))
    # At its concentration the loss is that many halves of the Hellinger distance.
    twin = jc.fit("a + b + c ~ x + z", DATA, method="hellinger", penalty=jc.Lasso(1 / fit.precision))
    assert fit.selected == ["x"]
    assert_allclose(fit.params, twin.params, atol=1e-6)


def test_it_takes_absorbed_effects():
    absorbed, twin = (jc.fit("a + b + c ~ x | unit", DATA, method=method) for method in (Spherical(), "hellinger"))
    assert_allclose([absorbed.params, absorbed.bse], [twin.params, twin.bse], rtol=1e-5)
