import pickle

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from samples import LAKE, SEDIMENT, simulated

import jaxcoda as jc
from jaxcoda.design.problem import prepare


def spoiled(column, value):
    def spoil(data):
        cells = data[column].astype(object if isinstance(value, str) else float)
        return data.assign(**{column: cells.mask(data.index == 17, value)})

    return spoil


def same(data):
    return data


@pytest.mark.parametrize(
    ("spoil", "formula", "options", "named"),
    [
        (spoiled("sand", -1), LAKE, {}, "negative: 'sand' in row 17"),
        (spoiled("sand", np.inf), LAKE, {}, "'sand' is infinite in row 17"),
        (spoiled("silt", "<0.5"), LAKE, {}, "'silt' has text.*row 17: '<0.5'"),
        (spoiled("depth", "n.d."), "sand + silt ~ depth", {}, r"'depth' has text.*row 17.*C\(depth\)"),
        (lambda d: d.assign(depth=d.depth.astype(str).str.replace(".", ",")), "sand + silt ~ depth", {}, "'10,4'"),
        (spoiled("clay", 0), LAKE, {"method": "logratio"}, "'clay' in row 17.*'kl' or 'zadr'.*zeros="),
        (spoiled("clay", 0), "depth ~ soil", {"parts": {"soil": SEDIMENT}}, "'clay' in row 17.*zeros="),
        (spoiled("depth", -3), LAKE, {}, r"log\(depth\) is not a finite number in row 17"),
        (lambda d: d.assign(sand=0.0), "sand + clay ~ depth", {}, "'sand' is 0 in every row"),
        (lambda d: spoiled("sand", 0)(spoiled("clay", 0)(d)), "sand + clay ~ depth", {}, "are 0 in row 17"),
        (lambda d: d[:0], LAKE, {}, "no rows"),
        (lambda d: d.assign(depth=np.nan), LAKE, {}, "no rows.*'depth'"),
        (lambda d: d[:2], LAKE, {}, "only 2 rows"),
        (lambda d: d.assign(depth=0.1), LAKE, {}, r"log\(depth\) is constant"),
        (lambda d: d.assign(feet=d.depth * 3.28), "sand + clay ~ sample + depth + feet", {}, "collinear: depth, feet."),
        (lambda d: d.assign(**jc.closure(d[SEDIMENT]).round(12)), "depth ~ sand + silt + clay", {}, "parts={"),
        (spoiled("sample", -1), LAKE, {"weights": "sample"}, "negative in row 17"),
        (lambda d: d.assign(g="one"), LAKE, {"cluster": "g"}, "single cluster"),
        (lambda d: d.assign(g="one"), f"{LAKE} + g", {}, "one level"),
        (lambda d: d.assign(day=pd.Timestamp("2020")), f"{LAKE} + day", {}, "dates"),
        (lambda d: d.assign(day=pd.period_range("1980", periods=39, freq="Y")), f"{LAKE} + day", {}, "dates"),
        (lambda d: d.assign(day=pd.date_range("2020", periods=39).date), f"{LAKE} + day", {}, "dates"),
        (same, f"{LAKE} + I(depth * (sample != '1'))", {}, "compares 'sample' with text"),
        (same, LAKE, {"method": jc.Dirichlet(precision=None)}, "`precision` is the right side"),
        (same, LAKE, {"nests": jc.Nests({"m": SEDIMENT[1:], "s": "sand"}, between=["depth"])}, "`between` is"),
        (same, LAKE, {"nests": {"m": None, "s": SEDIMENT}}, "Nest 'm' must be"),
        (same, LAKE, {"parts": {1: SEDIMENT}}, "`parts` maps"),
        (lambda d: d.assign(y=d.index % 2), "y + I(1 - y) ~ depth", {"available": "nonzero"}, "single available"),
        (
            lambda d: d.assign(y=d.index % 2),
            "I(y * sand) + I(y * silt) + I(1 - y) ~ depth",
            {"available": "nonzero"},
            r"No row has 'I\(1 - y\)' available beside",
        ),
        (lambda d: pd.concat([d, d.depth], axis=1), LAKE, {}, "more than one column called 'depth'"),
        (
            lambda d: d.loc[d.index.repeat(130)].assign(id=[f"r{i}" for i in range(5070)]),
            f"{LAKE} + id",
            {},
            "limit is 5,000",
        ),
        (same, "sand + clay ~ log(dept)", {}, "Did you mean 'depth'"),
        (same, "sand + clay ~ center", {}, "Unknown column 'center'"),
        (same, "sand + clay ~ lg(depth)", {}, "Did you mean 'log'"),
        (same, LAKE, {"method": "helinger"}, "Did you mean 'hellinger'"),
        (same, "soil ~ depth", {"parts": {"soil": ["sand", "slit"]}}, "Did you mean 'silt'"),
        (same, "soil ~ depth", {"parts": {"soil": "z*"}}, "matches no column"),
        (same, "depth ~ log(soil)", {"parts": {"soil": SEDIMENT}}, "cannot stand inside"),
        (same, "sand + clay", {}, "response ~ covariates"),
        (same, "sand - clay ~ depth", {}, "joined by"),
        (same, "sand + sand ~ depth", {}, "twice"),
        (same, "sand + clay ~ depth +", {}, "Cannot read"),
        (same, "sand + clay ~ 0", {}, "no terms"),
        (same, "sand ~ depth", {"method": "js"}, r"I\(1 - sand\)"),
        (same, LAKE, {"vcov": "classical"}, "no classical errors"),
        (same, LAKE, {"method": "tv", "vcov": "HC1"}, "bootstrap"),
        (same, LAKE, {"max_steps": 0}, "max_steps"),
        (lambda d: d.to_numpy(), LAKE, {}, "fit_batch"),
    ],
)
def test_bad_input_is_named(lake, spoil, formula, options, named):
    with pytest.raises(jc.DataError, match=named):
        jc.fit(formula, spoil(lake), **options)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda d: jc.fit(LAKE, d).tidy("ilr", basis="pivot"), "pivot_basis"),
        (lambda d: jc.fit_groups(LAKE, d, None), "`by`"),
        (lambda d: jc.fit_groups(LAKE, d, []), "`by`"),
        (lambda d: jc.amalgamate(d, SEDIMENT), "`groups`"),
        (lambda d: jc.amalgamate(d, {"mud": None}), "Group 'mud'"),
        (lambda d: jc.alr_inv(d[SEDIMENT], "a", parts=4), "`parts`"),
        (lambda d: jc.compare_methods(LAKE, d, 3), "Unknown method"),
        (lambda d: jc.compare_methods(LAKE, d, "kl", folds=[[0], [1, 2]]), "`folds`"),
        (lambda d: jc.fit_path(LAKE, d, strengths=[[1], [1, 2]]), "`strengths`"),
        (lambda d: jc.clr([[1, 2], [3]]), "one length"),
    ],
)
def test_mistaken_arguments_are_named(lake, call, named):
    with pytest.raises(jc.DataError, match=named):
        call(lake)


