"""A GPU rank whose peer dies inside a step never takes that step's output for a result."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import anyccl
import pytest
import ranks

PROGRAM = Path(__file__).with_name("survivor.py")


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["save", "destroy", "exit", "abort"])
@pytest.mark.parametrize("backend", ["anyccl", "nccl"])
def test_the_survivor(tmp_path, backend, ending):
    log, command = tmp_path / "log", [sys.executable, PROGRAM, tmp_path, backend, ending]
    if backend == "nccl":
        command[:0] = anyccl.PREFIX / "bin/anyccl", "run", "--"
    environment = os.environ | {"ANYCCL_EXIT_AFTER_FAILURE": "8"}
    if ending in ("exit", "abort"):
        # Or PyTorch's watchdog would end the process before the program does.
        environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    with log.open("a") as output:
        options = {"env": environment, "stdout": output, "stderr": output}
        survivor, victim = (subprocess.Popen([*command, rank], **options) for rank in "01")
    try:
        assert victim.wait(2 * ranks.PATIENCE) == -signal.SIGKILL, log.read_text()
        death = time.monotonic()
        while "died" not in log.read_text() and survivor.poll() is None:
            assert time.monotonic() < death + ranks.PATIENCE, log.read_text()
            time.sleep(0.01)
        told = time.monotonic() - death
        status = survivor.wait(ranks.PATIENCE)
    finally:
        survivor.kill()
        victim.kill()
    ended, text = time.monotonic() - death, log.read_text()
    ranks.record_note(f"the cause after {told:.1f} s, status {status} after {ended:.1f} s")
    assert not (tmp_path / "saved").exists(), text
    assert "rank 1 on host" in text and "died" in text, text
    assert status not in (-signal.SIGSEGV, -signal.SIGBUS), text
    if ending == "abort":
        assert (tmp_path / "released").exists() and status == 0, text
    elif ending != "exit" or backend == "anyccl":
        assert status != 0, text
