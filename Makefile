# `make demo` and `make test` set everything up in .venv. `make demo MODEL=<checkpoint>` serves a real model.
PYTHON ?= python3
BIN := .venv/bin
BUILD := $(BIN)/python setup.py --quiet build_ext --build-lib
WHEEL := rm -rf build/lib.* build/bdist.* && \
	$(BIN)/uv build --python $(BIN)/python --no-build-isolation --wheel
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
KERNELS := $(wildcard kernels/*/*)
ASKED_ARCHS := $(COREX_CUDA_ARCHS)
export COREX_CUDA_ARCHS := $(or $(ASKED_ARCHS),native)

.PHONY: demo test test-vllm test-compat test-other-chips soak lint install sanitize-cpu sanitize-gpu
.PHONY: library wheel results

demo: .venv/plugin
	$(BIN)/corex-ops demo $(MODEL)

test: lint
	$(BIN)/pytest -q $(PYTEST_ARGS)

# In an environment of its own, with the library that .venv has built.
OTHER := build/vllm-$(VERSION)
ENGINE_TESTS := tests/engine tests/loading tests/quantization tests/cpu_platform tests/cli/test_commands.py
ENGINE_TESTS += tests/cli/test_bench_model.py
test-vllm: install
	$(if $(VERSION),,$(error Name a release of vLLM, as in: make test-vllm VERSION=0.35.0))
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(OTHER)
	$(BIN)/uv pip install --quiet --python $(OTHER) --compile-bytecode \
		--requirements pyproject.toml --extra dev vllm==$(VERSION)
	$(WHEEL) --quiet --out-dir $(OTHER)
	$(BIN)/uv pip install --quiet --python $(OTHER) --no-deps --reinstall $(OTHER)/corex_ops-*.whl
	$(BIN)/python -m tests.plugin.vllm_drift $(OTHER)/lib/python*/site-packages/vllm $(OTHER).diff
	VLLM_COREX_ANY_VLLM=1 $(OTHER)/bin/pytest -q $(ENGINE_TESTS) $(PYTEST_ARGS)

test-compat: install
	$(BIN)/pytest -q -m compat tests/portability $(PYTEST_ARGS)

# On Hopper: the code of Ampere, Ada, Turing and RTX Blackwell, each with its chip's shared memory
# in KiB, and Hopper's own on fewer multiprocessors. SANITIZER is memcheck or racecheck.
OTHER_CHIPS ?= 8.0@9.0:163:108 8.0@9.0:99:82 8.9@9.0:99:20 7.5@9.0:64:40 9.0@9.0:99:48 9.0:227:78 9.0:227:20
GPU_TESTS := $(BIN)/pytest -q tests/ops tests/compat -m "gpu and not large and not profiled"
RACECHECK_BUILD := NVCC_APPEND_FLAGS=-DCOREX_RACECHECK
FOR_RACES := $(if $(filter racecheck,$(SANITIZER)),$(RACECHECK_BUILD))
test-other-chips: install
	for chip in $(OTHER_CHIPS); do set -- $$(echo $$chip | tr : ' '); \
		folder=build/chip-$$1$(if $(FOR_RACES),-races); \
		$(FOR_RACES) COREX_CUDA_ARCHS=$$1 COREX_BUILD_DIR=$$folder $(BUILD) $$folder && \
		COREX_LIBRARY=$(CURDIR)/$$folder/libcorex.so COREX_SHARED_KIB=$$2 COREX_MULTIPROCESSORS=$$3 \
			$(if $(SANITIZER),$(call sanitized,$(SANITIZER)),$(GPU_TESTS)) || exit 1; \
	done

soak: install
	$(BIN)/pytest -q -s -m soak tests/engine/test_soak.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) tests/portability/warp64/*.* tests/blocks/*.cpp

install: .venv/plugin .venv/dev

# ninja knows what is out of date, a change of chips included. uv would hide its progress.
library: .venv/ready
	$(BUILD) .

wheel: .venv/ready
	export COREX_CUDA_ARCHS="$(or $(ASKED_ARCHS),all)" COREX_BUILD_DIR=build/wheel && $(WHEEL)

results: install
	$(BIN)/corex-ops bench docs

SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
KERNEL_TESTS := tests/ops tests/compat -k "not (opcheck or reference or arrival or capture)"

# Python is not built with ASan, so its runtime is preloaded, with the C++ one whose throw it wraps.
sanitize-cpu: install
	COREX_CUDA_ARCHS=none COREX_BUILD_DIR=build/sanitized CXX="c++ $(SANITIZERS)" \
		$(BUILD) build/sanitized
	COREX_LIBRARY=$(CURDIR)/build/sanitized/libcorex.so ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		$(BIN)/pytest -q --capture=sys -m "not gpu and not large" $(KERNEL_TESTS)

# Without torch's cache every tensor is an allocation of its own, so that an overrun shows.
sanitized = PYTORCH_NO_CUDA_MEMORY_CACHING=1 COREX_TEST_EXAMPLES=5 \
	compute-sanitizer --tool $(1) --kernel-name kns=corex --error-exitcode 1 \
	$(BIN)/pytest -q $(KERNEL_TESTS) -m "gpu and not large and not profiled and not overlapping"
sanitize-gpu: install
	$(RACECHECK_BUILD) COREX_BUILD_DIR=build/racecheck $(BUILD) build/racecheck
	for check in memcheck:corex_ops racecheck:build/racecheck; do \
		COREX_LIBRARY=$(CURDIR)/$${check#*:}/libcorex.so $(call sanitized,$${check%:*}) || exit 1; \
	done

# uv is many times quicker than pip at vLLM's 9 GB. Bytecode spares each process compiling vLLM anew.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(INSTALL) --compile-bytecode --upgrade-package vllm --requirements pyproject.toml --extra vllm \
		ninja 'setuptools>=77'
	touch $@

.venv/dev: .venv/ready
	$(INSTALL) --compile-bytecode --requirements pyproject.toml --extra vllm --extra dev
	touch $@

.venv/plugin: .venv/ready | library
	$(INSTALL) --no-deps --no-build-isolation --reinstall --editable .
	touch $@
