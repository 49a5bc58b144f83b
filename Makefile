PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

# The checks compile only the modules that they import, and keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast pytest notebooks lint style export lab

demo: .venv/ready  ## Run the main job on a real model, and say where the report is
	$(BIN)/vicl run demo

# The checks have a cache of their own, and run side by side with one thread each.
test test-fast: export VICL_CACHE := $(CURDIR)/build/cache
test test-fast: export OMP_NUM_THREADS := 1
test test-fast: export PYTHONPATH := $(CURDIR)/tests/startup

# The built-in images stay in that cache. Their directory is named by a hash of the drawing code and its libraries.
test: .venv/ready-dev  ## Run every check
	mkdir -p build/cache/vicl-pictures
	find build/cache -mindepth 2 -maxdepth 2 ! -name 'builtin-*' -exec rm -rf {} +
	$(MAKE) --jobs 3 lint notebooks pytest

test-fast: .venv/ready-dev style  ## Run the checks that take seconds, for the inner loop
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal -m "not slow"

pytest: .venv/ready-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal

notebooks: .venv/ready-dev
	$(BIN)/python tests/run_notebooks.py

lint: style
	$(BIN)/mypy

style: .venv/ready-dev
	$(BIN)/python tests/check_export.py
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

export: .venv/ready-dev  ## Write vicl/ from the notebooks
	$(BIN)/nbdev-export

lab: .venv/ready  ## Open the notebooks in JupyterLab
	$(PIP) --editable ".[lab,edit]"
	$(BIN)/jupyter lab nbs

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/ready: settings.ini constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/ready-dev: settings.ini constraints.txt | $(BIN)/python
	$(PIP) --no-compile --editable ".[dev,api,hub,slurm,edit,diffusers]"
	touch .venv/ready $@
