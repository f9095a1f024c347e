PYTHON ?= python3
VENV ?= .venv
MODEL ?= smollm2
PROMPT ?= Once upon a time,

# It has no build for Python 3.15, which takes the latest torch.
TORCH := "torch==2.13.0; python_version < '3.15'"
# Real tokenizers for the tests, kept apart: transformers behaves differently when it can import them.
MAKERS := llama-models==0.3.0 mistral-common==1.13.1
BIN := $(VENV)/bin
# pip leaves bytecode to the first import. If that could not keep it, each process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint pytest install-test

run: $(VENV)/.run
	$(BIN)/python torchchat.py export $(MODEL) --output-dso-path model.so
	$(BIN)/python torchchat.py generate --dso-path model.so --prompt "$(PROMPT)"

# With -j2 these overlap, as do the two installs.
test: pytest lint

lint: install-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Threads that spin would hold up the other worker.
pytest: install-test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses=2 --dist=worksteal

install-test: $(VENV)/.test $(VENV)/.makers

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# torch goes first, or the package's open range would take the newest release.
$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile $(TORCH)
	$(BIN)/python -m pip install --no-compile $(TORCH) --editable .
	touch $@

# A CUDA build of torch brings its own Triton, which the test extra's would conflict with.
$(VENV)/.test: $(VENV)/.run
	extra=$$($(BIN)/python -c 'import torch; print("dev" if torch.version.cuda else "test")') && \
	$(BIN)/python -m pip install --no-compile $(TORCH) --editable ".[$$extra]"
	touch $@

$(VENV)/.makers: Makefile | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --no-deps --upgrade --target $(VENV)/makers $(MAKERS)
	touch $@
