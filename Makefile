PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-lowest lint gate gpu leaderboard schemas

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/muonbench demo

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# The tests again, with each dependency at the lowest version that pyproject.toml admits.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	$(PYTHON) -m tools.lowest_versions > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --no-compile --constraint .venv-lowest/constraints.txt --editable '.[dev]'
	.venv-lowest/bin/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The committed reference model against its committed baseline; checkpoints/README.md says why in L2.
gate: install
	rm -rf results/gate
	$(BIN)/muonbench attack checkpoints/reference --norms l2 --samples 200 --device cpu --out results/gate/reference.json
	$(BIN)/muonbench check results/gate/reference.json --baseline checkpoints/reference/baseline.json --min union=60

# It installs nothing, as a GPU machine may have no network: without .venv, it takes the machine's own Python.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(GPU_OPTIONS)

leaderboard: install
	$(BIN)/python -m leaderboard.page

schemas: install
	$(BIN)/python -m tools.write_schemas
