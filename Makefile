PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py

.PHONY: demo test test-slow lint bench gpu-check clean

demo: .venv/.examples .venv/.built
	$(BIN)/python -m examples.demo $(ARGS)

test: lint .venv/.built
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

# Tensors above 2^31 elements (20 GB of memory), 100,000 steps, Inductor, and every way to install.
test-slow: .venv/.dev .venv/.built
	$(BIN)/python -m pytest -q -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev .venv/.built
	$(BIN)/python -m benchmarks.run $(ARGS)

# Offline, with the machine's own Python and torch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

clean:
	rm -rf .venv build pyccr/*.so *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.examples .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --editable '.[$*]'
	touch $@ .venv/.built

.venv/.built: $(NATIVE) | $(BIN)/python
	$(BIN)/pip install --no-deps --editable .
	touch $@
