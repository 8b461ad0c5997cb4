# Each target sets up .venv by itself. To use an environment of your own instead: make test PYTHON=python3
PYTHON ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/ready)
# A machine with no GPU gets the release that CI tests with.
TORCH ?= $(if $(shell command -v nvidia-smi),torch,torch==2.13.0)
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
	$(PYTHON) -m pytest -q -n $(JOBS) --maxprocesses 8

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

.venv/ready: pyproject.toml
	python3 -m venv .venv
	.venv/bin/pip install -q $(TORCH)
	.venv/bin/pip install -q -e ".[test,lint,cu13]"
	touch $@
