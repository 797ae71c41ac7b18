"""Runs programs, and fetches packages."""

import os
import subprocess
import sys
import zipfile

import pytest

LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "ANYCCL_DEVICE": "cpu"}


def succeed(*command, **variables):
    """Returns the standard output of a command that must succeed."""
    environment = {**os.environ, **LOOPBACK, **variables}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=600, check=False
    )
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout


def unpack_wheel(requirement, folder, is_wanted):
    """Returns the wanted files of a wheel for x86-64, and keeps nothing else of it."""
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (17, 27, 28)]
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-cache-dir", "--dest", folder]
    succeed(*pip, "--only-binary=:all:", "--python-version=3.12", *platforms, requirement)
    [path] = folder.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = [name for name in wheel.namelist() if is_wanted(name)]
        wheel.extractall(folder, names)
    path.unlink()
    return [folder / name for name in names]


def skip(reason):
    assert "CI" not in os.environ, f"CI must not skip this test: {reason}"
    pytest.skip(reason)
