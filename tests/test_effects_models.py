"""Effects of other models and formulas, against finite differences of `predict`."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import close, simulated

import jaxcoda as jc
from jaxcoda.effects.derivatives import Slopes
from jaxcoda.estimation.uncertainty import Uncertainty
from jaxcoda.inference import delta
from jaxcoda.inference.formed import Formed, Stack
from jaxcoda.models import Linear
from jaxcoda.runtime import host

RNG = np.random.default_rng(1)
ABC, PQR = list("abc"), list("pqr")
PARTS = {"k": PQR}
DATA = simulated(60).assign(
    **dict(zip(PQR, RNG.uniform(1, 5, (3, 60)), strict=True)),
    g=list("uvw") * 20,
    w=RNG.uniform(0.2, 3, 60),
    count=RNG.integers(0, 3, 60),
    flag=RNG.integers(0, 2, 60),
)
DATA["d"] = close(DATA[["a", "c"]] * np.exp(RNG.normal(size=(60, 2))))[:, 0] / 3
OFFERED = pd.DataFrame(True, DATA.index, ABC).assign(a=DATA.index % 4 != 0, c=DATA.index % 4 != 1)


def along(data, h, u=(np.e, 1, 1)):
    """k moved along a simplex line, with its total kept."""
    amounts = close(data[PQR] * np.array(u) ** h) * data[PQR].sum(axis=1).to_numpy()[:, None]
    return data.assign(**dict(zip(PQR, amounts.T, strict=True)))


def rate(fn, h=1e-5):
    return (fn(h) - fn(-h)) / (2 * h)


def mean_error(fit, fn):
    """The delta method by finite differences in the clr coefficients."""
    flat = fit.params.to_numpy().ravel()
    jacobian = np.array([rate(lambda h, e=e: fn((flat + h * e).reshape(-1, 3))) for e in np.eye(len(flat))])
    return np.sqrt(np.diag(jacobian.T @ fit.cov_params().to_numpy() @ jacobian))


@pytest.fixture(scope="module")
def partial():
    return jc.fit(
        "a + b + c ~ k + x", DATA.assign(**(DATA[ABC] * OFFERED)), parts=PARTS, available=OFFERED, weights="w"
    )


@pytest.fixture(scope="module")
def stepped():
    data = DATA.assign(yes=DATA.w > 1)
    return jc.fit("a ~ C(g, contr.treatment('v')) * x + I(z > 0) + C(count) + flag + yes + bs(w, df=3)", data), data


def test_a_part_is_averaged_over_the_rows_that_offer_it(partial):
    x = np.c_[np.ones(60), np.log(DATA[PQR]) @ (np.eye(3) - 1 / 3), DATA.x]
    weights = close((OFFERED.T * DATA.w).to_numpy())

    def effect(b):
        shares = close(np.exp(x @ b) * OFFERED)
        return np.sum(weights * (b[-1] - (shares @ b[-1])[:, None]).T, axis=1)

    table = partial.elasticities("x", "eydx")
    assert_allclose(table["estimate"], effect(partial.params.to_numpy()))
    assert_allclose(table["std_error"], mean_error(partial, effect), rtol=1e-6)
    pd.testing.assert_frame_equal(table, partial.elasticities("x", "eydx", at=DATA, available=OFFERED))
    change = partial.predict(DATA.assign(x=1), OFFERED) - partial.predict(DATA.assign(x=0), OFFERED)
    assert_allclose(partial.contrasts("x", levels=[0, 1])["estimate"], np.sum(weights * change.T, axis=1))
    by_row = partial.elasticities("x", average=False)
    assert len(by_row) == OFFERED.sum(axis=None) and by_row.notna().all(axis=None)
    with pytest.raises(jc.DataError, match="available"):
        partial.elasticities("x", at=DATA)


def test_a_ratio_is_averaged_over_the_rows_that_offer_both_parts(partial):
    b, t = partial.params, partial.share_ratio_elasticities("k", "p")
    sign = np.where(t.x_num == "p", 1, -1)
    assert_allclose(t.estimate, sign * (t.y_num.map(b.loc["k[p]"]) - t.y_den.map(b.loc["k[p]"])))
    assert_allclose(
        partial.elasticity_differences("x", "c", "eydx")["estimate"], b.loc["x", ["a", "b"]] - b.loc["x", "c"]
    )
    first = {"at": DATA.iloc[[0]], "available": OFFERED}
    assert set(partial.share_ratio_elasticities("k", "p", **first).y_num) == {"b", "c"}
    assert list(partial.variation_table("x", **first).index) == ["b", "c"]
    with pytest.raises(jc.DataError, match="'a' is not available"):
        partial.elasticity_differences("x", "a", **first)


def test_nested_logit():
    fit = jc.fit("a + b + c + d ~ k + x", DATA, parts=PARTS, nests={"one": ["a", "b"], "two": ["c", "d"]})
    want = rate(lambda h: np.log(fit.predict(along(DATA, h)))).mean()
    table = fit.elasticities("k", direction="p")
    assert_allclose(table["estimate"], want, atol=1e-8)
    t = fit.share_ratio_elasticities("k", "p").query("x_num == 'p'")
    assert_allclose(t.estimate, t.y_num.map(want) - t.y_den.map(want), atol=1e-8)
    inside = fit.elasticity_differences("x", "b", "eydx").set_index("part").loc["a"]
    coefficient = fit.tidy().query("equation == 'within'").set_index(["term", "part"]).loc["x", "a"]
    assert_allclose(*(row[["estimate", "std_error"]].astype(float) for row in (inside, coefficient)))


def test_a_bootstrapped_fit_takes_its_errors_from_the_draws():
    fit = pickle.loads(pickle.dumps(jc.fit("a + b + c ~ x", DATA).bootstrap(40, progress=False)))
    shares = close(np.exp(np.c_[np.ones(60), DATA.x] @ fit.draws))
    effects = fit.draws[:, None, 1] - np.sum(shares * fit.draws[:, None, 1], axis=2, keepdims=True)
    for table, draws in (
        (fit.elasticities("x", "eydx", level=0.8), effects.mean(axis=1)),
        (fit.elasticities("x", "eydx", average=False, level=0.8), effects.reshape(40, -1)),
        (fit.scenario("x", DATA.iloc[[3]], h=[0], level=0.8), shares[:, 3]),
    ):
        # Reweighting m rows understates their variance by (m - 1) / (m + 1), and m is between 5 and 60 here.
        inflation = table["std_error"] / draws.std(axis=0, ddof=1)
        assert inflation.between(np.sqrt(61 / 59) - 1e-3, np.sqrt(6 / 4)).all()
        low, high = np.quantile(draws, [0.1, 0.9], axis=0)
        assert ((table.conf_high - table.conf_low) / (high - low) / inflation).between(1, 1.2).all()


def test_a_fit_without_errors_still_has_estimates(partial):
    table = jc.Fit(partial.estimate.replace(uncertainty=Uncertainty(vcov="robust", missing="No errors."))).elasticities(
        "k"
    )
    assert_allclose(table["estimate"], partial.elasticities("k")["estimate"])
    assert table[["std_error", "conf_low", "conf_high"]].isna().all(axis=None)


def test_a_column_that_is_also_a_part_and_a_total():
    fit = jc.fit("a ~ k * x + I(p ** 2) + log_total(k)", DATA, parts=PARTS)
    assert fit.variables == {"k": "composition", "x": "continuous", "p": "continuous", "log_total(k)": "continuous"}
    want = [rate(lambda h, u=u: fit.predict(along(DATA, h, np.exp(u)))).mean() for u in np.eye(3)]
    assert_allclose(fit.elasticities("k")["estimate"], want, atol=1e-9)
    t, by_part = fit.share_ratio_elasticities("k"), pd.Series(want, PQR)
    assert_allclose(t.estimate, (t.x_num.map(by_part) - t.x_den.map(by_part)) / 2, atol=1e-9)
    assert_allclose(fit.scenario("k", DATA, [0.5], "p")["estimate"], fit.predict(along(DATA, 0.5)).mean())
    grown = rate(lambda h: fit.predict(DATA.assign(**(DATA[PQR] * np.exp(h))))).mean()
    assert_allclose(fit.elasticities("log_total(k)")["estimate"], grown, atol=1e-9)
    for part in "pq":
        through_total = fit.params.loc["log_total(k)"].item() / DATA[PQR].sum(axis=1)
        whole = rate(lambda h, part=part: fit.predict(DATA.assign(**{part: DATA[part] + h})))
        assert_allclose(fit.elasticities(part, "dydx")["estimate"], (whole - through_total).mean(), atol=1e-9)


def test_replaced_zeros_and_steep_terms():
    data = DATA.assign(p=DATA.p.where(DATA.index % 5 > 0, 0))
    fit = jc.fit("x ~ k + sqrt(count)", data, parts=PARTS, zeros=jc.ZeroReplacement(value=0.2))
    replaced = data.assign(**jc.replace_zeros(data[PQR], value=0.2))
    assert_allclose(fit.scenario("k", data, [1], "p")["estimate"], fit.predict(along(replaced, 1)).mean())
    assert_allclose(fit.elasticities("k")["estimate"], fit.params["x"].iloc[1:4])
    assert_allclose(fit.elasticities("count")["estimate"], fit.params.iloc[4] * np.sqrt(data["count"]).mean() / 2)
    with pytest.raises(jc.DataError, match=f"not finite in rows {data.index[data['count'] == 0][0]}, "):
        fit.elasticities("count", "dydx")
    with pytest.raises(jc.DataError, match="fitted value is not positive"):
        fit.elasticities("k", "eyex")
    with pytest.raises(jc.DataError, match=r"sqrt\(count\) is not a finite number in row 2"):
        fit.elasticities("k", at=data.iloc[[2]].assign(count=-1))


def test_discrete_variables_have_contrasts_and_no_elasticities(stepped):
    fit, data = stepped
    levels = {"g": list("vuw"), "count": [0, 1, 2], "flag": [0, 1], "yes": [False, True]}
    levels["z"] = list(np.sort(data.z)[[0, 15, 30, 44, 59]])
    assert fit.variables == dict.fromkeys(levels, "discrete") | {"x": "continuous", "w": "continuous"}
    for name, (base, *others) in levels.items():
        with pytest.raises(jc.DataError, match=rf"contrasts\('{name}'\).*scenario"):
            fit.elasticities(name)
        table = fit.contrasts(name)
        means = [fit.predict(data.assign(**{name: level})).mean() for level in (base, *others)]
        assert table["level"].tolist() == others
        assert_allclose(table["estimate"], np.array(means[1:]) - means[0], atol=1e-14)
    assert_allclose(fit.contrasts("flag")["std_error"], fit.bse.loc["flag"])


def test_scenarios_cross_steps_and_stay_inside_a_spline(stepped):
    fit, data = stepped
    at = data.iloc[[5]]
    for name, count in (("z", 41), ("count", 3), ("w", 41)):
        table = fit.scenario(name, at)
        assert len(table) == count
        assert_allclose(table["estimate"], fit.predict(at.iloc[[0] * count].assign(**{name: table[name].to_numpy()})))
    with pytest.raises(jc.DataError, match="step of 9 is too far for 'w'"):
        fit.scenario("w", at, h=[9])
    with pytest.raises(jc.DataError, match="Give one row, or common"):
        fit.scenario("w", data)
    with pytest.raises(jc.DataError, match="contrasts"):
        fit.scenario("g", at)


def test_a_step_lands_on_a_level_and_labels_do_not_collide():
    fit = jc.fit("a ~ C(h)", data := DATA.assign(h=[0.1, 0.3, 0.7] * 20))
    table = fit.scenario("h", data.iloc[[0]], h=[0.2, 0.6])
    assert table["h_moved"].tolist() == [0.3, 0.7] and table["h"].tolist() == [0.2, 0.6]
    assert_allclose(table["estimate"], data.groupby("h")["a"].mean().iloc[1:])


def test_another_variable_kind_or_direction_compiles_nothing(partial, monkeypatch):
    partial.elasticities("x")
    monkeypatch.setattr(Slopes, "__call__", lambda *_: pytest.fail("traced again"))
    assert len(partial.elasticities("k", "dyex")) == 9
    assert len(partial.elasticities("k", direction=[1, 2, 3])) == 3
    assert len(partial.elasticity_differences("x", "b", "dydx")) == 2
    assert len(partial.share_ratio_elasticities("k")) == 36


def test_chunks_add_up_and_tiny_errors_survive(monkeypatch):
    for module in (delta, host):
        monkeypatch.setattr(module, "most_rows", lambda width: 16)
    x, root, weights = RNG.normal(size=(50, 2)), 1e-200 * RNG.normal(size=(2, 2)), close(RNG.random(50))
    arguments = (
        jax.tree_util.Partial(lambda model, row: model(row)),
        Linear(np.ones((2, 1))),
        x,
        Formed.of([Stack(root.T, 2)], np.asarray, 9),
    )
    average = delta.evaluate(*arguments, sums=delta.Sums.of(weights))
    for values, rows in ((delta.evaluate(*arguments), x), (average, weights[None] @ x)):
        assert_allclose(values.estimate[..., 0], rows.sum(axis=-1))
        assert_allclose(values.std_error[..., 0], np.hypot(*(rows @ root).T))


def test_jacobian_of_a_positive_function(x64):
    b, x = RNG.normal(size=(3, 4)), RNG.uniform(1, 2, (5, 4))
    got = jax.jit(jax.vmap(lambda row: jc.elasticities.jacobian(lambda v: jax.nn.softmax(b @ jax.numpy.log(v)), row)))(
        x
    )
    assert_allclose(got, b - (close(np.exp(np.log(x) @ b.T)) @ b)[:, None])
