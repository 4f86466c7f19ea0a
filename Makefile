PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
KERNEL := setup.py $(wildcard src/snugfit/kernels/cpu/csrc/*)
# A worker for each core, with one thread each: the tests' models are too small to keep two threads busy.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
SIMULATED := PYTHONPATH=tests/simulated:.venv/triton TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=

.PHONY: run test test-full lint bench-setup

run: .venv/installed
	$(BIN)/snugfit run HuggingFaceTB/SmolLM2-1.7B-Instruct --memory 2GiB --prompt "Why is the sky blue?"

# A simulated device takes over torch for the whole process, so its tests get processes of their own.
test: .venv/installed .venv/triton
	$(PYTEST) --ignore tests/accelerators -m "not full" --junit-xml build/host.xml
	$(SIMULATED) $(PYTEST) tests/accelerators -m "not cuda and not full" --junit-xml build/simulated.xml

test-full: test
	$(PYTEST) --ignore tests/accelerators -m full
	$(SIMULATED) $(PYTEST) tests/accelerators -m "full and not cuda"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# hqq's build imports torch, so it cannot be isolated. llama.cpp is compiled for this processor, which takes minutes.
bench-setup: .venv/installed
	$(INSTALL) setuptools wheel accelerate bitsandbytes llama-cpp-python matplotlib trl
	$(INSTALL) --no-build-isolation hqq

.venv/installed: pyproject.toml constraints.txt $(KERNEL)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	rm -f src/snugfit/kernels/cpu/_native*.so  # or a build that fails would leave the old one in use
	$(INSTALL) --editable ".[dev]"
	touch $@

# Apart from the environment: torch would import it in every process, and it would count in every limit.
.venv/triton: constraints.txt | .venv/installed
	$(INSTALL) --no-deps --upgrade --target $@ triton
	touch $@
