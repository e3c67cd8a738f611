# Each target creates the environment and installs what it needs, once.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
# Without cached bytecode, each of the tests' many processes would compile this package again.
unexport PYTHONDONTWRITEBYTECODE

# torch-npu lives beside the environment, so that a path variable chooses the lane.
TORCH_NPU := torch-npu==2.13.0
VENDOR_LANE := PYTHONPATH="$(VENV)/torch-npu"
# CI must not pass by skipping a lane.
NO_VENDOR_LANE := echo "Skipping the vendor lane: torch-npu needs a CPU build of torch."; [ -z "$$CI" ]
HAS_VENDOR_LANE := $(VENDOR_LANE) python -c \
	'import sys, npu_strategy._sim as sim; sys.exit(bool(sim.choose().problems()))'
vendor = if $(HAS_VENDOR_LANE); then $(VENDOR_LANE) $(1); else $(NO_VENDOR_LANE); fi

# One worker for each core. Each takes whole files, whose tests share fixtures and processes.
PYTEST := OMP_NUM_THREADS=1 pytest --quiet --numprocesses auto --dist loadfile
# Collecting every test file would take longer than the smoke tests do, and so would more workers.
SMOKE = OMP_NUM_THREADS=1 pytest --quiet -m 'smoke and not full' \
	$(shell grep -rl --include='test_*.py' mark.smoke tests)
# Runs two commands at once, since tests often wait. The second one's output is shown afterwards.
side_by_side = log=$$(mktemp); ($(2)) >$$log 2>&1 & \
	($(1)); first=$$?; wait $$!; second=$$?; cat $$log; rm $$log; [ $$first$$second = 00 ]

# Other releases of torch-npu. Each gets a conda environment, with this package installed in it.
RELEASES := 2.7.1.post11 2.10.0.post7 2.14.0
SITE_RELEASE := 2.10.0.post7
# Runs a command in one of the other environments, all of which live inside .venv.
inside = PATH="$(VENV)/$(1)/bin:$$PATH"
release = $(call inside,torch-npu-$(1))
# Installs this package in one of them. setuptools never removes a file from its copy of the package,
# so that copy is made anew. Each has a build directory of its own, since it may have its own compiler.
define install_inside
	rm -rf build/$(1)/lib.*
	printf '[build]\nbuild_base = build/$(1)\n' > .venv/$(1)/setup.cfg
	$(call inside,$(1)) DIST_EXTRA_CONFIG=.venv/$(1)/setup.cfg pip install --quiet --no-build-isolation --no-deps .
endef

CPP_FILES = $(shell find csrc tests -name '*.cpp' -o -name '*.h')

.PHONY: demo test test-full test-releases release-check lint format native clean
.PHONY: release-built-in release-vendor release-one-lane
.PHONY: test-aarch64 test-newest-torch newest-torch site-release full-built-in full-vendor full-site-release

demo: native
	NPU_STRATEGY_CONFIG=sim python examples/digits.py

test: native .venv/torch-npu/.installed
	@$(call side_by_side,$(PYTEST),$(call vendor,$(SMOKE)))

test-full: native .venv/torch-npu/.installed site-release
	@$(call side_by_side,$(MAKE) full-built-in,$(MAKE) full-site-release full-vendor)

site-release: .venv/torch-npu-$(SITE_RELEASE)/.installed

full-built-in:
	$(PYTEST) --durations=10 -m full --ignore tests/install

full-vendor:
	$(call vendor,$(PYTEST) --durations=10 -m 'not (no_device or one_lane or release) and (full or not smoke)')

# The wheel's test leaves its wheel behind, and the same one must then serve another torch.
full-site-release:
	pytest --quiet -m full tests/install
	$(call release,$(SITE_RELEASE)) pip install --quiet --force-reinstall --no-deps build/wheel/*.whl
	$(call release,$(SITE_RELEASE)) $(SMOKE)

test-aarch64: .venv/aarch64/.installed
	.ci/aarch64_tests "$(VENV)/aarch64" $(TESTS)

test-releases: $(RELEASES:%=test-release-%)

test-release-%: .venv/torch-npu-%/.installed
	$(call install_inside,torch-npu-$*)
	$(call release,$*) $(PYTEST) -m 'not (no_device or release)' $(TESTS)

# The built-in lane on the torch that `pip install .` fetches today.
test-newest-torch: newest-torch
	$(call inside,newest-torch) $(PYTEST) $(TESTS)

newest-torch: .venv/newest-torch/.installed
	.venv/newest-torch/bin/pip install --quiet --upgrade torch
	$(call install_inside,newest-torch)
	@.venv/newest-torch/bin/pip list | grep '^torch '

# This takes hours, so each part is a target that can be run alone. `make --keep-going` runs them all
# whatever fails.
release-check: test-releases test-newest-torch test-aarch64 release-built-in release-vendor release-one-lane

release-built-in: native
	pytest -m release $(TESTS)

release-vendor: native .venv/torch-npu/.installed
	$(call vendor,pytest -m 'release and not no_device' $(TESTS))

release-one-lane: native .venv/torch-npu/.installed
	$(call vendor,$(PYTEST) -m 'one_lane and not release' $(TESTS))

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

# ninja cannot join the job server of `make --jobs`, and would complain.
native: .venv/.editable
	@MAKEFLAGS= ninja --quiet -C build/native

clean:
	rm -rf build .venv/.editable npu_strategy/_lib npu_strategy/*.so

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: requirements-dev.txt | .venv/bin/pip
	.venv/bin/pip install --quiet -r requirements-dev.txt
	touch $@

.venv/.editable: .venv/.installed setup.py pyproject.toml npu_strategy.pth
	.venv/bin/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

.venv/torch-npu/.installed: | .venv/.installed
	.venv/bin/pip install --quiet --no-deps --upgrade --target .venv/torch-npu $(TORCH_NPU)
	touch $@

.PRECIOUS: .venv/torch-npu-%/.installed
.venv/torch-npu-%/.installed: requirements-dev.txt | .venv/bin/pip
	.ci/release_environment $* $(CURDIR)/$(@D)
	touch $@

.venv/newest-torch/.installed: requirements-dev.txt
	$(PYTHON) -m venv $(@D)
	sed -e '/^torch==/d' -e '/^# Linters/,$$d' $< > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet torch -r $(@D)/requirements.txt
	touch $@

.venv/aarch64/.installed: requirements-dev.txt .ci/aarch64_environment | .venv/.installed
	.ci/aarch64_environment "$(VENV)/aarch64" $(shell grep -E '^(ninja|numpy|psutil|pydantic|pytest|pytest-timeout|PyYAML)==' $<)
	touch $@
