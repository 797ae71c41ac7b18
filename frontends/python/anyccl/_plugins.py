"""Finds the plugins in other wheels. The `anyccl` command runs this file without the package."""

import importlib.util
import os
import sys

GROUP = "anyccl.plugins"
# The library reads it, also in the programs that `anyccl run` starts.
VARIABLE = "_ANYCCL_WHEEL_PLUGINS"


def announce() -> None:
    """Tells the library of the packages that the entry points name. It runs none of them."""
    # It is slow to import, and a program that makes no communicator does without it.
    from importlib.metadata import entry_points

    folders = []
    for entry in entry_points(group=GROUP):
        try:
            folders += _folders(entry.value)
        except (ImportError, ValueError) as error:
            print(
                f"anyccl: skipping the entry point {GROUP}:{entry.name}: {error}", file=sys.stderr
            )
    if folders:
        os.environ[VARIABLE] = os.pathsep.join(sorted(set(folders)))
    else:
        # It may come from a parent in another environment.
        os.environ.pop(VARIABLE, None)


def _folders(package: str) -> list[str]:
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ImportError(f"there is no package {package!r}")
    folders = [os.path.abspath(folder) for folder in spec.submodule_search_locations]
    if any(os.pathsep in folder for folder in folders):
        raise ValueError(f"the path of {package!r} has a {os.pathsep!r}")
    return folders
