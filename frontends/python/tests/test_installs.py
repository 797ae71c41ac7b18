"""Each way to install runs an all-reduce, outside the checkout.

They build the debug profile in `CARGO_TARGET_DIR`. Under `make test` only `cargo install` compiles,
and the others take the files in `PREBUILT_DIR`.
"""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from ranks import REPOSITORY, succeed

BUILD = Path(os.getenv("CARGO_TARGET_DIR", REPOSITORY / "target/tmp/build")).resolve()
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
BUILDING = CLEAN | {"WHEEL_CARGO_PROFILE": "debug", "CARGO_TARGET_DIR": str(BUILD)}


@pytest.fixture(scope="module")
def url():
    """A repository of the files as they are now. If they are the same, so is its commit."""
    folder = BUILD / "snapshot.git"
    shutil.rmtree(folder, ignore_errors=True)
    succeed("git", "init", "--bare", folder)
    git = ["git", "--git-dir", folder, "--work-tree", REPOSITORY]
    identity = {"NAME": "test", "EMAIL": "test@localhost", "DATE": "2020-01-01T00:00:00Z"}
    roles = {f"GIT_{r}_{k}": v for r in ("AUTHOR", "COMMITTER") for k, v in identity.items()}
    succeed(*git, "add", "--all", cwd=REPOSITORY)
    succeed(*git, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot", env=CLEAN | roles)
    return folder.as_uri()


def check_command(anyccl, folder):
    bench = [anyccl, "bench", "all-reduce", "-n", 2, "-e", "64K", "--iters", 2, "--json"]
    results = json.loads(succeed(*bench, cwd=folder, env=CLEAN))["results"]
    assert results and not any(row["wrong"] for row in results)


def check_drop_in(anyccl, prefix, folder):
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", "-lnccl", "-pthread"]
    succeed("cc", REPOSITORY / "examples/all_reduce.c", *flags, cwd=folder)
    succeed(anyccl, "run", "--", "./a.out", cwd=folder, env=CLEAN | {"ANYCCL_DEVICE": "cpu"})
    plugins = json.loads(succeed(anyccl, "info", "--json", env=CLEAN))["plugins"]
    files = {each["name"] for each in plugins if each["origin"].startswith(str(prefix))}
    assert files >= {"cpu", "cuda", "hip", "shm", "tcp"}


def check_package(requirement, folder, environment):
    venv = folder / "venv"
    # For pip and NumPy.
    succeed(sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", venv)
    python = venv / "bin/python"
    succeed(
        sys.executable, "-m", "pip", "--python", python, "install", requirement, env=environment
    )
    (package,) = venv.glob("lib/python*/site-packages/anyccl")
    assert (package / "py.typed").exists()
    check_command(venv / "bin/anyccl", folder)
    check_drop_in(venv / "bin/anyccl", package / "_tree", folder)

    example = shutil.copy(REPOSITORY / "examples/numpy_all_reduce.py", folder)
    place = f"WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={20000 + os.getpid() % 10000}"
    rank = f"{place} {python} {example}"
    output = succeed("sh", "-c", f"RANK=1 {rank} & RANK=0 {rank} && wait $!", env=CLEAN)
    assert output.count("of 2 on cpu has the mean 0.5") == 2


def test_a_built_wheel(tmp_path):
    source = REPOSITORY / "frontends/python"
    succeed(sys.executable, "-m", "pip", "wheel", source, cwd=tmp_path, env=BUILDING)
    (wheel,) = tmp_path.glob("anyccl-*-py3-none-linux_*.whl")
    assert "anyccl/_tree/lib/librccl.so.1" in zipfile.ZipFile(wheel).namelist()
    check_package(wheel, tmp_path, CLEAN)


def test_pip_from_a_git_url(url, tmp_path):
    # Cargo would build the same files again if they were newer than what it has made of them.
    succeed("make", "-C", REPOSITORY, "PROFILE=debug", env=BUILDING)
    hook = tmp_path / "post-checkout"
    hook.write_text("#!/bin/sh\nfind . -exec touch -h -d 2020-01-01 {} +\n")
    hook.chmod(0o755)
    config = {"COUNT": "1", "KEY_0": "core.hooksPath", "VALUE_0": str(tmp_path)}
    environment = BUILDING | {f"GIT_CONFIG_{key}": value for key, value in config.items()}
    check_package(f"git+{url}#subdirectory=frontends/python", tmp_path, environment)


def test_a_tarball_of_make_install(tmp_path):
    settings = ["PROFILE=debug", "PREFIX=/anyccl", f"DESTDIR={tmp_path}/staged"]
    succeed("make", "-C", REPOSITORY, "install", *settings, env=BUILDING)
    succeed("tar", "-C", "staged", "--remove-files", "-cf", "tree.tar", "anyccl", cwd=tmp_path)
    succeed("tar", "-xf", "tree.tar", cwd=tmp_path)
    check_command(tmp_path / "anyccl/bin/anyccl", tmp_path)
    check_drop_in(tmp_path / "anyccl/bin/anyccl", tmp_path / "anyccl", tmp_path)


def test_cargo_install_from_a_git_url(url, tmp_path):
    # Cargo takes the sources in its own home for unchanged, and would reuse an earlier commit's crates.
    for stale in BUILD.glob("debug/.fingerprint/anyccl*"):
        shutil.rmtree(stale)
    # Only to compile sooner.
    plain = [f"--config=profile.dev.package.anyccl-{p}.opt-level=0" for p in ("cpu", "conformance")]
    install = ["install", "--git", url, "anyccl-cli", "--locked", "--debug", "--root", tmp_path]
    succeed("cargo", *install, *plain, cwd=tmp_path, env=BUILDING)
    check_command(tmp_path / "bin/anyccl", tmp_path)
