"""Jobs under a real Slurm, on one host, with no setting for the ranks' meeting."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from commands import skip, succeed

HERE = Path(__file__).resolve().parent
BENCH = "anyccl bench all-reduce -b 4K -e 4K --iters 1 --json"
TRAINING = """
import anyccl, torch, torch.distributed as dist
launch = anyccl.Launch.detect().export()
dist.init_process_group("anyccl")
x = torch.tensor([launch.rank + 1])
dist.all_reduce(x)
print(f"{launch.rank} {launch.local_rank} {launch.size} {x.item()}\\n", end="")
dist.destroy_process_group()
"""


@pytest.fixture
def cluster(prefix, tmp_path):
    """Runs a shell script on a new cluster, in `tmp_path`."""
    if os.geteuid() != 0 or not shutil.which("slurmd", path="/usr/sbin:/usr/local/sbin"):
        skip("this needs root, and the Slurm that `make test-clients` installs")
    package = tmp_path / "site/anyccl"
    ignored = shutil.ignore_patterns("_tree")
    shutil.copytree(HERE.parents[2] / "python/anyccl", package, ignore=ignored)
    (package / "_tree").symlink_to(prefix)
    variables = {
        "PATH": f"{prefix}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(package.parent),
        "HOME": str(tmp_path),
        "NCCL_SOCKET_IFNAME": "",
        "ANYCCL_TIMEOUT": "120",
    }
    command = [HERE / "with-slurm", tmp_path, "bash", "-euc"]
    return lambda script: succeed(*command, script, **variables)


def ranks_in(report):
    report = json.loads(report)
    assert report["wrong"] == 0 and report["results"]
    return len(report["members"])


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_the_ranks_of_srun_meet(cluster, mpi):
    assert ranks_in(cluster(f"srun --mpi {mpi} -n 3 {BENCH}")) == 3


def test_steps_of_one_batch_job_keep_apart_and_its_shell_is_no_rank(cluster, tmp_path):
    # The first step's rank 1 waits until the second step has ended.
    late = "[ $SLURM_PROCID = 0 ] || until [ -e ended ]; do sleep 0.1; done"
    (tmp_path / "job").write_text(f"""#!/bin/bash -eu
        srun --overlap -n 2 sh -c 'touch begun; {late}; {BENCH}' >first &
        until [ -e begun ]; do sleep 0.1; done
        srun --overlap -n 2 {BENCH.replace("4K", "8K")} >second
        touch ended
        wait $!
        {BENCH} -n 3 >shell
    """)
    cluster("sbatch --wait -n 4 -o job.log job")
    reports = [(tmp_path / name).read_text() for name in ("first", "second", "shell")]
    assert [ranks_in(report) for report in reports] == [2, 2, 3]


def test_pytorch_starts_from_the_variables_of_srun(cluster, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    assert sorted(cluster("srun -n 2 python train.py").splitlines()) == ["0 0 2 3", "1 1 2 3"]


def test_run_under_srun_gives_every_task_anyccl(cluster, tmp_path):
    (tmp_path / "version.py").write_text(
        "import ctypes\n"
        "version = ctypes.c_int()\n"
        "ctypes.CDLL('/opt/nccl/lib/libnccl.so.2').ncclGetVersion(ctypes.byref(version))\n"
        "print(version.value)\n"
    )
    assert cluster("srun -n 2 anyccl run -- python version.py").split() == ["23207"] * 2