@pytest.mark.parametrize("spline", ["cr(x, df=3)", "cc(x, df=3)"])
@pytest.mark.filterwarnings("ignore:These coefficients rest on few")
def test_a_cubic_spline_fits_beside_an_intercept(spline):
    fit, bare = (jc.fit(f"a + b + c ~ {one} + {spline}", simulated()) for one in "10")
    assert_allclose(fit.fittedvalues, bare.fittedvalues)
    assert len(fit.params) == len(bare.params) == 3


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "lag(x)",
        "I(x > x.median())",
        "I(x / x.max())",
        "np.cumsum(x)",
        "C(x > np.mean(x))",
        "x.rank()",
    ],
)
def test_terms_that_read_other_rows_are_refused(term):
    with pytest.raises(jc.DataError, match="reads other rows"):
        jc.fit(f"a + b ~ {term}", simulated())


def test_separation_by_a_threshold_and_an_exact_dirichlet_have_no_optimum():
    data = simulated()
    with pytest.raises(jc.DataError, match="no finite optimum"):
        jc.fit("a + b ~ x", data.assign(a=data.x > 0, b=data.x <= 0))
    with pytest.raises(jc.DataError, match="precision grows without bound"):
        jc.fit("a + b + c ~ x", simulated(noise=0), method="dirichlet")


@pytest.mark.parametrize(
    "right",
    [
        "x * g + np.log1p(z ** 2)",
        "0 + g:h + x:g",
        "C(g, contr.sum) * C(h, Treatment('v')) + I(x > 0)",
        "poly(x, 3):h + bs(z, df=5) + scale(x):center(z)",
        "bs(x, df=4, include_intercept=True) + cr(z, df=3, constraints='center')",
        "(x + z + h) ** 2 - 1",
        "g / x + 2.5:z + C(k, levels=[2, 0, 1])",
        "C(k) + k:x + I(k * z * (g == 'p'))",
    ],
)
def test_design_is_formulaics(right):
    data = simulated().assign(g=list("pqrpq") * 10, h=["u", "v"] * 25, k=np.arange(50) % 3)
    problem, want = prepare(f"a ~ {right}", data), formulaic.model_matrix(right, data)
    assert problem.spec.design.columns == list(want.columns)
    assert_allclose(problem.x[:, :50].T, want, atol=1e-14)
    new = data[data.x.between(-1, 1)][:4]
    assert_allclose(
        problem.spec.design.matrix(problem.spec.design.variables(new), new.index).T, want.loc[new.index], atol=1e-14
    )


