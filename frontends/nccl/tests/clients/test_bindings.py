"""Python's wrappers of NCCL, on CPU ranks under `anyccl run`."""

import json
import sys
from pathlib import Path

from commands import succeed

GPU_SUITE = Path(__file__).parents[1] / "gpu"
NCCL4PY_PACKAGES = ["nccl4py==0.7.0", "cuda-bindings==13.*"]
NCCL4PY = """
import json, nccl.core as nccl
from nccl.core.utils import require_compatible_nccl
version = require_compatible_nccl(nccl.get_version)()
print(json.dumps([str(version.libnccl.version), dict(nccl.params)]))
"""


def test_the_wrappers_of_vllm_and_sglang_get_exact_results(prefix, tmp_path):
    succeed(sys.executable, GPU_SUITE / "wrappers.py", tmp_path)
    options = ["--rehearse", "--wrappers", tmp_path, "--logs", tmp_path]
    output = succeed(sys.executable, GPU_SUITE / "run.py", prefix, "vllm", "sglang", *options)
    assert sum(line.startswith("PASS") and "(carrier)" in line for line in output.split("\n")) == 4


def test_nvidias_bindings_accept_the_version_and_read_the_settings(prefix, tmp_path):
    succeed(sys.executable, "-m", "pip", "install", "--target", tmp_path, *NCCL4PY_PACKAGES)
    command = [prefix / "bin/anyccl", "run", "--", sys.executable, "-c", NCCL4PY]
    version, settings = json.loads(succeed(*command, PYTHONPATH=str(tmp_path), NCCL_IB_TC="0x6a"))
    assert version == "2.32.7"
    assert (settings["NCCL_IB_TC"], settings["ANYCCL_DEVICE"]) == ("106", "cpu")
