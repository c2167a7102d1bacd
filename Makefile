PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
OLDEST := .venv-oldest
PYTEST_OPTIONS := -n 2 --dist worksteal

.PHONY: demo test test-slow test-gpu test-oldest test-install bench bench-gpu peers

demo: $(INSTALLED)
	$(BIN)/python examples/gpt_lightning.py
	$(BIN)/python examples/gpt_transformers.py

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest $(PYTEST_OPTIONS) -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest $(PYTEST_OPTIONS) -m slow

test-gpu: $(INSTALLED)
	$(BIN)/pytest -m gpu

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest $(PYTEST_OPTIONS)

test-install:
	PYTHON=$(PYTHON) tests/install/check.sh

bench: peers
	$(BIN)/python -m benchmarks.step_cost
	$(BIN)/python -m benchmarks.slow_steps
	$(BIN)/python -m benchmarks.large_inputs
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.saves
	$(BIN)/python -m benchmarks.saves --ranks 2 --megabytes 50 500
	$(BIN)/python -m benchmarks.subclass_saves
	$(BIN)/python -m benchmarks.spikes
	$(BIN)/python -m benchmarks.overlap
	$(BIN)/python -m benchmarks.auto_saves
	$(BIN)/python -m benchmarks.tensor_stats
	$(BIN)/python -m benchmarks.tensorlog
	$(BIN)/python -m benchmarks.log_calls
	$(BIN)/python -m benchmarks.launch
	$(BIN)/python -m benchmarks.hangs
	$(BIN)/python -m benchmarks.command
	$(BIN)/python -m benchmarks.control
	$(BIN)/python -m benchmarks.advice

bench-gpu: peers
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/python -m benchmarks.gpu --jobs gpt2 --variants NanGuard guards
	$(BIN)/python -m benchmarks.gpu --jobs gpt2 --variants NanGuard guards --fused
	$(BIN)/python -m benchmarks.gpu_verdicts
	$(BIN)/python -m benchmarks.step_cost --device cuda
	$(BIN)/python -m benchmarks.saves --device cuda
	$(BIN)/python -m benchmarks.overlap --device cuda
	$(BIN)/python -m benchmarks.tensor_stats --device cuda
	$(BIN)/python -m benchmarks.advice --device cuda

.PHONY: docs
docs: $(INSTALLED)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

peers: $(INSTALLED)
	$(BIN)/pip install -q -c constraints.txt -e '.[bench]'

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

$(OLDEST)/.installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q -c constraints-oldest.txt -e '.[test]'
	touch $@
