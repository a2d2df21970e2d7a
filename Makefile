PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed-$(EXTRAS)
DEMO := --db $(VENV)/demo.db

.PHONY: demo test lint

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/tuner tune norm_bwd_gamma_beta --shape 32x64 --dtype bf16 --trials 6 --force $(DEMO)
	$(BIN)/tuner explain norm_bwd_gamma_beta --shape 32x64 --dtype bf16 $(DEMO)
	$(BIN)/tuner report --out $(VENV)/demo.html $(DEMO)

test: $(INSTALLED)
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
