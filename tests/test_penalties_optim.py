"""Penalties in the array layer: the proximal step in a user's chain, and `minimize`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from test_penalties_oracle import PARTS, PLAIN, SCALARS, table

import jaxcoda as jc
from jaxcoda import losses
from jaxcoda.models import LogitShares
from jaxcoda.optim import minimize, proximal

DATA = table()
DATA[SCALARS] = (DATA[SCALARS] - DATA[SCALARS].mean()) / DATA[SCALARS].std(ddof=0)
X, Y = np.column_stack([np.ones(60), DATA[SCALARS]]), DATA[PARTS["y"]].to_numpy()


def from_table(strength, method="kl"):
    fit = jc.fit(PLAIN, DATA, parts=PARTS, method=method, penalty=jc.Lasso(strength, reference="d"))
    return fit.penalized_params.to_numpy()[:, :-1]


def assert_same(coef, want, atol):
    assert_allclose(coef, want, atol=atol)
    assert ((np.asarray(coef) == 0) == (want == 0)).all() and (want == 0).any()


def test_strengths_can_be_vectorized_in_float32():
    def solve(strength):
        return minimize(LogitShares.zeros(6, 4), losses.kl, X, Y, penalty=jc.Lasso(strength))

    solutions = jax.vmap(solve)(jnp.array([0.03, 0.01]))
    assert solutions.converged.all() and solutions.model.coef.dtype == jnp.float32
    for coef, strength in zip(solutions.model.coef, (0.03, 0.01), strict=True):
        assert_same(coef, from_table(strength), 3e-3)


def test_total_variation_takes_a_penalty(x64):
    solution = minimize(LogitShares.zeros(6, 4), losses.tv, X, Y, penalty=jc.Lasso(0.04))
    assert solution.converged
    assert_same(solution.model.coef, from_table(0.04, "tv"), 1e-5)


def test_a_chain_that_ends_in_the_proximal_step_reaches_the_same_zeros(x64):
    penalty, model = jc.Lasso(0.01), LogitShares.zeros(6, 4)
    mask = eqx.tree_at(lambda m: m.coef, eqx.filter(model, eqx.is_inexact_array), np.arange(6)[:, None] > 0)
    chain = optax.chain(optax.sgd(2.0), proximal(penalty, optax.constant_schedule(2.0), mask))
    solution = minimize(model, losses.kl, X, Y, penalty=penalty, optimizer=chain)
    assert solution.converged
    assert_same(solution.model.coef, from_table(0.01), 1e-5)
    with pytest.raises(ValueError, match="must end in `proximal"):
        minimize(model, losses.kl, X, Y, penalty=penalty, optimizer=optax.sgd(2.0))


def test_any_module_has_its_matrices_penalized_and_its_biases_free(x64):
    class Own(eqx.Module):
        bias: jax.Array
        matrix: jax.Array

        def __call__(self, x):
            return jax.nn.log_softmax(self.bias + x @ self.matrix)

    penalty = jc.ElasticNet(0.03, 0.8, grouped=True)
    solution = minimize(Own(jnp.zeros(4), jnp.zeros((5, 4))), losses.kl, X[:, 1:], Y, penalty=penalty)
    fit = jc.fit(PLAIN, DATA, parts=PARTS, penalty=penalty)
    assert_same(solution.model.matrix, fit.penalized_params.to_numpy()[1:], 1e-5)
    assert_allclose(solution.objective, fit.objective, rtol=1e-5)


def test_the_solution_is_differentiable_in_the_strength(x64):
    def coefficient(strength):
        return minimize(LogitShares.zeros(6, 4), losses.kl, X, Y, penalty=jc.Lasso(strength)).model.coef[1, 0]

    slope = (from_table(0.01001) - from_table(0.00999))[1, 0] / 2e-5
    assert_allclose(jax.grad(coefficient)(0.01), slope, rtol=1e-3)
