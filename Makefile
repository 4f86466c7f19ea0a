PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
KERNEL := setup.py $(wildcard src/snugfit/kernels/csrc/*)

.PHONY: run test lint bench-setup

run: .venv/installed
	$(BIN)/snugfit run HuggingFaceTB/SmolLM2-1.7B-Instruct --memory 2GiB --prompt "Why is the sky blue?"

test: .venv/installed
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# hqq's build imports torch, so it cannot be isolated.
bench-setup: .venv/installed
	$(INSTALL) setuptools wheel accelerate bitsandbytes
	$(INSTALL) --no-build-isolation hqq

.venv/installed: pyproject.toml constraints.txt $(KERNEL)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable ".[dev]"
	touch $@
