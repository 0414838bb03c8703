# Every target sets up .venv first, with the tested versions in constraints.txt and only what it needs.
PYTHON ?= python3
VENV ?= .venv
ARGS ?= model=gmm
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --disable-pip-version-check --constraint constraints.txt

# PyPI's torch for Linux brings several GB of CUDA. For that one: make TORCH_INDEX=
ifeq ($(shell uname -s),Linux)
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
endif

.PHONY: run test lint install install-dev

run: install
	$(BIN)/python train.py $(ARGS)

test: install-dev
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4

lint: install-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

install: $(VENV)/installed

install-dev: $(VENV)/installed-dev

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("bbvi needs Python 3.11 to 3.13: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
ifneq ($(TORCH_INDEX),)
	@echo "Installing torch for the CPU, unless pip has a copy at hand."
	@$(INSTALL) --no-deps --no-index torch >/dev/null 2>&1 || $(INSTALL) --no-deps --index-url $(TORCH_INDEX) torch
endif
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable '.[dev]'
	touch $@
