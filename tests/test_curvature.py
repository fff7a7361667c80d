"""The fused kernel, conjugate gradients and Woodbury's identity, each against plain autodiff of the row losses."""

import contextlib

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import close

import jaxcoda as jc
from jaxcoda.estimation import search
from jaxcoda.inference import coefficients, hessians
from jaxcoda.losses import METHODS
from jaxcoda.models import ByPart, Softmax, template
from jaxcoda.optim.curvature import damped_direction
from jaxcoda.optim.objective import Objective, differentiate
from jaxcoda.runtime import linalg
from jaxcoda.runtime import rows as rows_module
from jaxcoda.runtime.host import host_jit
from jaxcoda.runtime.parameters import count, flatten
from jaxcoda.runtime.rows import Rows


def random_problem(name, k, D, n=70):
    """Every kind of predictor but the absorbed, with some parts not on offer."""
    rng, loss = np.random.default_rng(1), METHODS[name]
    available = rng.random((D, n)) > 0.2
    available[:2] = True
    counts = rng.integers(1, 9, (D, n)) * available
    design = None if loss.precision_formula is None else rng.normal(size=(2, n))
    x, z, totals = rng.normal(size=(k, n)), rng.normal(size=(2, D, n)), counts.sum(axis=0) * 1.0
    rows = Rows(x, counts / totals, close(rng.random(n)), available, totals, z, dispersion=design)
    model = template(loss, Softmax(), rows, ByPart(np.zeros(1), np.zeros((1, D)), np.arange(2)))
    return loss, model, rows, 0.2 * rng.normal(size=count(model))


@pytest.mark.parametrize(
    ("name", "k", "D"),
    [
        ("js", 3, 4),
        ("hellinger", 2, 30),
        ("kl", 40, 3),
        ("logratio", 3, 4),
        ("dirichlet", 3, 4),
        ("dirichlet_multinomial", 3, 4),
    ],
)
def test_the_fused_kernel_equals_autodiff(name, k, D):
    """The shapes cover each product that forms the Hessian."""
    loss, model, rows, vector = random_problem(name, k, D)

    @host_jit
    def all_three(model, rows, vector):
        formed, implicit = (Objective(loss, model, rows, flag) for flag in (False, True))
        product = implicit.derivatives(vector).curvature.multiply(vector)
        return formed.derivatives(vector), differentiate(formed.value, vector), product

    got, want, product = all_three(model, rows, vector)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-12), got, want)
    assert_allclose(product, want.curvature.matrix @ vector, atol=1e-12)


@pytest.mark.parametrize("n", [256, 251])
def test_blocks_add_up_to_the_whole(monkeypatch, n):
    loss, *problem = random_problem("kl", 3, 4, n)

    def hessian():
        return host_jit(lambda model, rows, vector: Objective.of(loss, model, rows).derivatives(vector)[2])(*problem)

    whole = hessian()
    monkeypatch.setattr(rows_module, "BLOCK_VALUES", 1)
    assert_allclose(hessian(), whole, atol=1e-14)


@pytest.fixture(scope="module")
def wide():
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=40), np.arange(40) % 2
    counts = rng.poisson(50 * np.exp(np.outer(x, 0.3 * rng.normal(size=70)) + 0.5 * rng.normal(size=(40, 70)))) + 1
    return pd.DataFrame(counts).add_prefix("p").assign(x=x, group=group)


def test_many_parts_are_fitted_without_a_hessian(wide):
    fit = jc.fit("y ~ x + group", wide, parts={"y": "p*"})
    gaps = np.c_[np.ones(40), wide.x, wide.group].T @ (
        close(wide.filter(like="p")[fit.params.columns]) - fit.fittedvalues
    )
    assert_allclose(gaps / 40, 0, atol=1e-11)


@pytest.mark.filterwarnings("ignore:A part that is zero")
@pytest.mark.parametrize("method", ["kl", "js", "logratio", "dirichlet_multinomial"])
def test_errors_of_many_parts_equal_those_of_the_dense_hessian(monkeypatch, wide, method):
    data = wide if method == "logratio" else wide.assign(p0=wide.p0 * wide.group)
    structured = jc.fit("y ~ x + group", data, parts={"y": "p*"}, method=method).tidy()
    monkeypatch.setattr(hessians, "MANY_PARTS", 1000)
    dense = jc.fit("y ~ x + group", data, parts={"y": "p*"}, method=method).tidy()
    pd.testing.assert_frame_equal(structured, dense, rtol=1e-7)


