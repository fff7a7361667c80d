"""Calls leave the process as they found it, and need no terminal."""

import io
import sys
import warnings

import numpy as np
import pytest
from samples import LAKE

import jaxcoda as jc
from jaxcoda.runtime.batches import progress_bar
from jaxcoda.runtime.threads import FILTERS_LOCK


def closed():
    stream = io.StringIO()
    stream.close()
    return stream


@pytest.mark.parametrize("stream", [None, object(), closed()])
def test_a_progress_bar_needs_no_standard_error(stream, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        with progress_bar(2, "fits") as bar:
            bar.update(2)
    assert bar.disable


def test_fits_swap_the_warning_filters_only_under_the_lock(lake, monkeypatch):
    """Two threads that overlap in `catch_warnings` leave a filter behind. Here no race is needed to show it."""
    data, held = lake.assign(bank=np.resize(["east", "west"], 39)), []
    calls = [lambda: jc.fit(f"{LAKE} + bank", data), lambda: jc.fit_groups(LAKE, data, "bank")]
    for call in calls:  # which imports and compiles
        call()
    enter = warnings.catch_warnings.__enter__
    with monkeypatch.context() as patch:
        patch.setattr(
            warnings.catch_warnings, "__enter__", lambda self: held.append(FILTERS_LOCK._is_owned()) or enter(self)
        )
        for call in calls:
            call()
    assert all(held)


def test_a_column_that_is_constant_in_one_group_gives_one_warning(lake):
    data = lake.assign(bank=np.resize(["east", "west"], 39))
    with pytest.warns(UserWarning, match="'west'") as caught:
        fits = jc.fit_groups(LAKE, data.assign(depth=data.depth.where(data.bank == "east", 1)), "bank")
    assert (len(caught), list(fits), list(fits.failed)) == (1, ["east"], ["west"])
