"""Paths and their cross-validation, against single fits."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from samples import close
from scipy.special import rel_entr
from test_penalties_oracle import MIXED, PARTS, PLAIN, SCALARS, clr, kkt_residual, table

import jaxcoda as jc

Y, LABELS = PARTS["y"], np.arange(60) % 7 % 4


def path_of(data=None, formula=PLAIN, **options):
    return jc.fit_path(formula, table() if data is None else data, **{"parts": PARTS, "folds": LABELS} | options)


def refitted(data, penalty, labels=LABELS, folds=range(4), formula=PLAIN, **options):
    """The held-out score and its standard error, from a separate fit to each training fold."""
    w, means, sizes = data[options["weights"]] if "weights" in options else pd.Series(1.0, data.index), [], []
    for fold in folds:
        held = data[labels == fold]
        fitted = jc.fit(formula, data[labels != fold], parts=PARTS, penalty=penalty, **options).predict(held)
        score = (held.level - fitted) ** 2 if fitted.ndim == 1 else rel_entr(close(held[Y]), fitted).sum(axis=1)
        means.append(np.average(score, weights=w[held.index]))
        sizes.append(w[held.index].sum())
    mean = np.average(means, weights=sizes)
    return mean, np.sqrt(np.average((np.array(means) - mean) ** 2, weights=sizes) / (len(means) - 1))


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "w"},
        {"method": "logratio", "zeros": jc.ZeroReplacement(value=0.005)},
        {"formula": PLAIN.replace("y", "level")},
    ],
    ids=["weighted", "replaced", "scalar"],
)
def test_cross_validation_equals_separate_fits(options):
    data = table(zeros=True)
    path = path_of(data, l1_ratio=0.6, strengths=[0.003, 0.1, 0.02], **options)
    assert path.strengths.tolist() == [0.1, 0.02, 0.003] and path.failed == 0
    for row in path.cv.itertuples():
        assert_allclose((row.mean, row.std_error), refitted(data, jc.ElasticNet(row.strength, 0.6), **options), 1e-4)
        assert row.nonzero == len(path.fit(row.strength).selected)


def test_a_default_path_is_optimal_throughout_and_applies_the_one_se_rule():
    data = table()
    path = pickle.loads(pickle.dumps(path_of(data)))
    cv = path.cv
    assert list(cv) == ["strength", "mean", "std_error", "nonzero"] and len(cv) == 100
    assert_allclose(path.strengths, path.strengths[0] * np.logspace(0, -4, 100))
    within = cv[cv["mean"] <= cv["mean"].min() + cv.std_error[cv["mean"].idxmin()]]
    assert path.best == cv.strength[cv["mean"].idxmin()] < path.one_se == within.strength.iloc[0]
    assert path.fit().penalty == jc.Lasso(path.one_se) and {"x0", "x1"} <= set(path.fit().selected)
    for strength in path.strengths[::11]:
        fit = path.fit(strength)
        assert kkt_residual(fit, data[SCALARS], data[Y]) < 1e-9
        assert_allclose(path.coefficients.loc[strength], fit.penalized_params, atol=1e-3)
    assert_allclose(
        path.norms.iloc[-1], np.linalg.norm(fit.penalized_params[1:], axis=1) * data[SCALARS].std(ddof=0), 1e-3
    )
    for strength in (10.0, 0.0123, 0.0):
        assert kkt_residual(path.fit(strength), data[SCALARS], data[Y]) < 1e-9


@pytest.mark.parametrize(
    "options",
    [
        {"l1_ratio": 0.4, "reference": "a"},
        {"grouped": True},
        {"method": "tv"},
        {"method": "dirichlet"},
        {"formula": MIXED},
        {"formula": MIXED, "grouped": True},
    ],
    ids=str,
)
def test_the_first_strength_is_the_smallest_that_zeroes_everything(options):
    data = table(59)
    if "formula" in options:
        data["x0"], data["x1"] = data.x3, data.x4  # so that the composition enters first
    path = path_of(data, folds=None, **options)
    assert path.fit(path.strengths[0]).selected == [] and not path.norms.iloc[0].any()
    below = path.fit(path.strengths[0] * 0.999).selected
    assert below and ("formula" not in options or all(term.startswith("mix") for term in below))
    with pytest.raises(jc.DataError, match="not cross-validated"):
        path.fit()


def test_the_log_contrast_lasso_finds_a_ratio_among_more_parts_than_rows():
    rng = np.random.default_rng(0)
    x = np.exp(rng.normal(size=(60, 120)))
    data = pd.DataFrame(x).add_prefix("t").assign(level=np.log(x[:, 3] / x[:, 77]) + 0.1 * rng.normal(size=60))
    path = path_of(data, "level ~ taxa", parts={"taxa": "t*"})
    fit = path.fit()
    assert {"taxa[t3]", "taxa[t77]"} <= set(fit.selected) and len(fit.selected) < 15
    assert kkt_residual(fit, clr(x), data.level, None, sums=[np.arange(120)]) < 1e-8
    assert_allclose(path.coefficients.drop("Intercept", level="term").groupby("strength").sum(), 0, atol=1e-12)
    assert_allclose(path.strengths[-1], path.strengths[0] / 100)


def test_a_fold_that_loses_a_level_fits_without_it():
    data = table().assign(x3=7.0, x4=lambda d: 1.0 * ((LABELS == 2) & (d.x0 > 0.5)))
    path = path_of(data, strengths=[0.01, 1e-4])
    assert path.failed == 0
    assert_allclose(path.cv.iloc[1][["mean", "std_error"]], refitted(data, jc.Lasso(1e-4)), 1e-4)


def test_a_fold_that_loses_a_part_is_left_out_and_counted():
    data = table().assign(d=lambda d: d.d * (LABELS == 1))
    with pytest.warns(UserWarning, match="1 of 4 folds"):
        path = path_of(data, strengths=[0.05, 0.01])
    assert path.failed == 1
    assert_allclose(path.cv.iloc[1][["mean", "std_error"]], refitted(data, jc.Lasso(0.01), folds=[0, 2, 3]), 1e-4)
    with pytest.raises(jc.DataError, match="Only 0 of 4 folds"):
        path_of(data.assign(**{part: data[part] * (f == LABELS) for f, part in enumerate("cdab")}), strengths=[0.1])


def test_clusters_stay_whole_and_the_seed_sets_the_split():
    data = table().assign(group=LABELS)
    assert_allclose(*(path_of(data, strengths=[0.01], **o).cv for o in ({}, {"folds": 4, "cluster": "group"})), 1e-9)
    one, same, other = (path_of(strengths=[0.01], folds=4, seed=seed).cv["mean"].item() for seed in (1, 1, 2))
    assert one == same != other


def test_a_dirichlet_path_ends_where_the_mean_interpolates():
    with pytest.warns(UserWarning, match="path ends after"):
        path = path_of(table(6), method="dirichlet", folds=None)
    assert 1 <= len(path.strengths) < 100 and path.fit(path.strengths[-1]).precision < 1e6


def test_a_list_of_ratios_is_searched_at_each_one_se_strength():
    path = path_of(l1_ratio=[0, 0.5, 1])
    alone = {ratio: path_of(l1_ratio=ratio) for ratio in (0, 0.5, 1)}
    scores = {ratio: own.cv.set_index("strength")["mean"][own.one_se] for ratio, own in alone.items()}
    assert_allclose(path.search["mean"], list(scores.values()), 1e-5)
    assert path.l1_ratio == min(scores, key=scores.get) == path.fit().penalty.l1_ratio
    assert str(path.paths[0].fit().penalty).startswith("Ridge(")
    trace, curve, search = path.plot().axes
    assert [line.get_xdata()[0] for line in curve.lines[-2:]] == [path.best, path.one_se]
    assert_allclose(trace.lines[0].get_ydata(), path.norms["x0"])
    assert_allclose(search.lines[0].get_ydata().astype(float), path.search["mean"])


def test_a_short_path_without_folds_is_drawn(tmp_path):
    figure = path_of(folds=None, strengths=[10, 0.01, 0]).plot()
    figure.savefig(tmp_path / "path.png")
    assert len(figure.axes) == 1


def test_other_strengths_ratios_and_data_compile_nothing(caplog):
    path_of(strengths=[0.05, 0.01]).fit(0.01)
    with jax.log_compiles():
        path_of(table(seed=1), l1_ratio=0.3, reference="c").fit()
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def test_a_path_that_does_not_converge_raises():
    with pytest.raises(jc.ConvergenceError, match="max_steps"):
        path_of(max_steps=2, strengths=[1e-3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1_ratio": 2}, "l1_ratio"),
        ({"l1_ratio": []}, "l1_ratio"),
        ({"l1_ratio": [0, 1], "folds": None}, "`folds` to choose"),
        ({"strengths": []}, "finite numbers"),
        ({"strengths": [1, np.nan]}, "finite numbers"),
        ({"strengths": [1, -1]}, "negative"),
        ({"folds": 1}, "folds"),
        ({"vcov": "HC1"}, "Unknown option"),
        ({"nests": {"one": ["a", "b"], "two": ["c", "d"]}}, "nested fit takes no penalty"),
        ({"data": table().assign(**dict.fromkeys(SCALARS, 1.0))}, "no covariate moves"),
        ({"data": table().assign(a=0.1, b=0.2, c=0.3, d=0.7)}, "no covariate moves"),
        ({"data": table(4000), "folds": 4000}, "would not fit in memory"),
    ],
)
def test_refusals_name_the_cause(options, message):
    with pytest.raises(jc.DataError, match=message):
        path_of(**options)
