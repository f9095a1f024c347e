PYTHON ?= python3
VENV ?= .venv
MODEL ?= smollm2
PROMPT ?= Once upon a time,

TORCH := torch==2.13.0
# Real tokenizers for the tests, kept apart: transformers behaves differently when it can import them.
MAKERS := llama-models==0.3.0 mistral-common==1.13.1
BIN := $(VENV)/bin
EXPORTING := tests/exporter tests/runner $(wildcard tests/test_*.py) tests/models/sources/test_lora.py

.PHONY: run test lint pytest-exports pytest-rest install-test

run: $(VENV)/.run
	$(BIN)/python torchchat.py export $(MODEL) --output-dso-path model.so
	$(BIN)/python torchchat.py generate --dso-path model.so --prompt "$(PROMPT)"

# With -j2 these overlap, as do the two installs.
test: pytest-exports lint pytest-rest

lint: install-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# These tests share their exports. Threads that spin would hold up the other run.
pytest-exports: install-test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest $(EXPORTING)

pytest-rest: install-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(addprefix --ignore=,$(EXPORTING))

install-test: $(VENV)/.test $(VENV)/.makers

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes first, or the package's open range would take the newest release.
$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH)
	$(BIN)/python -m pip install $(TORCH) --editable .
	touch $@

# A CUDA build of torch brings its own Triton, which the test extra's would conflict with.
$(VENV)/.test: $(VENV)/.run
	extra=$$($(BIN)/python -c 'import torch; print("dev" if torch.version.cuda else "test")') && \
	$(BIN)/python -m pip install $(TORCH) --editable ".[$$extra]"
	touch $@

$(VENV)/.makers: Makefile | $(BIN)/python
	$(BIN)/python -m pip install --no-deps --upgrade --target $(VENV)/makers $(MAKERS)
	touch $@
