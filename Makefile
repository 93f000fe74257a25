# `make demo` and `make test` do all their own set-up on Debian or Ubuntu.
PYTHON ?= python3
LLVM ?= 22
FUZZ ?= -seed=1 -runs=500
WERROR ?= $(if $(CI),ON,OFF)
# Compiling a folder as one file is quicker from scratch, and is what CI checks. OFF is quicker
# after an edit.
UNITY ?= ON
BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
PACKAGES := g++ cmake ninja-build ccache git python3-dev python3-venv libhwy-dev libgtest-dev \
	nlohmann-json3-dev libcli11-dev libdeflate-dev iproute2
SOURCES := $(shell find src include cmake -type f -not -name '*.pyc') CMakeLists.txt pyproject.toml
CXX_FILES := $(shell find src include examples tests bench -name '*.cpp' -o -name '*.h')

# Lets checkouts in different folders share compiled objects.
export CCACHE_BASEDIR := $(CURDIR)
# Without cached bytecode, each process that imports torch takes four times as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup llvm sanitized cross-packages archives wheel engine-archive test-torch carry test-gpu demo test test-cpp test-sanitizers test-python test-cross lint format bench clean
.NOTPARALLEL:

setup: build/installed

build/packages: Makefile
	scripts/install-packages $(PACKAGES)
	mkdir -p build && touch $@

.venv/bin/uv: | build/packages
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

# One file for each dependency group of pyproject.toml.
.venv/group-%: pyproject.toml .venv/bin/uv
	$(INSTALL) --group $*
	touch $@

build/installed: build/packages .venv/group-build $(SOURCES)
	$(INSTALL) --no-build-isolation --reinstall-package strop --editable . \
		-C build-dir=build/python -C cmake.define.STROP_TESTS=ON -C cmake.define.STROP_WERROR=$(WERROR) \
		-C cmake.define.STROP_UNITY=$(UNITY)
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: test-cpp test-sanitizers test-python

test-cpp: setup
	cmake --build build/python --target strop_tests
	build/python/tests/cpp/strop_tests --gtest_brief=1

# $(call sanitized,FOLDER,SANITIZERS,TARGETS)
# Instrumented code is very slow to optimise, so it is built plainly, for this machine's SIMD alone.
define sanitized
	cmake -S . -B build/$(1) -G Ninja -DSTROP_TESTS=ON -DSTROP_SANITIZE=$(2) -DCMAKE_CXX_COMPILER=clang++-$(LLVM) \
		-DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_FLAGS_SANITIZE="-O0 -g1 -march=native -DHWY_COMPILE_ONLY_STATIC" --log-level=WARNING
	cmake --build build/$(1) --target $(3)
endef

llvm: build/packages
	scripts/install-packages clang-$(LLVM) libclang-rt-$(LLVM)-dev clang-format-$(LLVM) clang-tidy-$(LLVM)

comma := ,
sanitized: llvm
	$(call sanitized,asan,address$(comma)undefined$(comma)fuzzer-no-link,strop_tests strop_fuzz)
	$(call sanitized,tsan,thread,strop_tests)

# setarch turns off address randomisation, whose widest setting older sanitizers cannot start under.
test-sanitizers: sanitized
	setarch -R build/asan/tests/cpp/strop_tests --gtest_brief=1
	setarch -R build/tsan/tests/cpp/strop_tests --gtest_brief=1 --gtest_filter='*Thread*:Team*'
	rm -rf build/corpus && mkdir build/corpus
	setarch -R build/asan/tests/cpp/strop_fuzz build/corpus tests/data/format-* tests/data/generating \
		-max_len=200000 -artifact_prefix=build/ -verbosity=0 -print_funcs=0 -timeout=20 $(FUZZ)

# Idle threads must not spin, because the other worker needs their core.
test-python: setup .venv/group-test .venv/group-bench
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal

# The engine's tests on the architecture that this machine is not, under emulation. They are
# optimised only lightly, which saves more in building than it costs in running.
OTHER := $(if $(filter aarch64,$(shell uname -m)),x86_64,aarch64)
DEBIAN := $(if $(filter aarch64,$(OTHER)),arm64,amd64)
cross-packages: build/packages
	scripts/install-packages qemu-user g++-$(subst _,-,$(OTHER))-linux-gnu \
		libhwy-dev:$(DEBIAN) libgtest-dev:$(DEBIAN) libdeflate-dev:$(DEBIAN)

