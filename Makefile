# Each target sets up an environment by itself. To use one of your own instead: make test PYTHON=python3
# To choose a release of torch, which gets an environment of its own: make test TORCH=2.11.0
VENV := .venv$(if $(TORCH),-$(TORCH))
PYTHON ?= $(VENV)/bin/python
SETUP := $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/ready)
# Otherwise a machine with a GPU gets the newest, and one with none the release that CI tests with.
RELEASE := $(or $(TORCH),$(if $(shell command -v nvidia-smi),,2.13.0))
SANITIZERS := memcheck racecheck initcheck
KERNELS := sums statistics joining filling row_programs softmax norms copying padding channel_norms more_reductions \
	scans topk segments indexed windows
SANITIZED ?= $(KERNELS:%=tests/kernels/test_%.py) tests/torch/test_fuse_everyday.py
JOBS ?= auto

.PHONY: demo quick test lint bench sanitize $(SANITIZERS)

demo: $(SETUP)
	$(PYTHON) -m torch_native

quick: $(SETUP)
	$(PYTHON) -m pytest -q -n $(JOBS) --maxprocesses 4 tests/unit

test: $(SETUP)
	$(PYTHON) -m pytest -q -n $(JOBS) --maxprocesses 8 $(TESTS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from clang_format import clang_format; clang_format()" --dry-run --Werror torch_native/dispatch/cpp/*
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as lint; lint()"

bench: $(SETUP)
	$(PYTHON) -m bench

sanitize: $(SANITIZERS)

# Without the caching allocator, every tensor is an allocation of its own, whose edges the tools can see.
# API errors are left out because CUDA's bindings probe the driver for functions that it may not have.
$(SANITIZERS): $(SETUP)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $@ --error-exitcode 1 --target-processes all \
		$(if $(filter memcheck,$@),--report-api-errors no) \
		$(if $(filter initcheck,$@),,--kernel-name kns=torch_native) $(PYTHON) -m pytest -q -n $(JOBS) --maxprocesses 4 \
		-k OnGpu $(SANITIZED)

$(VENV)/ready: pyproject.toml
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install -q torch$(if $(RELEASE),==$(RELEASE))
	$(VENV)/bin/pip install -q -e ".[test,lint,cu13]"
	touch $@
