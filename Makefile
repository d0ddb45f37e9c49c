SHELL := bash
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# A strict editable install links file by file, which mypy needs. So it is redone when files come or go.
FOLDERS := $(shell find api benchmarks calibration data diagnostics engine export geometry models plugins training -type d -not -name __pycache__)
SOURCES := pyproject.toml setup.py CMakeLists.txt $(FOLDERS) $(wildcard plugins/roi_align*)
INSTALL = $(BIN)/pip install --quiet --config-settings editable_mode=strict --editable

.PHONY: demo test test-slow test-oldest lint gpu-check

demo: .venv/demo.stamp
	$(BIN)/diffdet demo --out demo
	@# With the GPU hidden it builds for every RTX card, also on a machine whose own GPU TensorRT-RTX does not serve.
	@if $(BIN)/pip show tensorrt-rtx >/dev/null 2>&1; then CUDA_VISIBLE_DEVICES= $(BIN)/diffdet build --precision fp16; fi

# The tests over the stand-in for the CUDA driver need processes of their own.
test: .venv/dev.stamp .venv/pycuda.stamp
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --stand-in
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

test-slow: .venv/dev.stamp
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m slow -rP

# The runtime as JetPack 6 has it: Python 3.10 and NumPy 1, without PyTorch.
OLDEST ?= python3.10
test-oldest:
	$(OLDEST) -m venv build/oldest
	build/oldest/bin/pip install --quiet ".[build-rtx,cuda12,dask,geo]" "numpy==1.26.*" hypothesis pytest shapely
	OMP_NUM_THREADS=1 build/oldest/bin/pytest -m "not slow" -k "not torch and not kernel and not safetensors and not real_images" \
		tests/api tests/calibration tests/data tests/engine tests/geometry/test_{average_precision,boxes,suppression,tiles}.py \
		tests/benchmarks/test_{accuracy,report}.py tests/diagnostics tests/test_examples.py --ignore tests/engine/test_unexported.py

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p diffdet

# Runs offline and installs nothing, in .venv if there is one and otherwise in the Python at hand. PARTS picks some of it.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(PARTS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip

.venv/demo.stamp: $(SOURCES) | $(BIN)/pip
	$(INSTALL) ".[build-rtx]"
	@touch $@

.venv/pycuda.stamp: tests/stand_in/install_pycuda.py | .venv/dev.stamp
	$(BIN)/python $<
	@touch $@

.venv/dev.stamp: $(SOURCES) | $(BIN)/pip
	$(INSTALL) ".[dev]"
	$(BIN)/pip install --quiet --no-deps "trackers>=2.6.1"
	@touch $@ .venv/demo.stamp
