PYTHON ?= python3
# The release that the project is tested with. Give another its own environment:
#     make test TORCH=torch==2.11.0 VENV=.venv-2.11
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# The tests of one file share their costly set-up, so a file stays with one worker.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
# What leans hardest on torch's private side, and so shows most of what another release breaks.
QUICK := tests/split --ignore=tests/split/shard --ignore=tests/split/models --ignore=tests/split/programs tests/ops tests/simulator tests/tools/cli/test_run.py tests/tools/plan/test_tracing.py
STAND_IN ?= tests/stand_in
# Those that need no card. For one alone: make benchmark BENCHMARKS=startup
BENCHMARKS ?= speed host loader timeline startup traffic memory generation one_sample shard comparison one_process simulate

.PHONY: demo test test-quick test-slow test-stand-in test-libraries card lint benchmark

demo: $(VENV)/examples
	$(BIN)/abreast run $(RANKS) examples/diffusion_autoencoder.py

test: $(VENV)/dev
	$(PYTEST)

test-quick: $(VENV)/dev
	$(PYTEST) $(QUICK)

test-slow: $(VENV)/dev
	PATH="$(abspath $(BIN)):$$PATH" $(PYTEST) -m slow

# These two need a CUDA build of torch, and no card: make test-stand-in TORCH=torch==2.14.1 VENV=.venv-2.14
test-stand-in: $(VENV)/dev
	$(PYTEST) -m stand_in $(STAND_IN)

# Liger's kernels run in Triton's interpreter, and those of bitsandbytes and torchvision on the CPU.
test-libraries: $(VENV)/libraries
	TRITON_INTERPRET=1 $(PYTEST) -m libraries tests/split/kernels

# Everything that needs a real card, with the Python that has its torch and the `dev` extra. It writes card-results.md.
card:
	$(PYTHON) tests/card/report.py $(CARD)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(VENV)/dev
	set -e; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py; done

# Two ranks, unless the machine has exactly one card to put them on.
RANKS = -n $$($(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)")

# Each of these marks an environment that has the extra of its name.
$(VENV)/examples $(VENV)/dev $(VENV)/libraries: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[$(@F)]"
	touch $@
