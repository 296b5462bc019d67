# Every target sets up what it needs in a virtual environment.
PYTHON ?= python3
TORCH ?= torch==2.13.0
JOBS ?= auto
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# A GPU machine often has its own build of torch, and no network. If all we need is there, we borrow it.
NEEDS := "torch transformers cuda.bindings setuptools xdist hypothesis".split()
BORROW := $(shell command -v nvidia-smi >/dev/null && \
	$(PYTHON) -c 'import importlib.util as u; assert all(map(u.find_spec, $(NEEDS)))' 2>/dev/null && echo -borrowed)
VENV := .venv$(BORROW)

.PHONY: run test test-gpu test-ops test-programs test-formats lint programs

run: $(VENV)/.ready
	$(VENV)/bin/python examples/2_decode.py

test: $(VENV)/.ready $(if $(BORROW),,.venv/for-tests/torchao programs)
	PYTHONPATH=$(CURDIR)/.venv/for-tests $(VENV)/bin/python -m pytest -n $(JOBS) $(ARGS)

test-gpu: $(VENV)/.ready
	$(VENV)/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a GPU")'
	$(VENV)/bin/python -m pytest -n $(JOBS) --maxprocesses 12 -m gpu $(ARGS)

test-ops: $(VENV)/.ready
	$(VENV)/bin/python tests/helpers/opinfo.py $(ARGS)

test-programs: $(VENV)/.ready
	$(VENV)/bin/python tests/helpers/programs.py $(ARGS)

test-formats: .venv-makers/.ready
	cd .venv-makers && bin/python ../tests/helpers/makers.py $(ARGS)

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror vdc_compiler/templates/*/*.cuh tests/helpers/host_*
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

.venv/.ready: pyproject.toml
	$(PYTHON) -m venv --upgrade-deps .venv
	.venv/bin/python -m pip install --quiet '$(TORCH)'
	@# torch's first import is slow where pip has compiled nothing, so it runs beside the rest.
	.venv/bin/python -c 'import torch._dynamo, torch._inductor.compile_fx' 2>/dev/null & \
		.venv/bin/python -m pip install --quiet '$(TORCH)' --editable '.[dev,serve,nvrtc]'
	touch $@

# The tests run kernels on the CPU with clang, and open pages in a browser.
MISSING = $(if $(shell command -v clang++),,clang) $(if $(shell command -v chromium || command -v google-chrome),,chromium)
programs:
	@[ -z "$(strip $(MISSING))" ] || \
		{ $(SUDO) apt-get -qq update && $(SUDO) apt-get -qq install --no-install-recommends $(MISSING) >/dev/null; }

# Apart from the rest, because transformers imports it wherever it finds it, and it warns beside a CPU build of torch.
.venv/for-tests/torchao: | .venv/.ready
	.venv/bin/python -m pip install --quiet --no-deps --target .venv/for-tests torchao==0.18.0

# Apart from the rest, because transformers behaves differently beside the quantizers. AutoAWQ asks for an old one.
.venv-makers/.ready: pyproject.toml
	$(PYTHON) -m venv --upgrade-deps .venv-makers
	.venv-makers/bin/python -m pip install --quiet '$(TORCH)' bitsandbytes compressed-tensors gptqmodel --editable '.[models]'
	.venv-makers/bin/python -m pip install --quiet --no-deps autoawq
	touch $@

.venv-borrowed/.ready: pyproject.toml
	$(PYTHON) -m venv --without-pip .venv-borrowed
	$(PYTHON) -c 'import sys; print(*filter(None, sys.path), sep="\n")' \
		> "$$(.venv-borrowed/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	.venv-borrowed/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
