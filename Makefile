PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(EXTRAS)
DEMO ?= $(VENV)/demo

.PHONY: demo test lint

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

demo: $(INSTALLED)
	@rm -f $(DEMO).db
	TUNER_DB=$(DEMO).db $(BIN)/python examples/demo.py
	$(BIN)/tuner explain row_sums --db $(DEMO).db
	$(BIN)/tuner report --db $(DEMO).db --out $(DEMO).html
	@echo
	@echo "Next: open $(DEMO).html, and change triton.autotune to tuner.autotune on a kernel of"
	@echo "your own. docs/autotune.md shows how."

# The tests start hundreds of processes, and each would compile the sources if Python is told to write no bytecode.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q tuner kernels instances tests
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
