"""Autodiff against the closed forms of Dargel and Thomas-Agnan, whose equation numbers the names carry."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import UK_PARTS, VOTE, close
from scipy import stats

import jaxcoda as jc

UK = jc.datasets.load("uk_1992").iloc[:60].assign(z=np.random.default_rng(0).uniform(1, 3, 60))
X = [f"previous_{part}" for part in VOTE]
AT, U = UK.iloc[[7]], np.array([0.1, 0.6, 0.3])
X0, CENTER = close(AT[X])[0], np.eye(3) - 1 / 3


@pytest.fixture(scope="module")
def fit():
    return jc.fit("vote ~ previous + z", UK, parts=UK_PARTS, method="logratio", vcov="classical")


@pytest.fixture(scope="module")
def scalar():
    return jc.fit("labour ~ previous + z", UK, parts=UK_PARTS)


def slopes(fit):
    """B, with the response's parts on the first axis."""
    return fit.params.loc[[f"previous[{part}]" for part in X]].to_numpy().T


def cube(table, *shape, column="estimate"):
    return table[column].to_numpy().reshape(shape)


def path(fit, h, direction, **options):
    return close(fit.scenario("previous", AT, h=[h], direction=direction, **options)[X].iloc[0])


def test_12_to_14_relative_change_of_shares_along_a_path(fit):
    def rate(direction):
        return (path(fit, 1e-5, direction) - path(fit, -1e-5, direction)) / (2e-5 * X0)

    assert_allclose(rate(U), np.log(U) - X0 @ np.log(U), atol=1e-8)
    assert_allclose(rate(X[1]), [-X0[1], 1 - X0[1], -X0[1]], atol=1e-8)


def test_15_to_19_share_ratios_along_a_path(fit):
    def growth(h, direction):
        moved = path(fit, h, direction) / X0
        return moved[:, None] / moved

    assert_allclose(growth(1.5, U), (U[:, None] / U) ** 1.5)
    assert_allclose((growth(1e-7, U) - 1) / 1e-7, np.log(U[:, None] / U), atol=1e-6)
    assert_allclose(growth(0.7, X[0])[[0, 0, 1], [1, 2, 2]], [np.exp(0.7), np.exp(0.7), 1])


def test_a_normalized_step_is_an_aitchison_distance(fit):
    assert_allclose(np.linalg.norm(CENTER @ np.log(path(fit, -0.8, U, normalize=True) / X0)), 0.8)


def test_20_a_scalar_response_moves_linearly(scalar):
    rate = (slopes(scalar) @ np.log(U)).item()
    row = scalar.variation_table("previous", AT, h=2, direction=U).iloc[0]
    assert_allclose(row["initial"], scalar.predict(AT).item())
    assert_allclose([row["new"], row["new_linear"]], row["initial"] + 2 * rate)
    assert_allclose([row["elasticity"], row["points"], row["units"]], [rate, 200 * rate, 2 * rate])


def test_21_23_24_first_order_values(fit):
    shares, e = fit.predict(AT).iloc[0].to_numpy(), cube(fit.elasticities("previous", at=AT), 3, 3)
    assert_allclose(shares @ e, 0, atol=1e-14)
    assert_allclose(e.sum(axis=1), 0, atol=1e-14)
    for direction in (U, 7 * U, dict(zip(X[::-1], U[::-1], strict=True)), pd.Series(U, X)[::-1]):
        assert_allclose(fit.elasticities("previous", at=AT, direction=direction)["estimate"], e @ np.log(U))
    assert_allclose(fit.elasticities("previous", at=AT, direction=(X[2], X[0]))["estimate"], e[:, 2] - e[:, 0])
    table = fit.variation_table("previous", AT, direction=U, total=1000)
    assert_allclose(table["new_linear"], shares * (1 + 0.1 * e @ np.log(U)))
    assert_allclose(table["new"], close(shares * np.exp(0.1 * slopes(fit) @ np.log(U))))
    assert_allclose(table["units"], 1000 * (table["new"] - shares))
    gamma = fit.params.loc["z"].to_numpy()
    for relative, rate, step in ((False, 1, 0.1), (True, AT.z.item(), AT.z.item() * np.expm1(0.1))):
        table = fit.variation_table("z", AT, relative=relative)
        assert_allclose(table["new_linear"], shares * (1 + 0.1 * rate * (gamma - shares @ gamma)))
        assert_allclose(table["new"], close(shares * np.exp(step * gamma)))


def test_25_26_semi_elasticities_and_the_four_kinds(fit):
    gamma, shares, z = fit.params.loc["z"].to_numpy(), fit.fittedvalues.to_numpy(), UK[["z"]].to_numpy()
    semi = gamma - (shares @ gamma)[:, None]
    for kind, want in {"eydx": semi, "eyex": semi * z, "dydx": semi * shares, "dyex": semi * shares * z}.items():
        table = fit.elasticities("z", kind, average=False)
        assert_allclose(cube(table, 60, 3), want)
        assert_allclose(fit.elasticities("z", kind)["estimate"], want.mean(axis=0))
    assert list(table) == ["row", "part", "term", "estimate", "std_error", "conf_low", "conf_high"]
    assert table["row"].tolist() == list(UK.index.repeat(3))
    shift = -cube(fit.elasticities("z", "eydx", average=False), 60, 3).mean(axis=1)
    assert gamma.min() <= shift.min() and shift.max() <= gamma.max()


