"""Runs a function on several ranks, each a process."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import anyccl
import pytest

ON_GPU = bool(os.getenv("CHECK_ON_GPU"))
PATIENCE = int(os.getenv("TEST_PATIENCE", "50" if ON_GPU else "300"))
REPOSITORY = Path(__file__).parents[3]

# Ranks are forked from a process that has done the slow imports. Only `torch` itself is known to
# leave CUDA alone, as a process that forks must.
PROCESSES = multiprocessing.get_context("forkserver")
SLOW = [] if ON_GPU else ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
PROCESSES.set_forkserver_preload(["pytest", "numpy", "torch", *SLOW])

record_note = print


@dataclass
class Rank:
    number: int
    size: int
    device: str
    folder: Path

    def join(self, backend="anyccl", timeout=PATIENCE, **options):
        import torch.distributed as dist

        store = dist.FileStore(str(self.folder / "store"), -1)
        place = {"rank": self.number, "world_size": self.size}
        dist.init_process_group(
            backend, store=store, timeout=timedelta(seconds=timeout), **place, **options
        )

    def note(self, text):
        """A figure, for the table of results."""
        if self.number == 0:
            (self.folder / "note").write_text(text)

    def signal(self, name):
        """With `expect`, orders ranks without the library under test."""
        (self.folder / name).touch()

    def expect(self, name):
        while not (self.folder / name).exists():
            time.sleep(0.005)


def run(function, devices, *arguments, backend="anyccl"):
    """Calls `function(rank, *arguments)` on a rank for each device, in a group unless it is None."""
    __tracebackhide__ = True
    devices = devices.split(",")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [Rank(i, len(devices), device, folder) for i, device in enumerate(devices)]
        processes = [
            PROCESSES.Process(target=_main, args=(rank, backend, function, arguments))
            for rank in ranks
        ]
        for process in processes:
            process.start()
        end = time.monotonic() + PATIENCE + 5
        while (alive := [p.sentinel for p in processes if p.is_alive()]) and time.monotonic() < end:
            multiprocessing.connection.wait(alive, 0.2)
            if any(process.exitcode for process in processes):
                end = min(end, time.monotonic() + 2)
        statuses = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        if (folder / "note").exists():
            record_note((folder / "note").read_text())
        if statuses != [0] * len(ranks):
            logs = sorted(folder.glob("*.log"), key=lambda log: log.stat().st_mtime)
            texts = [f"{log.stem}: {text}" for log in logs if (text := log.read_text()[-1300:])]
            shown = "\n".join(texts[: 2 if ON_GPU else None])
            pytest.fail(f"exit statuses {statuses}\n{shown}", pytrace=False)


def succeed(*command, timeout=1200, **options):
    """Runs a command, and gives its standard output."""
    __tracebackhide__ = True
    with subprocess.Popen(
        [str(part) for part in command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, 9)
            output, errors = process.communicate()
    if process.returncode:
        pytest.fail(f"{command}: {process.returncode}\n{output[-1000:]}{errors[-2500:]}", False)
    return output


def run_preloaded(function, devices, *arguments):
    """Like `run`, over PyTorch's "nccl" under `anyccl run`."""
    __tracebackhide__ = True
    module, name = function.__module__, function.__name__
    code = (
        f"import ranks, {module}; "
        f"ranks.run({module}.{name}, {devices!r}, *{arguments!r}, backend='nccl')"
    )
    with tempfile.TemporaryDirectory() as logs:
        log = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{logs}/%p"}
        command = [anyccl.PREFIX / "bin/anyccl", "run", "--", sys.executable, "-c", code]
        here = Path(__file__).parent
        output = succeed(*command, timeout=PATIENCE + 20, cwd=here, env=os.environ | log)
        record_note(output.strip()[-100:])
        carried = [each for each in Path(logs).iterdir() if "bytes_sent=" in each.read_text()]
        assert len(carried) == len(devices.split(",")), "anyccl did not carry every rank"


def _main(rank, backend, function, arguments):
    log = (rank.folder / f"rank {rank.number}.log").open("w")
    os.dup2(log.fileno(), 2)
    faulthandler.enable(log)
    faulthandler.dump_traceback_later(PATIENCE, exit=True, file=log)
    # Or each worker of a loader would import PyTorch again.
    multiprocessing.set_start_method("fork", force=True)
    # Of two CPU ranks beside a GPU, one can see it.
    if rank.device == "cpu" and rank.number != 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        import torch
        import torch.distributed as dist

        if rank.device == "cuda":
            torch.cuda.set_device(0)
        if backend:
            rank.join(backend)
        function(rank, *arguments)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:  # noqa: BLE001
        traceback.print_exc(file=log)
        log.flush()
        os._exit(1)
