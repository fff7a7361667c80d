import jax
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from samples import SEDIMENT, close

import jaxcoda as jc
from jaxcoda import simplex

pytestmark = pytest.mark.usefixtures("x64")
X, Y = close(np.random.default_rng(0).random((2, 6, 4)))


def test_operations_are_linear_in_clr_coordinates():
    clr = np.log(X) - np.log(X).mean(axis=1, keepdims=True)
    assert_allclose(simplex.clr(X), clr, atol=1e-14)
    assert_allclose(simplex.clr(simplex.perturb(X, Y)), clr + simplex.clr(Y), atol=1e-14)
    assert_allclose(simplex.clr(simplex.difference(X, Y)), clr - simplex.clr(Y), atol=1e-14)
    assert_allclose(simplex.clr(simplex.power(X, np.arange(6.0))), np.arange(6.0)[:, None] * clr, atol=1e-13)
    assert_allclose(simplex.inner(X, X), simplex.norm(X) ** 2)
    assert_allclose(simplex.distance(X, Y), simplex.norm(simplex.difference(X, Y)))
    assert_allclose(simplex.apply_matrix(2 * np.eye(4), X), close(X**2))
    assert_allclose(simplex.center(X), close(np.exp(np.log(X).mean(axis=0))))
    assert_allclose(simplex.variation(X)[0, 2], np.log(X[:, 0] / X[:, 2]).var(ddof=1))


def test_a_path_toward_a_vertex_scales_one_part():
    steps = np.array([-1.0, 0.5])
    moved = np.asarray(simplex.path(X[0], simplex.vertex(4, 1), steps))
    assert_allclose(moved, close(X[0] * np.exp(np.outer(steps, [0, 1, 0, 0]))))


@pytest.mark.parametrize(
    "basis",
    [
        simplex.helmert_basis(4),
        simplex.pivot_basis(4),
        simplex.partition_basis([[1, 1, -1, -1], [1, -1, 0, 0], [0, 0, 1, -1]]),
    ],
)
def test_every_basis_is_an_isometry(basis):
    assert_allclose(basis @ basis.T, np.eye(4) - 1 / 4, atol=1e-15)
    assert_allclose(simplex.ilr_inv(simplex.ilr(X, basis), basis), X)


def test_named_bases():
    assert_allclose(simplex.helmert_basis(5), scipy.linalg.helmert(5).T)
    pivot = np.sqrt(3 / 4) * np.log(X[:, 0] / X[:, 1:].prod(axis=1) ** (1 / 3))
    assert_allclose(simplex.ilr(X, simplex.pivot_basis(4))[:, 0], pivot)
    with pytest.raises(ValueError, match="partition"):
        simplex.partition_basis([[1, 1], [-1, 0], [0, -1]])


@pytest.mark.parametrize("reference", [0, 2, -1])
def test_alr_round_trip_under_vmap(reference):
    assert_allclose(jax.vmap(lambda x: simplex.alr_inv(simplex.alr(x, reference), reference))(X), X)


def test_converted_coefficients_equal_direct_refits():
    design = np.c_[np.ones(6), np.arange(6.0)]
    alr, ilr = (np.linalg.lstsq(design, np.asarray(z))[0] for z in (simplex.alr(X, 1), simplex.ilr(X)))
    assert_allclose(simplex.convert_coefficients(alr, "alr", "ilr", reference=1), ilr, atol=1e-13)
    covariances = [np.kron(np.linalg.inv(design.T @ design), np.cov(z.T)) for z in (simplex.alr(X, 1), simplex.ilr(X))]
    assert_allclose(simplex.convert_covariance(covariances[0], "alr", "ilr", terms=2, reference=1), covariances[1])
    alr, ilr = (np.linalg.lstsq(np.asarray(z), Y[:, 0])[0] for z in (simplex.alr(X, 1), simplex.ilr(X)))
    assert_allclose(simplex.convert_coefficients(alr, "alr", "ilr", reference=1, covariate=True), ilr)


def test_tables_keep_labels_and_invert(lake):
    table = lake[SEDIMENT].set_axis(list("ab") * 19 + ["c"])
    shares = jc.closure(table)
    assert_allclose(shares, close(table))
    pd.testing.assert_frame_equal(jc.clr_inv(jc.clr(table)), shares)
    pd.testing.assert_frame_equal(jc.ilr_inv(jc.ilr(table), parts=SEDIMENT), shares)
    pd.testing.assert_frame_equal(jc.alr_inv(jc.alr(table, "silt"), "silt", parts=SEDIMENT), shares)
    assert list(jc.alr_inv(jc.alr(table, "sand"), "sand")) == ["silt", "clay", "sand"]
    assert_allclose(jc.clr(table.iloc[0]), jc.clr(table.to_numpy()[None])[0, 0])


def test_tables_pass_missing_rows_and_refuse_zeros(lake):
    table = lake[SEDIMENT].assign(clay=lake.clay.mask(lake.index == 3))
    assert jc.clr(table).isna().all(axis=1).tolist() == (lake.index == 3).tolist()
    with pytest.raises(jc.DataError, match="'clay' in row 3.*replace_zeros"):
        jc.clr(table.fillna(0))
    with pytest.raises(jc.DataError, match="orthonormal"):
        jc.ilr(table, np.ones((3, 2)))


