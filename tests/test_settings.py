"""A user's own JAX settings change no result, and the library's settings do not leak into the user's."""

import contextlib
import os
import re
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import close, simulated

import jaxcoda as jc
from jaxcoda import elasticities, losses, optim, simplex
from jaxcoda.models import Linear, LogitShares, NestedLogitShares
from jaxcoda.runtime import programs

DATA = simulated()
X, Y = np.c_[np.ones(48), DATA.x[:48]].astype("float32"), DATA[list("abc")].to_numpy("float32")[:48]


@contextlib.contextmanager
def strict():
    """With a mesh of every device, and no implicit broadcasting or promotion."""
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def table_layer():
    """One call for each way in which tables reach JAX."""
    fit, y = jc.fit("a + b + c ~ x + np.exp(z)", DATA), DATA[list("abc")]
    return [
        fit.bse,
        fit.elasticities("z").estimate,
        fit.predict_interval(DATA[:2]).select_dtypes("number"),
        fit.bootstrap(8).draws,
        jc.fit_batch(y, DATA[["x"]], "logratio", np.ones((2, 50))).params,
        jc.fit_path("a + b + c ~ x + z", DATA, folds=2).best,
        jc.replace_zeros(y.mask(y < 0.1, 0), value=0.01),
        jc.ilr_inv(jc.ilr(y)),
    ]


def test_the_table_layer_ignores_the_users_settings(monkeypatch):
    monkeypatch.setattr(programs, "_programs", OrderedDict())
    with strict():
        results = table_layer()
        assert jax.config.jax_numpy_rank_promotion == "raise" and not jax.config.jax_enable_x64
    for got, want in zip(results, table_layer(), strict=True):
        assert_allclose(got, want, rtol=1e-12)


def slope(weights, loss=losses.js, **options):
    return optim.minimize(LogitShares.zeros(2, 3), loss, X, Y, weights=weights, **options).model.coef[1, 0]


ARRAY_LAYER = {
    "ilr": lambda: simplex.ilr_inv(simplex.ilr(Y)),
    "variation": lambda: (simplex.variation(Y), simplex.center(Y)),
    "apply_matrix": lambda: simplex.apply_matrix(np.eye(3), Y),
    "convert": lambda: (
        simplex.convert_coefficients(Y, "clr", "ilr"),
        simplex.convert_covariance(np.eye(3), "clr", "alr"),
    ),
    "losses": lambda: [
        *(loss(Y, np.log(Y)) for loss in (losses.kl, losses.js, losses.hellinger, losses.chi2, losses.aitchison)),
        *(loss(Y, np.log(Y), 1.0) for loss in (losses.dirichlet, losses.zadr, losses.dirichlet_multinomial)),
    ],
    "logit": lambda: jax.grad(lambda x: LogitShares.zeros(2, 3)(x)[0])(X[0]),
    "nested": lambda: jax.vmap(NestedLogitShares.zeros(2, ((0, 1), (2,))))(X),
    "linear": lambda: Linear(jax.numpy.ones((2, 1)))(X[0]),
    "elasticities": lambda: elasticities.jacobian(lambda x: x @ X[:2], X[0]),
    "minimize": lambda: jax.grad(slope)(np.ones(48, "float32")),
    "minimize tv": lambda: jax.grad(slope)(np.ones(48, "float32"), losses.tv),
    "minimize lasso": lambda: jax.grad(slope)(np.ones(48, "float32"), penalty=jc.Lasso(0.01)),
    "newton": lambda: (step := optim.newton()).update(X[0], step.init(X[0]), X[0], value=1.0, hessian=X[:2]),
}


@pytest.mark.parametrize("name", ARRAY_LAYER)
def test_the_array_layer_asks_for_full_precision_and_promotes_nothing(name):
    with strict():
        text = jax.jit(ARRAY_LAYER[name]).lower().as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products or name == "losses"
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


def test_minimize_takes_a_traced_tolerance():
    rough, exact = jax.vmap(lambda tol: optim.minimize(LogitShares.zeros(2, 3), losses.kl, X, Y, tol=tol).steps)(
        np.array([0.5, 1e-6], "float32")
    )
    assert rough < exact


@pytest.mark.parametrize("parts", [1, 2])
def test_minimize_refuses_the_wrong_number_of_parts(parts):
    with pytest.raises(ValueError, match=rf"gives shape \(3,\).*has shape \({parts},\)"):
        optim.minimize(LogitShares.zeros(2, 3), losses.kl, X, Y[:, :parts])


def test_float32_gradients_keep_small_parts_and_uncentered_columns():
    x, y = X + np.array([0, 6], "float32"), close(Y * [1, 1e-3, 1]).astype("float32")

    def small_slope(weights):
        return optim.minimize(LogitShares.zeros(2, 3), losses.kl, x, y, weights=weights).model.coef[1, 1]

    single = jax.grad(small_slope)(np.ones(48, "float32"))
    with jax.enable_x64(True):
        double = np.asarray(jax.grad(small_slope)(np.ones(48)))
    assert np.linalg.norm(single - double) < 1e-3 * np.linalg.norm(double)


def test_the_library_leaves_the_warning_filters_alone():
    """They are the whole process's, so threads may change them only in turn. Only the command owns its process."""
    root = Path(jc.__file__).parent
    sources = [path for path in root.rglob("*.py") if root / "cli" not in path.parents]
    pattern = re.compile("catch_warnings|simplefilter|filterwarnings")
    texts = {path: path.read_text("utf-8") for path in sources}
    assert texts and [path for path, text in texts.items() if pattern.search(text) and "FILTERS_LOCK" not in text] == []


def test_with_several_devices():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    for _ in ("compiled", "loaded"):
        subprocess.run([sys.executable, __file__], env=environment, check=True)


def on_two_devices():
    with strict():
        x, y = jax.device_put((X, Y), jax.P("rows"))
        sharded = optim.minimize(LogitShares.zeros(2, 3), losses.kl, x, y)
        draws = jc.fit("a + b + c ~ x + np.exp(z)", DATA).bootstrap(8).draws
    gaps = X.T @ (np.exp(jax.vmap(jax.tree.map(np.asarray, sharded.model))(X)) - Y)
    assert sharded.converged and np.abs(gaps).max() < 1e-4

    chosen, client = jax.devices()[1], jax.devices()[0].client
    before = client.live_executables()
    with jax.default_device(chosen):
        results = table_layer()
    used = {device for run in client.live_executables() if run not in before for device in run.local_devices()}
    assert used == {chosen}, used
    assert_allclose(results[3], draws, atol=1e-9)


if __name__ == "__main__":
    on_two_devices()
