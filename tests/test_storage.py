"""A fit that was saved and opened is the same fit; without its rows it holds none; and a bad file is named."""

import io
import json
import os
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from test_cli import run

import jaxcoda as jc
from jaxcoda.errors import collect_notices
from jaxcoda.losses import KL
from jaxcoda.report import render

N, RNG = 60, np.random.default_rng(0)
K = np.arange(N)
DATA = pd.DataFrame(RNG.uniform(1, 3, (N, 10)), [f"row {i}" for i in K], [*"abcxzw", "pa", "pb", "pc", "d"]).assign(
    g=np.array(["n", "s", "w"])[K % 3],
    unit=K // 5,
    year=K % 5,
    gap=lambda table: table.c.mask(table.g == "s", 0).mask(table.unit == 2, 0),
    holed=lambda table: table.c.mask(K % 7 == 0, 0),
    z=lambda table: table.z.mask(K == 4),
    **dict(zip(["na", "nb", "nc"], [20 + K % 2, 30 + K % 3, 50 - K % 2], strict=True)),
)
DATA["a"] *= DATA.x**3
DATA["c"] *= DATA.x**2 / DATA.pc
LINES = pd.concat(
    DATA[["unit", "year", "x"]].assign(brand=part, sold=DATA[part] / 200, price=DATA[f"p{part}"]) for part in "abc"
)[1:]
ABC, NESTS = "a + b + c ~ x", {"first": ["a", "c"], "second": ["b"]}
PRICES = {"by_part": {"price": "p*", "own": {"a": "w", "c": "d"}}}
LONG = {"long": jc.Long(["unit", "year"], "brand", "unavailable", outside=True), "by_part": ["price"]}
FITS = {
    "spline": lambda: jc.fit("a + b + c ~ bs(x, df=4) + scale(z) + g", DATA, weights="w"),
    "zeros": lambda: jc.fit(
        "a + b + holed ~ x", DATA, method=jc.LogRatio(total=True), zeros=jc.ZeroReplacement(value=0.1), vcov="classical"
    ),
    "scalar": lambda: jc.fit("a ~ x + mix", DATA, parts={"mix": ["b", "c"]}, vcov=jc.NeweyWest(2)),
    "precision": lambda: jc.fit(ABC, DATA, method=jc.Dirichlet("w"), cluster=["unit", "year"]),
    "multinomial": lambda: jc.fit("na + nb + nc ~ x", DATA, method="dirichlet_multinomial"),
    "available": lambda: jc.fit("a + b + holed ~ x", DATA, available="nonzero", vcov="HC1"),
    "nested": lambda: jc.fit(ABC, DATA, nests=jc.Nests(NESTS, between="w")),
    "joint": lambda: jc.fit(ABC, DATA, nests=jc.Nests(NESTS, between="w"), method="logratio"),
    "sequential": lambda: jc.fit(ABC, DATA, nests=jc.Nests(NESTS, "w", sequential=True), method="logratio"),
    "by_part": lambda: jc.fit("a + b + c ~ own:part + log(price) + x", DATA, **PRICES),
    "long": lambda: jc.fit("sold ~ log(price) + x", LINES, **LONG),
    "panel": lambda: jc.fit("a + b + gap ~ x + g | unit + year", DATA, cluster="unit"),
    "penalty": lambda: jc.fit(f"{ABC} + w", DATA, penalty=jc.ElasticNet(0.01, 0.5, reference="b")),
    "bootstrap": lambda: jc.fit(ABC, DATA).bootstrap(20, seed=3),
    "tv": lambda: jc.fit(ABC, DATA, method="tv").bootstrap(8),
}
SAVED = Path(__file__).parent / "reference" / "saved"


def new_rows(name):
    """Some rows, and the arguments that go with them."""
    rows = LINES[LINES.unit == 1] if name == "long" else DATA[5:10]
    return rows, {"available": True} if name == "available" else {}


def reopened(fit, folder, data=True):
    fit.save(folder / "fit.jaxcoda", data=data)
    return jc.load(folder / "fit.jaxcoda")


def same(found, expected, rtol=1e-9):
    assert_frame_equal(pd.DataFrame(found), pd.DataFrame(expected), check_exact=False, rtol=rtol, atol=1e-12)


@pytest.fixture(scope="module", params=FITS)
def case(request):
    with collect_notices():
        return request.param, FITS[request.param]()


@pytest.fixture(scope="module")
def plain():
    return jc.fit(ABC, DATA)


