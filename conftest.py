"""A run of the tests and doctests keeps its compiled programs in a temporary folder, which its workers share."""

import gc
import os
import tempfile

import pytest


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory("-jaxcoda")
        config.add_cleanup(folder.cleanup)
        os.environ["JAXCODA_CACHE_DIR"] = folder.name


def pytest_collection_finish() -> None:
    """Tracing makes many objects, and Python's collector spent a minute of each run in looking through the rest."""
    gc.freeze()
    gc.set_threshold(50_000)
