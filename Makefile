PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO := --db $(VENV)/demo.db

.PHONY: demo test lint

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/tuner tune norm_bwd_gamma_beta --shape 32x64 --dtype bf16 --trials 6 --force $(DEMO)
	$(BIN)/tuner explain norm_bwd_gamma_beta --shape 32x64 --dtype bf16 $(DEMO)

test: $(VENV)/installed
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
