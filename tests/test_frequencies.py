"""Rows that stand for several, and counts of independent cases."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from samples import simulated

import jaxcoda as jc

FORMULA = "a + b + c ~ x + z"
TABLE = simulated(25).assign(n=[0, 1, 2, 3, 4] * 5, fold=np.arange(25) % 2)
REPEATED = TABLE.loc[TABLE.index.repeat(TABLE.n)]


def test_every_result_is_that_of_the_repeated_rows(tmp_path):
    got, want = jc.fit(FORMULA, TABLE, frequencies="n"), jc.fit(FORMULA, REPEATED)
    got.save(tmp_path / "fit")
    for fit in (got, jc.load(tmp_path / "fit")):
        assert fit.nobs == 50 and "counted by n" in str(fit.summary())
        assert_frame_equal(fit.tidy(), want.tidy())
        assert_frame_equal(fit.term_tests(), want.term_tests())
        for average in (True, "aggregate"):
            expected = want.elasticities("x", average=average).estimate
            assert_allclose(fit.elasticities("x", at=TABLE, average=average).estimate, expected)
    assert_frame_equal(jc.fit_groups(FORMULA, TABLE.assign(g=1), "g", frequencies="n")[1].tidy(), want.tidy())


def test_a_row_takes_its_fold_and_its_offer_along():
    options = {"strengths": [0.01], "progress": False}
    got = jc.fit_path(FORMULA, TABLE, frequencies="n", folds=TABLE.fold.tolist(), **options)
    assert_frame_equal(got.cv, jc.fit_path(FORMULA, REPEATED, folds=REPEATED.fold.tolist(), **options).cv)
    table = TABLE.assign(a=TABLE.a * TABLE.fold)
    got = jc.fit(FORMULA, table, frequencies="n", available=table[list("abc")] > 0)
    assert_allclose(got.params, jc.fit(FORMULA, table.loc[REPEATED.index], available="nonzero").params)


@pytest.mark.parametrize(
    ("n", "words"), [(0.5, "not whole"), (-1, "negative"), (10**9, "limited to"), (0, "every freq")]
)
def test_bad_and_huge_frequencies_are_refused(n, words):
    with pytest.raises(jc.DataError, match=words):
        jc.fit(FORMULA, TABLE.assign(n=n), frequencies="n")


def test_the_multinomial_is_the_binomial_likelihood_and_the_summary_names_the_other_reading():
    counts = TABLE.assign(a=np.round(TABLE.a * 10 * (1 + TABLE.n)), b=np.round(TABLE.b * 10 * (1 + TABLE.n)))
    want = sm.GLM(counts[["a", "b"]], sm.add_constant(counts.x), sm.families.Binomial()).fit()
    fit = jc.fit("a + b ~ x", counts, method="multinomial", vcov="classical")
    table = fit.tidy("alr", reference="b")
    assert_allclose([table.estimate, table.std_error], [want.params, want.bse], rtol=1e-5)
    assert_allclose([fit.llf, fit.aic], [want.llf, want.aic])
    assert_allclose(fit.residuals("pearson").a, want.resid_pearson, atol=1e-6)
    assert "whole numbers" not in str(fit.summary())
    assert "multinomial" in jc.fit("a + b ~ x", counts).summary().notes[0]
    assert "frequencies" in jc.fit(FORMULA, REPEATED, weights="n").summary().notes[0]
    with pytest.raises(jc.DataError, match="'multinomial' takes counts"):
        jc.fit(FORMULA, TABLE, method="multinomial")
