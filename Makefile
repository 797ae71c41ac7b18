# make                     builds everything
# make install PREFIX=DIR  lays out a tree that can be moved
# make test                runs the tests that need no GPU, but for those below, and installs the tools for them
# make test-pytorch        runs PyTorch's own tests of a backend, on its oldest and newest release
# make test-clients        tests against PyTorch's wheels, vLLM, SGLang and Slurm, with no GPU
# make test-frameworks     tests against Trainer, accelerate, Lightning, DeepSpeed and torchft, with no GPU
# make test-slow           installs the packages in every way, and trains while ranks die or differ in speed
# make test-mutation       measures the conformance suite on mutants of a plugin; MUTANTS=N takes every Nth
# make test-sycl           tests the sycl plugin on the CPU device of Intel's runtime
# make test-scale          simulates the control plane of 10,000 ranks, in 2 minutes and 5 GB
# make test-gpu            runs the GPU tests and benchmarks, or only those in PARTS
# make pack-gpu-tests      packs them with the tree, for a machine without Rust
# make packages            builds the release files in target/dist, for x86_64 and aarch64 or for ARCHES
# make test-packages       builds them, installs them where there is no Rust, and runs aarch64's under QEMU
# make fuzz                fuzzes what is parsed or decoded from files and from other ranks
# make freeze-abi          takes the frozen copy of the plugin ABI again; only before its release
# make lint                checks format, lints and types
# make docs                builds the manual as a site in target/book, and checks its links

PREFIX ?= /usr/local
PROFILE ?= release
CARGO ?= cargo
CARGO_TARGET_DIR ?= target
export CARGO_TARGET_DIR

