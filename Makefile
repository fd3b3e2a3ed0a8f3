# Each target sets up what it needs in .venv. All it takes is Python 3.11 or later.
PYTHON ?= python3
PYTEST_ARGS ?= -m "not pretrained and not long"
# Where `test-versions` keeps its two environments, of about 6 GB each.
VERSIONS ?= .versions
VERSION_TESTS ?= tests/frontends tests/compat
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-long test-versions test-oldest test-newest check extension gpu-wheels

demo: .venv/.installed
	$(BIN)/rewrite demo

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

test-long:
	$(MAKE) test PYTEST_ARGS='-m "long and not pretrained"'

test-versions: test-oldest test-newest

# The oldest are the lower bounds in pyproject.toml, each taken exactly.
test-oldest: CHOICE = --constraint $(VERSIONS)/oldest.txt
test-newest: CHOICE = --upgrade --upgrade-strategy eager
test-oldest test-newest: test-%:
	test -d $(VERSIONS)/$* || $(PYTHON) -m venv $(VERSIONS)/$*
	grep -oE '[a-z-]+>=[0-9.]+' pyproject.toml | sed '/setuptools/d; s/>=/==/' > $(VERSIONS)/oldest.txt
	$(VERSIONS)/$*/bin/pip install --quiet --disable-pip-version-check $(CHOICE) \
		--editable '.[hf,lsp,triton]' pytest pytest-xdist torchao
	$(VERSIONS)/$*/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal \
		$(PYTEST_ARGS) $(VERSION_TESTS)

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
