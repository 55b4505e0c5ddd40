PYTHON ?= python3
VENV ?= .venv
# Extras to install, such as `make test EXTRAS=dev,parity` or `make demo EXTRAS=cuda`.
# The demo needs none, and the other targets need the development tools.
EXTRAS ?= $(if $(filter-out demo,$(MAKECMDGOALS)),dev)
BIN = $(VENV)/bin
INSTALLED = $(VENV)/installed-$(EXTRAS)

.PHONY: demo test test-slow test-large test-reproductions test-gpu-compile h100-report test-lowest lint

demo: $(INSTALLED)
	$(BIN)/turnax train game

test: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m "not slow and not reproduction and not gpu_compile and not large"

test-slow: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 4 -m slow

# It needs EXTRAS=dev,parity and 16 GB, and the optimisations that tests/conftest.py turns off.
test-large: $(INSTALLED)
	$(BIN)/pytest --noconftest -m large tests/experiments/models/test_granite.py

test-reproductions: $(INSTALLED)
	$(BIN)/pytest -n auto --maxprocesses 4 -m reproduction tests/scripts

# These two compile for an H100 on any Linux machine, and need Python 3.12. JAX's CUDA plug-in gets
# a folder of its own, so that nothing else looks for a GPU. tests/conftest.py would turn the
# compiler's optimisations off.
CUDA = $(abspath $(VENV))/cuda-compiler
FOR_H100 = PYTHONPATH=$(CUDA) PATH=$(CUDA)/nvidia/cu13/bin:$$PATH JAX_PLATFORMS=cpu \
	JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 XLA_FLAGS=--xla_gpu_cuda_data_dir=$(CUDA)/nvidia/cu13

test-gpu-compile: $(CUDA)/installed
	$(FOR_H100) $(BIN)/pytest --noconftest tests/test_h100.py

h100-report: $(CUDA)/installed
	$(FOR_H100) $(BIN)/python scripts/estimate_h100.py > scripts/reports/results/h100.json
	$(BIN)/python scripts/write_docs.py

$(CUDA)/installed: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --constraint constraints.txt --target $(CUDA) \
		jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvcc nvidia-nvvm
	touch $@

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
