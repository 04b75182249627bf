# `make demo` and `make test` set everything up in .venv. `make demo MODEL=<checkpoint>` serves a real model.
PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(wildcard kernels/*/*)

.PHONY: demo test lint install

demo: install
	$(BIN)/corex-ops demo $(MODEL)

test: lint
	$(BIN)/pytest -q $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

install: corex_ops/libcorex.so

# uv is many times quicker than pip at vLLM's 9 GB. Bytecode spares each process compiling vLLM anew.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--requirements pyproject.toml --extra vllm --extra dev
	touch $@

corex_ops/libcorex.so: .venv/ready setup.py $(KERNELS)
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --no-build-isolation --reinstall --editable .
	touch $@