def test_amalgamate(lake):
    holed = lake.assign(clay=lake.clay.mask(lake.index == 3))
    merged = jc.amalgamate(holed, {"mud": ["silt", "clay"]})
    assert list(merged) == ["sample", "sand", "mud", "depth"] and "silt" in holed
    assert_allclose(merged.mud, holed.silt + holed.clay)
    with pytest.raises(jc.DataError, match="already has a column 'depth'"):
        jc.amalgamate(lake, {"depth": ["silt", "clay"]})


def test_pool_rare():
    reads = pd.DataFrame(
        {"t1": [5, 6, 7, 8, 9], "t2": [1, 0, 0, 0, 4], "x": 0, "t3": [0, 2, 3, 0, np.nan], "t4": [0, 7, 0, 0, 0]}
    )
    pooled = jc.pool_rare(reads, "t*", prevalence=0.5, name="t_rare")
    assert list(pooled) == ["t1", "t_rare", "x", "t3"] and pooled.t_rare.tolist() == [1, 7, 0, 0, 4]
    pd.testing.assert_frame_equal(jc.pool_rare(reads, ["t1", "t2", "t4"], prevalence=0.2), reads)
    for prevalence, message in ((10, "fraction"), (0.9, "Every part is rare")):
        with pytest.raises(jc.DataError, match=message):
            jc.pool_rare(reads, ["t2", "t4"], prevalence)


SIGNS = pd.DataFrame({"coarse": [-1, 1, -1], "fine": [-1, 0, 1]}, index=["clay", "sand", "silt"])


@pytest.mark.parametrize("signs", [SIGNS, SIGNS.T, {"coarse": ("sand", ["silt", "clay"]), "fine": ("silt", "clay")}])
def test_balances_go_by_label(lake, signs):
    coarse = np.sqrt(2 / 3) * np.log(lake.sand / np.sqrt(lake.silt * lake.clay))
    expected = pd.DataFrame({"coarse": coarse, "fine": np.log(lake.silt / lake.clay) / np.sqrt(2)})
    pd.testing.assert_frame_equal(jc.balances(lake, signs), expected)
    pd.testing.assert_series_equal(jc.balances(lake.loc[3], signs), expected.loc[3])


@pytest.mark.parametrize(
    ("signs", "message"),
    [
        (SIGNS.rename(index={"clay": "cley"}), "Did you mean 'clay'"),
        (SIGNS.abs(), "'coarse' needs parts marked"),
        (SIGNS.to_numpy(), "pandas table"),
        ({"b": (["sand", "silt"], ["silt"])}, "'silt' twice"),
        ({"b": SEDIMENT}, "numerator"),
    ],
)
def test_bad_signs_are_named(lake, signs, message):
    with pytest.raises(jc.DataError, match=message):
        jc.balances(lake, signs)


def test_table_functions_match_labels(lake):
    basis = pd.DataFrame(simplex.partition_basis(SIGNS.to_numpy()), SIGNS.index, SIGNS.columns)
    shares, balances = jc.closure(lake[SEDIMENT]), jc.balances(lake, SIGNS)
    pd.testing.assert_frame_equal(jc.ilr(shares, basis), balances)
    pd.testing.assert_frame_equal(jc.ilr_inv(balances[["fine", "coarse"]], basis)[SEDIMENT], shares)
    pd.testing.assert_frame_equal(jc.alr_inv(jc.alr(shares, "sand")[["clay", "silt"]], parts=SEDIMENT), shares)
    with pytest.raises(jc.DataError, match="differ in 'clay', 'mud'"):
        jc.ilr(shares, basis.rename(index={"clay": "mud"}))


def test_array_functions_refuse_labels():
    calls = {
        "signs": lambda: simplex.partition_basis(SIGNS),
        "y": lambda: simplex.perturb(X, pd.Series(Y[0])),
        "basis": lambda: simplex.transition(3, "clr", "ilr", basis=SIGNS),
    }
    for name, call in calls.items():
        with pytest.raises(jc.DataError, match=f"labels of `{name}`.*balances"):
            call()


def test_arrays_broadcast_explicitly_and_multiply_in_full_precision():
    def everything(x, basis):
        paired = (simplex.perturb, simplex.difference, simplex.inner, simplex.distance)
        return (
            [fn(x, x[0]) for fn in paired],
            simplex.path(simplex.power(x, 2.0), x[0], 0.5),
            simplex.ilr_inv(simplex.ilr(x, basis), basis),
            simplex.apply_matrix(simplex.variation(x[None]), x[None, None, 0]),
            simplex.convert_coefficients(x, "clr", "ilr", basis=basis),
            simplex.convert_covariance(simplex.variation(x), "clr", "ilr", basis=basis),
        )

    with jax.numpy_rank_promotion("raise"):
        lines = jax.jit(everything).lower(X, simplex.helmert_basis(4)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_the_distance_has_a_gradient_between_equal_points():
    point = np.array([0.2, 0.3, 0.5])
    assert not np.any(jax.grad(simplex.distance)(point, point)) and not np.any(jax.grad(simplex.norm)(np.ones(3)))
