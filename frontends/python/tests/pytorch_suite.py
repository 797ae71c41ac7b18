"""PyTorch's own tests of a backend, with Gloo's skip conditions. Name this file to run them.

`BACKEND=gloo` runs them on Gloo, for comparison. With `--gpu`, those that need a GPU for each rank
run with NCCL's conditions, and with all ranks on the first GPU.
"""

import importlib.util
import multiprocessing
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import anyccl.backend.patches  # noqa: F401 (or each rank would import it)
import pytest
from ranks import ON_GPU, PATIENCE
from torch.testing._internal import common_distributed, common_utils

BACKEND = os.getenv("BACKEND", "anyccl")
# Whose skip conditions apply.
MODEL, RANKS = ("nccl", 2) if ON_GPU else ("gloo", 3)

EXPECTED_FAILURES = {
    # `test_pytorch.py` has the same cases with anyccl's sentences.
    "it tests Gloo's wording": [
        f"test_monitored_barrier_{case}"
        for case in ("gloo", "gloo_rank_0_timeout", "failure_order")
    ],
    "it tests NCCL's name": ["test_ddp_profiling_execution_trace"],
    "it leaves a broadcast unreceived, which destroying the group reports": [
        "test_ddp_model_diff_shape_across_ranks"
    ],
}
ON_NCCL_ITSELF = [
    "test_nccl_high_priority_stream",
    "test_monitored_barrier_allreduce_hang",
    "test_monitored_barrier_allreduce_hang_wait_all_ranks",
]


def needs_gpus(count, allow_cpu=False):
    if allow_cpu and not ON_GPU:
        return lambda test: test
    return pytest.mark.gpu if count <= 2 else pytest.mark.skip(reason=f"it needs {count} GPUs")


def load():
    name = "torch.testing._internal.distributed.distributed_test"
    path = importlib.util.find_spec(name).origin
    # Skip conditions are read on import, and an `if` only while its test runs.
    source = Path(path).read_text().replace(f'BACKEND == "{MODEL}":', f'BACKEND == "{BACKEND}":')
    if ON_GPU:
        uses = r"index, |\.cuda\(|\.to\(|set_device\(|device\(|device(?:_id)? ?= ?|device_ids=\["
        uses += r'|gpus = \[|Stream\(|MyModel\(|"device_ids"\), str\(|"output_device"\), '
        source = re.sub(rf"({uses})(self\.|my_|next_)?rank\b", r"\g<1>0", source)
        source = re.sub(r"cuda:{(self\.)?rank}", "cuda:0", source)
        source = source.replace("torch.cuda.device_count()", str(RANKS))
        source = source.replace("new_group(gpus)", "new_group()")
        source = source.replace('ranks=[0, 1], backend="nccl"', "ranks=[0, 1]")
        # The name of a profiler's event on other backends than NCCL.
        source = source.replace('"_all_gather_base"', '"all_gather"')
    # It serves PyTorch's own CI, and starts CUDA in the process that must fork.
    common_utils.check_if_enable = lambda _: None
    common_distributed.init_multigpu_helper = lambda *_: {rank: [0] for rank in range(RANKS)}
    common_distributed.skip_if_no_gpu = pytest.mark.gpu
    common_distributed.skip_if_lt_x_gpu = needs_gpus
    # It asks for 8 ranks, for tests of a group of 2 among 3.
    if not ON_GPU:
        common_distributed.skip_if_small_worldsize = lambda test: test
    common_distributed.TIMEOUT_DEFAULT = PATIENCE
    module = sys.modules[name] = types.ModuleType(name)
    with mock.patch.dict(os.environ, BACKEND=MODEL):
        exec(compile(source, path, "exec"), vars(module))  # noqa: S102
    module.BACKEND = os.environ["BACKEND"] = BACKEND
    # Or the tests would not look for its calls in a profile.
    for backends in "PROFILING_SUPPORTED_BACKENDS", "SEND_RECV_PROFILING_SUPPORTED_BACKENDS":
        getattr(module, backends).append(BACKEND)
    return module


os.environ["WORLD_SIZE"] = str(RANKS)
suite = load()


class TestBackend(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        # A fresh interpreter for each rank would spend seconds on imports.
        self._start_processes(multiprocessing.get_context("fork").Process)


def mark(names, how):
    for name in names:
        setattr(TestBackend, name, how(getattr(TestBackend, name)))


for reason, names in EXPECTED_FAILURES.items() if BACKEND != "gloo" else ():
    mark(names, pytest.mark.xfail(reason=reason, strict=True))
mark(ON_NCCL_ITSELF, pytest.mark.skip(reason="it makes a group of NCCL's own"))
