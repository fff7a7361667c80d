"""Fits of the bundled tables that the tests of summaries, tables, plots and reports share."""

import functools
import warnings

import pytest

import jaxcoda as jc

CRIMES = {"crime": ["homicide", "robbery", "assault", "burglary", "larceny", "motor"]}
TRAVEL = {"long": jc.Long("individual", "mode"), "by_part": ["gcost", "wait"]}


def _fixture(formula, table, **options):
    @functools.cache
    def fit():
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return jc.fit(formula, jc.datasets.load(table), **options)

    return pytest.fixture(lambda: fit())


market = _fixture("choice ~ log(gcost) + wait + income", "travel_mode", **TRAVEL)
event_study = _fixture(
    "crime ~ C(event_time, Treatment(-1)) + unemployment | state + year", "castle", parts=CRIMES, cluster="state"
)
dummies = _fixture("crime ~ post + C(state)", "castle", parts=CRIMES)
rodents = _fixture("n ~ exclosure + year", "rodents", parts={"n": "n_*"}, cluster="plot")
