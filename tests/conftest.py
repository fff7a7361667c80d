import jax
import pytest
from hypothesis import settings
from shown import dummies, event_study, market, rodents  # noqa: F401

import jaxcoda as jc

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=10)
settings.load_profile("seeded")


@pytest.fixture
def monkeypatch(monkeypatch):
    """Patched code must neither load the programs of the real code, nor store its own for other tests."""
    monkeypatch.setenv("JAXCODA_NO_CACHE", "1")
    return monkeypatch


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def lake():
    return jc.datasets.load("arctic_lake")


@pytest.fixture
def uk():
    return jc.datasets.load("uk_1992")


@pytest.fixture
def budget():
    return jc.datasets.load("uk_budget")
