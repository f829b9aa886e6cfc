# Each target does all its own set-up, in .venv. VENV names another environment to use or create.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
BUILD := $(INSTALL) --no-build-isolation --verbose
HAS_GPU := $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'
NATIVE := $(shell find csrc cutlass_ops/include examples tests tools -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
export PATH := $(BIN):$(PATH)

.PHONY: demo test sanitize lint format build

demo: $(VENV)/.ready
	@if $(HAS_GPU); then $(MAKE) --no-print-directory build; else \
	  echo "There is no GPU, so the kernels are not compiled."; \
	  CUTLASS_OPS_KERNELS=none $(BUILD) --editable .; fi
	$(INSTALL) --quiet transformers
	$(BIN)/python examples/demo.py

# A build for Hopper alone would leave out some kernels.
test sanitize: export CUTLASS_OPS_KERNELS ?= all

test: build
	$(INSTALL) --quiet --group test
	$(BIN)/python -m pytest

sanitize: build
	$(BIN)/python tools/sanitize.py

build: $(VENV)/.ready
	@compiler=$$(PYTHONPATH=csrc $(BIN)/python -m builder.toolkit) && \
	  if [ -n "$$compiler" ]; then $(INSTALL) "$$compiler"; fi
	$(BUILD) --editable .

lint: $(VENV)/.ready
	$(INSTALL) --quiet --group lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror $(NATIVE)
	$(BIN)/mypy

format: $(VENV)/.ready
	$(INSTALL) --quiet --group lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

$(VENV)/.ready:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1' 'setuptools>=77' ninja numpy 'torch>=2.11'
	touch $@
