PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest

.PHONY: demo test lint sweep test-peers test-cuda test-web test-view test-oldest test-pythons \
	test-ray test-gpu-wheel test-large bench operators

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
