import json

import pytest
from numpy.testing import assert_allclose
from reference import golden


@pytest.mark.parametrize("name", golden.CASES)
def test_estimates_and_errors_stay_as_frozen(name):
    got, want = golden.results(name), json.loads(golden.PATH.read_text())[name]
    for key in ("objective", "estimate"):
        assert_allclose(got[key], want[key], rtol=1e-8, atol=1e-8)
    # The nested fits' Hessians have condition numbers near 1e9, so rounding alone moves their errors by 1e-7.
    assert_allclose(got["std_error"], want["std_error"], rtol=1e-6 if "nests" in golden.CASES[name][1] else 1e-8)
