PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/dev
BIN := $(VENV)/bin
JOBS ?= $(shell nproc)

# Relative paths let checkouts in different folders share the compiler's cache.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

.PHONY: setup test demo bench lint format clean

$(VENV)/.ready: requirements-dev.txt scripts/install-system-packages
	scripts/install-system-packages
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@

setup: $(VENV)/.ready
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable . \
		-Cbuild-dir=$(BUILD) -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache
