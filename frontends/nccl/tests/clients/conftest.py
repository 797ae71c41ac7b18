"""Tests against other people's programs and packages, without a GPU: `make test-clients`."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def prefix():
    """The tree of `make install-python`."""
    return Path(os.environ["TEST_PREFIX"])
