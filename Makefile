# Each target installs what it needs, into a virtual environment of this checkout.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find executor/native/src -type f)

# Only what is imported gets compiled, and then once rather than in each of the tests' many processes.
unexport PYTHONDONTWRITEBYTECODE
export PIP_COMPILE := 0

.PHONY: demo test test-jax lint bench bench-models bench-jobs bench-counters bench-server bench-native bench-live bench-retrieval bench-recommending bench-two-stages bench-explaining bench-scaling quality parity estimator-checks gpu gpu-wheels

demo: $(VENV)/installed
	$(BIN)/slotgraph demo

test: lint
	$(BIN)/pytest -q -n auto --dist worksteal

# Each minor version of JAX that pyproject.toml allows. From 0.11 on, PYTHON must be 3.12 or later.
JAX_VERSIONS ?= 0.10 0.11 0.12

test-jax: $(JAX_VERSIONS:%=test-jax-%)

test-jax-%: .venv-jax-%/installed
	.venv-jax-$*/bin/pytest -q -n auto --dist worksteal $(TESTS)

.PRECIOUS: .venv-jax-%/installed
.venv-jax-%/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv .venv-jax-$*
	.venv-jax-$*/bin/python -m pip install -q -e '.[dev]' 'jax==$*.*'
	touch $@

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/installed .venv-torch/installed .venv-paddle/installed
	$(BIN)/python -m benchmarks.step.compare --torch-python .venv-torch/bin/python \
		--paddle-python .venv-paddle/bin/python --chart docs/performance.svg

bench-models: $(VENV)/installed .venv-torch/installed
	$(BIN)/python -m benchmarks.step.bundled_models --torch-python .venv-torch/bin/python $(BENCH_MODELS)

bench-jobs: $(VENV)/installed .venv-torch/installed-jobs
	$(BIN)/python -m benchmarks.jobs.whole_jobs --data "$(SLOTGRAPH_DATA)" --peer-python .venv-torch/bin/python $(BENCH_JOBS)

bench-counters: $(VENV)/installed-dev .venv-torch/installed-trees
	$(BIN)/python -m benchmarks.jobs.counters --data "$(SLOTGRAPH_DATA)" --peer-python .venv-torch/bin/python

bench-server: $(VENV)/installed-dev .venv-fastapi/installed
	$(BIN)/python -m benchmarks.serving.server --data "$(SLOTGRAPH_DATA)" --peer-python .venv-fastapi/bin/python $(BENCH_SERVER)

bench-native: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.serving.native --data "$(SLOTGRAPH_DATA)" --other-python "$(OTHER_PYTHON)"

bench-live: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.serving.live

bench-retrieval: $(VENV)/installed-dev .venv-torch/installed
	$(BIN)/python -m benchmarks.quality.retrieval --reviews "$(SLOTGRAPH_DATA)/amazon/Beauty.txt" --torch-python .venv-torch/bin/python

bench-recommending: $(VENV)/installed-dev
	$(BIN)/python -m benchmarks.quality.recommending --data "$(SLOTGRAPH_DATA)" --week $(WEEKS)

bench-two-stages: $(VENV)/installed-dev .venv-fastapi/installed-faiss
	$(BIN)/python -m benchmarks.serving.two_stages --peer-python .venv-fastapi/bin/python

bench-explaining: $(VENV)/installed-dev
	$(BIN)/python -m pip install -q shap
	$(BIN)/python -m benchmarks.quality.explaining --data "$(SLOTGRAPH_DATA)"

bench-scaling: $(VENV)/installed
	$(BIN)/python -m benchmarks.scale.scaling --data "$(SLOTGRAPH_DATA)" $(BENCH_SCALING)

# With no network, on the machine's own Python, JAX and PyTorch. `GPU=fm` runs one piece.
GPU_REPORT ?= gpu-report

gpu: build/gpu/installed
	cp -r tests benchmarks pyproject.toml build/gpu
	cd build/gpu && $(PYTHON) -m benchmarks.step.gpu --out $(abspath $(GPU_REPORT)) $(GPU)

gpu build/gpu/installed: export PYTHONPATH := $(abspath build/gpu)
GPU_INSTALL := $(PYTHON) -m pip install -q --no-index --no-deps --no-build-isolation --upgrade --target build/gpu

# The wheels go first, since the build needs some of them.
build/gpu/installed: $(BUILD_INPUTS) $(wildcard wheels/*.whl) $(shell find slotgraph graph executor models -name '*.py')
	$(if $(wildcard wheels/*.whl),$(GPU_INSTALL) wheels/*.whl)
	@$(GPU_INSTALL) -Cbuild-dir=build/gpu-native . && cd build/gpu && $(PYTHON) -c 'import slotgraph.jobs.api' || { \
		echo 'If a library is missing: where there is a network, run `make gpu-wheels`, and bring wheels/ here.' >&2; exit 1; }
	touch $@

# Where there is a network: the libraries that the GPU's machine lacks, to take along. Its Orbax may be too old.
GPU_PYTHON ?= 3.12
GPU_LACKS ?= annotated-types pydantic yyjson==4.0.6 zlib-ng

gpu-wheels:
	$(PYTHON) -m pip download -q --only-binary=:all: --python-version $(GPU_PYTHON) -d wheels $(GPU_LACKS)
	$(PYTHON) -m pip download -q --no-deps -d wheels "$$(grep -o 'orbax-checkpoint[^"]*' pyproject.toml)"

parity: $(VENV)/installed-dev .venv-paddle/installed
	PADDLE_PYTHON=$(abspath .venv-paddle/bin/python) $(BIN)/pytest -q tests/paddle

estimator-checks: $(VENV)/installed-dev
	SLOTGRAPH_TEST_ALL_CHECKS=1 $(BIN)/pytest -q tests/slotgraph/test_estimators.py

quality: $(VENV)/installed-dev .venv-torch/installed-trees
	$(BIN)/python -m benchmarks.quality.table --data "$(SLOTGRAPH_DATA)" --torch-python .venv-torch/bin/python $(QUALITY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@ $(VENV)/installed

.venv-torch/installed:
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/python -m pip install -q torch==2.13.0 click tabulate numpy
	.venv-torch/bin/python -m pip install -q --no-deps fbgemm-gpu-cpu==1.8.0
	touch $@

.venv-torch/installed-deepctr: .venv-torch/installed
	.venv-torch/bin/python -m pip install -q scikit-learn tqdm
	.venv-torch/bin/python -m pip install -q --no-deps deepctr-torch==0.3.0
	touch $@

.venv-torch/installed-trees: .venv-torch/installed-deepctr
	.venv-torch/bin/python -m pip install -q pandas pyarrow catboost lightgbm
	touch $@

.venv-torch/installed-jobs: .venv-torch/installed-deepctr
	.venv-torch/bin/python -m pip install -q pandas 'vowpalwabbit==9.11.*' xlearn
	touch $@

.venv-fastapi/installed:
	$(PYTHON) -m venv .venv-fastapi
	.venv-fastapi/bin/python -m pip install -q fastapi 'uvicorn[standard]' orjson pandas onnxruntime
	touch $@

.venv-fastapi/installed-faiss: .venv-fastapi/installed
	.venv-fastapi/bin/python -m pip install -q faiss-cpu
	touch $@

.venv-paddle/installed:
	$(PYTHON) -m venv .venv-paddle
	.venv-paddle/bin/python -m pip install -q paddlepaddle==2.6.2 'numpy<2' setuptools
	touch $@
