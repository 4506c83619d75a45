PYTHON ?= python3
BIN := .venv/bin
export PHOTOS

.PHONY: install demo test lint bench

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python docs/demo.py

test: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The vector benchmark needs a PostgreSQL with pgvector and cube.
.peers:
	micromamba create --yes --quiet --prefix ./.peers --channel conda-forge postgresql=18 pgvector

bench: install .peers
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[bench,learned]'
	EULERDB_PG_BIN=.peers/bin $(BIN)/python benchmarks/vectors.py $(PARTS)
