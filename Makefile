PYTHON ?= python3
VENV ?= .venv
# Extras to install, such as `make test EXTRAS=dev,parity` or `make demo EXTRAS=cuda`.
# The demo needs none, and the other targets need the development tools.
EXTRAS ?= $(if $(filter-out demo,$(MAKECMDGOALS)),dev)
BIN = $(VENV)/bin
INSTALLED = $(VENV)/installed-$(EXTRAS)

.PHONY: demo test test-slow test-reproductions test-lowest lint

demo: $(INSTALLED)
	$(BIN)/turnax train game

test: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow and not reproduction"

test-slow: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 4 -m slow

test-reproductions: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 4 -m reproduction tests/scripts

# Checks setup.cfg's lower bounds, on tests that between them use each library. The test that is
# left out makes its input with pyarrow, whose older releases order a struct's fields by name.
LOWEST = .venv-lowest
LOWEST_TESTS = tests/test_released.py tests/envs/kit/test_tools.py $(addprefix tests/experiments/, \
	config core/test_buckets.py core/test_statistics.py data/test_layouts.py \
	evaluation/test_endpoint.py models/test_loading.py models/test_templates.py \
	runs/test_trackers.py serving/test_apis.py serving/test_upstream.py studies/test_compare.py \
	tasks/test_discrete.py tasks/test_sop_bench.py tasks/test_textarena.py tasks/test_workers.py)

test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable '.[gcs,mlflow,openai,s3,serve,sop-bench,textarena]'
	$(LOWEST)/bin/uv pip freeze --python $(LOWEST) --exclude-editable > $(LOWEST)/versions.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/versions.txt \
		anthropic flask flask-cors gcp-storage-emulator 'moto[s3]' pytest
	$(LOWEST)/bin/pytest -m "not slow" -k "not arrow_has_given_one_type" $(LOWEST_TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports --no-cache

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	touch $@
