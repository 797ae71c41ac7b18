"""The tests use the installed package. With `--gpu`, they put ranks on the first GPU."""

import os

import pytest

for name in [name for name in os.environ if name.startswith(("ANYCCL_", "NCCL_"))]:
    del os.environ[name]
os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

CPUS = ["cpu,cpu,cpu"]
GPUS = ["cuda,cuda", "cuda,cpu,cpu"]


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run only the tests that use a GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs only with --gpu")
    if config.getoption("gpu"):
        # With the second, asking for a GPU leaves a process able to fork ranks.
        os.environ.update(CHECK_ON_GPU="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")


def pytest_generate_tests(metafunc):
    if "devices" in metafunc.fixturenames:
        on_gpus = [pytest.param(each, marks=pytest.mark.gpu) for each in GPUS]
        metafunc.parametrize("devices", [*CPUS, *on_gpus])


def pytest_collection_modifyitems(config, items):
    items[:] = [i for i in items if bool(i.get_closest_marker("gpu")) == config.getoption("gpu")]


@pytest.fixture
def missing():
    """Skips a test for lack of a tool, but fails it in CI, which installs them all."""
    return pytest.fail if os.getenv("CI") else pytest.skip


def pytest_report_teststatus(report, config):
    """A GPU's results are a table, before any tracebacks."""
    if config.getoption("gpu") and report.when == "call":
        name = report.nodeid.partition("::")[2].removeprefix("test_")
        notes = " ".join(text for key, text in report.user_properties if key == "note")
        line = f"\n{report.outcome:7}{report.duration:3.0f}s {name} {notes}".rstrip()
        return report.outcome, line, report.outcome
    return None


@pytest.fixture(autouse=True)
def notes(record_property):
    """Takes what the ranks note."""
    import ranks

    ranks.record_note = lambda text: record_property("note", text)
