"""A machine that has neither Rust nor the checkout: this one, behind an overlay that takes every
write."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from release import ARCHES, DIST, ENVIRONMENT, REPOSITORY, TOOLS, succeed


class Machine:
    """Its commands start in /home/user, which has the release files and the examples."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.home = root / "home/user"

    def __call__(self, script: str) -> str:
        python = Path(sys.base_prefix) / "bin/python3"
        script = f"cd; python3() {{ '{python}' \"$@\"; }}; {script}"
        environment = ENVIRONMENT | {"HOME": "/home/user", "PIP_NO_INDEX": "1"}
        shell = ["bash", "-e", "-o", "pipefail", "-c", script]
        return succeed("chroot", self.root, *shell, env=environment)


@pytest.fixture(scope="session")
def own_mounts() -> None:
    """Keeps what this thread and its children mount from all other processes."""
    clone_newns = 0x20000
    if ctypes.CDLL(None).unshare(clone_newns) != 0:
        pytest.fail("these tests need root, to make a mount namespace")
    succeed("mount", "--make-rprivate", "/")


@pytest.fixture
def machine(own_mounts: None, tmp_path: Path) -> Iterator[Machine]:
    if "x86_64" not in ARCHES:
        pytest.skip("ARCHES leaves out x86_64")
    succeed("mount", "-t", "tmpfs", "none", tmp_path)
    root, upper, work = (tmp_path / name for name in ("root", "upper", "work"))
    for folder in root, upper, work:
        folder.mkdir()
    layers = f"lowerdir=/,upperdir={upper},workdir={work}"
    succeed("mount", "-t", "overlay", "-o", layers, "none", root)
    for name in "dev", "proc", "sys":
        succeed("mount", "--rbind", f"/{name}", root / name)
    machine = Machine(root)
    machine.home.mkdir(parents=True, exist_ok=True)
    rust = [
        os.getenv(f"{name.upper()}_HOME", Path.home() / f".{name}") for name in ("cargo", "rustup")
    ]
    for path in REPOSITORY, DIST.parent, *rust, machine.home.relative_to(root):
        if (hidden := root / str(path).lstrip("/")).exists():
            succeed("mount", "-t", "tmpfs", "none", hidden)
    for path in [*DIST.glob("*86_64*"), *DIST.glob("*amd64*")]:
        shutil.copy(path, machine.home)
    shutil.copytree(TOOLS / "wheels", machine.home / "wheels")
    leftovers = shutil.ignore_patterns("target", "build", "dist", "*.so")
    shutil.copytree(REPOSITORY / "examples", machine.home / "examples", ignore=leftovers)
    assert machine(f"command -v cargo rustc || ls -A '{REPOSITORY}' || true") == ""
    yield machine
    succeed("umount", "--lazy", tmp_path)
