"""Puts the tree of `make install` into the wheel, as `anyccl/_tree`.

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


class Tree(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name != "wheel":
            raise RuntimeError("anyccl builds from its whole repository; ask for a wheel (--wheel)")
        if missing := [tool for tool in ("make", "cargo") if not shutil.which(tool)]:
            raise RuntimeError(f"building anyccl needs {' and '.join(missing)} on the PATH")
        root = Path(self.root)
        self._folder = tempfile.TemporaryDirectory()
        # An editable install uses the package where it lies.
        tree = root / "anyccl/_tree" if version == "editable" else Path(self._folder.name)
        profile = os.environ.get("WHEEL_CARGO_PROFILE", "release")
        settings = [f"PREFIX={tree}", "DESTDIR=", f"PROFILE={profile}"]
        subprocess.run(["make", "-C", root.parents[1], "install-python", *settings], check=True)

        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
        if version == "editable":
            return
        for path in list(tree.rglob("*")):
            # A wheel holds no links. For the linker, a script does as well as a copy.
            if path.is_symlink():
                target = path.readlink()
                path.unlink()
                path.write_text(f"INPUT({target})\n")
            elif path.is_file() and os.access(path, os.X_OK) and shutil.which("strip"):
                subprocess.run(["strip", "--strip-debug", path], check=True)
            if path.is_file():
                build_data["force_include"][str(path)] = f"anyccl/_tree/{path.relative_to(tree)}"
        for licence in root.parents[1].glob("LICENSE*"):
            build_data["extra_metadata"][str(licence)] = licence.name

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
