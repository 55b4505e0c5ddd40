PYTHON ?= python3
VENV ?= .venv
# Extras to install, such as `make test EXTRAS=dev,parity` or `make demo EXTRAS=cuda`.
# The demo needs none, and the other targets need the development tools.
EXTRAS ?= $(if $(filter-out demo,$(MAKECMDGOALS)),dev)
BIN = $(VENV)/bin
INSTALLED = $(VENV)/installed-$(EXTRAS)

.PHONY: demo test test-slow test-reproductions lint

demo: $(INSTALLED)
	$(BIN)/turnax train game

test: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow and not reproduction"

test-slow: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 4 -m slow

test-reproductions: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 4 -m reproduction tests/scripts

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports --no-cache

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	touch $@
