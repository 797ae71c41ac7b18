"""The suites, each a list of jobs that can run side by side."""

import argparse
import itertools
import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import client_jobs
from launch import Job, Outcome, Site, gpu_count, script_job, skipped

RANK_COUNTS = 2, 4


def ddp(_: argparse.Namespace) -> Iterator[Job]:
    yield Job("ddp", 3, _compare_training)


def late_peer(_: argparse.Namespace) -> Iterator[Job]:
    paths = {
        "shm": {"ANYCCL_TRANSPORTS": "shm", "ANYCCL_P2P_DISABLE": "1"},
        "tcp": {"ANYCCL_TRANSPORTS": "tcp", "ANYCCL_P2P_DISABLE": "1"},
        "auto": {},
    }
    for path, executor, queues in itertools.product(paths, ["fused", "basic"], "18"):
        settings = {"ANYCCL_EXECUTOR": executor, "CUDA_DEVICE_MAX_CONNECTIONS": queues}
        name = f"late-{path}-{executor}-{queues}"
        yield script_job(name, 2, ["late_peer.py"], {**paths[path], **settings})


def torch(_: argparse.Namespace) -> Iterator[Job]:
    modes = {
        "lazy": {},
        "non-blocking": {
            "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
            "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        },
        "launch-blocking": {"CUDA_LAUNCH_BLOCKING": "1"},
    }
    for mode, ranks in itertools.product(modes, RANK_COUNTS):
        script = ["torch_checks.py", mode]
        yield script_job(f"torch-{mode}-{ranks}", ranks, script, modes[mode])
    yield Job("torch-pool", 2, _run_pool)


def cupy(options: argparse.Namespace) -> Iterator[Job]:
    if options.rehearse:
        yield skipped("cupy", "CuPy cannot be rehearsed")
        return
    for ranks in RANK_COUNTS:
        yield script_job(f"cupy-{ranks}", ranks, ["cupy_checks.py"], {})


def vendor(options: argparse.Namespace) -> Iterator[Job]:
    if options.rehearse:
        yield skipped("vendor", "the real NCCL cannot be rehearsed")
        return
    for name, layout, queues in ("mixed", "a.a.", "1"), ("islands", "abab", "8"):
        settings = {"CUDA_DEVICE_MAX_CONNECTIONS": queues}
        yield script_job(f"vendor-{name}", 4, ["vendor_checks.py", layout], settings)
    spans = {"ANYCCL_VENDOR_ACROSS_HOSTS": "1"}
    yield script_job("vendor-across-hosts", 3, ["vendor_checks.py", "a.a"], spans)
    whole = script_job("vendor-whole", 2, ["vendor_checks.py", "aa"], {})
    # It takes timings, so nothing may run beside it.
    yield Job(whole.name, options.parallel, whole.run)


def first_call(options: argparse.Namespace) -> Iterator[Job]:
    if options.rehearse or not shutil.which("nvcc"):
        yield skipped("first-call", "it needs nvcc and a GPU")
        return
    yield Job("first-call", 2, _run_first_calls)


def replay_failure(options: argparse.Namespace) -> Iterator[Job]:
    if options.rehearse:
        yield skipped("replay-failure", "graphs cannot be rehearsed")
        return
    paths = {
        "auto": {},
        "tcp": {"ANYCCL_TRANSPORTS": "tcp", "ANYCCL_P2P_DISABLE": "1"},
        "vendor": {"ANYCCL_VENDOR": "always", "ANYCCL_HOSTID": "a", "NCCL_IB_DISABLE": "1"},
    }
    for path, settings in paths.items():
        yield Job(f"replay-failure-{path}", 2, partial(_run_replay_failure, settings))


def nccl_tests(options: argparse.Namespace) -> Iterator[Job]:
    programs = sorted(options.nccl_tests.glob("*_perf")) if options.nccl_tests else []
    if not programs:
        yield skipped("nccl-tests", "give --nccl-tests a folder with *_perf programs")
    # Ranks that share a GPU take turns on it, slowest in graphs, so sizes and iterations are few.
    modes = {
        "all": "-b 8 -e 8M -f 100 -d all",
        "graph-unaligned-registered": "-b 1000 -e 4M -f 4000 -d all -G 2 -u 1 -R 1",
        "graph-operators-window": "-b 1000 -e 1M -f 1000 -d half -o all -G 1 -R 2",
        "grouped-large": "-b 1M -e 256M -f 256 -m 3 -y 1",
    }
    for mode, ranks, program in itertools.product(modes, RANK_COUNTS, programs):
        name = program.name.removesuffix("_perf")
        if name == "all_reduce" or mode in ("all", "graph-unaligned-registered"):
            command = [program.resolve(), "-w", "0", "-n", "1", *modes[mode].split()]
            command += ["-o", "all"] if mode == "all" and "reduce" in name else []
            run = partial(_run_nccl_test, ranks, command)
            yield Job(f"{name}-{mode}-{ranks}", ranks, run)


SUITES: dict[str, Callable[[argparse.Namespace], Iterator[Job]]] = {
    "ddp": ddp,
    "torch": torch,
    "cupy": cupy,
    "late-peer": late_peer,
    "first-call": first_call,
    "replay-failure": replay_failure,
    "vendor": vendor,
    "nccl-tests": nccl_tests,
    "frameworks": client_jobs.frameworks,
    "jax": client_jobs.jax,
    "vllm": client_jobs.vllm,
    "sglang": client_jobs.sglang,
}


def _compare_training(site: Site) -> list[Outcome]:
    example = Path(__file__).resolve().parents[4] / "examples/ddp_gpt2.py"
    small = "--backend gloo --layers 2 --heads 2 --width 64 --context 32"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    launchers = {"two": f"{torchrun} --master-port {port}".split(), "one": []}

    def train(name: str) -> str:
        run = site.within(name)
        command = [sys.executable, *launchers[name], example]
        command += ["--losses", run.folder / "losses.json"]
        command += small.split() if site.options.rehearse else []
        return run.run([(command, {})], 3 * site.options.patience)

    start = time.monotonic()
    with ThreadPoolExecutor() as pool:
        problems = dict(zip(launchers, pool.map(train, launchers)))
    seconds = time.monotonic() - start
    for name, problem in problems.items():
        if problem:
            return [Outcome("FAIL", name, seconds, problem, site.within(name).output())]

    two, one = (json.loads((site.folder / name / "losses.json").read_text()) for name in launchers)
    losses = two["losses"]
    # The two runs add up the gradients in different orders, and training amplifies that.
    gaps = [abs(a - b) for a, b in zip(losses, one["losses"], strict=True)]
    agree = all(gap < 0.01 for gap in gaps) and losses[-1] < 0.95 * losses[0]
    note = f"{losses[0]:.4f} to {losses[-1]:.4f}, within {max(gaps):.1e} of one process"
    outcomes = [Outcome("PASS" if agree else "FAIL", "loss", seconds, note, str(gaps))]
    if site.options.rehearse:
        return [*outcomes, Outcome("SKIP", "traffic", 0, "Gloo carried it")]

    # In an all-reduce between two ranks, each must send and receive as much as it holds.
    needed, traffic = len(losses) * two["parameter_bytes"], site.within("two").traffic()
    carried = len(traffic) == 2 and all(min(rank) >= needed for rank in traffic)
    note = f"gradients are {needed} bytes; ranks (sent, received) {traffic}"
    return [*outcomes, Outcome("PASS" if carried else "FAIL", "traffic", 0, note)]


def _run_pool(site: Site) -> list[Outcome]:
    """Processes that share a GPU would choose the basic executor, which copies."""
    job = script_job("pool", 2, ["torch_checks.py", "pool"], {"ANYCCL_EXECUTOR": "fused"})
    outcomes = job.run(site)
    if site.options.rehearse:
        return outcomes
    counts = re.findall(r"zero_copy_bytes=(\d+)", "".join(site.logs("log")))
    verdict = "PASS" if sum(count != "0" for count in counts) == 2 else "FAIL"
    return [*outcomes, Outcome(verdict, "zero copy", 0, f"the ranks' bytes are {counts}")]


def _run_first_calls(site: Site) -> list[Outcome]:
    """Plain nvcc links CUDA's runtime statically."""
    prefix, program = site.options.prefix.resolve(), site.folder / "first_call"
    source = Path(__file__).resolve().parents[1] / "c/first_call.c"
    site.folder.mkdir(parents=True)
    # nvcc hands its arguments to a shell, which would split a path with spaces.
    for name, target in ("prefix", prefix), ("first_call.c", source):
        (site.folder / name).symlink_to(target)
    nvcc = "nvcc -x cu first_call.c -o first_call -Iprefix/include -Lprefix/lib -lnccl"
    subprocess.run(nvcc.split(), cwd=site.folder, check=True)
    outcomes = []
    for scenario in "init-all", "init-rank", "mem-alloc", "ocp", "cpu-rank":
        run, start = site.within(scenario), time.monotonic()
        settings = {"ANYCCL_DEVICE": "cpu"} if scenario == "cpu-rank" else {}
        problem = run.run([([program, scenario], settings)], site.options.patience)
        problem = problem or run.problem_with_carrier(1)
        verdict, seconds = "FAIL" if problem else "PASS", time.monotonic() - start
        outcomes.append(Outcome(verdict, scenario, seconds, problem, run.summary()))
    return outcomes


def _run_replay_failure(settings: dict[str, str], site: Site) -> list[Outcome]:
    script, start = Path(__file__).parent / "replay_failure.py", time.monotonic()
    commands = []
    for rank in range(2):
        environment = {"ANYCCL_EXIT_AFTER_FAILURE": "2", **settings}
        environment["ANYCCL_DEBUG_FILE"] = str(site.folder / f"anyccl-{rank}.log")
        if "ANYCCL_VENDOR" in settings:
            # The real NCCL takes two ranks on one GPU only if they seem to be on two hosts.
            environment["NCCL_HOSTID"] = f"host-{rank}"
        commands.append(([sys.executable, script, rank, site.folder / "id"], environment))
    ending = site.run(commands, site.options.patience)
    output = (site.folder / "0.out").read_text()
    sums = re.findall(r"^sum (.*)", output, re.MULTILINE)
    log = (site.folder / "anyccl-0.log").read_text()
    is_right = (
        ending == "exit statuses [1, 0]"
        and sums == ["2.0"] * 5
        and re.search("ending the process of rank 0.*(rank 1|remote process exited)", output)
        and ("uses NCCL" in log) == ("ANYCCL_VENDOR" in settings)
    )
    note = f"{ending}; {sums.count('2.0')} of {len(sums)} sums are right"
    seconds = time.monotonic() - start
    return [Outcome("PASS" if is_right else "FAIL", "", seconds, note, site.summary())]


def _run_nccl_test(ranks: int, program: list[object], site: Site) -> list[Outcome]:
    choose_gpu = f'NCCL_TESTS_DEVICE=$((OMPI_COMM_WORLD_RANK % {gpu_count()})) exec "$@"'
    mpirun = (
        f"mpirun -np {ranks} --allow-run-as-root --oversubscribe --bind-to none "
        "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo "
        "--mca mpi_yield_when_idle 1"
    )
    command = [*mpirun.split(), "sh", "-c", choose_gpu, "sh", *program]
    start = time.monotonic()
    # Two mpiruns that start together race to make their folder, unless each has its own.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as own:
        problem = site.run([(command, {"TMPDIR": own})], 2 * site.options.patience)
    seconds = time.monotonic() - start
    if not problem and not re.search(r"Out of bounds values *: 0 OK", site.output()):
        problem = "wrong values"
    if problem := problem or site.problem_with_carrier(ranks):
        rows = re.findall(r"^ +\d+ +\d+ +\w+ .*", site.output(), re.MULTILINE)
        rows = [row.split() for row in rows]
        wrong = [" ".join(row) for row in rows if {*row[8::4]} - {"0", "N/A"}]
        detail = "\n".join([site.summary(), *wrong[:6]])
        return [Outcome("FAIL", "", seconds, problem, detail)]
    return [Outcome("PASS", "", seconds)]
