PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# The tests start hundreds of interpreters, each of which would otherwise compile Rollick's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-system test-kernels lint bench gpu-check

demo: .venv/.base
	$(BIN)/rollick train CartPole-v1 --seed 0

TESTS := $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
test: .venv/.dev
	$(TESTS) -m "not system"

# The manual's code, Ray, Lightning, ONNX, Jupyter, and runs whose processes are killed.
test-system: .venv/.dev
	$(TESTS) -m system

# The kernels with bounds checking on, and at each vector width. Every line compiles them anew.
KERNEL_TESTS := $(BIN)/python -m pytest --quiet --numprocesses 2 tests/kernels tests/engines
test-kernels: .venv/.dev
	NUMBA_BOUNDSCHECK=1 $(KERNEL_TESTS)
	_ROLLICK_TEST_VECTOR_WIDTH=4 $(KERNEL_TESTS)
	_ROLLICK_TEST_VECTOR_WIDTH=8 $(KERNEL_TESTS)
	_ROLLICK_TEST_VECTOR_WIDTH=16 $(KERNEL_TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python benchmarks/speed.py $(ARGS)

# The checks that need a GPU, which are skipped without one, and how the work scales with the cores.
gpu-check: .venv/.dev
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) '.[dev]'
	touch $@
