# Each target makes the environment that it needs, under $(ENVS).
PYTHON ?= python3
ENVS ?= .venv
TORCH ?= torch==2.13.0
# Three at a time fill two cores, since tests wait for their ranks and workers.
PYTEST = -m pytest -q -n 3
# Runs a command with no network but loopback, for libraries that call out by default.
OFFLINE = unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' offline

.PHONY: demo test test-all lint test-oldest test-newest test-install test-ecosystem test-xla soak differential bench bench-pretraining bench-gpu clean

demo: $(ENVS)/dev/ready
	$(ENVS)/dev/bin/python examples/digits.py

test: $(ENVS)/dev/ready
	$(ENVS)/dev/bin/python $(PYTEST) -m "not slow"

test-all: $(ENVS)/dev/ready
	$(ENVS)/dev/bin/python $(PYTEST) $(ONLY)

lint: $(ENVS)/dev/ready
	$(ENVS)/dev/bin/ruff check .
	$(ENVS)/dev/bin/ruff format --check .
	$(ENVS)/dev/bin/mypy

test-oldest test-newest: test-%: $(ENVS)/%/ready
	$(<D)/bin/python $(PYTEST) $(ONLY)

test-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/check-install

test-ecosystem: $(ENVS)/ecosystem/ready $(ENVS)/trainers/ready
	$(OFFLINE) $(ENVS)/ecosystem/bin/python $(PYTEST) tests/ecosystem --ignore=tests/ecosystem/trainers
	$(OFFLINE) $(ENVS)/trainers/bin/python $(PYTEST) tests/ecosystem/trainers

test-xla:
	.ci/test-xla $(ENVS)/xla

soak: $(ENVS)/dev/ready
	$(ENVS)/dev/bin/python -m pytest -q -s tests/soak

differential: $(ENVS)/dev/ready
	DIFFERENTIAL_SEEDS=$${DIFFERENTIAL_SEEDS:-0:1500} $(ENVS)/dev/bin/python $(PYTEST) tests/differential

bench: $(ENVS)/bench/ready
	$(ENVS)/bench/bin/python -m benchmarks $(ONLY)

bench-pretraining: $(ENVS)/bench-pretraining/ready
	$(OFFLINE) $(<D)/bin/python -m benchmarks $(or $(ONLY),packing many_files files losses)

bench-gpu: $(ENVS)/bench-gpu/ready
	$(ENVS)/bench-gpu/bin/python -m benchmarks.gpu $(ONLY)

clean:
	rm -rf $(ENVS) build dist *.egg-info

NEEDS_dev := -e '.[dev]'
NEEDS_oldest := -e '.[dev]' cloudpickle==3.0.0 exceptiongroup==1.2.0 lightning==2.4.0 lightning-utilities==0.12.0 \
	numpy==1.26.0 psutil==5.9.8 pytorch-lightning==2.4.0 threadpoolctl==3.2.0 torch==2.4.0 torchmetrics==1.2.0 \
	tqdm==4.66.0 typing-extensions==4.8.0
NEEDS_newest := -e '.[dev]'
NEEDS_bench := -e . matplotlib pillow scikit-learn spdl torchdata grain transformers monai
NEEDS_bench-gpu := -e . $(TORCH) scikit-learn torchdata torchvision
NEEDS_ecosystem := -e . -r tests/ecosystem/requirements.txt
NEEDS_bench-pretraining := $(NEEDS_ecosystem) grain trl
NEEDS_trainers := -e . -r tests/ecosystem/trainers/requirements.txt

# Other Pythons, and CPU builds of torch for them, come from conda-forge.
CONDA_oldest := python=3.10 'pytorch=2.4.0=cpu_generic*' numpy=1.26.0
CONDA_newest := python=3.14 'pytorch>=2.10=cpu*' numpy

$(ENVS)/oldest/ready $(ENVS)/newest/ready: $(ENVS)/%/ready: pyproject.toml
	@command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH: https://mamba.readthedocs.io"; exit 1; }
	rm -rf $(@D)
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --override-channels --channel conda-forge pip $(CONDA_$*)
	$(@D)/bin/python -m pip install -q $(NEEDS_$*)
	touch $@

$(ENVS)/%/ready: pyproject.toml $(wildcard tests/ecosystem/*.txt tests/ecosystem/trainers/*.txt)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH)
	$(@D)/bin/pip install -q $(NEEDS_$*)
	$(if $(filter ecosystem bench-pretraining,$*),$(@D)/bin/pip install -q --no-deps -r tests/ecosystem/requirements-no-deps.txt)
	touch $@
