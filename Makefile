PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmarks

demo: .venv/.wakeq
	$(BIN)/wakeq demo

test: .venv/.dev
	$(BIN)/python -m tests.support.azurite
	$(BIN)/python -m tests.support.node_clients
	$(BIN)/python -m pytest -q -n 3 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/.dev .venv/.benchmarks
	$(BIN)/python -m benchmarks

.venv/.wakeq: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.benchmarks: .venv/.%: .venv/.wakeq
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
