PYTHON ?= python3
BIN := .venv/bin
# Django needs Python 3.12 or later, so its tests and types have an environment of their own.
DJANGO := .tools/django
# The tests spend half their time waiting, so this many keep two cores busy.
WORKERS ?= 4
# With it, each of the tests' hundreds of processes would compile wakeq afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmarks

demo: .venv/.wakeq
	$(BIN)/wakeq demo

test: .venv/.dev $(DJANGO)/.installed
	$(BIN)/python -m tests.support.azurite
	$(BIN)/python -m tests.support.node_clients
	$(DJANGO)/bin/python -m pytest -q -p no:cacheprovider tests/django_backend >$(DJANGO)/log 2>&1 & \
	trap "kill $$!" INT TERM; \
	$(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal; others=$$?; \
	wait $$!; django=$$?; cat $(DJANGO)/log; [ $$others = 0 ] && [ $$django = 0 ]

lint: .venv/.dev $(DJANGO)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(DJANGO)/bin/python -m mypy --config-file= --strict -p wakeq.django -p examples.django_site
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

$(DJANGO)/.installed: pyproject.toml | .venv/.wakeq
	$(DJANGO)/bin/python -c "" 2>/dev/null || { \
	    rm -rf $(DJANGO); \
	    if $(BIN)/python -c "import sys; sys.exit(sys.version_info < (3, 12))"; \
	    then $(BIN)/python -m venv $(DJANGO); \
	    else micromamba create --quiet --yes --prefix $(CURDIR)/$(DJANGO) \
	        --override-channels --channel conda-forge python=3.13 pip; fi; }
	$(DJANGO)/bin/python -m pip install --quiet --upgrade "pip>=25.1"
	$(DJANGO)/bin/python -m pip install --quiet --editable ".[django]" --group django
	touch $@
