# Needs only Python 3.11+ and make: each target sets up what it uses in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
RUN := $(BIN)/python

export ORT_DISABLE_TELEMETRY := 1

.PHONY: test conformance lint format peers bench bench-training fuzz docs test-versions test-package

test: $(VENV)/.has-test
	$(RUN) -m pytest -q -n auto

conformance: $(VENV)/.has-cpu
	$(RUN) -m onnxbind test --known-failures known-failures/onnxruntime.toml

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(BIN)/lint-imports

format: $(VENV)/.has-lint
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .

# PyTorch, OpenVINO, tract and Playwright, without which their tests are skipped.
peers: $(VENV)/.has-peers
	$(RUN) -m pip uninstall -q -y openvino-telemetry

bench: $(VENV)/.has-bench
	$(RUN) tools/bench_values.py
	$(RUN) tools/bench_calls.py
	$(RUN) tools/bench_conformance.py

bench-training: $(VENV)/.has-bench peers
	$(RUN) tools/bench_training.py

fuzz: $(VENV)/.has-test
	$(RUN) -m tools.fuzz

docs: $(VENV)/.has-cpu
	$(RUN) -m tools.api_reference

test-versions:
	$(PYTHON) tools/check_versions.py

test-package:
	$(PYTHON) tools/check_package.py

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(RUN) -m pip install -q -c constraints.txt -e ".[cpu,$*]"
	@$(RUN) -c "open('$@', 'w').close()"
