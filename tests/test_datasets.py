"""The bundled tables are what their descriptions say."""

from numpy.testing import assert_array_equal
from statsmodels.datasets import modechoice

import jaxcoda as jc


def test_travel_mode_equals_the_copy_in_statsmodels():
    ours, theirs = jc.datasets.load("travel_mode"), modechoice.load_pandas().data
    assert_array_equal(ours.assign(mode=ours["mode"].map({"air": 1, "train": 2, "bus": 3, "car": 4})), theirs)


def test_castle_is_a_balanced_panel_whose_event_time_follows_the_law():
    data = jc.datasets.load("castle")
    assert data.pivot(index="state", columns="year", values="burglary").dropna().shape == (50, 11)
    assert_array_equal(data.post, data.event_time >= 0)
    assert_array_equal(data.ever, data.groupby("state").post.transform("max"))
    assert data.query("ever == 1").state.nunique() == 21 and set(data.query("ever == 0").event_time) == {-1}


def test_rodents_are_sparse_counts_on_sixteen_plots():
    data = jc.datasets.load("rodents")
    counts = data.filter(regex="^n_")
    assert counts.shape == (160, 23) and (counts == 0).mean(axis=None) > 0.5 and counts.any(axis=1).all()
    assert list(data.groupby("exclosure")["plot"].nunique()) == [8, 8]