@pytest.mark.parametrize("order", [linalg.TINY, linalg.TINY + 1])
def test_batched_factorizations_equal_numpys(x64, order):
    a, right = np.random.default_rng(0).normal(size=(2, 3, order, 2 * order))
    matrices = a @ a.mT
    matrices[2, 1, 1] = -1
    factors = np.asarray(jax.vmap(linalg.cholesky)(np.tril(matrices)))
    assert np.isnan(factors[2, -1, -1])
    assert_allclose(factors[:2], np.linalg.cholesky(matrices[:2]), atol=1e-12)
    assert_allclose(
        jax.vmap(linalg.cholesky_solve)(factors, right)[:2], np.linalg.solve(matrices, right)[:2], atol=1e-12
    )
    assert_allclose(jax.vmap(linalg.lower_inverse)(factors)[:2], np.linalg.inv(factors[:2]), atol=1e-12)


def test_long_vectors_are_flattened_in_order():
    leaves = [np.arange(6.0).reshape(2, 3), np.arange(10_000.0).reshape(2, 50, 100), np.ones((2, 1))]
    assert_allclose(jax.jit(flatten, static_argnums=1)(leaves, 1), np.hstack([a.reshape(2, -1) for a in leaves]))


@pytest.mark.parametrize(
    ("case", "attempts"), [("ordinary", 1), ("weak direction", 2), ("tiny part", 2), ("separated", 2)]
)
def test_float32_hessians_change_no_result(monkeypatch, case, attempts):
    rng = np.random.default_rng(0)
    x = np.c_[np.arange(60) % 2, rng.normal(size=60)]
    y = rng.lognormal(size=(60, 3)) * [5, 1, 1]
    y[:, 2] *= {"ordinary": 1, "weak direction": 1e-7 ** x[:, 0], "tiny part": 1e-45, "separated": x[:, 0]}[case]
    solve, losses = search._estimate, []
    with pytest.warns(UserWarning, match="failed") if case == "separated" else contextlib.nullcontext():
        want = jc.fit_batch(y, x)
        monkeypatch.setattr(search, "QUICK_FROM", 0)
        monkeypatch.setattr(search, "_estimate", lambda loss, *a, **k: losses.append(loss) or solve(loss, *a, **k))
        got = jc.fit_batch(y, x)
    assert len(losses) == attempts and got.converged == want.converged == (case != "separated")
    assert_allclose(got.params, want.params, atol=1e-10)
    assert_allclose(got.objective, want.objective, rtol=1e-12)


@pytest.mark.parametrize(("n", "vcov"), [(60, "robust"), (700, "robust"), (60, "classical")])
def test_the_short_way_to_least_squares_errors_is_the_general_one(n, vcov, monkeypatch):
    """The short way needs none of the general one's approximations, so they are lifted."""
    for constant in ("pooled.MAX_RANK", "by_column.MOST_UNITS", "concentration.MOST_LOADED"):
        monkeypatch.setattr(f"jaxcoda.inference.{constant}", n)
    rng = np.random.default_rng(0)
    data = pd.DataFrame(np.exp(rng.standard_t(4, (n, 45)) * rng.uniform(0.1, 1, 45))).add_prefix("p")
    data = data.assign(x=1e9 * rng.lognormal(size=n), group=1.0 * (np.arange(n) < 7), w=rng.lognormal(0, 0.5, n))
    fit = jc.fit("y ~ x + group", data, parts={"y": "p*"}, method="logratio", weights="w", vcov=vcov)
    table = coefficients.main_table(fit.estimate)
    assert fit.estimate.uncertainty.each_part(table.mix) is not None
    short, general = (coefficients.estimates(fit.estimate, table._replace(mix=mix)) for mix in (table.mix, None))
    assert_allclose(short, general, rtol=1e-8)


def test_a_singular_hessian_is_seen_though_its_pivots_are_large():
    """The flat direction barely moves the last parameter, whose pivot is then a million times the rounding error."""
    flat = np.r_[np.ones(11), 1e-3]
    hessian = np.eye(12) - np.outer(flat, flat) / (flat @ flat)
    assert host_jit(damped_direction)(np.zeros(12), hessian, np.zeros(())).pivot < 1e-13