def test_27_28_elasticities_are_shifted_coefficients(fit):
    b, e = slopes(fit), cube(fit.elasticities("previous", average=False), 60, 3, 3)
    assert_allclose(e, b - (fit.fittedvalues.to_numpy() @ b)[:, None])
    assert ((b.min(axis=0) <= -e.mean(axis=1)) & (-e.mean(axis=1) <= b.max(axis=0))).all()


def test_30_31_share_ratios_and_differences_of_a_scalar_response(scalar):
    beta, u = pd.Series(slopes(scalar)[0], X), pd.Series(np.log(U), X)
    table = scalar.share_ratio_elasticities("previous", U)
    assert list(table)[:3] == ["x_num", "x_den", "estimate"] and len(table) == 6
    assert_allclose(table["estimate"], beta @ u / (table["x_num"].map(u) - table["x_den"].map(u)))
    table = scalar.share_ratio_elasticities("previous")
    assert_allclose(table["estimate"], (table["x_num"].map(beta) - table["x_den"].map(beta)) / 2)
    table = scalar.elasticity_differences("previous", X[1]).set_index("term")
    assert_allclose(table["estimate"], (beta - beta[X[1]]).drop(X[1]))
    assert_allclose(
        scalar.elasticities("z", "eyex")["estimate"], (UK.z / scalar.fittedvalues).mean() * scalar.params.loc["z"]
    )


def test_33_36_differences_are_the_same_in_every_row(fit):
    gamma, b = fit.params.loc["z"].to_numpy(), slopes(fit)
    table = fit.elasticity_differences("z", "labour", "eydx", average=False)
    assert_allclose(cube(table, 60, 2) - (gamma - gamma[1])[[0, 2]], 0, atol=1e-14)
    table = fit.elasticity_differences("previous", "libdem", average=False)
    assert_allclose(cube(table, 60, 2, 3) - (b - b[2])[:2], 0, atol=1e-14)


def test_35_share_ratios_in_a_direction(fit):
    rates, u = pd.Series(slopes(fit) @ np.log(U), VOTE), pd.Series(np.log(U), X)
    t = fit.share_ratio_elasticities("previous", U)
    assert len(t) == 36
    assert_allclose(t.estimate, (t.y_num.map(rates) - t.y_den.map(rates)) / (t.x_num.map(u) - t.x_den.map(u)))


@pytest.mark.parametrize("direction", [X[0], [0.5, 0.1 + 0.2, 0.3]])
def test_a_ratio_that_does_not_move_is_left_out(fit, direction):
    table = fit.share_ratio_elasticities("previous", direction)
    assert len(table) == 24 and ((table.x_num == X[0]) | (table.x_den == X[0])).all()
    assert np.isfinite(table.iloc[:, 4:]).all(axis=None)


def test_37_38_double_differences_and_their_block_sums(fit):
    b, table = pd.DataFrame(slopes(fit), VOTE, X), fit.share_ratio_elasticities("previous")
    want = [b.loc[j, p] - b.loc[k, p] - b.loc[j, q] + b.loc[k, q] for j, k, p, q in table.iloc[:, :4].to_numpy()]
    assert_allclose(table["estimate"], np.array(want) / 2)
    assert_allclose(table.groupby(["y_den", "x_den"])["estimate"].sum().unstack().loc[VOTE, X], 4.5 * b)
    by_row = fit.share_ratio_elasticities("previous", at=UK.iloc[:2], average=False)
    assert_allclose(by_row.iloc[:, 5:], np.tile(table.iloc[:, 4:], (2, 1)))


def test_41_errors_are_those_of_multivariate_least_squares(fit):
    x = np.c_[np.log(UK[X]) @ CENTER, np.ones(60), UK.z]
    residuals = (np.eye(60) - x @ np.linalg.pinv(x, 1e-10)) @ np.log(UK[VOTE]).to_numpy() @ CENTER
    cov = np.kron(residuals.T @ residuals / 56, np.linalg.pinv(x.T @ x, 1e-12)[:3, :3])
    table = fit.elasticity_differences("previous", None, level=0.9)
    assert_allclose(table["estimate"], slopes(fit).ravel())
    assert_allclose(table["std_error"], np.sqrt(np.diag(cov)))
    assert_allclose(table["conf_high"] - table["estimate"], stats.t.ppf(0.95, 56) * table["std_error"])
    contrast = np.kron([1, -1, 0], [0, 1, -1]) / 2
    ratios = fit.share_ratio_elasticities("previous").set_index(["y_num", "y_den", "x_num", "x_den"])
    assert_allclose(ratios.loc[(*VOTE[:2], *X[1:]), "std_error"], np.sqrt(contrast @ cov @ contrast))


