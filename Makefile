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

.PHONY: demo test test-quick test-clang test-wheel lint docs bench gpu-check vit-bert-experiment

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
