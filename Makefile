PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs wheel bench

demo: .venv/installed
	$(BIN)/jaxcoda demo

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict --quiet

# Builds the wheel, and runs its demo in a clean environment outside the checkout.
wheel: .venv/installed
	rm -rf dist
	$(BIN)/python -m build --wheel
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && $(PYTHON) -m venv "$$folder/env" \
		&& "$$folder/env/bin/python" -m pip install --quiet dist/*.whl && cd "$$folder" && env/bin/jaxcoda demo

# DATA is a folder with gemas.csv, fish.csv and orange_juice.csv.gz; work on a missing table is skipped.
# ROWS="wide tall" runs those rows alone, and leaves the docs as they are.
bench: .venv/installed
	$(BIN)/python benchmarks/speed.py $(or $(ROWS),--write) $(if $(DATA),--data "$(DATA)")
	$(if $(ROWS),,$(BIN)/python benchmarks/scale.py --write)
	$(if $(ROWS),,$(BIN)/python benchmarks/calls.py --write)

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
