"""The tests use the installed package, and the SYCL runtime of their own Python environment."""

import os
import subprocess
import sys
from pathlib import Path

import anyccl
import pytest

for name in [name for name in os.environ if name.startswith(("ANYCCL_", "NCCL_"))]:
    del os.environ[name]
os.environ.update(
    NCCL_SOCKET_IFNAME="lo",
    OCL_ICD_FILENAMES=f"{sys.prefix}/lib/libintelocl.so",
    ONEAPI_DEVICE_SELECTOR="*:cpu",
)


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[3]


@pytest.fixture(scope="session")
def plugin():
    return anyccl.PREFIX / "lib/anyccl/libanyccl_sycl.so"


@pytest.fixture(scope="session")
def run():
    """Runs a command with more variables, checks its status, and gives its output."""

    def run(*command, status=0, **variables):
        __tracebackhide__ = True
        words = [anyccl.PREFIX / "bin/anyccl", *command[1:]] if command[0] == "anyccl" else command
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        done = subprocess.run(
            words, env=environment, capture_output=True, text=True, timeout=900, check=False
        )
        assert done.returncode == status, done.stdout[-6000:] + done.stderr[-3000:]
        return done.stdout

    return run


@pytest.fixture(scope="session")
def missing():
    """Skips a test for lack of a tool, but fails it in CI, which installs them all."""
    return pytest.fail if os.getenv("CI") else pytest.skip


@pytest.fixture(scope="session", autouse=True)
def device():
    """Without a device, the other ranks of each test would wait until their timeout."""
    anyccl.Communicator(anyccl.unique_id(), 0, 1, device="sycl").close()
