PYTHON ?= python3
BIN := .venv/bin
PACKAGES := kernels:kv_store:model_worker:parser_service:protos:services

.PHONY: setup serve test test-quick lint lowest-check triton-check gpu-check protos

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Only the tests need NIXL, which is a large download.
.venv/.nixl: .venv/.ready
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[nixl]'
	touch $@

# make serve ARGS='HuggingFaceTB/SmolLM2-135M-Instruct --port 8080'
serve: setup
	exec $(BIN)/farspan serve $(ARGS)

test: .venv/.nixl
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

# Leaves out the slow tests, and every one that needs a model from the hub.
test-quick: .venv/.nixl
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=.venv/no-models \
		$(BIN)/pytest -n 2 --dist worksteal -m 'not (slow or triton)' --ignore tests/system $(ARGS)

# The part of `make test` that interprets the Triton kernels and compiles them for each chip. It needs no GPU.
triton-check: setup
	$(BIN)/pytest -n 2 --dist worksteal -m triton $(ARGS)

# Uses .venv if there is one, and otherwise whatever $(PYTHON) has.
gpu-check:
	PYTHONPATH=$(PACKAGES) $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu.check $(ARGS)

# At a release: buf build protos --exclude-source-info --output protos/released.binpb
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/buf format --diff --exit-code protos
	$(BIN)/buf breaking protos --against protos/released.binpb
	$(BIN)/python protos/generate.py --check

# Imports every module with each dependency at its lower bound. Torch and Triton take gigabytes, so they are .venv's.
lowest-check: setup
	rm -rf .venv/lowest
	printf 'torch\ntriton\n' | $(BIN)/uv pip install --quiet --no-cache --python $(BIN)/python --target .venv/lowest \
		--resolution lowest-direct --only-binary :all: --excludes /dev/stdin --requirements pyproject.toml
	PYTHONPATH=.venv/lowest $(BIN)/python .ci/import_all.py
	rm -rf .venv/lowest

protos: setup
	$(BIN)/python protos/generate.py
