PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Tests and benchmarks start hundreds of processes, which would each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test docs figures soak oldest slurm bench lint clean

demo: $(VENV)/.demo
	$(BIN)/trainmap demo --output demo-output --force

# On two cores, the third process works while a test waits for a time-out, a cluster or the disk.
test: $(VENV)/.dev
	$(BIN)/pytest -q -n 3

# The parts of the tests that start no cluster, kill no process and compile little.
QUICK := functors/columns functors/files functors/steps functors/fingerprint/test_changes.py \
	functors/sources/test_hdf5.py functors/sources/test_tables.py pkg/planning pkg/results \
	pkg/engine/test_map.py pkg/engine/test_module_by_module.py pkg/reducers/test_groups.py \
	pkg/reducers/test_merges.py pkg/workers/test_driver.py release/test_surface.py

quick: $(VENV)/.dev
	$(BIN)/pytest -q -n 2 $(addprefix tests/,$(QUICK))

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
