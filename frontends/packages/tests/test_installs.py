"""Each release file for x86_64 runs a job where there is no Rust and no checkout."""

import shutil

import pytest
from release import (
    BENCH,
    PLUGINS,
    SYCL,
    TOOLS,
    TWO_RANKS,
    VERSION,
    check_bench,
    check_program,
    files,
    origins,
    succeed,
)

FILES = files("x86_64")
# With a space, `anyccl run` needs links that a wheel cannot hold.
IN_VENV = """. 'my env/bin/activate'; pip() { python3 -m pip --python 'my env' "$@"; };"""
WHEEL = f"""python3 -m venv --without-pip 'my env'; {IN_VENV}
    pip install --no-compile -f wheels numpy {FILES["wheel"]}"""


def check_tree(machine, prefix, before=""):
    check_bench(machine(f"{before} {BENCH}"))
    found = origins(machine(f"{before} anyccl info --json"))
    assert {name for name, origin in found.items() if prefix in origin} >= PLUGINS


def test_the_wheel(machine):
    machine(WHEEL)
    check_tree(machine, "site-packages/anyccl/_tree", IN_VENV)
    assert machine(IN_VENV + TWO_RANKS).count("of 2 on cpu has the mean 0.5") == 2
    machine(f"""{IN_VENV} prefix=$(python -c 'import anyccl; print(anyccl.PREFIX)')
        cc examples/all_reduce.c -I"$prefix/include" -L"$prefix/lib" -lnccl""")
    check_program(machine(f"{IN_VENV} anyccl run -- ./a.out"))


def test_the_wheel_runs_on_intels_runtime_and_says_when_that_is_missing(machine):
    machine(WHEEL)
    assert "LD_LIBRARY_PATH" in machine(f"{IN_VENV} ! {BENCH} --devices sycl 2>&1")
    (machine.home / "intel").mkdir()
    succeed("mount", "--bind", SYCL, machine.home / "intel")
    runtime = "LD_LIBRARY_PATH=~/intel/lib OCL_ICD_FILENAMES=~/intel/lib/libintelocl.so"
    check_bench(machine(f"{IN_VENV} {runtime} {BENCH} --devices sycl,cpu,sycl,cpu"))


def test_the_deb_leaves_the_nccl_of_the_system_alone(machine):
    machine("""mkdir -p nccl/{DEBIAN,usr/include,usr/lib/x86_64-linux-gnu}; cd nccl
        printf '%s\\n' 'Package: libnccl2' 'Version: 2' 'Architecture: amd64' >DEBIAN/control
        touch usr/include/nccl.h
        echo 'int ncclGetVersion(int *version) { *version = 1; return 0; }' |
            cc -xc - -shared -Wl,-soname,libnccl.so.2 -o usr/lib/x86_64-linux-gnu/libnccl.so.2
        cd; dpkg-deb --build nccl; dpkg --install nccl.deb
        echo 'int main() { int v; ncclGetVersion(&v); printf("%d", v); return 0; }' |
            cc -std=c89 -w -xc - -l:libnccl.so.2 -o version""")
    machine(f"dpkg --install {FILES['deb']}; ldconfig")
    assert machine("./version") == "1"
    assert int(machine("anyccl run -- ./version")) > 20000
    check_tree(machine, "/opt/anyccl")
    check_program(machine("cc examples/all_reduce.c $(pkg-config --cflags --libs anyccl); ./a.out"))
    machine("dpkg --remove anyccl; test ! -e /opt/anyccl; test ! -L /usr/bin/anyccl; ./version")


def test_the_rpm(machine):
    # The database of Debian's rpm is empty, so it knows of no glibc.
    machine(f"rpm --install --force-debian --nodeps {FILES['rpm']}")
    check_tree(machine, "/opt/anyccl")


def test_the_tarball_runs_on_glibc_2_28(machine):
    old = machine.home / "old"
    system = TOOLS / "x86_64-conda-linux-gnu"
    shutil.copytree(system / "sysroot/lib64", old / "lib64", symlinks=True)
    shutil.copy(TOOLS / "lib/libgcc_s.so.1", old / "lib64")
    assert (old / "lib64/libc-2.28.so").exists()
    for name in "dev", "proc", "sys", "tmp":
        (old / name).mkdir()
        succeed("mount", "--rbind", machine.root / name, old / name)
    machine(f"tar -xf {FILES['tarball']} -C old")
    check_bench(machine(f"chroot old /anyccl/bin/{BENCH}"))


