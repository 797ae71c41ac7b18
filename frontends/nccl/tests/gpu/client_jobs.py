"""The suites of other people's frameworks. Each job has two ranks, since then the order of a sum
cannot differ from the real NCCL's."""

import argparse
import importlib.metadata
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import wrappers
from launch import Environment, Job, Outcome, Site, gpu_count, script_job, skipped

RANKS = 2
# The real NCCL takes two ranks on one GPU only if they seem to be on two hosts.
APART = {"NCCL_HOSTID": "host-%r", "NCCL_IB_DISABLE": "1"}
FRAMEWORKS = {
    "trainer": "transformers",
    "accelerate": "accelerate",
    "lightning": "lightning",
    "deepspeed": "deepspeed",
}


def vllm(options: argparse.Namespace) -> Iterator[Job]:
    """Its wrapper needs NCCL 2.29.7, so the checks compare with exact values instead."""
    name, environment = _wrapper("vllm", options)
    if not environment:
        yield skipped(name, "give --wrappers the folder that wrappers.py filled")
        return
    # It measures the memory of the whole GPU, so nothing may run beside it.
    sleep = _carried(f"{name}-sleep", ["vllm_sleep.py"], environment)
    yield replace(sleep, ranks=options.parallel)
    yield _carried(name, ["vllm_checks.py"], environment)
    yield _carried(f"{name}-weights", ["vllm_weights.py"], environment)
    if options.rehearse:
        return
    # It opens the real library by its path, which anyccl's plugin then opens too.
    nccl = importlib.metadata.distribution("torch").locate_file("nvidia/nccl/lib/libnccl.so.2")
    environment |= {"VLLM_NCCL_SO_PATH": str(nccl), **APART}
    environment |= {"ANYCCL_VENDOR": "always", "ANYCCL_HOSTID": "a"}
    yield _carried(f"{name}-by-path-with-vendor", ["vllm_checks.py"], environment)


def sglang(options: argparse.Namespace) -> Iterator[Job]:
    name, environment = _wrapper("sglang", options)
    if not environment:
        yield skipped(name, "give --wrappers the folder that wrappers.py filled")
    elif options.rehearse:
        yield _carried(name, ["sglang_checks.py"], environment)
    else:
        yield _beside_nccl(name, ["sglang_checks.py"], environment)


def jax(options: argparse.Namespace) -> Iterator[Job]:
    environment = {} if options.rehearse else {"CHECK_GPUS": str(gpu_count())}
    yield _of_package("jax", "jax", ["jax_checks.py"], environment)


def frameworks(_: argparse.Namespace) -> Iterator[Job]:
    for name, package in FRAMEWORKS.items():
        yield _of_package(name, package, ["framework_checks.py", name], {})


def _wrapper(package: str, options: argparse.Namespace) -> tuple[str, dict[str, str]]:
    """The job's name, and the variable that finds the wrapper unless that is missing."""
    folder = wrappers.folder_of(package, (options.wrappers or Path()).resolve())
    path = os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))
    return folder.name, {"PYTHONPATH": path} if folder.is_dir() else {}


def _of_package(name: str, package: str, script: list[str], environment: Environment) -> Job:
    try:
        version = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return skipped(name, f"{package} is not installed")
    return _beside_nccl(f"{name}-{version}", script, environment)


def _carried(name: str, script: list[str], environment: Environment) -> Job:
    """A job in which anyccl's log must show the calls of every rank."""
    environment = {"ANYCCL_DEBUG_SUBSYS": "INIT,COLL", **environment}
    job = script_job(name, RANKS, script, environment, counts_traffic=False)

    def run(site: Site) -> list[Outcome]:
        outcomes = job.run(site)
        logs = site.logs("log")
        calls = [
            count for log in logs if (count := len(re.findall(r"anyccl INFO .*: Call \{", log)))
        ]
        # The real NCCL has started if and only if anyccl says that it uses it.
        started = sum("Init COMPLETE" in log for log in site.logs("nccl"))
        used = sum("uses NCCL" in log for log in logs)
        is_right = len(calls) >= RANKS and started == used
        is_right &= (used > 0) == (environment.get("ANYCCL_VENDOR") == "always")
        note = f"anyccl logged {calls} calls, and the real NCCL ran in {started} processes"
        return [*outcomes, Outcome("PASS" if is_right else "FAIL", "(carrier)", 0, note)]

    return Job(name, RANKS, run)


def _beside_nccl(name: str, script: list[str], environment: Environment) -> Job:
    """Runs the checks on anyccl and on the real NCCL. Their notes must be the same."""
    ours = _carried(name, script, environment)
    theirs = script_job(name, RANKS, script, {**environment, **APART}, counts_traffic=False)

    def run(site: Site) -> list[Outcome]:
        if site.options.rehearse:
            return theirs.run(site)
        real = replace(site.within("nccl"), uses_anyccl=False)
        with ThreadPoolExecutor() as pool:
            reference = pool.submit(theirs.run, real)
            outcomes = ours.run(site.within("anyccl"))
        wanted = {outcome.name: outcome for outcome in reference.result()}
        for outcome in outcomes:
            other = wanted.get(outcome.name)
            if outcome.verdict == "PASS" and other and other.verdict == "PASS":
                is_same = outcome.note == other.note
                outcome.verdict = "PASS" if is_same else "FAIL"
                outcome.note += " (as on NCCL)" if is_same else f", but on NCCL {other.note}"
        failed = [each for each in wanted.values() if each.verdict == "FAIL"]
        outcomes += [replace(each, name=f"{each.name} on NCCL") for each in failed]
        logs = [log for log in real.logs("nccl") if "Init COMPLETE" in log]
        verdict = "PASS" if len(logs) >= RANKS and not real.logs("log") else "FAIL"
        versions = {*re.findall(r"NCCL version [\d.]+", "".join(logs))}
        return [*outcomes, Outcome(verdict, "(reference)", 0, ", ".join(versions))]

    return Job(name, 2 * RANKS, run)
