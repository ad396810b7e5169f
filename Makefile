PYTHON ?= python3
VENV := .venv
# To use an environment that is already set up, as on a machine without a network: make test RUN=python3
RUN ?= $(VENV)/bin/python
READY := $(if $(filter $(VENV)/%,$(RUN)),$(VENV)/ready)
WORKERS ?= 2
export PYTHONPATH := $(CURDIR)
export OMP_NUM_THREADS ?= 1

.PHONY: demo test lint bench test-random test-histories test-ops test-matrix test-nvfuser test-install bench-latency

$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(RUN) -m benchmarks.demo

test: $(READY)
	$(RUN) -m pytest -q $$($(RUN) -c 'import xdist; print("-n 2")' 2>/dev/null)

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(READY)
	$(RUN) -m benchmarks.run

bench-latency: $(READY)
	$(RUN) -m benchmarks.latency

test-install:
	tests/install.sh

test-random: $(READY)
	$(RUN) tests/random_programs.py 10000

test-histories: $(READY)
	$(RUN) tests/random_histories.py 10000

test-ops: $(READY)
	JITCORE_ALL_OPS=1 $(RUN) -m pytest -q -n 2 tests/test_operators.py

# nvFuser's wheels need an older torch and Python 3.12, so it has an environment of its own, of about 7 GB.
.venv-nvfuser/ready: tests/nvfuser/requirements.txt
	python=$$(tests/find_python.sh 3.12) && "$$python" -m venv .venv-nvfuser
	.venv-nvfuser/bin/pip install --quiet -r $<
	touch $@

test-nvfuser: .venv-nvfuser/ready
	JITCORE_ALL_OPS=1 .venv-nvfuser/bin/python -m pytest -q -rs -n $(WORKERS) tests/nvfuser

test-matrix:
	tests/matrix.sh