@pytest.mark.parametrize("tool", ["pkg-config", "cmake"])
def test_a_moved_tree_builds_a_program_and_a_plugin(machine, tool):
    machine(f"tar -xf {FILES['tarball']}; mv anyccl moved")
    if tool == "pkg-config":
        machine(f"""export PKG_CONFIG_PATH=$PWD/moved/lib/pkgconfig
            pkg-config --exact-version {VERSION} anyccl anyccl-plugin
            cc examples/all_reduce.c $(pkg-config --cflags --libs anyccl) -o program
            cc -shared -fPIC -ffp-contract=off -pthread examples/device-plugin/*.c -lm \\
                $(pkg-config --cflags anyccl-plugin) \\
                -o $(pkg-config --variable plugindir anyccl-plugin)/libanyccl_toy.so""")
    else:
        (machine.home / "CMakeLists.txt").write_text(f"""cmake_minimum_required(VERSION 3.16)
            project(program C)
            find_package(anyccl 99 QUIET)
            if(anyccl_FOUND)
              message(FATAL_ERROR "it claims to be a later release")
            endif()
            find_package(anyccl {VERSION} EXACT REQUIRED)
            add_executable(program examples/all_reduce.c)
            target_link_libraries(program anyccl::nccl)""")
        machine("""export CMAKE_PREFIX_PATH=$PWD/moved
            cmake -B built; cmake --build built; cp built/program .
            cmake -S examples/device-plugin -B plugin; cmake --build plugin
            cmake --install plugin --prefix moved""")
    check_program(machine("./program"))
    check_bench(machine(f"moved/bin/{BENCH} --devices toy,cpu,toy,cpu"))


def test_a_plugin_in_its_own_deb_conforms_and_is_found(machine):
    machine(f"""dpkg --install {FILES["deb"]}; cd examples/device-plugin
        cmake -B build -D CMAKE_BUILD_TYPE=Release -D 'CONFORM_OPTIONS=--rules;streams'
        cmake --build build
        ctest --test-dir build --verbose --no-tests=error
        cpack --config build/CPackConfig.cmake -B dist
        dpkg --install dist/*.deb""")
    machine(WHEEL)
    for before in "", IN_VENV:
        found = origins(machine(f"{before} anyccl info --json"))
        assert found["toy"] == "/usr/lib/anyccl/libanyccl_toy.so"
    check_bench(machine(f"{BENCH} --devices toy,cpu,toy,cpu"))


def test_a_plugin_in_its_own_wheel_is_found(machine):
    machine(f"""tar -xf {FILES["tarball"]}; {WHEEL}
        cc examples/all_reduce.c -Ianyccl/include -Lanyccl/lib -lnccl
        CMAKE_PREFIX_PATH=$PWD/anyccl pip wheel -f wheels examples/device-plugin
        rm -r anyccl; pip install anyccl_toy-*.whl""")
    # A settings file's folders still count.
    machine(
        """mkdir own; touch own/libanyccl_own.so; echo '{"plugin_path": ["own"]}' >settings.json"""
    )
    found = origins(machine(f"{IN_VENV} ANYCCL_CONFIG=settings.json anyccl info --json"))
    assert found["toy"].endswith("site-packages/anyccl_toy/libanyccl_toy.so") and "own" in found
    check_bench(machine(f"{IN_VENV} {BENCH} --devices toy,cpu,toy,cpu"))
    join = (
        "import anyccl; print(anyccl.Communicator(anyccl.unique_id(), 0, 1, device='toy').device)"
    )
    assert machine(f'{IN_VENV} python -c "{join}"').startswith("toy")
    log = machine(f"{IN_VENV} ANYCCL_DEVICE=toy NCCL_DEBUG=INFO anyccl run -- ./a.out 2>&1")
    # The example does not wait for a device's stream, so only its log says anything.
    assert log.count("of 4 on toy:0") == 4, log


def test_a_wrong_entry_point_is_skipped_with_a_warning(machine):
    machine(f"""{WHEEL}; mkdir -p more/wrong-1.dist-info; cd more/wrong-1.dist-info
        echo 'Name: wrong' >METADATA
        printf '%s\\n' '[anyccl.plugins]' 'gone = no.package' 'module = os' >entry_points.txt""")
    output = machine(f"{IN_VENV} PYTHONPATH=more anyccl info 2>&1")
    assert "skipping the entry point anyccl.plugins:gone: No module named 'no'" in output
    assert "anyccl.plugins:module: there is no package 'os'" in output
