"""Puts the tree of `make install` into the wheel, as `anyccl/_tree`, and its source into the sdist.

`WHEEL_CARGO_PROFILE=debug` chooses Cargo's profile, and `CARGO_TARGET_DIR` where it builds.
"""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The folder of an sdist that holds the repository.
SOURCE = "source"


class Tree(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        is_sdist = (root / SOURCE).is_dir()
        source = root / SOURCE if is_sdist else root.parents[1]
        self._folder = tempfile.TemporaryDirectory()
        if self.target_name == "sdist":
            for name in source_files(source, is_sdist):
                build_data["force_include"][str(source / name)] = f"{SOURCE}/{name}"
            return
        tools = ["make"] if os.environ.get("PREBUILT_DIR") else ["make", "cargo"]
        if missing := [tool for tool in tools if not shutil.which(tool)]:
            raise RuntimeError(f"building anyccl needs {' and '.join(missing)} on the PATH")
        # An editable install uses the package where it lies.
        tree = root / "anyccl/_tree" if version == "editable" else Path(self._folder.name)
        profile = os.environ.get("WHEEL_CARGO_PROFILE", "release")
        settings = [f"PREFIX={tree}", "DESTDIR=", f"PROFILE={profile}"]
        subprocess.run(["make", "-C", source, "install-python", *settings], check=True)

        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
        if version == "editable":
            return
        # Links would become copies. `anyccl run` makes these where it needs them.
        for alias in "libanyccl_nccl.so", "libanyccl_rccl.so":
            (tree / "lib" / alias).unlink()
        strip = shutil.which(os.environ.get("STRIP", "strip"))
        for path in list(tree.rglob("*")):
            # A wheel holds no links. For the linker, a script does as well as a copy.
            if path.is_symlink():
                target = path.readlink()
                path.unlink()
                path.write_text(f"INPUT({target})\n")
            elif path.is_file() and os.access(path, os.X_OK) and strip:
                subprocess.run([strip, "--strip-debug", path], check=True)
            if path.is_file():
                build_data["force_include"][str(path)] = f"anyccl/_tree/{path.relative_to(tree)}"
        for licence in source.glob("LICENSE*"):
            build_data["extra_metadata"][str(licence)] = licence.name

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()


def source_files(source: Path, is_sdist: bool) -> list[str]:
    if is_sdist:
        names = [str(path.relative_to(source)) for path in source.rglob("*")]
    else:
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        names = subprocess.check_output(listing, cwd=source, text=True).split("\0")
    # Of this folder it needs only the crate, since the sdist has the Python package at its top.
    unused = re.compile(r"docs/|target/|frontends/python/(?!Cargo.toml|src/)")
    return [name for name in names if (source / name).is_file() and not unused.match(name)]
