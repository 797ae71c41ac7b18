"""The files for aarch64, under QEMU. It keeps this processor's order of loads and stores, so the
models in core/loom test the weaker order instead."""

import json
import shutil
import zipfile

import pytest
from release import (
    ARCHES,
    DIST,
    ENVIRONMENT,
    PLUGINS,
    REPOSITORY,
    TOOLS,
    TWO_RANKS,
    check_bench,
    check_program,
    files,
    origins,
    succeed,
)

SIZES = "--sizes 48,300000 --iters 1 -w 0 --json"

pytestmark = pytest.mark.skipif("aarch64" not in ARCHES, reason="ARCHES leaves out aarch64")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("aarch64")
    succeed("tar", "-xf", DIST / files("aarch64")["tarball"], cwd=folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def emulate(folder):
    def run(script):
        script = f"PATH=$PWD/anyccl/bin:$PATH; {script}"
        emulator = [REPOSITORY / "frontends/packages/emulate", TOOLS / "aarch64-root"]
        return succeed(*emulator, "bash", "-ec", script, cwd=folder, env=ENVIRONMENT)

    return run


def test_every_plugin_loads(emulate):
    found = origins(emulate("anyccl info --json"))
    assert {name for name, origin in found.items() if "lib/anyccl" in origin} >= PLUGINS


@pytest.mark.parametrize("plugin", ["cpu", "shm", "tcp"])
def test_a_plugin_conforms(emulate, plugin):
    library = f"anyccl/lib/anyccl/libanyccl_{plugin}.so"
    emulate(f"anyccl conform --huge 4M --time-scale 10 {library}")


def test_every_type_and_operator_is_reduced_with_neon(emulate):
    # Ranks that are threads share QEMU's translations.
    options = "-n 3 --threads -d all -o all --sizes 10008 --iters 1 -w 0 --json"
    check_bench(emulate(f"ANYCCL_CPU_INSTRUCTIONS=neon anyccl bench all-reduce {options}"))


@pytest.mark.parametrize("collective", ["all-gather", "all-to-all", "broadcast", "reduce-scatter"])
def test_a_collective(emulate, collective):
    check_bench(emulate(f"anyccl bench {collective} -n 3 --threads {SIZES}"))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_ranks_that_are_processes(emulate, transport):
    check_bench(emulate(f"anyccl bench all-reduce -n 2 --transports {transport} {SIZES}"))


def test_compression(emulate):
    options = f"-n 2 --threads --transports tcp -d bf16,f32 --data weights {SIZES}"
    output = emulate(f"ANYCCL_COMPRESS=1 anyccl bench all-reduce {options}")
    check_bench(output)
    assert sum(row["bytes_saved"] > 0 for row in json.loads(output)["results"]) >= 2, output


def test_a_program_for_nccl(emulate):
    compiler = TOOLS / "bin/aarch64-conda-linux-gnu-gcc"
    source = REPOSITORY / "examples/all_reduce.c"
    emulate(f"'{compiler}' '{source}' -Ianyccl/include -Lanyccl/lib -lnccl")
    check_program(emulate("anyccl run -- ./a.out"))


def test_the_wheel(emulate, folder):
    zipfile.ZipFile(DIST / files("aarch64")["wheel"]).extractall(folder / "site")
    (folder / "examples").symlink_to(REPOSITORY / "examples")
    python = f"export PATH='{TOOLS}/aarch64-python/bin' PYTHONPATH=site;"
    assert emulate(python + TWO_RANKS).count("of 2 on cpu has the mean 0.5") == 2
