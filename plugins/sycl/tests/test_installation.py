"""How the plugin is built and found, and that it stays out of the way."""

import json
import shutil
import sys

import anyccl
import pytest

JOIN_ALONE = """
import anyccl
with anyccl.Communicator(anyccl.unique_id(), 0, 1) as comm:
    print(comm.device, "libsycl.so" in open("/proc/self/maps").read())
"""


def test_a_program_without_sycl_neither_loads_it_nor_gets_it(run):
    assert run(sys.executable, "-c", JOIN_ALONE) == "cpu False\n"


def test_a_program_that_uses_sycl_without_a_gpu_gets_it_only_by_asking(run):
    program = f"import dpnp; dpnp.ones(1){JOIN_ALONE}"
    assert run(sys.executable, "-c", program) == "cpu True\n"
    assert run(sys.executable, "-c", program, ANYCCL_DEVICE="sycl") == "sycl:0 True\n"


def test_it_says_why_it_has_no_device(run, plugin, tmp_path):
    def reason(file, **variables):
        return run("anyccl", "conform", file, status=3, **variables)

    assert "finds no device" in reason(plugin, ONEAPI_DEVICE_SELECTOR="level_zero:99")
    alone = shutil.copy(plugin, tmp_path)
    assert "has no bridge to a SYCL runtime" in reason(alone)
    (tmp_path / "sycl").mkdir()
    (tmp_path / "sycl/bridge-8.so").touch()
    assert "the SYCL runtime cannot be loaded" in reason(alone)
    other_runtime = f"{sys.prefix}/lib/libsycl.so.9"
    assert "this program uses libsycl.so.9" in reason(alone, LD_PRELOAD=other_runtime)


def test_make_leaves_it_out_and_says_why(run, repository, tmp_path):
    output = run("make", "--dry-run", "-C", repository, "install", SYCL_ROOT=tmp_path)
    assert "Leaving out the sycl plugin for want of: Intel's SYCL runtime" in output
    assert "_sycl.so" not in output and "anyccl-sycl" not in output


def test_it_needs_no_crate_of_ours_but_the_plugin_api(run, repository):
    manifest = repository / "plugins/sycl/Cargo.toml"
    tree = run("cargo", "tree", "--locked", "--prefix", "none", "--manifest-path", manifest)
    ours = {line.split()[0] for line in tree.splitlines() if line.startswith("anyccl")}
    assert ours == {"anyccl-sycl", "anyccl-plugin-api"}


def test_the_manual_has_its_options(repository):
    schema = json.loads((anyccl.PREFIX / "share/anyccl/settings.schema.json").read_text())
    options = schema["properties"]["plugins"]["properties"]["sycl"]["properties"]
    page = (repository / "docs/cluster/intel.md").read_text()
    rows = [f"| `{name}` | {about['description']} |" for name, about in options.items()]
    assert rows == [line for line in page.splitlines() if line.startswith("| `")]


@pytest.mark.parametrize("module", ["base.spv", "doubles.spv"])
def test_the_spirv_is_up_to_date(run, repository, missing, tmp_path, module):
    if not all(map(shutil.which, ["clang-14", "llvm-spirv-14", "spirv-val"])):
        missing("it needs clang-14, llvm-spirv-14 and spirv-tools")
    kernel = repository / "plugins/sycl/kernel"
    run(kernel / "generate", tmp_path)
    is_fresh = (tmp_path / module).read_bytes() == (kernel / module).read_bytes()
    assert is_fresh, f"{module} is stale: run {kernel}/generate"
