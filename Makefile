PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
KERNEL := setup.py $(wildcard src/snugfit/kernels/csrc/*)
BESIDE := OMP_WAIT_POLICY=passive
SLOW := tests/test_real_models.py tests/test_families.py tests/test_arm.py tests/test_parallel.py tests/test_faults.py

.PHONY: run test test-here test-simulated test-slow lint bench-setup

run: .venv/installed
	$(BIN)/snugfit run HuggingFaceTB/SmolLM2-1.7B-Instruct --memory 2GiB --prompt "Why is the sky blue?"

# A simulated device takes over torch for the whole process, so its tests run in a second one, beside the first.
# The slowest of the others follow them there.
test: .venv/installed .venv/triton
	$(MAKE) --jobs 2 --output-sync test-here test-simulated test-slow

test-here: .venv/installed
	$(BESIDE) $(BIN)/pytest $(addprefix --ignore=,$(SLOW))

test-slow: .venv/installed
	$(BESIDE) $(BIN)/pytest -p no:cacheprovider $(SLOW)

test-simulated: .venv/installed .venv/triton
	$(BESIDE) PYTHONPATH=tests/simulated:.venv/triton TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= \
		$(BIN)/pytest -p no:cacheprovider tests/accelerators -m "not cuda"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# hqq's build imports torch, so it cannot be isolated. llama.cpp is compiled for this processor, which takes minutes.
bench-setup: .venv/installed
	$(INSTALL) setuptools wheel accelerate bitsandbytes llama-cpp-python
	$(INSTALL) --no-build-isolation hqq

.venv/installed: pyproject.toml constraints.txt $(KERNEL)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable ".[dev]"
	touch $@

# Apart from the environment: torch would import it in every process, and it would count in every limit.
.venv/triton: constraints.txt | .venv/installed
	$(INSTALL) --no-deps --upgrade --target $@ triton
	touch $@
