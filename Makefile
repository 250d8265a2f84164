PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
SOURCES := pyproject.toml setup.py $(shell find csrc -type f)
OLDEST := torch==2.11.* triton==3.6.* transformers==5.17.*

# Two workers of one thread each. The op tests take a second thread, which sleeps when idle instead of spinning.
THREADS := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE
PYTEST := pytest --numprocesses 2 --dist worksteal

export PATH := $(CURDIR)/$(BIN):$(PATH)
# Packages are installed uncompiled, so without bytecode every test process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-clang test-arm rank-loops test-wheel lint docs bench gpu-check vit-bert-experiment

demo: $(VENV)/demo.stamp
	$(BIN)/python examples/demo.py

test: lint docs
	$(THREADS) $(BIN)/$(PYTEST)

test-quick: lint
	$(THREADS) $(BIN)/$(PYTEST) -m "not (slow or toolchain or hub)" -k "not interpreter"

# In a copy of the package, so that the checkout keeps its own build.
test-clang: $(VENV)/dev.stamp
	rm -rf build/clang
	CXX=clang++ VITFAST_NO_CUDA=1 $(BIN)/python setup.py --quiet build --build-lib build/clang --build-temp build/clang.o
	cp -r tests pyproject.toml build/clang
	cd build/clang && $(THREADS) $(PYTEST) -m "not toolchain" -k "native and not compiled" tests/ops

# Arm's own Python and torch, under qemu. The compiler and ninja that they call are this machine's.
ARM := $(CURDIR)/build/arm
ARM_PYTHON := PYTHONPATH=$(ARM)/packages qemu-aarch64 -cpu max,sve=off,sme=off,pauth=off -L $(ARM)/root $(ARM)/root/usr/bin/python3
ARM_CXX := aarch64-linux-gnu-g++
ARM_TESTS := tests/nn/test_precisions.py $(patsubst %,tests/ops/test_%.py,linear attention add_layer_norm patch_embed gradient_mask native_program)

test-arm: $(ARM)/packages/torch
	rm -rf $(ARM)/lib
	CXX="$(ARM_CXX) -idirafter $(ARM)/root/usr/include" VITFAST_NO_CUDA=1 $(ARM_PYTHON) \
		setup.py --quiet build --build-lib $(ARM)/lib --build-temp $(ARM)/objects
	cp -r tests pyproject.toml $(ARM)/lib
	cd $(ARM)/lib && $(THREADS) $(ARM_PYTHON) -m pytest -k "native-neon and not compiled" $(ARM_TESTS)

$(ARM)/packages/torch: | $(VENV)/dev.stamp
	tests/support/arm/prepare.sh $(ARM)

rank-loops: $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks.inner_loops

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# A broken link or anchor, or a page that the navigation lacks, is an error.
docs: $(VENV)/dev.stamp
	$(BIN)/mkdocs build

# Rows with a target come first, and each is saved as it ends. MINUTES=20 starts no row after that.
bench: $(VENV)/bench.stamp
	env -u OMP_WAIT_POLICY $(BIN)/pytest benchmarks --benchmark-quiet $(if $(MINUTES),--minutes $(MINUTES))
	$(BIN)/python -m benchmarks.report

# Offline, and installs nothing: it runs on $(PYTHON) as that is. See docs/gpu.md.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(STAGES) $(if $(RESULTS),--results "$(RESULTS)")

# One binary under two sets of versions. The tests are copied, so that they import the wheel and not the sources.
test-wheel: $(VENV)/dev.stamp
	rm -rf build/wheel
	$(BIN)/python -m build --outdir build/wheel
	cp -r tests pyproject.toml build/wheel
	cd build/wheel && for pins in "$(OLDEST)" ""; do \
		$(PYTHON) -m venv --clear venv && \
		venv/bin/pip install --quiet --no-compile "$$(ls *.whl)[dev]" $$pins && \
		$(THREADS) venv/bin/$(PYTEST) -m "not toolchain" tests/ops || exit 1; \
	done

vit-bert-experiment: $(VENV)/experiment.stamp
	$(BIN)/python examples/vit_bert_experiment.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.stamp: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@
