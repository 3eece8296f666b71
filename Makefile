PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/dev
REQUIREMENTS ?= requirements-dev.txt
JOBS ?= $(shell nproc)
BIN := $(VENV)/bin
CPP_FILES = $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.hpp')
NATIVE_ONLY := -G Ninja -DSTILLFRAME_PYTHON=OFF -DCMAKE_CXX_COMPILER_LAUNCHER=ccache --log-level=WARNING

# Relative paths let checkouts in different folders share the compiler's cache.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

.PHONY: setup demo test test-oldest soak sanitize fuzz bench lint format clean

$(VENV)/.ready: $(REQUIREMENTS) scripts/install-system-packages
	scripts/install-system-packages
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement $(REQUIREMENTS)
	touch $@

setup: $(VENV)/.ready
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable . \
		--config-settings=build-dir=$(BUILD) --config-settings=cmake.define.STILLFRAME_TESTS=ON \
		--config-settings=cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	scripts/install-system-packages e2fsprogs iproute2
	cmake --build $(BUILD) --target stillframe_tests
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --parallel $(JOBS)
	$(BIN)/pytest -q
	$(MAKE) test-oldest

# torchrec is built for one torch release, and none for the newest. That run also covers the oldest torch.
test-oldest:
	$(MAKE) setup VENV=.venv-oldest BUILD=build/oldest REQUIREMENTS=requirements-oldest.txt
	.venv-oldest/bin/pip install --quiet --no-deps torchrec==1.6.1
	.venv-oldest/bin/python -c 'import torchrec'
	.venv-oldest/bin/pytest -q tests/python/test_torchrec.py tests/python/test_state_dict.py \
		tests/python/test_layouts.py::test_resumes_bit_for_bit

soak: setup
	$(BIN)/pytest -q -m soak

# TSan cannot see the atomics inside the prebuilt CAF library, so it reports every message as a race.
sanitize:
	scripts/install-system-packages
	set -e; for tools in address,undefined thread; do \
		cmake -S . -B build/$${tools%,*} $(NATIVE_ONLY) -DSTILLFRAME_TESTS=ON \
			-DCMAKE_CXX_FLAGS="-fsanitize=$$tools -fno-sanitize-recover=all -g1"; \
		cmake --build build/$${tools%,*} --target stillframe_tests; \
		skipped=$$([ $$tools != thread ] || echo 'Actors.*'); \
		setarch -R build/$${tools%,*}/tests/stillframe_tests --gtest_brief=1 --gtest_filter="-$$skipped"; \
	done

FUZZ_SECONDS ?= 60
fuzz:
	scripts/install-system-packages clang libclang-rt-dev
	cmake -S . -B build/fuzz $(NATIVE_ONLY) -DSTILLFRAME_FUZZERS=ON -DCMAKE_CXX_COMPILER=$(or $(CLANG),clang++) \
		-DCMAKE_CXX_FLAGS="-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all -g1"
	cmake --build build/fuzz --target fuzzers
	scripts/fuzz build/fuzz $(FUZZ_SECONDS)

# One rank for each GPU, or else two on the CPU. malloc keeps freed memory, because page faults would
# otherwise make a step's time vary by more than a save costs.
bench: setup
	OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=17179869184 $(BIN)/torchrun --standalone \
		--nproc-per-node $$($(BIN)/python -c 'import torch; print(torch.cuda.device_count() or 2)') benchmarks/run.py $(ARGS)

lint: setup
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	scripts/tidy $(BIN)/clang-tidy $(BUILD) $(filter %.cpp,$(CPP_FILES))

format: $(VENV)/.ready
	$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

clean:
	rm -rf build runs .venv .venv-oldest