PLUGINS := cpu cuda hip shm tcp
# The ib and roce plugins are built only where their tools are.
rdma_lacks = $(shell CC="$(CC)" plugins/verbs/missing-tools)
PLUGINS += $(if $(rdma_lacks),,ib roce)
# So is the sycl plugin, whose C++ part is built against Intel's runtime.
build_bridge = plugins/sycl/bridge/build
sycl_lacks = $(shell CXX="$(CXX)" $(if $(SYCL_ROOT),SYCL_ROOT="$(SYCL_ROOT)") $(build_bridge) --lacks)
PLUGINS += $(if $(sycl_lacks),,sycl)
PACKAGES := cli nccl rccl redirect nccl-net python $(PLUGINS)
HEADERS := plugin-api/include/anyccl_plugin.h $(wildcard frontends/nccl/include/*)

# Cargo's `dev` profile builds into `debug`. Either name will do.
cargo_profile := $(patsubst debug,dev,$(PROFILE))
# With PREBUILT_DIR, nothing is compiled, and `install` takes the files from that folder.
built := $(or $(PREBUILT_DIR),$(CARGO_TARGET_DIR)/$(patsubst dev,debug,$(PROFILE)))
root := $(DESTDIR)$(PREFIX)
# It has the options that the installed plugins declare.
schema := $(root)/share/anyccl/settings.schema.json
version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# What pkg-config and CMake read.
descriptions := $(addprefix pkgconfig/,anyccl.pc anyccl-plugin.pc) \
	$(addprefix cmake/anyccl/,anyccl-config.cmake anyccl-config-version.cmake)

# ibverbs-sys would spend minutes compiling its copy of rdma-core, and then use none of the result.
export HOST_CMAKE := true
workspace = --workspace $(if $(CI),,$(if $(rdma_lacks),$(patsubst %,--exclude anyccl-%,verbs ib roce)))

.PHONY: all docs freeze-abi fuzz install install-python test test-python test-pytorch test-gpu lint rdma-tools

all:
	$(if $(rdma_lacks),@echo "Leaving out the ib and roce plugins for want of: $(rdma_lacks)")
	$(if $(PREBUILT_DIR),,$(CARGO) build --profile $(cargo_profile) $(PACKAGES:%=-p anyccl-%))
	$(if $(sycl_lacks),@echo "Leaving out the sycl plugin for want of: $(sycl_lacks)",$(build_bridge) "$(built)")

# `install` unlinks the old file first, so a program that has it mapped keeps running.
install: all
	install -d "$(root)/bin" "$(root)/lib/anyccl" "$(root)/include" "$(root)/share/anyccl"
	install "$(built)/anyccl" "$(root)/bin"
	install "$(built)/libanyccl_nccl.so" "$(root)/lib/libnccl.so.2"
	install "$(built)/libanyccl_rccl.so" "$(root)/lib/librccl.so.1"
	install "$(built)/libanyccl_redirect.so" "$(root)/lib"
	ln -f "$(root)/lib/libnccl.so.2" "$(root)/lib/libanyccl_nccl.so"
	ln -f "$(root)/lib/librccl.so.1" "$(root)/lib/libanyccl_rccl.so"
	ln -sf libnccl.so.2 "$(root)/lib/libnccl.so"
	ln -sf librccl.so.1 "$(root)/lib/librccl.so"
	install $(PLUGINS:%="$(built)/libanyccl_%.so") "$(root)/lib/anyccl"
	install "$(built)/libanyccl_nccl_net.so" "$(root)/lib/anyccl/libanyccl_nccl-net.so"
	$(if $(sycl_lacks),,install -D -t "$(root)/lib/anyccl/sycl" "$(built)"/sycl/bridge-*.so)
	cp -R --remove-destination $(HEADERS) "$(root)/include"
	for file in $(descriptions); do sed 's/@VERSION@/$(version)/' "frontends/packages/lib/$$file" | \
		install -D -m 644 /dev/stdin "$(root)/lib/$$file" || exit; done
	ANYCCL_CONFIG= ANYCCL_PLUGIN_PATH= $(EMULATOR) "$(root)/bin/anyccl" info --schema >"$(schema)"
	chmod 644 "$(schema)"

# The tree that `pip install ./frontends/python` puts in its package.
install-python: install
	install "$(built)/libanyccl_python.so" "$(root)/lib"

rdma-tools:
	.ci/install-rdma

# The tests that install a tree would otherwise compile it a second time.
test: export PREBUILT_DIR := $(abspath $(CARGO_TARGET_DIR))/debug
test: rdma-tools
	.ci/install-debian clang-19 valgrind
	.ci/install-hip
	$(CARGO) build $(workspace) --locked --lib --bins --tests
	NCCL_SOCKET_IFNAME=lo $(CARGO) test $(workspace) --locked --no-fail-fast
	$(MAKE) test-python

python := $(abspath $(CARGO_TARGET_DIR))/python/bin/python
site := $(abspath $(CARGO_TARGET_DIR))/python-site

# The package is tested as installed.
.PHONY: python-site test-slow
python-site test-python test-slow: export WHEEL_CARGO_PROFILE := debug
python-site test-python test-slow: build := CARGO_TARGET_DIR="$(abspath $(CARGO_TARGET_DIR))/tmp/build"
python-site:
	.ci/install-python
	rm -rf "$(site)"
	$(build) "$(python)" -m pip install --quiet --target "$(site)" ./frontends/python

pytest = $(build) PYTHONPATH="$(site)" "$(python)" -m pytest -q --durations 5
slow_tests := $(patsubst %,frontends/python/tests/test_%.py,balance_models installs replicas shrink)

test-python: python-site
	$(pytest) frontends/python/tests $(slow_tests:%=--ignore %)

test-slow: python-site
	$(pytest) $(slow_tests)

PYTORCH_RELEASES ?= 2.11.0 2.16.0
backend_tests := pytorch_suite $(addprefix test_,collectives devices failures messages mismatches \
	order pytorch signals training)

test-pytorch: $(PYTORCH_RELEASES:%=test-pytorch-%)

test-pytorch-%: environment = $(CARGO_TARGET_DIR)/pytorch-$*
test-pytorch-%: python-site
	python3 -m venv "$(environment)"
	"$(environment)/bin/pip" install --quiet torch==$* expecttest numpy pytest
	PYTHONPATH="$(site)" "$(environment)/bin/python" -m pytest -q -r fE --disable-warnings \
		$(backend_tests:%=frontends/python/tests/%.py)

.PHONY: test-frameworks

# It sees the packages of $(python), so PyTorch is not downloaded again.
test-frameworks: environment := $(CARGO_TARGET_DIR)/frameworks
test-frameworks: python-site
	"$(python)" -m venv --system-site-packages "$(environment)"
	"$(environment)/bin/pip" install --quiet -r frontends/python/tests/frameworks/requirements.txt
	PYTHONPATH="$(site)" "$(environment)/bin/python" -m pytest -q --durations 5 \
		frontends/python/tests/frameworks

.PHONY: test-mutation
test-mutation: rdma-tools
	NCCL_SOCKET_IFNAME=lo $(CARGO) test $(workspace) --locked --test conform -- \
		--ignored --nocapture --test-threads 1 --skip jobs_on_a_mutant mutation::

.PHONY: test-sycl
test-sycl: environment := $(abspath $(CARGO_TARGET_DIR))/sycl
test-sycl:
	.ci/install-hip
	.ci/install-sycl
	SYCL_ROOT="$(environment)" WHEEL_CARGO_PROFILE=debug CARGO_TARGET_DIR="$(abspath $(CARGO_TARGET_DIR))" \
		"$(environment)/bin/pip" install --quiet --force-reinstall --no-deps ./frontends/python
	"$(environment)/bin/pytest" -q -ra -p no:cacheprovider --durations 5 plugins/sycl/tests

.PHONY: test-scale
test-scale:
	$(CARGO) test -p anyccl-simulation --locked -- --ignored --nocapture
	$(CARGO) test -p anyccl --test faults --locked -- --ignored

.PHONY: install-gpu-tests pack-gpu-tests test-clients

clients_tree := $(abspath $(CARGO_TARGET_DIR))/clients-tree

test-clients: rdma-tools
	.ci/install-python
	.ci/install-debian slurmctld slurmd srun=slurm-client
	$(CARGO) build $(workspace) --locked --lib --bins
	$(MAKE) install-python PREBUILT_DIR="$(CARGO_TARGET_DIR)/debug" PREFIX="$(clients_tree)" DESTDIR=
	TEST_PREFIX="$(clients_tree)" "$(python)" -m pytest -q -ra -p no:cacheprovider --durations 5 \
		frontends/nccl/tests/clients

DEVICE ?= cuda
gpu_tree := $(abspath $(CARGO_TARGET_DIR))/anyccl-gpu-tests

install-gpu-tests: install-python
	conformance/gpu/install "$(root)/share/anyccl/tests" $(CARGO) test $(workspace) --profile $(cargo_profile)

test-gpu:
	$(MAKE) install-gpu-tests PREFIX="$(gpu_tree)" DESTDIR=
	"$(gpu_tree)/share/anyccl/tests/test-gpu" --device $(DEVICE) --out "$(CARGO_TARGET_DIR)/gpu-logs" $(PARTS)

pack-gpu-tests:
	$(MAKE) install-gpu-tests PREFIX="$(gpu_tree)" DESTDIR=
	tar -czf "$(gpu_tree).tar.gz" -C "$(CARGO_TARGET_DIR)" anyccl-gpu-tests

ARCHES ?= x86_64 aarch64
package_tools := $(abspath $(CARGO_TARGET_DIR))/package-tools
dist := $(abspath $(CARGO_TARGET_DIR))/dist

.PHONY: packages test-packages
packages:
	frontends/packages/install-tools "$(package_tools)"
	frontends/packages/build "$(package_tools)" "$(dist)" $(PROFILE) $(ARCHES)

test-packages: packages
	.ci/install-sycl
	TEST_TOOLS="$(package_tools)" TEST_DIST="$(dist)" TEST_PROFILE=$(patsubst dev,debug,$(PROFILE)) \
		TEST_ARCHES="$(ARCHES)" TEST_SYCL="$(abspath $(CARGO_TARGET_DIR))/sycl" "$(package_tools)/python/bin/pytest" \
		-q -ra -n 2 -p no:cacheprovider --durations 5 frontends/packages/tests

FUZZ_SECONDS ?= 60
fuzz_host = $(shell rustc --print host-tuple)

# Naming the target keeps the flags for coverage off the build scripts.
fuzz: export RUSTFLAGS := -Cdebug-assertions -Cpasses=sancov-module \
	$(addprefix -Cllvm-args=-sanitizer-coverage-,level=4 inline-8bit-counters pc-table trace-compares)
fuzz:
	cp Cargo.lock communicator/fuzz
	for target in codec settings topology wire; do \
		$(CARGO) run --manifest-path communicator/fuzz/Cargo.toml --release --target $(fuzz_host) \
			--bin $$target -- -dict=communicator/fuzz/words.dict -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

freeze-abi:
	ANYCCL_REGENERATE=1 $(CARGO) test -p anyccl-plugin-api --test header
	ANYCCL_FREEZE=1 $(CARGO) test -p anyccl-plugin-api --test frozen

linters := $(CARGO_TARGET_DIR)/linters/bin
mypy := $(linters)/mypy --disallow-untyped-defs --ignore-missing-imports

$(linters)/ruff:
	python3 -m venv $(CARGO_TARGET_DIR)/linters
	$(linters)/pip install --quiet ruff==0.17.8 mypy==2.5.0

lint: $(linters)/ruff rdma-tools
	$(CARGO) fmt --all --check
	$(CARGO) clippy $(workspace) --all-targets --locked -- -D warnings
	$(MAKE) -C examples/device-plugin lint
	cp Cargo.lock examples/net-plugin
	$(CARGO) fmt --manifest-path examples/net-plugin/Cargo.toml --check
	$(CARGO) clippy --manifest-path examples/net-plugin/Cargo.toml -- -D warnings
	cp Cargo.lock communicator/fuzz
	$(CARGO) fmt --manifest-path communicator/fuzz/Cargo.toml --check
	$(CARGO) clippy --manifest-path communicator/fuzz/Cargo.toml --no-default-features -- -D warnings
	$(linters)/ruff check
	$(linters)/ruff format --check
	$(mypy) examples frontends/cli/benches/peers frontends/python/anyccl frontends/python/*.py
	$(mypy) communicator/benches frontends/cli/benches/networks frontends/python/benches

book := $(abspath $(CARGO_TARGET_DIR))/book
book_tools := $(abspath $(CARGO_TARGET_DIR))/book-tools

$(book_tools)/bin/mdbook:
	$(if $(shell command -v micromamba),,$(error make docs needs micromamba to install mdbook and lychee))
	micromamba create --quiet --yes --prefix "$(book_tools)" --channel conda-forge \
		mdbook=0.5.2 lychee=0.23.0

# Links must work both in the repository and on the site, which has nothing outside docs/.
docs: $(book_tools)/bin/mdbook
	"$(book_tools)/bin/mdbook" build docs --dest-dir "$(book)"
	"$(book_tools)/bin/lychee" --offline --include-fragments --no-progress --root-dir "$(book)" \
		--exclude-path 404.html *.md 'docs/**/*.md' "$(book)/**/*.html"