@pytest.mark.parametrize("data", [True, False])
def test_every_kind_of_fit_comes_back(case, data, tmp_path):
    fit, (new, options) = case[1], new_rows(case[0])
    again = pickle.loads(pickle.dumps(reopened(reopened(fit, tmp_path, data), tmp_path)))
    same(again.tidy(), fit.tidy())
    same(again.predict(new, **options), fit.predict(new, **options))
    assert str(again.summary()) == str(fit.summary()) and repr(again) == repr(fit)
    for member in ("nobs", "llf", "aic", "rsquared", "vcov", "method"):
        assert getattr(again, member) == getattr(fit, member)
    found, expected = (own.elasticities("x", at=new, **options) for own in (again, fit))
    # Without rows the degrees of freedom are interpolated. So are a bootstrap's errors, and two-way ones.
    interpolated = fit.vcov == "bootstrap" or case[0] == "precision"
    exact = found.columns if data else ["estimate"] if interpolated else ["estimate", "std_error"]
    same(found[exact], expected[exact])


def test_without_its_rows_a_rare_level_keeps_its_wide_intervals(tmp_path):
    with pytest.warns(UserWarning, match="few rows"):
        fit = jc.fit(f"{ABC} + rare", DATA.assign(rare=np.where(K < 3, "yes", "no")))
    new = pd.DataFrame({"x": 2, "rare": ["no", "yes"]})
    found, exact = (own.elasticities("x", "dydx", new, False) for own in (reopened(fit, tmp_path, False), fit))
    reach = [((table.conf_high - table.estimate) / table.std_error).to_numpy() for table in (found, exact)]
    assert reach[1].max() > 1.5 * reach[1].min()
    assert_allclose(*reach, rtol=0.25)


def test_with_its_rows_a_fit_does_everything(case, tmp_path):
    name, fit = case
    again = reopened(fit, tmp_path)
    same(again.residuals(), fit.residuals())
    assert again.dropped.equals(fit.dropped)
    if name not in ("penalty", "tv"):
        with collect_notices():
            same(again.term_tests(), fit.term_tests(), 1e-6)
    if name in ("bootstrap", "panel"):
        same(again.bootstrap(20, seed=1).tidy(), fit.bootstrap(20, seed=1).tidy(), 1e-6)
    if name == "bootstrap":
        assert_allclose(again.draws, fit.draws, atol=1e-14)
        assert len({re.sub("<img[^>]*>", "", render(own)) for own in (again, fit)}) == 1


def test_without_its_rows_a_file_holds_none(plain, tmp_path):
    """Were any row's values or influence in the file, then the order of the rows would show."""
    files = []
    for fit in (plain, jc.fit(ABC, DATA[::-1])):
        fit.save(path := tmp_path / "fit.jaxcoda", data=False)
        with np.load(path) as archive:
            assert b"row 1" not in archive["fit.json"]
            files.append({name: archive[name] for name in archive if name != "fit.json"})
    for name, array in files[0].items():
        assert max(array.shape) < 10
        assert_allclose(np.abs(array), np.abs(files[1][name]), rtol=1e-6, atol=1e-9)


def test_without_its_rows_a_fit_says_what_it_cannot_do(plain, tmp_path):
    fit = reopened(plain, tmp_path, data=False)
    assert_allclose(fit.wald_test("x[a] = 0").p_value, plain.wald_test("x[a] = 0").p_value, rtol=1e-8)
    calls = [fit.predict, fit.residuals, fit.term_tests, fit.anova, fit.bootstrap, fit.plot.diagnostics]
    calls += [lambda: fit.elasticities("x"), lambda: fit.predict_interval(DATA, "prediction"), lambda: render(fit)]
    for call in (*calls, lambda: fit.fittedvalues, lambda: fit.dropped):
        with pytest.raises(jc.DataError, match="saved without"):
            call()


@pytest.mark.parametrize(
    "labels",
    [
        pd.date_range("2020-03-01", periods=N, tz="Europe/Paris"),
        pd.period_range("2020Q1", periods=N, freq="Q"),
        pd.Index([(i, "a") if i % 2 else i for i in range(N)], tupleize_cols=False),
        pd.CategoricalIndex(DATA.g, ["w", "s", "n"], ordered=True),
        pd.Index(K, dtype="Int64"),
        pd.Index(DATA.g, dtype="string[pyarrow]"),
    ],
)
def test_labels_and_columns_keep_their_types(labels, tmp_path):
    fit = jc.fit(ABC, DATA.set_axis(labels).assign(site=labels), cluster="site")
    assert_frame_equal(reopened(fit, tmp_path).estimate.sample.frame, fit.estimate.sample.frame, check_freq=False)


def test_the_users_own_code_is_refused_by_name(plain, tmp_path):
    class Mine(KL):
        pass

    with pytest.raises(jc.DataError, match="the method Mine"):
        jc.fit(ABC, DATA, method=Mine()).save(tmp_path / "fit.jaxcoda")
    assert not os.listdir(tmp_path)


