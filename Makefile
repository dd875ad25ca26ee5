# Each target makes the virtual environment that it needs. TORCH chooses the release.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV := .venv-$(TORCH)
DEMO_VENV := .venv-demo-$(TORCH)
FRAMEWORKS_VENV := .venv-frameworks-$(TORCH)
# The CUDA stand-in needs a CUDA build of torch. ENGINES are values of TORCH_DIST_USE_NCCL2.
NCCL_TORCH := $(if $(filter file,$(origin TORCH)),2.14.1,$(TORCH))
NCCL_VENV := .venv-nccl-$(NCCL_TORCH)
STANDIN := $(NCCL_VENV)/cuda-standin
ENGINES ?= 0 1
# With QUICK=1, test-bridge and test-nccl leave out what depends least on the release or the engine.
BRIDGE_TESTS := bridge $(if $(QUICK),and (every_release or not slow))
NCCL_TESTS := tests/gpu $(if $(QUICK),,tests/frameworks)
NCCL_CHOICE := $(if $(QUICK),-k "not speed and not programs")
BIN := $(VENV)/bin
SHM_SOURCES := plugins/shm/setup.py $(wildcard plugins/shm/csrc/*)
# Many tests wait for a timeout, so it takes four at once to keep two cores busy.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 4 --dist loadscope --no-loadscope-reorder
# The other tests have targets of their own.
ORDINARY := not sanitized and not releases and not services
PARTS ?= assumptions operations tools groups faults shrink graphs programs speed
GPU_INSTALL := $(PYTHON) -m pip install --quiet --upgrade --target .gpu-site \
	$(if $(wildcard .wheels),--no-index --find-links .wheels)
GPU_PYTHON := PYTHONPATH=$(CURDIR)/.gpu-site $(PYTHON)

.PHONY: demo environment test test-services test-bridge test-device test-frameworks test-gpu
.PHONY: test-slow test-all test-torch-suite standin test-nccl demo-nccl gpu-wheels
.PHONY: test-install check-mpi lint bench faults faults-sample soak

demo: $(DEMO_VENV)/ready
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(DEMO_VENV)/bin/torchrun --standalone \
		--nproc-per-node 4 examples/train.py $(if $(TEXT),--text "$$TEXT")

environment: $(VENV)/ready

test: $(VENV)/ready
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m "not slow and $(ORDINARY)"

test-slow: $(VENV)/ready
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m "slow and $(ORDINARY)"

test-all: test test-slow

test-services: $(VENV)/ready
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -m services

test-bridge: $(VENV)/ready
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m "$(BRIDGE_TESTS)"

# Its tests compute and seldom wait, and each further worker would import torch's suite twice.
test-torch-suite: $(VENV)/ready
	CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist worksteal tests/torch_suite

test-frameworks: $(FRAMEWORKS_VENV)/ready
	CUDA_VISIBLE_DEVICES= $(FRAMEWORKS_VENV)/bin/pytest tests/frameworks
	CUDA_VISIBLE_DEVICES= $(FRAMEWORKS_VENV)/bin/pytest tests/launchers

test-device: $(VENV)/ready
	$(MAKE) -j 2 -C tests/support/acme PYTHON=$(CURDIR)/$(BIN)/python
	CUDA_VISIBLE_DEVICES= $(PYTEST) tests/device

standin: $(NCCL_VENV)/ready
	$(MAKE) -j 2 -C tests/support/cuda_standin PYTHON=$(CURDIR)/$(NCCL_VENV)/bin/python \
		OUT=$(CURDIR)/$(STANDIN)
	$(MAKE) -j 2 -C tests/support/acme PYTHON=$(CURDIR)/$(NCCL_VENV)/bin/python

test-nccl: standin
	for engine in $(ENGINES); do for tests in $(NCCL_TESTS); do \
		PYTHONDONTWRITEBYTECODE= SPEED_ROUNDS=1 TORCH_DIST_USE_NCCL2=$$engine \
		$(STANDIN)/run $(NCCL_VENV)/bin/pytest -n 4 --dist worksteal $(NCCL_CHOICE) $$tests \
		|| exit; done; done

demo-nccl: standin
	$(STANDIN)/run $(NCCL_VENV)/bin/torchrun --standalone --nproc-per-node 4 examples/train.py \
		$(if $(TEXT),--text "$$TEXT")

# It uses the torch that PYTHON has. After `make gpu-wheels` it needs no network.
test-gpu:
	$(GPU_INSTALL) -r requirements-gpu.txt
	$(GPU_INSTALL) --no-deps . plugins/gloo plugins/nccl plugins/two_level plugins/xccl
	failed=0; for part in $(PARTS); do $(GPU_PYTHON) -m pytest tests/gpu -k $$part || failed=1; done; \
		exit $$failed

gpu-wheels:
	$(PYTHON) -m pip download --dest .wheels --only-binary :all: -r requirements-gpu.txt \
		$(if $(FOR_PYTHON),--python-version $(FOR_PYTHON))

test-install: $(VENV)/ready
	.ci/try-installs $(VENV)
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -m releases

check-mpi: $(VENV)/ready
	MESHCORE_MPIEXEC=mpiexec.openmpi MPI4PY_LIBMPI=libmpi.so.40 $(BIN)/meshcore check mpi
	mkdir -p $(VENV)/mpich && ln -sf /usr/lib/*/libmpich.so.12 $(VENV)/mpich/libmpi.so.12
	MESHCORE_MPIEXEC=mpiexec.mpich MPI4PY_LIBMPI=libmpi.so.12 LD_LIBRARY_PATH=$(VENV)/mpich \
		$(BIN)/meshcore check mpi

lint: $(VENV)/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/ready
	for name in geometry dtensor overhead calls startup startup_scale agreement mpi \
		training watchdog_cost watchdog_scale shrink_scale elastic; do \
		$(BIN)/python benchmarks/$$name.py || exit; done
	$(BIN)/python benchmarks/shm.py --plot docs/shm.svg
	$(BIN)/python benchmarks/two_level.py
	for ranks in 2 4 8; do $(BIN)/python benchmarks/shm.py --ranks $$ranks || exit; done

faults: $(VENV)/ready standin
	PYTHONPATH=tests $(BIN)/python tests/stress/fault_run.py
	PYTHONPATH=tests $(BIN)/python tests/stress/watchdog_fault_run.py
	PYTHONPATH=tests $(STANDIN)/run $(NCCL_VENV)/bin/python tests/stress/watchdog_fault_run.py --backend nccl
	PYTHONPATH=tests $(BIN)/python tests/stress/shrink_fault_run.py
	PYTHONPATH=tests $(BIN)/python tests/stress/elastic_fault_run.py
	PYTHONPATH=tests $(STANDIN)/run $(NCCL_VENV)/bin/python tests/stress/elastic_fault_run.py --backend nccl

faults-sample: $(VENV)/ready
	PYTHONPATH=tests $(BIN)/python tests/stress/watchdog_fault_run.py --trials 12

soak: $(VENV)/ready
	PYTHONPATH=tests $(BIN)/python tests/stress/shm_soak.py $(if $(OPERATIONS),--operations $(OPERATIONS))
	$(BIN)/pytest -m sanitized

$(VENV)/ready: requirements-dev.txt pyproject.toml $(wildcard plugins/*/pyproject.toml) $(SHM_SOURCES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "torch==$(TORCH)"
	$(BIN)/pip install -r requirements-dev.txt
	touch $@

$(FRAMEWORKS_VENV)/ready: requirements-frameworks.txt requirements-launchers.txt pyproject.toml $(SHM_SOURCES)
	$(PYTHON) -m venv $(FRAMEWORKS_VENV)
	$(FRAMEWORKS_VENV)/bin/pip install "torch==$(TORCH)"
	$(FRAMEWORKS_VENV)/bin/pip install "torch==$(TORCH)" -r requirements-frameworks.txt \
		-r requirements-launchers.txt
	touch $@

$(NCCL_VENV)/ready: requirements-nccl.txt requirements-frameworks.txt pyproject.toml $(SHM_SOURCES)
	$(PYTHON) -m venv $(NCCL_VENV)
	$(NCCL_VENV)/bin/pip install "torch==$(NCCL_TORCH)"
	$(NCCL_VENV)/bin/pip install "torch==$(NCCL_TORCH)" -r requirements-nccl.txt
	touch $@

$(DEMO_VENV)/ready: pyproject.toml plugins/gloo/pyproject.toml $(SHM_SOURCES)
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install "torch==$(TORCH)" numpy
	$(DEMO_VENV)/bin/pip install -e . -e plugins/gloo -e plugins/shm
	touch $@
