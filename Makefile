PYTHON ?= python3
VENV := .venv
# To use an environment that is already set up, as on a machine without a network: make test RUN=python3
RUN ?= $(VENV)/bin/python
READY := $(if $(filter $(VENV)/%,$(RUN)),$(VENV)/ready)
WORKERS ?= 2
COUNT ?= 20000
FIRST_SEED ?= 0
PARALLEL = $$($(RUN) -c 'import xdist; print("-n $(WORKERS) --dist worksteal")' 2>/dev/null)
export PYTHONPATH := $(CURDIR)
export OMP_NUM_THREADS ?= 1

.PHONY: demo test lint bench test-random test-histories test-ops test-matrix test-nvfuser test-install bench-latency
.PHONY: test-products test-boundaries test-packages test-long test-gpu test-old-triton test-widened bench-models bench-memory bench-decode

$(VENV)/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: $(READY)
	$(RUN) -m benchmarks.demo

test: $(READY)
	$(RUN) -m pytest -q -m 'not long' $(PARALLEL)

test-long: $(READY)
	$(RUN) -m pytest -q -m long $(PARALLEL)

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c 'from importlinter.cli import lint_imports_command as main; main()' --no-cache
	$(RUN) -m xenon --max-absolute C jitcore passes executors  # C is a cyclomatic complexity of at most 20

bench: $(READY)
	$(RUN) -m benchmarks.run

# These would bring a CUDA build of torch with them, so they are installed apart and without their dependencies.
.venv-models/ready: $(READY)
	$(RUN) -m pip install --quiet --no-deps --upgrade --target .venv-models \
		timm==1.0.32 diffusers==0.43.0 torchvision==0.28.0 pillow importlib_metadata zipp
	touch $@

bench-models: .venv-models/ready
	PYTHONPATH=$(CURDIR)/.venv-models:$(CURDIR) $(RUN) -m benchmarks.models

bench-memory: $(READY)
	$(RUN) -m benchmarks.memory

bench-latency: $(READY)
	$(RUN) -m benchmarks.latency

# Everything that takes another path on a GPU. On a machine without a network: make test-gpu RUN=python3
test-gpu: $(READY)
	@$(RUN) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "make test-gpu needs a GPU")'
	JITCORE_OFFLINE=1 $(RUN) -m pytest -q $$($(RUN) -c 'import xdist; print("-n 4")' 2>/dev/null) \
		tests/gpu tests/runtime/test_graphs.py tests/executors/test_schedules.py tests/executors/test_kernels.py \
		tests/executors/test_accuracy.py tests/executors/test_eager_draws.py tests/passes/test_decompose.py \
		tests/executors/test_attention.py tests/executors/test_products.py tests/executors/test_float8.py \
		tests/executors/test_first_launch.py tests/passes/test_product_epilogues.py tests/passes/test_grouped_heads.py \
		tests/passes/test_cuda_numerics.py tests/passes/test_memory.py tests/frontend/test_user_kernels.py \
		tests/end_to_end/test_generation.py tests/end_to_end/test_models.py tests/inspection/test_check.py

# The oldest Triton that is supported calls its launcher in another way.
.venv-triton3.6/ready: $(READY)
	$(RUN) -m pip install --quiet --no-deps --upgrade --target .venv-triton3.6 triton==3.6.0
	touch $@

test-old-triton: .venv-triton3.6/ready
	PYTHONPATH=$(CURDIR)/.venv-triton3.6:$(CURDIR) $(RUN) -m pytest -q -n $(WORKERS) tests/executors/test_real_launches.py

test-install:
	tests/install.sh

test-random: $(READY)
	$(RUN) tests/support/random_programs.py 10000

test-histories: $(READY)
	$(RUN) tests/support/random_histories.py 10000

test-widened: $(READY)
	$(RUN) tests/support/random_widened.py $(COUNT) $(FIRST_SEED)

test-products: $(READY)
	$(RUN) tests/support/random_products.py 3000 $(FIRST_SEED)

test-boundaries: $(READY)
	$(RUN) tests/support/forced_boundaries.py 4000 $(FIRST_SEED)

# Some of these would bring a CUDA build of torch with them, so they are installed apart and without their dependencies.
.venv-packages/ready: tests/packages/requirements.txt $(READY)
	$(RUN) -m pip install --quiet --no-deps --upgrade --target .venv-packages -r $<
	rm -rf .venv-packages/test  # torchao's, which would hide CPython's own
	touch $@

test-packages: .venv-packages/ready .venv-models/ready
	PYTHONPATH=$(CURDIR)/.venv-packages:$(CURDIR) $(RUN) -m pytest -q $(PARALLEL) tests/packages

bench-decode: .venv-packages/ready
	PYTHONPATH=$(CURDIR)/.venv-packages:$(CURDIR) $(RUN) -m benchmarks.decode --cpu

test-ops: $(READY)
	JITCORE_ALL_OPS=1 $(RUN) -m pytest -q -n 2 tests/end_to_end/test_operators.py

# nvFuser's wheels need an older torch and Python 3.12, so it has an environment of its own, of about 7 GB.
.venv-nvfuser/ready: tests/nvfuser/requirements.txt
	python=$$(tests/find_python.sh 3.12) && "$$python" -m venv .venv-nvfuser
	.venv-nvfuser/bin/pip install --quiet -r $<
	touch $@

test-nvfuser: .venv-nvfuser/ready
	JITCORE_ALL_OPS=1 .venv-nvfuser/bin/python -m pytest -q -rs -n $(WORKERS) tests/nvfuser

test-matrix:
	tests/matrix.sh
