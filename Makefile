PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-lowest test-slow lint bench install

demo: .venv/installed
	$(BIN)/forklab run quickstart

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2

# The model and the trainer lean most on torch and transformers, so they also run on the oldest ones allowed.
test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pytest -q -n 2 tests/model tests/train

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The public data files are downloaded, unless a folder of them lies beside the clone.
bench: export FORKLAB_MIRROR ?= $(wildcard ../shared/data)
bench: .venv/installed-dev
	@$(BIN)/python benchmarks/speed/run.py $(ARGS)

install: .venv/installed

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[dev]'
	touch $@ .venv/installed

# Each `NAME>=VERSION` in pyproject.toml is installed at exactly that version.
.venv-lowest/installed: pyproject.toml
	$(PYTHON) -m venv .venv-lowest
	grep -oE '"[A-Za-z_.-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt \
		--editable '.[lora]' trl pytest pytest-xdist
	touch $@
