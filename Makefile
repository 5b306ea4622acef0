PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' agent/__init__.py)
TREE := build/accelnode
DEB := dist/accelnode_$(VERSION)_amd64.deb
RPM := dist/accelnode-$(VERSION)-1.x86_64.rpm
TARBALL := dist/accelnode-$(VERSION)-linux-x86_64.tar.gz
IMAGE := dist/accelnode-$(VERSION)-image.tar

.PHONY: run test lint test-lab soak bench manifests packages deb rpm tarball image check-glibc lock clean

run: $(VENV)/.ready
	@$(BIN)/accelnode run --or-sample

# The tests start hundreds of processes, each of which would compile its imports again.
test test-lab soak: export PYTHONDONTWRITEBYTECODE :=

# Four at a time on any machine: many tests wait for a deadline or a poll.
test: lint
	$(BIN)/pytest --ignore tests/lab --numprocesses 4 --dist worksteal -o tmp_path_retention_policy=failed

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

PACKAGE_TOOLS := binutils rpm mandoc zsh fish
test-lab: $(VENV)/.ready
	$(BIN)/python -m tests.lab.prepare
	@dpkg --status $(PACKAGE_TOOLS) >/dev/null 2>&1 || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(PACKAGE_TOOLS); }
	$(MAKE) build/centos7/.ready
	$(MAKE) --jobs 2 packages
	$(BIN)/pytest tests/lab --numprocesses 2 --dist loadgroup --verbose --durations 5 $(ARGS)

# Needs root and a C compiler. See CONTRIBUTING.md.
soak: $(VENV)/.ready
	$(BIN)/python -m tests.soak $(ARGS)

# Needs the lab's API server and Debian's node exporter. See docs/performance.md.
bench: $(VENV)/.ready
	$(BIN)/python -m tests.bench $(ARGS)

# What is generated from the chart. Needs helm.
manifests: $(VENV)/.ready
	$(BIN)/python packaging/generate.py $(HELM)

packages: deb rpm tarball
deb: $(DEB)
rpm: $(RPM)
tarball: $(TARBALL)

$(DEB): FORMAT := deb
$(RPM): FORMAT := rpm
$(TARBALL): FORMAT := tarball
$(DEB) $(RPM) $(TARBALL): $(TREE).ready
	packaging/host/pack $(FORMAT) $(TREE) $(VERSION) $@

# Directories are listed too, so that deleting a file also makes the tree stale.
SOURCES := $(shell find agent modules probes systemd packaging/host -name __pycache__ -prune -o -print)
$(TREE).ready: $(VENV)/.ready $(SOURCES) packaging/runtime.lock LICENSE
	rm -rf $(TREE) $@
	$(BIN)/python -B packaging/host/stage.py $(TREE)
	$(BIN)/python packaging/host/glibc.py $(TREE)
	@touch $@

check-glibc: $(TREE).ready
	$(BIN)/python packaging/host/glibc.py $(TREE)

# CentOS 7's own glibc, on which the lab runs the packaged agent.
build/centos7/.ready:
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		sysroot_linux-64=2.17
	@touch $@

# BASE replaces the Containerfile's base image. ARGS go to `buildah build`.
BUILDAH ?= buildah
image:
	$(BUILDAH) build $(if $(BASE),--build-arg BASE=$(BASE)) $(ARGS) \
		--file packaging/Containerfile --tag accelnode:$(VERSION) .
	mkdir -p $(dir $(IMAGE)) && rm -f $(IMAGE)
	$(BUILDAH) push accelnode:$(VERSION) docker-archive:$(IMAGE):accelnode:$(VERSION)

$(VENV)/.ready: pyproject.toml requirements.lock agent/__init__.py
	@echo "Setting up $(VENV)"
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install --quiet --no-compile --require-hashes --requirement requirements.lock
	@$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@

# Needs uv. The lock files hold versions and hashes, and name no package index.
LOCK := uv pip compile pyproject.toml --quiet --universal --python-version 3.10 --generate-hashes --no-header
lock:
	$(LOCK) --extra dev --output-file requirements.lock
	$(LOCK) --constraint requirements.lock --no-annotate --output-file packaging/runtime.lock

clean:
	rm -rf $(VENV) build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
