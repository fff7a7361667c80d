import json

import pytest
from numpy.testing import assert_allclose
from reference import golden


@pytest.mark.parametrize("name", golden.CASES)
def test_estimates_and_textbook_errors_stay_as_frozen(name):
    got, want = golden.results(name), json.loads(golden.PATH.read_text())[name]
    for key in want:
        assert_allclose(got[key], want[key], rtol=1e-8, atol=1e-8)
