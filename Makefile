# Each target makes the environment that it needs, under $(ENVS).
PYTHON ?= python3
ENVS ?= .venv
TORCH ?= torch==2.13.0
OLDEST := pytorch-lightning==2.6.0 lightning==2.6.0 cloudpickle==3.0.0 numpy==2.0.0 psutil==5.9.8 torchmetrics==1.9.0 tqdm==4.66.0
PYTEST = -m pytest -q -n 2
# Runs a command with no network but loopback, for libraries that call out by default.
OFFLINE = unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' offline

.PHONY: demo test lint test-oldest test-install test-ecosystem test-xla soak differential bench bench-gpu clean

demo: $(ENVS)/dev/ready
	$(ENVS)/dev/bin/python examples/digits.py

test: $(ENVS)/dev/ready
	$(ENVS)/dev/bin/python $(PYTEST)

lint: $(ENVS)/dev/ready
	$(ENVS)/dev/bin/ruff check .
	$(ENVS)/dev/bin/ruff format --check .
	$(ENVS)/dev/bin/mypy

test-oldest: $(ENVS)/oldest/ready
	$(ENVS)/oldest/bin/python $(PYTEST)

test-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) .ci/check-install

test-ecosystem: $(ENVS)/ecosystem/ready
	$(OFFLINE) $(ENVS)/ecosystem/bin/python $(PYTEST) tests/ecosystem

test-xla:
	.ci/test-xla $(ENVS)/xla

soak: $(ENVS)/dev/ready
	$(ENVS)/dev/bin/python -m pytest -q -s tests/soak

differential: $(ENVS)/dev/ready
	DIFFERENTIAL_SEEDS=$${DIFFERENTIAL_SEEDS:-0:1500} $(ENVS)/dev/bin/python $(PYTEST) tests/differential

bench: $(ENVS)/bench/ready
	$(ENVS)/bench/bin/python -m benchmarks $(ONLY)

bench-gpu: $(ENVS)/bench-gpu/ready
	$(ENVS)/bench-gpu/bin/python -m benchmarks.gpu $(ONLY)

clean:
	rm -rf $(ENVS) build dist *.egg-info

NEEDS_dev := -e '.[dev]'
NEEDS_oldest := -e '.[dev]' $(OLDEST)
NEEDS_bench := -e . matplotlib pillow scikit-learn spdl torchdata grain
NEEDS_bench-gpu := -e . $(TORCH) scikit-learn torchdata torchvision
NEEDS_ecosystem := -e . -r tests/ecosystem/requirements.txt

$(ENVS)/%/ready: pyproject.toml $(wildcard tests/ecosystem/*.txt)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(TORCH)
	$(@D)/bin/pip install -q $(NEEDS_$*)
	$(if $(filter ecosystem,$*),$(@D)/bin/pip install -q --no-deps -r tests/ecosystem/requirements-no-deps.txt)
	touch $@
