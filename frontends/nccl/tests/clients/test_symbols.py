"""What PyTorch, NCCL and RCCL name, against what our libraries and header have."""

import re
import shutil

import pytest
from commands import succeed, unpack_wheel

NCCL = "nvidia-nccl-cu13==2.32.7"


def symbols(file, which):
    return set(succeed("nm", "-D", which, "--format=just-symbols", file).split())


def needed(file):
    return re.findall(r"Shared library: \[(.*)\]", succeed("readelf", "-d", file))


@pytest.fixture
def folder(tmp_path):
    """pytest would keep gigabytes of libraries."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def nccl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nccl")
    unpack_wheel(NCCL, folder, lambda name: name.endswith(("/libnccl.so.2", "/nccl.h")))
    yield folder / "nvidia/nccl"
    shutil.rmtree(folder)


@pytest.mark.parametrize("version", ["2.11.0", "2.12.1", "2.13.0", "2.14.1", "2.15.0", "2.16.0"])
def test_pytorch_for_cuda_finds_all_of_its_symbols(version, prefix, folder):
    files = unpack_wheel(f"torch=={version}", folder, lambda name: name.endswith(".so"))
    # NCCL's library for expert parallelism is a product of its own, with its own calls.
    files = [file for file in files if not any("libnccl_ep" in each for each in needed(file))]
    imported = set().union(*(symbols(file, "--undefined-only") for file in files))
    own = set().union(*(symbols(file, "--defined-only") for file in files))
    # C++ names too.
    wanted = {name for name in imported - own if "nccl" in name.lower()}
    assert {"ncclAllReduce", "ncclCommSplit"} <= wanted
    assert wanted - symbols(prefix / "lib/libnccl.so.2", "--defined-only") == set()


def test_every_function_of_rccl_is_exported(prefix, folder):
    """PyPI has no PyTorch for ROCm, but has AMD's bindings of RCCL's whole C interface."""
    package = "rocm-bindings-systems==10.0.0.0.1.2"
    [source] = unpack_wheel(package, folder, lambda name: name.endswith("/cyrccl.pyx"))
    wanted = set(re.findall(r'"(\w*ccl[A-Z]\w*)"', source.read_text()))
    assert {"ncclAllReduce", "ncclAlltoAllv"} <= wanted
    assert wanted - symbols(prefix / "lib/librccl.so.1", "--defined-only") == set()


def test_every_symbol_of_nccl_is_exported(prefix, nccl):
    wanted = symbols(nccl / "lib/libnccl.so.2", "--defined-only")
    assert "ncclAllReduce" in wanted
    assert wanted - symbols(prefix / "lib/libnccl.so.2", "--defined-only") == set()


def test_the_header_has_the_constants_and_structs_of_the_version_that_it_claims(
    prefix, nccl, folder
):
    header = re.sub(
        r"/\*.*?\*/|//[^\n]*", "", (nccl / "include/nccl.h").read_text(), flags=re.DOTALL
    )
    values = re.findall(r"^#define (NCCL_\w+) +[-\d]", header, re.MULTILINE)
    for body in re.findall(r"typedef enum *\{(.*?)\}", header, re.DOTALL):
        values += [name for name in re.findall(r"(\w+) *=", body) if "dummy" not in name]
    for body, name in re.findall(r"typedef struct \w+_v\d+ \{(.*?)\} (\w+);", header, re.DOTALL):
        fields = re.findall(r"(\w+);", body)
        values += [f"sizeof({name})", *(f"offsetof({name}, {field})" for field in fields)]
    assert {"NCCL_VERSION_CODE", "ncclBfloat16", "offsetof(ncclConfig_t, blocking)"} <= {*values}

    lines = "".join(f'printf("{value} %lld\\n", (long long){value});' for value in values)
    includes = "".join(f"#include <{name}.h>\n" for name in ("stddef", "stdio", "nccl"))
    (folder / "print.c").write_text(f"{includes}int main(void) {{ {lines} }}")
    (folder / "cuda_runtime.h").write_text("typedef void *cudaStream_t, *cudaEvent_t;")
    (folder / "cuda_fp16.h").touch()

    def printed(tree):
        succeed("cc", "-I", folder, "-I", tree / "include", folder / "print.c", "-o", folder / "a")
        return succeed(folder / "a").splitlines()

    assert printed(prefix) == printed(nccl)
