# Each target makes what it needs in $(VENV), given Python 3.11 or later. A GPU and the tests also need g++.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
define PROMPT ?=
<|im_start|>user
Why is the sky blue?<|im_end|>
<|im_start|>assistant

endef
# The tests run on these. The package itself allows torch 2.11 and Triton 3.6, and later ones.
TESTED_WITH ?= torch==2.13.0 triton==3.7.1
OLDEST_TRITON := $(VENV)/oldest-triton

# CUDA 13 needs driver 580.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9]*\)\..*/\1/p')
CUDA_EXTRA := $(shell [ "$(or $(DRIVER),580)" -ge 580 ] && echo cuda || echo cuda12)
ifdef DRIVER
RUN_EXTRAS := server,$(CUDA_EXTRA)
else
RUN_EXTRAS := server
endif

# Most of torch and transformers is never imported, so Python compiles their modules as it needs them, and not pip.
INSTALL_FOR_TESTS := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

# There is a worker for each core, so the idle threads of torch and BLAS would only spin in another worker's time.
WORKERS := -n auto --maxprocesses 8 --dist worksteal
PYTEST := OMP_NUM_THREADS=1 GPULLM_TEST_OLDEST_TRITON=$(abspath $(OLDEST_TRITON)) $(BIN)/pytest $(WORKERS)
# The stand-in's libraries are built before pytest starts, so this names the tests' cache for them.
STANDIN := OMP_NUM_THREADS=1 GPULLM_CACHE="$${GPULLM_CACHE:-$(CURDIR)/.test_cache}" $(BIN)/python -m bench.standin
# On the RTX chips: a share of the architectures, a long prefill, each family of kernels, and the interpreter's own mma.
ON_EVERY_CHIP := -m "cuda or standin" tests/standin/test_families.py tests/standin/test_instructions.py \
	tests/models/test_architectures.py::test_the_compiled_kernels_give_llama_cpp_s_outputs_at_every_step \
	tests/models/test_llama.py::test_float32_weights_match_on_a_device

# These wait for no other process with a timeout, so .ci/run has them use whatever time the other tests leave idle.
PATIENT := tests/standin/test_commands.py tests/kernels_cuda/test_compile.py tests/bench/test_cuda_ceilings.py \
	tests/kernels_cpu/test_portable.py tests/kernels_cpu/test_instruction_sets.py
# A rare case on CUDA runs over the stand-in, and is not simulated as well.
SLOW := -m "slow or (rare and not cuda)"

.PHONY: run test test-slow test-slow-running test-slow-patient test-environment pytest lint test-portable compile-all clean

# Through the environment, so that the shell never reads the prompt as code.
run: export GPULLM_RUN_PROMPT = $(value PROMPT)
run: $(VENV)/.run
	@$(BIN)/gpullm run "$(MODEL)" -p "$$GPULLM_RUN_PROMPT" -n 200 --temp 0
	@[ "$$(command -v gpullm)" -ef $(BIN)/gpullm ] || echo "To have gpullm in this shell, type: . $(BIN)/activate" >&2

test: lint pytest

pytest: test-environment
	$(PYTEST) -m "not (slow or rare or standin)" $(PYTEST_ARGS)

test-slow: test-slow-running test-slow-patient

test-slow-running: test-environment
	$(STANDIN) --chip 90 -m pytest $(WORKERS) -m "(cuda or standin) and not slow" $(PYTEST_ARGS)
	$(STANDIN) --chip 89 -m pytest $(WORKERS) $(ON_EVERY_CHIP) $(PYTEST_ARGS)
	$(STANDIN) --chip 120 -m pytest $(WORKERS) $(ON_EVERY_CHIP) $(PYTEST_ARGS)
	$(PYTEST) $(SLOW) $(addprefix --ignore ,$(PATIENT)) $(PYTEST_ARGS)

test-slow-patient: test-environment
	$(PYTEST) $(SLOW) $(PATIENT) $(PYTEST_ARGS)

test-environment: $(VENV)/.test $(OLDEST_TRITON)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-portable: $(VENV)/.test
	NUMBA_CPU_NAME=generic $(PYTEST) -m "not cuda" tests/backends tests/quant $(PYTEST_ARGS)

compile-all: test-environment
	$(BIN)/python -m bench.cuda_compile
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/python -m bench.cuda_compile

clean:
	rm -rf $(VENV) .*_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml Makefile | $(BIN)/pip
	$(if $(filter cuda12,$(CUDA_EXTRA)),@echo "This driver needs a CUDA 12 build of torch in $(VENV): see docs/cuda.md")
	$(BIN)/pip install --quiet --editable ".[$(RUN_EXTRAS)]"
	@touch $@

$(VENV)/.test: pyproject.toml Makefile | $(BIN)/pip
	$(INSTALL_FOR_TESTS) $(TESTED_WITH) --editable ".[$(CUDA_EXTRA),test]"
	@touch $@

$(OLDEST_TRITON): | $(BIN)/pip
	$(INSTALL_FOR_TESTS) --no-deps --target $@ "triton==3.6.*"
