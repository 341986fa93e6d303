PYTHON ?= python3
# The release that the project is tested with. For another, or another build: make test TORCH="torch==2.11.0"
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-slow lint benchmark

demo: .venv/examples
	$(BIN)/abreast run $(RANKS) examples/diffusion_autoencoder.py

test: .venv/dev
	$(BIN)/pytest

test-slow: .venv/dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -m slow

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/examples
	$(BIN)/python benchmarks/speed.py

# Two ranks, unless the machine has exactly one card to put them on.
RANKS = -n $$($(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)")

# Each of these marks an environment that has the extra of its name.
.venv/examples .venv/dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(TORCH)
	$(BIN)/python -m pip install --quiet --editable ".[$(@F)]"
	touch $@
