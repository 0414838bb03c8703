# Every target sets up .venv first, with the tested versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
ARGS ?= model=gmm
BIN := $(VENV)/bin

.PHONY: run test lint install

run: install
	$(BIN)/python train.py $(ARGS)

test: install
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("bbvi needs Python 3.11 to 3.13: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@
