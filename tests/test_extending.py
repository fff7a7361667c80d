"""A new loss with a parameter of its own is one class, and gets everything."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import close, simulated
from scipy import optimize, special

import jaxcoda as jc
from jaxcoda.losses import KL, TV, functions
from jaxcoda.losses.base import SHORTCUTS
from jaxcoda.runtime.rows import Rows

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


def tilted(parent):
    """A subclass whose loss also pulls the first two shares apart."""

    class Tilted(parent):
        def row_loss(self, row, fitted, dispersion):
            return super().row_loss(row, fitted, dispersion) + 0.1 * (fitted[0] - fitted[1] - 1) ** 2

    return Tilted()


def least(loss, y, own=0):
    """SciPy's minimum of the sum of `row_loss`."""
    rows = Rows(None, close(y).T, np.ones(50), totals=np.sum(y, axis=1))

    def total(vector):
        fitted = jax.nn.log_softmax(X @ jnp.c_[vector[:6].reshape(3, 2), np.zeros(3)])
        return jax.vmap(loss.row_loss, -1)(rows, fitted.T, jnp.tile(vector[6:, None], 50)).sum()

    with jax.enable_x64(True):
        return optimize.minimize(jax.jit(jax.value_and_grad(total)), np.zeros(6 + own), jac=True, tol=1e-9).fun


@pytest.mark.parametrize("parent", [KL, jc.LogRatio, jc.ZADR, jc.DirichletMultinomial])
def test_a_subclass_is_fitted_by_its_own_row_loss(parent):
    counts = np.round(30 * Y) + (parent is jc.LogRatio)
    counts[:5, 0] *= parent is jc.LogRatio
    loss, data = tilted(parent), DATA.assign(**dict(zip("abc", counts.T, strict=True)))
    fit = jc.fit("a + b + c ~ x + z", data, method=loss)
    assert_allclose(fit.objective, least(loss, counts, issubclass(parent, jc.Dirichlet)), rtol=1e-8)
    assert fit.llf is None and np.isfinite(fit.bse).all(axis=None)
    with pytest.raises(jc.DataError, match="classical"):
        jc.fit("a + b + c ~ x + z", data, method=loss, vcov="classical")


@pytest.mark.parametrize("parent", [KL, TV])
def test_a_subclass_is_fitted_by_its_own_cell(parent):
    class Own(parent):
        cell = staticmethod(functions.hellinger_cell)

    got, want = (jc.fit("a + b + c ~ x + z", DATA, method=method) for method in (Own(), "hellinger"))
    assert_allclose([got.params, got.bse], [want.params, want.bse], rtol=1e-7)


@pytest.mark.parametrize("parent", [type(loss) for loss in jc.losses.METHODS.values()])
def test_shortcuts_are_inherited_only_with_the_formula(parent):
    class Formula:
        def row_loss(self, row, fitted, dispersion):
            return jnp.sum((row.y - jnp.exp(fitted)) ** 2)

    class Renamed(parent):
        name = "renamed"

    class Mixed(Formula, parent):
        pass

    class Further(Mixed):
        cell = staticmethod(functions.js_cell)

    for name in SHORTCUTS:
        assert getattr(Renamed, name) is getattr(parent, name)
        assert all(
            getattr(own, name) is getattr(jc.losses.Loss, name) for own in (type(tilted(parent)), Mixed, Further)
        )


def test_every_member_that_a_loss_overrides_is_a_shortcut_or_describes_its_input():
    reading = {"needs_positive", "reads_totals", "models_total", "check", "dispersion", "start_dispersion"}
    overridden = {name for loss in jc.losses.METHODS.values() for name in vars(type(loss)) if name[0] != "_"}
    assert overridden & vars(jc.losses.Loss).keys() <= {"name", "row_loss", *reading, *SHORTCUTS}
