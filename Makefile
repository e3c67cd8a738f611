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

# Other releases of torch-npu. Each gets a conda environment, with this package installed in it.
RELEASES := 2.7.1.post11 2.10.0.post7 2.14.0
SITE_RELEASE := 2.10.0.post7
VENDOR_TESTS := not (no_device or release)
release = PATH="$(VENV)/torch-npu-$(1)/bin:$$PATH"

CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-full test-releases release-check lint format native clean

demo: native
	NPU_STRATEGY_CONFIG=sim python examples/digits.py

test: native .venv/torch-npu/.installed
	pytest
	$(call vendor,pytest -m smoke)

test-full: native .venv/torch-npu/.installed
	pytest -m full
	$(call vendor,pytest -m '$(VENDOR_TESTS) and not smoke')
	$(MAKE) test-releases RELEASES=$(SITE_RELEASE) VENDOR_TESTS=smoke

test-releases: $(RELEASES:%=test-release-%)

# setuptools never removes a file from its copy of the package, so that copy is made anew. Each
# environment has a build directory of its own, since it may have a compiler of its own.
test-release-%: .venv/torch-npu-%/.installed
	rm -rf build/$*/lib.*
	printf '[build]\nbuild_base = build/$*\n' > $(<D)/setup.cfg
	$(call release,$*) DIST_EXTRA_CONFIG=$(<D)/setup.cfg pip install --quiet --no-build-isolation --no-deps .
	$(call release,$*) pytest -m '$(VENDOR_TESTS)' $(TESTS)

release-check: native .venv/torch-npu/.installed test-releases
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

.PRECIOUS: .venv/torch-npu-%/.installed
.venv/torch-npu-%/.installed: requirements-dev.txt
	.ci/release_environment $* $(CURDIR)/$(@D)
	touch $@