@pytest.mark.parametrize(
    "dress",
    [
        lambda d: d.set_axis(["same"] * 39),
        lambda d: d.set_axis(pd.MultiIndex.from_product([range(13), list("abc")])),
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.astype(str),
        lambda d: d.astype(object),
        lambda d: d.assign(**(d[SEDIMENT] * 10).round().astype("int16")),
        lambda d: d.to_dict("list"),
        pl.from_pandas,
        pa.Table.from_pandas,
    ],
)
def test_any_kind_of_table_gives_the_same_fit(lake, dress):
    fit = jc.fit(LAKE, dress(lake))
    assert_allclose(fit.params, jc.fit(LAKE, lake).params, atol=1e-10)
    assert_allclose(fit.predict(dress(lake)), fit.fittedvalues)
    assert len(fit.predict_interval(dress(lake))) == 117


@pytest.mark.parametrize(
    "name", ["C", "yield", "water depth", "depth.m", "profondeur_é", "np", "log", "`1) m^2, 'deep'`"]
)
def test_any_column_name_will_do(lake, name):
    data = lake.rename(columns={"depth": name.strip("`")}).assign(g=[0, 1, 2] * 13)
    fit = jc.fit(f"sand + silt + clay ~ log({name}) + C(g):{name}", data)
    want = jc.fit(f"{LAKE} + C(g):depth", lake.assign(g=data.g))
    assert_allclose(fit.params, want.params)
    assert fit.params.index[-1] == f"C(g)[2]:{name.strip('`')}"


def test_a_dot_stands_for_the_other_columns(lake):
    fit = jc.fit("soil ~ . - sample", lake.assign(w=2.0), parts={"soil": SEDIMENT}, weights="w")
    assert list(fit.params.index) == ["Intercept", "depth"]


def test_missing_values_drop_whole_rows_with_one_warning(lake):
    data = lake.assign(
        w=1.0 + lake.index, g=pd.Categorical(list("pqr") * 13, categories=list("rqpz")), k=lake.index % 10
    )
    holes = data.astype({"k": object})
    holes.loc[2, "sand"], holes.loc[5, "w"], holes.loc[7, "k"], holes.loc[8, "g"], holes.loc[9, "w"] = (
        np.nan,
        np.nan,
        " ",
        np.nan,
        0,
    )
    holes.loc[9, "depth"] = -1
    before = holes.copy()
    with pytest.warns(UserWarning, match="Dropped 4 of 39") as caught:
        fit = jc.fit(f"{LAKE} + g", holes, weights="w", cluster="k")
    assert len(caught) == 1 and caught[0].filename == __file__ and list(fit.dropped) == [2, 5, 7, 8, 9]
    assert list(fit.params.index[2:]) == ["g[T.q]", "g[T.p]"]
    assert_allclose(fit.bse, jc.fit(f"{LAKE} + g", data.drop(fit.dropped), weights="w", cluster="k").bse)
    pd.testing.assert_frame_equal(holes, before)


def test_prediction_keeps_labels_and_names_unseen_levels(lake):
    data = lake.assign(g=list("pqr") * 13)
    fit = pickle.loads(pickle.dumps(jc.fit(f"{LAKE} + g", data)))
    data.loc[3, "depth"] = np.nan
    shares = fit.predict(data.loc[[7, 3], ["depth", "g"]])
    assert_allclose(shares.loc[7], fit.fittedvalues.loc[7])
    assert shares.loc[3].isna().all() and fit.predict(data[:0]).shape == (0, 3) and fit.predict().notna().all(axis=None)
    with pytest.raises(jc.DataError, match="'s' in row 0"):
        fit.predict({"depth": 10, "g": "s"})
    with pytest.raises(AttributeError):
        fit.objective = 0


def test_datasets_carry_their_credit():
    assert [jc.datasets.load(name).shape[0] for name in jc.datasets.names()] == [521, 1519, 39, 840, 550, 160, 1689]
    assert all("Source:" in jc.datasets.describe(name) for name in jc.datasets.names())
    with pytest.raises(jc.DataError, match="arctic_lake"):
        jc.datasets.load("arctic")


@pytest.mark.parametrize(
    ("right", "advice"),
    [
        ("depth + depth^2", r"I\(x\*\*2\)"),
        ("log(depth)**2", r"I\(x\*\*2\)"),
        ("ln(depth)", r"Write log"),
        ("factor(depth)", r"Write C"),
    ],
)
def test_habits_from_other_programs_get_their_translation(lake, right, advice):
    with pytest.raises(jc.DataError, match=advice):
        jc.fit(f"sand + silt + clay ~ {right}", lake)


def test_a_power_that_crosses_terms_is_kept(lake):
    fit = jc.fit("sand ~ (depth + I(silt**2))^2", lake)
    assert fit.params.index.tolist() == ["Intercept", "depth", "I(silt ** 2)", "depth:I(silt ** 2)"]
