PYTHON ?= python3
BIN := .venv/bin
SWEEP := LOCKSTEP_STRICT=1 LOCKSTEP_CACHE_MB=0 PYTHONPATH=tests $(BIN)/python -m

.PHONY: demo test gate sweep-operators sweep-models sweep-large

demo: .venv/demo-installed
	$(BIN)/lockstep converge --steps 300 --out runs/demo

test: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest -rs -n 2 --dist worksteal

gate: .venv/test-installed
	$(BIN)/lockstep bench --only small_mlp,llama --backend fuse --rounds 2 --expected .ci/expected.csv --out runs/gate $(GATE_FLAGS)

sweep-operators: .venv/test-installed
	$(SWEEP) sweeps.samples $(SWEEP_FLAGS)

sweep-models: .venv/test-installed
	$(SWEEP) sweeps.models $(SWEEP_FLAGS)

sweep-large: .venv/test-installed
	$(BIN)/pytest tests/sweeps/large.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[transformers,plots]"
	touch $@

.venv/test-installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[transformers,timm,plots,dev]"
	touch $@
