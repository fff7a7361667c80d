import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from samples import close

from jaxcoda import fit_batch, losses, optim
from jaxcoda.models import LogitShares

RNG = np.random.default_rng(0)
X = np.c_[np.ones(30), RNG.normal(size=30)]
Y = close(np.exp(X @ [[0, 0.5, -0.5], [0.6, 0, -0.4]] + 0.4 * RNG.normal(size=(30, 3))))
START = LogitShares(np.zeros((2, 2)))


class Redundant(eqx.Module):
    """A logit with a coefficient for every part, so that its Hessian is singular; and a field that is no array."""

    weight: jax.Array
    link: object = jax.nn.log_softmax

    def __call__(self, row):
        return self.link(row["x"] @ self.weight)


@pytest.fixture(scope="module")
def optimum():
    with jax.enable_x64(True):
        return optim.minimize(START, losses.kl, X, Y)


def test_kl_optimum_matches_the_moments(x64, optimum):
    assert optimum.converged and optimum.steps < 8
    assert_allclose(X.T @ np.exp(jax.vmap(optimum.model)(X)), X.T @ Y, atol=1e-9)


@pytest.mark.parametrize(
    "optimizer", [None, optax.lbfgs(), optax.adam(0.05), optax.chain(optim.newton(), optax.identity())]
)
def test_any_module_and_optimizer(x64, optimum, optimizer):
    solution = optim.minimize(Redundant(np.zeros((2, 3))), losses.kl, {"x": X}, Y, optimizer=optimizer)
    assert solution.converged
    assert_allclose(solution.objective, optimum.objective, rtol=1e-9)


def test_float32_under_vmap(optimum):
    weights = np.stack([np.ones(30), np.arange(30.0)]).astype("float32")
    start = LogitShares.zeros(2, 3)
    solutions = jax.vmap(lambda w: optim.minimize(start, losses.kl, X, Y, weights=w))(weights)
    assert solutions.converged.all() and solutions.objective.dtype == "float32"
    assert_allclose(solutions.model.coef[0], optimum.model.coef, atol=1e-4)


@pytest.mark.parametrize(("loss", "rtol"), [(losses.js, 1e-5), (losses.tv, 1e-2)])
def test_gradients_in_the_data_match_refits(x64, loss, rtol):
    @jax.jit
    def slope(x, logits, weights):
        return optim.minimize(START, loss, x, jax.nn.softmax(logits), weights=weights).model.coef[1, 0]

    point = (X, np.log(Y), np.linspace(1, 2, 30))
    gradient, h = jax.grad(slope, argnums=(0, 1, 2))(*point), 1e-4
    for i in range(3 if loss is losses.js else 2):  # total variation's optimum is flat in the weights
        direction = np.random.default_rng(i).normal(size=point[i].shape)
        up, down = (slope(*(a + s * direction if j == i else a for j, a in enumerate(point))) for s in (h, -h))
        assert_allclose(np.sum(gradient[i] * direction), (up - down) / (2 * h), rtol=rtol)


def test_each_failure_has_its_status(x64):
    assert optim.minimize(START, losses.kl, X, Y, max_steps=1).status == optim.Status.MAX_STEPS
    assert optim.minimize(START, losses.kl, X * np.nan, Y).status == optim.Status.STALLED
    separated = np.eye(3)[np.digitize(X[:, 1], [-0.4, 0.4])]
    assert optim.minimize(START, losses.kl, X, separated).status == optim.Status.FLAT
    with pytest.raises(ValueError, match="30 rows"):
        optim.minimize(START, losses.kl, X[:5], Y)


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_total_variation_finds_the_minimum_that_its_first_start_misses(order):
    """From KL alone it stops at 9.8465. SciPy's differential evolution finds 9.795041."""
    rng = np.random.default_rng(22)
    x = rng.normal(size=(20, 1))
    y = np.exp(x * [1, 0, -1] + 1.5 * rng.normal(size=(20, 3)))
    assert_allclose(fit_batch(y[:, order], x, "tv").objective, 9.795041, rtol=1e-6)
