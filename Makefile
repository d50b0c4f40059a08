PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test docs figures soak oldest slurm bench lint clean

demo: $(VENV)/.demo
	$(BIN)/trainmap demo --output demo-output --force

test: $(VENV)/.dev
	$(BIN)/pytest -q -n 2

soak: $(VENV)/.dev
	$(BIN)/pytest -q -m soak --timeout 3600

oldest: $(VENV)/.dev
	VENV=$(VENV) .ci/oldest $(ARGS)

slurm: $(VENV)/.dev
	$(BIN)/pytest -q tests/pkg/backends/on_slurm.py

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict
	@echo "To read it: $(BIN)/python -m http.server --bind 127.0.0.1 --directory build/site"

figures: $(VENV)/.demo
	$(BIN)/python docs/tools/pages.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/check-source $(BIN)

clean:
	rm -rf $(VENV) .venv-oldest build demo-output bench-output

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[geometry]"
	touch $@

$(VENV)/.dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[geometry,zarr,dask,mpi,dev]"
	touch $@

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/python -m pip install -q -e ".[bench]"
	touch $@

$(VENV)/.docs: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[docs]"
	touch $@
