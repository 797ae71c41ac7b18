"""torchrun, mpirun and Slurm's variables, on two hosts that are network namespaces."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import anyccl
import pytest
from ranks import REPOSITORY, succeed

HOSTS = Path(__file__).with_name("hosts")
JOB = Path(__file__).with_name("launched.py")


@pytest.fixture
def hosts(missing):
    if problem := subprocess.run([HOSTS, "true"], capture_output=True, check=False).stderr:
        missing(f"cannot make network namespaces: {problem.decode()}")


@pytest.fixture
def across(hosts, tmp_path):
    """Runs a command on the first host, and checks the job that it starts."""

    def run(*command):
        log = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{tmp_path}/%h.log"}
        environment = os.environ | log | {"NCCL_SOCKET_IFNAME": "eth0"}
        output = succeed(HOSTS, *command, env=environment, timeout=400)
        assert "rank 0 on host1 has 3 and 3.0" in output
        assert "rank 1 on host2 has 3 and 3.0" in output
        assert re.search("rank 0 .* via tcp", (tmp_path / "host2.log").read_text())

    return run


def on_both(first, second):
    """A command that runs a line on each host, and fails if either does."""
    return "sh", "-c", f"{HOSTS} on 10.0.0.2 '{second}' & {first} && wait $!"


def test_torchrun(across):
    torchrun = f"{sys.executable} -m torch.distributed.run --nnodes 2 --master-addr 10.0.0.1"
    across(*on_both(*(f"{torchrun} --node-rank {node} {JOB}" for node in (0, 1))))


def test_mpirun(across, missing):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    mpirun = shutil.which("mpirun", path=path) or missing("there is no mpirun")
    across(
        *("env", f"PATH={path}", mpirun, "--allow-run-as-root", "--host", "10.0.0.1,10.0.0.2"),
        *("--bind-to", "none", "--mca", "plm_rsh_agent", f"{HOSTS} on"),
        *("-x", "MASTER_ADDR=10.0.0.1", sys.executable, JOB),
    )


def test_two_mpiruns_on_one_host_keep_apart(hosts, missing, tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    mpirun = shutil.which("mpirun", path=path) or missing("there is no mpirun")
    # The first job's rank 0 and the second's rank 1 are there long before the others.
    (job := tmp_path / "job.py").write_text(
        "import sys, time, anyccl, numpy\n"
        "number, rank = int(sys.argv[1]), anyccl.Launch.detect().rank\n"
        "time.sleep(2 * (rank != number))\n"
        "with anyccl.init(device='cpu', timeout=100) as comm:\n"
        "    comm.all_reduce(data := numpy.array([10**number]))\n"
        "assert data[0] == 2 * 10**number, data\n"
    )
    run = f"{mpirun} --allow-run-as-root --oversubscribe -np 2 {sys.executable} {job}"
    succeed(HOSTS, "sh", "-c", f"{run} 0 & {run} 1 && wait $!", env=os.environ | {"PATH": path})


def test_an_id_from_a_host_that_offers_only_loopback_is_named(hosts, tmp_path):
    (job := tmp_path / "job.py").write_text(
        "import subprocess, sys, anyccl\n"
        "if len(sys.argv) == 1:\n"
        f"    there = ['{HOSTS}', 'on', '10.0.0.2', sys.executable, __file__]\n"
        "    sys.exit(subprocess.call([*there, anyccl.unique_id().hex()]))\n"
        "try:\n"
        "    anyccl.Communicator(bytes.fromhex(sys.argv[1]), 1, 2, device='cpu')\n"
        "except anyccl.Error as error:\n"
        "    print(error)\n"
    )
    output = succeed(HOSTS, "env", "NCCL_SOCKET_IFNAME=lo", sys.executable, job)
    assert "the host that made the unique id offers only loopback" in output


def test_the_variables_of_srun_are_enough(across):
    step = 'SLURM_JOB_ID=77 SLURM_STEP_NODELIST="host[1-2]" SLURM_NTASKS=2 SLURM_LOCALID=0'
    across(*on_both(*(f"{step} SLURM_PROCID={rank} {sys.executable} {JOB}" for rank in (0, 1))))


def detect(monkeypatch, line):
    monkeypatch.setattr(os, "environ", dict(each.split("=") for each in line.split()))
    return anyccl.Launch.detect()


SLURM = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_LOCALID=1 SLURM_JOB_ID=4003"


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("", (0, 1, 0, "127.0.0.1", 29500)),
        (f"{SLURM} SLURM_STEP_NODELIST=r[1-2]g[07,09-12],z", (5, 8, 1, "r1g07", 20006)),
        (f"{SLURM} SLURM_JOB_NODELIST=a,b[1-2] MASTER_PORT=7", (5, 8, 1, "a", 7)),
        (f"{SLURM} RANK=2 WORLD_SIZE=4 LOCAL_RANK=0 MASTER_ADDR=m", (2, 4, 0, "m", 20006)),
        (f"{SLURM} PMI_RANK=5 PMI_SIZE=8", (5, 8, 1, None, 20006)),
    ],
)
def test_the_innermost_launcher_gives_the_place(monkeypatch, line, wanted):
    assert detect(monkeypatch, line) == anyccl.Launch(*wanted)


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("RANK=1", "WORLD_SIZE is not set"),
        ("RANK=x WORLD_SIZE=2", "not a whole number"),
        ("SLURM_PROCID=2 SLURM_NTASKS=2", "not less than"),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=70000", "not a port"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "set MASTER_ADDR"),
    ],
)
def test_a_bad_place_is_refused(monkeypatch, line, text):
    with pytest.raises(anyccl.ArgumentError, match=text):
        detect(monkeypatch, line).export()


def test_the_balanced_example_reports_and_plots(hosts, tmp_path):
    output = succeed(
        *(HOSTS, "env", "NCCL_SOCKET_IFNAME=lo", sys.executable, "-m", "torch.distributed.run"),
        *("--nproc-per-node", 2, REPOSITORY / "examples/balanced_training.py"),
        *("--batch", 12, "--width", 16, "--steps", 4),
        cwd=tmp_path,
    )
    assert re.search(r"even: .*% of the sum, with shares \[6, 6\]\nbalanced: .*% of the", output)
    first, last = re.search(r"loss: (\S+) at first, (\S+)", output).groups()
    assert float(last) < float(first) - 1
    assert (tmp_path / "balanced_training.png").read_bytes().startswith(b"\x89PNG")
