PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest

.PHONY: demo test lint test-root test-postgres test-soak test-install test-torch test-launchers test-services test-kubernetes test-slurm test-browser

demo: $(VENV)/.base
	$(BIN)/python examples/demo/run.py

test: $(VENV)/.test
	$(PYTEST) -n 2 --dist loadfile

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-root: $(VENV)/.test
	$(PYTEST) tests/privileged

test-postgres: $(VENV)/.test
	$(PYTEST) -n 2 --dist load tests/postgres

test-soak: $(VENV)/.test
	$(MAKE) --jobs 2 --output-sync --no-print-directory soak-on-sqlite soak-on-postgres

# Its records are kept if it fails.
soak-on-%:
	folder=$$(mktemp -d) && echo $$folder && \
		$(BIN)/python -m benchmarks.soak $$folder/soak --faults 20 --database $* && rm -r $$folder

test-install: $(VENV)/.test
	$(PYTEST) tests/install

test-torch: $(VENV)/.test $(VENV)/.torch
	$(PYTEST) tests/pytorch

test-launchers: $(VENV)/.test $(VENV)/.torch $(VENV)/.launchers
	SNAKEMAKE=$(abspath $(VENV))/snakemake/bin/snakemake PYTHON39=$(abspath $(VENV))/python39/bin/python \
		$(PYTEST) -n 2 --dist loadfile --timeout 600 tests/launchers

test-services: $(VENV)/.test $(VENV)/.torch
	$(PYTEST) -n 2 --dist loadfile tests/services

test-kubernetes: $(VENV)/.test $(VENV)/.torch
	tests/kubernetes/cluster.sh pytest 4 $(BIN)/python tests/kubernetes

test-slurm: $(VENV)/.test
	tests/slurm/cluster.sh shards 4 $(PYTEST) tests/slurm

test-browser: $(VENV)/.test $(VENV)/.browser
	$(PYTEST) -n 2 --dist loadfile tests/browser

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "fairslice needs Python 3.11 or newer. Try: make PYTHON=python3.11"; exit 1; }
	@$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	@touch $@

$(VENV)/.torch: constraints.txt | $(BIN)/python
	$(INSTALL) torch lightning transformers accelerate
	@touch $@

# Snakemake needs older versions of two libraries than fairslice is tested with.
$(VENV)/.launchers: constraints.txt | $(VENV)/.torch
	$(INSTALL) hydra-submitit-launcher deepspeed
	$(PYTHON) -m venv $(VENV)/snakemake
	grep -viE '^(packaging|sqlalchemy)==' constraints.txt >$(VENV)/snakemake/constraints.txt
	$(VENV)/snakemake/bin/pip install --quiet --constraint $(VENV)/snakemake/constraints.txt \
		snakemake snakemake-executor-plugin-cluster-generic
	rm -rf $(VENV)/python39
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/python39 --channel conda-forge python=3.9
	@touch $@

$(VENV)/.browser: constraints.txt | $(BIN)/python
	$(INSTALL) playwright selenium
	npm install --silent --ignore-scripts --prefix $(VENV)/provider oidc-provider@8.8.1
	rm -rf $(VENV)/geckodriver
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/geckodriver --channel conda-forge geckodriver=0.37.1
	@touch $@
