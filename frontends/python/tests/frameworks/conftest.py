"""Tests against other projects' packages, which `make test-frameworks` installs."""

import importlib.util
import os

import pytest
import ranks

os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")

# Or each rank of each test would import them again. One that is missing is passed over.
_SLOW = ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "lightning"]
ranks.PROCESSES.set_forkserver_preload(["pytest", "numpy", "torch", *ranks.SLOW, *_SLOW])


@pytest.fixture
def needs(missing):
    def check(*packages):
        for package in packages:
            if importlib.util.find_spec(package) is None:
                missing(f"{package} is not installed; `make test-frameworks` installs it")

    return check
