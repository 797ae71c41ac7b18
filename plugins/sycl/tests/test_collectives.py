"""The plugin's conformance, and its ranks beside others. `anyccl bench` checks each element."""

import json
import os

import pytest

# What a consumer card on Level Zero declares.
LIMITS = {"f64": "off", "mapping": "off", "waiting_streams": "2"}


@pytest.fixture(scope="module")
def hip(run, repository, missing, tmp_path_factory):
    """The variables with which the hip plugin loads its stand-in."""
    headers = repository / os.getenv("CARGO_TARGET_DIR", "target") / "hip/include-7"
    if not headers.exists():
        missing(f"{headers} is missing: run .ci/install-hip")
    folder = tmp_path_factory.mktemp("rocm")
    run(repository / "conformance/hip/build", "cpu", headers, folder)
    return {"ROCM_PATH": folder, "XDG_CACHE_HOME": folder}


def passed_groups(output):
    return {line.split()[1].split(".")[0] for line in output.splitlines() if line.startswith("ok")}


def test_it_conforms(run, plugin):
    output = run("anyccl", "conform", plugin, "--time-scale", "3", "--huge", "1100M")
    assert passed_groups(output) >= {"memory", "reduce", "streams", "collectives"}


def test_it_conforms_with_the_limits_of_a_gpu(run, plugin):
    options = [f"--option={name}={value}" for name, value in LIMITS.items()]
    rules = "limits,streams,collectives"
    output = run("anyccl", "conform", plugin, "--time-scale", "3", "--rules", rules, *options)
    assert passed_groups(output) >= set(rules.split(","))


@pytest.mark.parametrize("limited", [False, True])
def test_every_type_and_operator_is_exact_beside_hip_and_cpu_ranks(run, hip, limited):
    limits = {f"ANYCCL_SYCL_{name.upper()}": value for name, value in LIMITS.items() if limited}
    arguments = ["-d", "all", "-o", "all", "--sizes", "24,40008", "--offset", "8"]
    report = bench(run, "all-reduce", *arguments, **hip, **limits)
    assert len(report["results"]) == 12 * 6 * 2


@pytest.mark.parametrize(
    ("collective", "transport"),
    [
        ("all-reduce", "tcp"),
        ("reduce-scatter", "shm"),
        ("all-gather", "tcp"),
        ("all-to-all", "shm"),
    ],
)
def test_large_calls_are_exact_beside_hip_and_cpu_ranks(run, hip, collective, transport):
    report = bench(run, collective, "--sizes", "6M", "-d", "bf16", "--transports", transport, **hip)
    assert len(report["results"]) == 1


def bench(run, *arguments, **variables):
    devices = ["sycl", "hip", "cpu", "sycl"]
    ranks = ["-n", "4", "--devices", ",".join(devices), "--iters", "1", "--warmup", "0"]
    command = ["anyccl", "bench", *arguments, *ranks, "--out-of-place", "--json"]
    report = json.loads(run(*command, **variables))
    assert [member["device"]["plugin"] for member in report["members"]] == devices
    assert report["wrong"] == 0
    return report
