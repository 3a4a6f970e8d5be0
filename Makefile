PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
EXTRAS := timm,hf,onnx,keras,tensorflow,jax

.PHONY: run test lint

run: .venv/.installed
	$(BIN)/dawa app

test: .venv/.dev-installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --device=$(DEVICE)

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: requirements.txt pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev-installed: requirements-dev.txt .venv/.installed
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable ".[$(EXTRAS)]"
	touch $@
