"""vLLM's and SGLang's wrappers of NCCL, taken from their wheels without the rest of the packages.

`python3 wrappers.py FOLDER` fetches them.
"""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

VERSIONS = {"vllm": "0.36.0", "sglang": "1.0.1"}
_SHARED = ["device_communicators/pynccl", "device_communicators/pynccl_wrapper", "utils"]
_MODULES = {
    "vllm": [
        *(f"distributed/{name}" for name in _SHARED),
        "distributed/weight_transfer/packed_tensor",
        "envs",
        "utils/math_utils",
        "utils/nccl",
    ],
    "sglang": [f"srt/distributed/{name}" for name in _SHARED],
}


def folder_of(package: str, within: Path) -> Path:
    return within / f"{package}-{VERSIONS[package]}"


def fetch(package: str, within: Path) -> None:
    # The Python files are the same in the wheels of every platform.
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 34)]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-cache-dir"]
    pip += ["--only-binary=:all:", "--python-version=3.12", *platforms]
    with tempfile.TemporaryDirectory() as draft:
        subprocess.run([*pip, "--dest", draft, f"{package}=={VERSIONS[package]}"], check=True)
        with zipfile.ZipFile(next(Path(draft).glob("*.whl"))) as wheel:
            files = [f"{package}/{module}.py" for module in _MODULES[package]]
            wheel.extractall(f"{draft}/files", files)
        shutil.move(f"{draft}/files", folder_of(package, within))


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(parents=True, exist_ok=True)
    for name in VERSIONS:
        if not folder_of(name, target).exists():
            fetch(name, target)
