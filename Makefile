# Each target sets up what it needs in .venv. All it takes is Python 3.11 or later.
PYTHON ?= python3
PYTEST_ARGS ?= -m "not pretrained and not long"
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-long check extension gpu-wheels

demo: .venv/.installed
	$(BIN)/rewrite demo

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

test-long:
	$(MAKE) test PYTEST_ARGS='-m "long and not pretrained"'

check: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The VS Code extension, as dist/rewrite-rules.vsix. It needs Node.js 20 or later.
extension:
	mkdir -p dist
	cp LICENSE editors/vscode/
	cd editors/vscode && npm install --no-package-lock --no-audit --no-fund && npm run package

# What benchmarks/gpu.py needs beside PyTorch and its Triton, for a machine with no network.
gpu-wheels:
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --only-binary :all: \
		--platform any --dest .wheels lark rich pytest pytest-xdist

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable '.[dev,triton]'
	touch $@