def test_a_file_is_replaced_whole_and_keeps_its_permissions(plain, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "fit.jaxcoda").write_text("old")
    usual = path.stat().st_mode
    plain.save(other := tmp_path / "other.jaxcoda")
    path.chmod(0o600)
    with monkeypatch.context() as patch, pytest.raises(jc.DataError, match="No space"):
        patch.setattr(os, "fsync", full)
        plain.save(path)
    assert path.read_text() == "old" and len(os.listdir(tmp_path)) == 2
    plain.save(path)
    assert (path.stat().st_mode & 0o777, other.stat().st_mode) == (0o600, usual)
    assert path.read_bytes() == other.read_bytes()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("fit.json", lambda old: old.replace(b'"format": 2', b'"format": 3'), "format 3.*Upgrade"),
        ("fit.json", lambda old: old.replace(b"c ~ x", b"c ~ open(x)"), "cannot hold"),
        ("fit.json", lambda old: old.replace(b'"blocks"', b'"bricks"'), "damaged"),
        ("fit.json", lambda old: b"[]", "damaged"),
        ("coefficients/row_level.npy", lambda old: npy(np.zeros((3, 3))), "damaged.*shape"),
        ("coefficients/row_level.npy", lambda old: npy(np.array([{}])), "damaged"),
        ("covariance/freedom_0/known.npy", lambda old: npy(np.zeros((3, 3))), "damaged"),
        ("rows/weights.npy", lambda old: old[:-8], "damaged"),
        ("rows/weights.npy", lambda old: bytes(1 << 21), "unpacks to"),
    ],
)
def test_a_changed_file_is_named(plain, member, change, message, tmp_path):
    plain.save(tmp_path / "good")
    with (
        zipfile.ZipFile(tmp_path / "good") as good,
        zipfile.ZipFile(tmp_path / "bad", "w") as bad,
    ):
        for name in good.namelist():
            bad.writestr(name, change(good.read(name)) if name == member else good.read(name))
    with pytest.raises(jc.DataError, match=f"bad: .*{message}"):
        jc.load(tmp_path / "bad", max_bytes=1 << 20)


def test_a_flipped_byte_is_noticed_or_harmless(plain, tmp_path):
    plain.save(path := tmp_path / "fit.jaxcoda")
    good, expected = path.read_bytes(), jc.load(path).tidy()
    for at in range(0, len(good), 53):
        path.write_bytes(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :])
        try:
            same(jc.load(path).tidy(), expected)
        except jc.DataError as error:
            assert re.match("Cannot open .*fit.jaxcoda", str(error))
    with pytest.raises(jc.DataError, match="nowhere: No such file"):
        jc.load(tmp_path / "nowhere")


@pytest.mark.parametrize("name", ["spline", "long", "panel", "nested", "bootstrap", "precision"])
def test_format_1_still_opens(name):
    """These files were written by the first release that could. They are never written again."""
    fit, expected = jc.load(SAVED / f"{name}.jaxcoda"), json.loads((SAVED / "expected.json").read_text())[name]
    assert_allclose(
        fit.tidy().drop(columns="df").select_dtypes(float), np.array(expected["tidy"], float), rtol=1e-8, atol=1e-12
    )
    found = fit.predict_interval(pd.DataFrame(expected["rows"]))[["estimate", "conf_low", "conf_high"]]
    assert_allclose(found, expected["predictions"], rtol=1e-8, atol=1e-12)


DAYS = pd.date_range("2020-01-01", periods=3, freq="MS")


@pytest.mark.parametrize(
    "days", [DAYS, DAYS.date, DAYS.tz_localize("Asia/Tokyo"), DAYS.to_period("M"), DAYS.astype("category")]
)
@pytest.mark.parametrize("right", ["x + C(day)", "x | day", "x | day:flag"])
def test_a_date_factor_is_predicted_from_a_file(days, right, tmp_path):
    data = DATA.assign(day=days[K % 3], flag=np.where(K % 2, "odd", "even"))
    fit, new = jc.fit(f"a + b ~ {right}", data), data[["x", "flag"]][:3].assign(day=DAYS)
    fit.save(saved := tmp_path / "fit.jaxcoda")
    new.to_csv(tmp_path / "new.csv", index=False)
    new.to_excel(tmp_path / "new.xlsx", index=False)
    for name in ("new.csv", "new.xlsx"):
        done = run("predict", saved, tmp_path / name, "--out", out := tmp_path / f"from {name}.csv")
        assert done.exit_code == 0, done.output
        assert_allclose(pd.read_csv(out).predicted_a, fit.predict(data[:3]).a)
    with pytest.raises(jc.DataError, match="01/02/2020.*does not know"):
        fit.predict(new.assign(day="01/02/2020"))