test-cross: cross-packages
	cmake -S . -B build/cross -G Ninja -DSTROP_TESTS=ON -DSTROP_WERROR=$(WERROR) -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_C_COMPILER=$(OTHER)-linux-gnu-gcc -DCMAKE_CXX_COMPILER=$(OTHER)-linux-gnu-g++ \
		-DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG" --log-level=WARNING
	cmake --build build/cross --target strop_tests
	qemu-$(OTHER) -cpu max build/cross/tests/cpp/strop_tests --gtest_brief=1

# Sources of the libraries that a wheel holds. With ARCHIVES= they are the pinned releases instead.
ARCHIVES ?= carried/archives
PORTABLE = STROP_PORTABLE=ON STROP_ARCHIVES=$(abspath $(ARCHIVES)) STROP_WERROR=$(WERROR)
archives: $(ARCHIVES)
carried/archives:
	scripts/fetch-archives $@

# Each pair of a torch and a Python has a folder, with its environment, its build and its wheel.
TORCH ?= 2.16
FOR := build/torch-$(TORCH)-$(shell $(PYTHON) -B -c 'import sys; print(sys.implementation.cache_tag)')
INSTALL_FOR := $(BIN)/uv pip install --quiet --python $(FOR)/env/bin/python

$(FOR)/group-%: pyproject.toml .venv/bin/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(PYTHON) $(FOR)/env
	$(INSTALL_FOR) 'torch==$(TORCH).*' --group $*
	touch $@

# Torch's libraries stay outside, as in every extension of torch: the wheel depends on torch's.
$(FOR)/wheel: $(FOR)/group-build .venv/group-wheel $(SOURCES) $(shell find python -name '*.py*' -not -name '*.pyc') | $(ARCHIVES)
	rm -rf $@ $(FOR)/plain
	$(BIN)/uv build --wheel --no-build-isolation --python $(FOR)/env/bin/python --out-dir $(FOR)/plain \
		-C build-dir=$(FOR) $(addprefix -C cmake.define.,$(PORTABLE))
	PATH="$(BIN):$$PATH" auditwheel repair --exclude 'libtorch*' --exclude libc10.so --wheel-dir $@ $(FOR)/plain/*.whl

wheel: $(FOR)/wheel engine-archive
	cp $(FOR)/wheel/*.whl dist

engine-archive: build/packages $(ARCHIVES)
	cmake -S . -B build/engine -G Ninja $(addprefix -D,$(PORTABLE)) --log-level=WARNING
	cmake --build build/engine
	cpack --config build/engine/CPackConfig.cmake -B build/engine/packed
	mkdir -p dist && cp build/engine/packed/*.tar.gz dist

$(FOR)/installed: $(FOR)/wheel $(FOR)/group-test $(FOR)/group-bench
	$(INSTALL_FOR) --reinstall-package strop $(FOR)/wheel/*.whl
	touch $@

# What is tested is the wheel.
test-torch: $(FOR)/installed
	OMP_WAIT_POLICY=passive $(FOR)/env/bin/pytest -q -n 2 --dist worksteal -o cache_dir=$(FOR)/pytest $(ARGS)

# Where there is a network: all that `test-gpu` needs beside torch, CMake and a compiler.
carry: archives .venv/bin/uv
	$(BIN)/python scripts/test-gpu --carry

# It installs nothing and needs no network. See docs/gpu.md.
DEVICE ?= cuda
test-gpu:
	$(PYTHON) -B scripts/test-gpu --device $(DEVICE) $(STEP)

lint: llvm setup .venv/group-lint
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	scripts/check-layers
	$(BIN)/lint-imports --no-cache
	clang-format-$(LLVM) --dry-run --Werror $(CXX_FILES)
	run-clang-tidy-$(LLVM) -quiet -p build/python -extra-arg=-DHWY_COMPILE_ONLY_STATIC \
		-extra-arg=-Wno-error -extra-arg=-idirafter$$(g++ -print-file-name=include) \
		'$(CURDIR)/(src|tests|examples|bench/harness|build/python/.*Unity)/'

format: llvm .venv/group-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	@clang-format-$(LLVM) -i $(CXX_FILES)

bench: setup .venv/group-test .venv/group-bench
	$(BIN)/python -m bench $(ARGS)

clean:
	rm -rf build dist
