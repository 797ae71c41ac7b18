"""The `anyccl` command. It becomes the program inside the package, without importing the package."""

import importlib.util
import os
import runpy
import sys


def main() -> None:
    spec = importlib.util.find_spec("anyccl")
    if spec is None or spec.origin is None:
        sys.exit("anyccl: the Python package is missing; install it again")
    package = os.path.dirname(spec.origin)
    runpy.run_path(os.path.join(package, "_plugins.py"))["announce"]()
    os.execv(os.path.join(package, "_tree", "bin", "anyccl"), ["anyccl", *sys.argv[1:]])
