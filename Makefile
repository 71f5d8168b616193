PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test

demo: .venv/demo-installed
	$(BIN)/lockstep converge --steps 100 --out runs/demo

test: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[transformers,plots]"
	touch $@

.venv/test-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[transformers,timm,plots,dev]"
	touch $@
