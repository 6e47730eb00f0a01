PYTHON ?= python3.15
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/python -m cgpo_lightning fit --config configs/quickstart.yaml --data.rounds=4

test: .venv/installed
	$(BIN)/python -m pytest -n 2 -q

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	@# pip would compile on one core. Some libraries ship files that are not meant to compile.
	$(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib src || true
	touch $@
