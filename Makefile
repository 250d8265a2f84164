PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
SOURCES := pyproject.toml setup.py $(shell find csrc -type f)

export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/demo.stamp
	$(BIN)/python examples/demo.py

# Two workers of two threads each, so that kernels are tested threaded; idle threads sleep instead of spinning.
test: lint
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(VENV)/bench.stamp
	$(BIN)/pytest benchmarks
	$(BIN)/python -m benchmarks.report

# Offline, and installs nothing: it runs on $(PYTHON) as that is. See docs/gpu.md.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(STAGES) $(if $(RESULTS),--results "$(RESULTS)")

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.stamp: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@
