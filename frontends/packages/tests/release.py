"""What `make test-packages` has built, and how to run and check it."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
TOOLS = Path(os.environ["TEST_TOOLS"])
DIST = Path(os.environ["TEST_DIST"])
ARCHES = os.environ["TEST_ARCHES"].split()
SYCL = Path(os.environ["TEST_SYCL"])
PROFILE = os.environ["TEST_PROFILE"]
VERSION = tomllib.loads((REPOSITORY / "Cargo.toml").read_text())["workspace"]["package"]["version"]

PLUGINS = {"cpu", "cuda", "hip", "ib", "nccl-net", "roce", "shm", "tcp"}
BENCH = "anyccl bench all-reduce -n 4 -e 1M -f 32 --iters 2 --json"
TWO_RANKS = """export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=$((20000 + $$ % 10000))
    RANK=1 python examples/numpy_all_reduce.py & RANK=0 python examples/numpy_all_reduce.py; wait $!"""
ENVIRONMENT = {"PATH": "/usr/bin:/usr/sbin:/bin:/sbin", "NCCL_SOCKET_IFNAME": "lo"}


def files(arch: str) -> dict[str, str]:
    debian = {"x86_64": "amd64", "aarch64": "arm64"}[arch]
    return {
        "wheel": f"anyccl-{VERSION}-py3-none-manylinux_2_28_{arch}.whl",
        "tarball": f"anyccl-{VERSION}-linux-{arch}.tar.gz",
        "deb": f"anyccl_{VERSION}_{debian}.deb",
        "rpm": f"anyccl-{VERSION}-1.{arch}.rpm",
    }


def succeed(*command: object, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=cwd, env=env, capture_output=True, text=True, timeout=900, check=False
    )
    assert done.returncode == 0, f"{words}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def check_bench(output: str) -> None:
    results = json.loads(output)["results"]
    assert results and not any(row["wrong"] for row in results), output


def check_program(output: str) -> None:
    """Checks what examples/all_reduce.c prints."""
    assert all(f"rank {rank}: 10\n" in output for rank in range(4)), output


def origins(info: str) -> dict[str, str]:
    return {each["name"]: each["origin"] for each in json.loads(info)["plugins"]}
