"""What the release files hold, and what they ask of a machine."""

import os
import re
import zipfile
from pathlib import Path

import pytest
from release import ARCHES, DIST, PLUGINS, PROFILE, REPOSITORY, TOOLS, VERSION, files, succeed

SDIST = f"anyccl-{VERSION}.tar.gz"


def test_every_file_is_there_with_its_checksum():
    checked = succeed("sha256sum", "--check", "SHA256SUMS", cwd=DIST)
    expected = {name for arch in ARCHES for name in files(arch).values()}
    assert set(re.findall(r"(.*): OK", checked)) == expected | {SDIST}


@pytest.mark.parametrize("arch", ARCHES)
def test_the_wheel_is_under_25_mb(arch):
    if PROFILE != "release":
        pytest.skip("only the release profile is that small")
    assert (DIST / files(arch)["wheel"]).stat().st_size < 25_000_000


@pytest.mark.parametrize("arch", ARCHES)
def test_the_wheel_has_every_plugin_and_no_library_of_others(arch):
    names = zipfile.ZipFile(DIST / files(arch)["wheel"]).namelist()
    libraries = {Path(name).name for name in names if ".so" in name}
    assert libraries >= {f"libanyccl_{name}.so" for name in PLUGINS}
    bridges = {"bridge-8.so", "bridge-9.so"} if arch == "x86_64" else set()
    assert {name for name in libraries if not re.match("lib(anyccl_|[nr]ccl)", name)} == bridges


@pytest.mark.parametrize("arch", ARCHES)
def test_the_tarball_deb_and_rpm_hold_the_same_tree_for_glibc_2_28(arch, tmp_path):
    tarball, deb, rpm = (DIST / files(arch)[kind] for kind in ("tarball", "deb", "rpm"))
    succeed("tar", "-xf", tarball, "-C", tmp_path)
    succeed("dpkg-deb", "--extract", deb, tmp_path / "deb")
    (tmp_path / "rpm").mkdir()
    succeed("sh", "-c", f"rpm2archive -n - <'{rpm}' | tar -x", cwd=tmp_path / "rpm")
    succeed("diff", "-r", "anyccl", "deb/opt/anyccl", cwd=tmp_path)
    succeed("diff", "-r", "--no-dereference", "deb", "rpm", cwd=tmp_path)
    assert succeed("rpm", "-qp", "--qf", "%{ARCH}", rpm) == arch
    assert "ccl.so" not in succeed("rpm", "-qp", "--provides", rpm)

    tree = tmp_path / "anyccl"
    for path in tree / "bin/anyccl", *tree.glob("lib/**/*.so*"):
        elf = succeed("readelf", "--file-header", "--dynamic", "--version-info", path)
        assert {"x86_64": "X86-64", "aarch64": "AArch64"}[arch] in elf
        assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", elf)) <= 28, path
        assert "PATH)" not in elf, f"{path} searches a folder of the machine that built it"


def test_the_sdist_has_all_that_a_wheel_is_made_of(tmp_path):
    succeed("tar", "-xf", DIST / SDIST, cwd=tmp_path)
    top = tmp_path / f"anyccl-{VERSION}"
    # Cargo finds every member of the workspace, and the files are those that it has compiled.
    succeed(TOOLS / "bin/cargo", "metadata", "--locked", "--no-deps", cwd=top / "source")
    built = Path(f"{DIST}-build/{ARCHES[0]}-unknown-linux-gnu/{PROFILE}")
    lists = " ".join(path.read_text() for path in built.glob("*.d"))
    compiled = set(re.findall(rf" {re.escape(str(REPOSITORY))}/(?!target/)(\S+)", lists))
    assert "frontends/python/src/lib.rs" in compiled
    assert not [name for name in compiled if not (top / "source" / name).exists()]

    if ARCHES[0] != "x86_64":
        return
    install = [TOOLS / "python/bin/pip", "wheel", "--no-build-isolation", "--no-deps", DIST / SDIST]
    prebuilt = {"PREBUILT_DIR": str(built), "MAKEFLAGS": "build_bridge=true"}
    succeed(*install, cwd=tmp_path, env=os.environ | prebuilt)
    (wheel,) = tmp_path.glob(f"anyccl-{VERSION}-*.whl")
    ours, theirs = (
        {name for name in zipfile.ZipFile(each).namelist() if not name.endswith("/")}
        for each in (DIST / files("x86_64")["wheel"], wheel)
    )
    assert ours == theirs


def test_the_workflows_pass_actionlint():
    workflows = [*REPOSITORY.glob(".github/workflows/*")]
    workflows += REPOSITORY.glob("examples/*/.github/workflows/*")
    assert len(workflows) == 3
    succeed(TOOLS / "bin/actionlint", *workflows)
