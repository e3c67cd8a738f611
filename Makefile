# Each target creates the environment and installs what it needs, once.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)

# torch-npu lives beside the environment, so that a path variable chooses the lane.
TORCH_NPU := torch-npu==2.13.0
VENDOR_LANE := PYTHONPATH="$(VENV)/torch-npu"
# CI must not pass by skipping a lane.
NO_VENDOR_LANE := echo "Skipping the vendor lane: torch-npu needs a CPU build of torch."; [ -z "$$CI" ]
HAS_VENDOR_LANE := $(VENDOR_LANE) python -c \
	'import sys, npu_strategy._sim as sim; sys.exit(bool(sim.choose().problems()))'
vendor = if $(HAS_VENDOR_LANE); then $(VENDOR_LANE) $(1); else $(NO_VENDOR_LANE); fi

CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-full release-check lint format native clean

demo: native
	NPU_STRATEGY_CONFIG=sim python examples/digits.py

test: native .venv/torch-npu/.installed
	pytest
	$(call vendor,pytest -m smoke)

test-full: native .venv/torch-npu/.installed
	pytest -m full
	$(call vendor,pytest -m 'not (smoke or no_device or release)')

release-check: native .venv/torch-npu/.installed
	pytest -m release
	$(call vendor,pytest -m 'release and not no_device')

lint: native .venv/torch-npu/.installed
	ruff check
	ruff format --check
	mypy
	lint-imports --no-cache
	clang-format --dry-run --Werror $(CPP_FILES)
	$(VENDOR_LANE) TORCH_DEVICE_BACKEND_AUTOLOAD=0 python .ci/check_cpp.py

format: .venv/.installed
	ruff check --fix-only
	ruff format
	clang-format -i $(CPP_FILES)

native: .venv/.editable
	@ninja --quiet -C build/native

clean:
	rm -rf build .venv/.editable npu_strategy/_lib npu_strategy/*.so

.venv/.installed: requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -r requirements-dev.txt
	touch $@

.venv/.editable: .venv/.installed setup.py pyproject.toml npu_strategy.pth
	.venv/bin/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

.venv/torch-npu/.installed: | .venv/.installed
	.venv/bin/pip install --quiet --no-deps --upgrade --target .venv/torch-npu $(TORCH_NPU)
	touch $@
