# Needs only Python 3.11+ and make: each target sets up what it uses in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
RUN := $(BIN)/python

export ORT_DISABLE_TELEMETRY := 1
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-slow test-federated conformance lint format peers bench bench-training fuzz docs test-versions test-package

test: $(VENV)/.has-test
	$(RUN) -m pytest -q -n auto -m "not slow"

# The tests that download a real model, start servers or take many seconds.
test-slow: $(VENV)/.has-test peers
	$(RUN) -m pytest -q -n auto --dist worksteal -m slow

# Flower pins older versions of protobuf and rich than constraints.txt has, so it gets an environment of its own.
test-federated: build/federated/.ready
	build/federated/bin/python -m pytest -q tests/federated tests/package/test_docs.py -k federated

build/federated/.ready: pyproject.toml
	$(PYTHON) -m venv build/federated
	build/federated/bin/python -m pip install -q -e ".[cpu,federated]" hypothesis pytest scikit-learn
	@touch $@

conformance: $(VENV)/.has-cpu
	$(RUN) -m onnxbind test --known-failures known-failures/onnxruntime.toml
	$(RUN) -m onnxbind test --session training --known-failures known-failures/onnxruntime-training.toml
	$(RUN) -m onnxbind test --suite variants --shard 1/5 --known-failures known-failures/onnxruntime-variants.toml

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(BIN)/lint-imports

format: $(VENV)/.has-lint
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .

# PyTorch, OpenVINO, tract, Playwright, fastembed and magika, without which their tests are skipped.
peers: $(VENV)/.has-peers
	$(RUN) -m pip uninstall -q -y openvino-telemetry

bench: $(VENV)/.has-bench
	$(RUN) -m tools.bench.values
	$(RUN) -m tools.bench.startup
	$(RUN) -m tools.bench.calls
	$(RUN) -m tools.bench.streams
	$(RUN) -m tools.bench.tables
	$(RUN) -m tools.bench.conformance
	$(RUN) -m tools.bench.bindings

bench-training: $(VENV)/.has-bench peers
	$(RUN) -m tools.bench.training
	$(RUN) -m tools.bench.vision
	$(RUN) -m tools.bench.lora

fuzz: $(VENV)/.has-test
	$(RUN) -m tools.fuzz

docs: $(VENV)/.has-cpu
	$(RUN) -m tools.docs.api_reference

test-versions:
	$(PYTHON) tools/release/check_versions.py

test-package:
	$(PYTHON) tools/release/check_package.py

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(RUN) -m pip install -q -c constraints.txt -e ".[cpu,$*]"
	@$(RUN) -c "open('$@', 'w').close()"
