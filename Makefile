MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
# More flags for `relight serve`, or for pytest.
ARGS ?=

# Each environment is an editable install, so only a change to one of these needs a new build.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/*/*.*)

.PHONY: serve test lint check-kernels clean

serve: .venv/base-installed
	.venv/bin/relight serve "$(MODEL)" $(ARGS)

test: .venv/dev-installed
	.venv/bin/python -m pytest $(ARGS)

lint: .venv/dev-installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Under sanitizers, and for Arm under emulation. ARGS may name some of address, thread and neon.
check-kernels:
	tests/kernels/check.sh $(ARGS)

clean:
	rm -rf .venv build dist

.venv/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "relight needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/base-installed: $(BUILD_INPUTS) | .venv/bin/pip
	.venv/bin/pip install --editable .
	touch $@

.venv/dev-installed: $(BUILD_INPUTS) | .venv/bin/pip
	.venv/bin/pip install --editable ".[dev]"
	touch $@ .venv/base-installed
