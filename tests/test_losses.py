import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import close
from scipy import special, stats

from jaxcoda import losses
from jaxcoda.losses.expansion import elementwise
from jaxcoda.special import log_gamma_exp

pytestmark = pytest.mark.usefixtures("x64")
Y, M = close([[0.2, 0.3, 0.5], [0.0, 0.4, 0.6], [0.0, 0.0, 1.0]]), close([[1, 2, 3], [3, 1, 1], [1, 1, 1]])
DEFINITIONS = {
    "kl": special.rel_entr(Y, M),
    "js": special.rel_entr(Y, (Y + M) / 2) + special.rel_entr(M, (Y + M) / 2),
    "hellinger": (np.sqrt(Y) - np.sqrt(M)) ** 2,
    "chi2": (Y - M) ** 2 / M,
    "tv": np.abs(Y - M),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_divergence_follows_its_definition_and_skips_absent_parts(name):
    loss, want = getattr(losses, name), DEFINITIONS[name].sum(axis=1)
    assert_allclose(loss(Y, np.log(M)), want, rtol=1e-13)
    assert_allclose(loss(np.c_[Y, np.zeros(3)], np.c_[np.log(M), np.full(3, -np.inf)]), want, rtol=1e-13)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_curvature_is_finite_at_the_boundary(name):
    hessian = jax.jit(jax.hessian(lambda z: getattr(losses, name)(Y[1], jax.nn.log_softmax(z))))
    assert np.isfinite(hessian(np.array([-800.0, 0.0, 1.0]))).all()


def test_likelihoods_match_scipy():
    assert_allclose(losses.dirichlet(Y[0], np.log(M[0]), np.log(7.0)), -stats.dirichlet.logpdf(Y[0], 7 * M[0]))
    want = [-stats.dirichlet.logpdf(Y[0], 7 * M[0]), -stats.beta.logpdf(0.4, 3.5, 3.5), 0]
    assert_allclose(losses.zadr(Y, np.log(M), np.log(7.0)), want, atol=1e-13)


def test_aitchison_is_the_variance_of_log_ratios():
    assert_allclose(losses.aitchison(Y[0], np.log(M[0])), 3 * np.var(np.log(Y[0] / M[0])))


def test_log_gamma_and_two_derivatives_match_scipy():
    s = np.linspace(-30, 30, 601)
    a = np.exp(s)
    value, first, second = jax.jit(lambda s: elementwise(log_gamma_exp, s))(s)
    assert_allclose(value, special.gammaln(a), rtol=1e-13, atol=1e-14)
    assert_allclose(first, a * special.digamma(a), rtol=1e-13, atol=1e-14)
    assert_allclose(second, a * special.digamma(1 + a) + a * a * special.polygamma(1, 1 + a), rtol=1e-12, atol=1e-14)
    assert_allclose(log_gamma_exp(np.array(-900.0)), 900)
