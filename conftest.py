"""A run of the tests and doctests keeps its compiled programs in a temporary folder, which its workers share."""

import os
import tempfile

import pytest


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory("-jaxcoda")
        config.add_cleanup(folder.cleanup)
        os.environ["JAXCODA_CACHE_DIR"] = folder.name
