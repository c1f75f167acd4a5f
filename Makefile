PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest

HOSTS := web view oldest-runtime floors pythons ray gpu-wheel large-model install array-api

.PHONY: demo test lint docs sweep differential operators bench test-peers $(HOSTS:%=test-%)
.PHONY: test-cuda test-cuda-stand-in cuda-kernels test-webgpu test-webgpu-models test-engines

$(VENV)/.has-%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e ".[cpu,$*]"
	touch $@

$(VENV)/.has-base: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e ".[cpu]"
	touch $@

.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-base
	$(BIN)/onnxgrad demo

test: $(VENV)/.has-dev
	$(PYTEST) -q -n 2

# mypy and import-linter cannot follow package-dir, so they read a copy in the installed layout.
lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint && mkdir -p build/lint && cp -rp api build/lint/onnxgrad
	cp -rp builder gradgen export runtime build/lint/onnxgrad/
	$(BIN)/mypy build/lint/onnxgrad
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache

docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs/site . build/docs

OPERATOR_TESTS := tests/builder/importer tests/builder/test_operators.py \
	tests/builder/test_paddle_operators.py tests/gradgen/test_every_operator.py tests/gradgen/test_linalg.py
# These assert which form a size gets.
TESTS_OF_FORMS := long_static_length or keeps_its_weights_packed

sweep: $(VENV)/.has-dev
	$(PYTEST) -q -s -m sweep
	$(PYTEST) -q -n 2 --low-thresholds $(OPERATOR_TESTS) -k "not ($(TESTS_OF_FORMS))"

differential: $(VENV)/.has-dev
	$(PYTEST) -q -n 2 -m differential

operators: $(VENV)/.has-dev
	$(BIN)/python docs/generate_operators.py

test-peers: $(VENV)/.has-dev $(VENV)/.has-peers $(VENV)/.has-examples $(VENV)/.has-train $(VENV)/.has-casadi $(VENV)/.has-ase
	$(PYTEST) -q -m peers

test-ray test-web test-view test-array-api: $(VENV)/.has-hosts
test-view: $(VENV)/.has-peers

$(HOSTS:%=test-%): test-%: $(VENV)/.has-dev
	$(PYTEST) -q -m hosts tests/hosts/test_$(subst -,_,$*).py

# An environment of its own, since the cpu wheel installed over the gpu wheel removes CUDA.
test-cuda:
	test -x $(VENV)-gpu/bin/pip || $(PYTHON) -m venv $(VENV)-gpu
	$(VENV)-gpu/bin/pip install --quiet -e ".[gpu,dev]"
	$(VENV)-gpu/bin/pytest -q --provider cuda

# Without the gpu extra, whose real CUDA libraries would be loaded in place of the stand-in's.
$(VENV)-stand-in/.ready: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -e ".[dev]" onnxruntime-gpu
	touch $@

STAND_IN := tests/hosts/cuda_stand_in/run $(VENV)-stand-in/bin/python

# The numbers come from the CPU, and each file is rehearsed on the CUDA provider beside it.
test-cuda-stand-in: $(VENV)-stand-in/.ready
	$(STAND_IN) -m pytest -q --provider cpu

cuda-kernels: $(VENV)-stand-in/.ready
	mkdir -p build
	$(STAND_IN) scripts/cuda_kernels.py > build/kernels.py
	mv build/kernels.py runtime/cuda/kernels.py

# OpenVINO goes without its dependencies, which adds only the package that reports its use.
$(VENV)-engines/.ready: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -e ".[cpu,dev]" tract opencv-python-headless MNN emx-onnx-cgen \
		iree-base-compiler iree-base-runtime huggingface_hub
	$(@D)/bin/pip install --quiet --no-deps openvino
	touch $@

test-engines: $(VENV)-engines/.ready
	$(VENV)-engines/bin/pytest -q -s -m hosts tests/hosts/test_engines.py

# Mesa's software driver for Vulkan. Debian 12's is too old for the provider.
LAVAPIPE ?= $(CURDIR)/build/lavapipe
DRIVER := $(LAVAPIPE)/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json
ON_LAVAPIPE := ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 VK_DRIVER_FILES=$(DRIVER) \
	LD_LIBRARY_PATH=$(LAVAPIPE)/lib XDG_RUNTIME_DIR=$(LAVAPIPE)

$(DRIVER):
	micromamba create --yes --quiet --prefix $(LAVAPIPE) -c conda-forge mesa-lavapipe libvulkan-loader

test-webgpu: $(VENV)/.has-dev $(VENV)/.has-webgpu $(DRIVER)
	$(ON_LAVAPIPE) $(PYTEST) -q --provider webgpu

test-webgpu-models: $(VENV)/.has-dev $(VENV)/.has-webgpu $(VENV)/.has-peers $(DRIVER)
	$(ON_LAVAPIPE) $(PYTEST) -q --provider webgpu -m peers tests/peers/test_vision.py \
		tests/peers/test_language.py

bench: $(VENV)/.has-peers $(VENV)/.has-train
	$(BIN)/python benchmarks/run.py
	$(BIN)/python benchmarks/targets.py
	$(BIN)/python benchmarks/small_steps.py
	$(BIN)/python benchmarks/fine_tuning.py
	$(BIN)/python benchmarks/epochs.py
	$(BIN)/python benchmarks/data_memory.py
	$(BIN)/python benchmarks/generator.py
	$(BIN)/python benchmarks/sparse.py
	$(BIN)/python benchmarks/decompositions.py
	$(BIN)/python benchmarks/checking.py
	$(BIN)/python benchmarks/debugging.py
	$(BIN)/python benchmarks/files.py
