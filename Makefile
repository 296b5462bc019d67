# Every target sets up what it needs in $(VENV). With VENV= (empty), $(PYTHON) is used as it is, packages and all.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
JOBS ?= auto

PY := $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
BIN := $(if $(VENV),$(VENV)/bin/)
READY := $(if $(VENV),$(VENV)/.ready)

.PHONY: run test test-gpu lint

run: $(READY)
	$(PY) examples/generate.py

test: $(READY)
	$(PY) -m pytest -n $(JOBS)

test-gpu: $(READY)
	$(PY) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a GPU, and torch sees none")'
	$(PY) -m pytest -n $(JOBS) --maxprocesses 8 -m gpu

lint: $(READY)
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(BIN)clang-format --dry-run --Werror vdc_compiler/templates/*.cuh tests/*.h
	$(PY) -m mypy
	$(BIN)lint-imports --no-logo

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet '$(TORCH)' --editable '.[dev,models,nvrtc]'
	touch $@