def test_a_scenario_has_the_intervals_of_a_prediction(fit):
    table = fit.scenario("z", AT, h=[-40, 0, 40], level=0.99)
    want = fit.predict_interval(pd.concat([AT.assign(z=AT.z + h) for h in (-40, 0, 40)]), level=0.99)
    assert list(table)[:3] == ["h", "z", "part"]
    assert_allclose(table[["estimate", "conf_low", "conf_high"]], want[["estimate", "conf_low", "conf_high"]])
    assert table.conf_low.min() >= 0 and table.conf_high.max() <= 1


def test_default_steps_span_the_data_and_include_the_start(fit):
    for relative in (False, True):
        table = fit.scenario("z", AT, relative=relative)
        assert_allclose([table.z.min(), table.z.max()], [UK.z.min(), UK.z.max()])
        assert_allclose(table.loc[table.h == 0, "estimate"], fit.predict(AT).iloc[0])
    moved, seen = (np.log(t[X]) @ CENTER[1] for t in (fit.scenario("previous", AT, direction=X[1]), UK))
    assert_allclose([moved.min(), moved.max()], [seen.min(), seen.max()])


def test_reallocation(fit):
    after = UK.assign(**{X[0]: UK[X[0]] - 0.02, X[2]: UK[X[2]] + 0.02})
    want = fit.predict(after) - fit.fittedvalues
    assert_allclose(fit.reallocate("previous", 0.02, X[0], X[2])["estimate"], want.mean())
    assert_allclose(cube(fit.reallocate("previous", -0.02, X[2], X[0], average=False), 60, 3), want)
    short = UK.index[UK[X[2]] <= 0.13]
    with pytest.raises(jc.DataError, match=rf"'{X[2]}' in rows? {short[0]}.*below {UK[X[2]].min()}"):
        fit.reallocate("previous", 0.13, X[2], X[0])


def test_missing_values_in_at(fit):
    at = UK.iloc[:4].assign(z=[np.nan, 1, np.nan, 2])
    with pytest.warns(UserWarning, match="leaves out 2 of 4 rows.*'z' in rows 0, 2"):
        table = fit.elasticities("z", at=at)
    pd.testing.assert_frame_equal(table, fit.elasticities("z", at=at.iloc[[1, 3]]))
    table = fit.scenario("z", at, h=[1], average=False)
    assert table["part"].tolist() == VOTE * 4
    assert_allclose(cube(table, 4, 3), fit.predict(at.assign(z=at.z + 1)))
    assert_allclose(table["z"], at.z.repeat(3) + 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.elasticities("previos"), "Did you mean 'previous'"),
        (lambda f: f.elasticities("z", "ey/ex"), "Unknown kind"),
        (lambda f: f.elasticities("previous", "dydx"), "kind='dyex'"),
        (lambda f: f.elasticities("z", level=95), "fraction"),
        (lambda f: f.elasticities("z", direction="z"), "apply to a composition"),
        (lambda f: f.elasticities("previous", direction="labour"), "Did you mean 'previous_labour'"),
        (lambda f: f.elasticities("previous", direction=[1, 0, 1]), "positive number for each of the 3"),
        (lambda f: f.elasticities("previous", direction=[1, 2]), "positive number for each of the 3"),
        (lambda f: f.elasticities("previous", direction=(X[0], X[0])), "unchanged"),
        (lambda f: f.elasticities("z", at=UK.iloc[:0]), "no rows"),
        (lambda f: f.elasticities("z", at=AT.assign(z=np.nan)), "'z' in row 7, and no complete row"),
        (lambda f: f.elasticities("z", at=AT.drop(columns="z")), "Unknown column 'z'"),
        (lambda f: f.elasticities("z", at=AT.assign(previous_labour=0)), "'previous_labour' in row 7"),
        (lambda f: f.elasticity_differences("z", X[0]), "a part of the response"),
        (lambda f: f.share_ratio_elasticities("z"), "elasticity_differences"),
        (lambda f: f.scenario("previous", AT), "which way"),
        (lambda f: f.scenario("previous", AT, [1e4], X[0]), "too far"),
        (lambda f: f.scenario("z", AT, h=[0, np.nan]), "finite"),
        (lambda f: f.variation_table("z", AT, total=-1), "positive"),
        (lambda f: f.reallocate("z", 1, "a", "b"), "not a composition"),
        (lambda f: f.reallocate("previous", 0.01, X[0], X[0]), "two different"),
        (lambda f: f.contrasts("previous"), "no levels"),
        (lambda f: f.contrasts("z", levels=[1]), "at least one other"),
    ],
)
def test_bad_arguments(fit, call, message):
    with pytest.raises(jc.DataError, match=message):
        call(fit)
