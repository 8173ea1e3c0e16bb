# Each target but test-gpu sets up what it needs in .venv. The versions are pinned in requirements/.
PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
# With ten seconds each to stop, these stay under ten minutes.
GPU_TEST_SECONDS ?= 360
GPU_DEMO_SECONDS ?= 90
GPU_BENCH_SECONDS ?= 90
# With the default allocator, the peers spend much of their time in page faults.
ALLOCATOR ?= MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint requirements/pins.txt
# pip compiles on one core. Some packages hold files for other Pythons, which fail to compile.
COMPILE := $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true
# tests/conftest.py orders the files.
BY_FILE := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-gpu test-verl test-vllm test-oldest test-newest test-trl-0.24 docs site lint bench clean

demo: $(VENV)/.demo
	$(BIN)/python examples/grpo_lightning.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(BY_FILE) $(ARGS)

test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 -m "not slow" $(ARGS)

test-verl: build/verl/.installed
	PYTHONPATH="$(CURDIR)" build/verl/bin/python -m pytest tests/callbacks/verl/test_*.py $(ARGS)

test-vllm: build/vllm/.installed
	PYTHONPATH="$(CURDIR)" build/vllm/bin/python -m pytest tests/engines/test_*.py $(ARGS)

# The ends of pyproject.toml's ranges. PYTHON chooses the interpreter.
test-oldest test-newest: test-%: build/%/.installed
	build/$*/bin/python -m pytest $(BY_FILE) $(ARGS)

test-trl-0.24: build/trl-0.24/.installed
	PYTHONPATH="$(CURDIR)" build/trl-0.24/bin/python -m pytest tests/callbacks/trl/test_versions.py $(ARGS)

# Uses $(PYTHON) as it is, and installs nothing. DEVICE=cpu rehearses it without a GPU.
# `timeout` starts a process group, which Ctrl-C reaches only through the trap.
# tests/conftest.py exits with 77 if the device is missing.
test-gpu:
	@export TEST_DEVICE='$(DEVICE)' PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" \
		PYTHONUNBUFFERED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1; \
	if [ "$$TEST_DEVICE" = cpu ]; then export CUDA_VISIBLE_DEVICES=; fi; \
	limited() { timeout --verbose --signal INT --kill-after 10 "$$@" & job=$$!; wait $$job; }; \
	trap 'kill $$job; exit 130' INT TERM; \
	limited $(GPU_TEST_SECONDS) $(PYTHON) -m pytest tests/test_cuda_inputs.py tests/test_cuda.py -v -rfEs --tb=short \
		--durations 5 -o faulthandler_timeout=150 $(ARGS); tests=$$?; \
	if [ $$tests = 77 ]; then exit 1; fi; \
	limited $(GPU_DEMO_SECONDS) $(PYTHON) examples/grpo_lightning.py --steps 20 \
		--log-dir logs/test_gpu; demo=$$?; \
	export PYTHONPATH="$$PYTHONPATH:build/peers"; \
	limited $(GPU_BENCH_SECONDS) $(PYTHON) -m benchmarks.short $$TEST_DEVICE; bench=$$?; \
	echo "Exit codes on $$TEST_DEVICE: tests $$tests, demo $$demo, benchmark $$bench (124 or 137: out of time)"; \
	[ "$$TEST_DEVICE" != cpu ] || echo "This was a rehearsal: no CUDA kernel, NCCL call or wait was tested."; \
	[ $$tests = 0 ] && [ $$demo = 0 ] && [ $$bench = 0 ]

# A broken link or anchor fails the build.
docs: $(VENV)/.dev
	$(BIN)/python -m scripts.reference
	$(MAKE) site

# CI leaves the pages as they were committed, so that the tests can tell if one is stale.
site: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
	@echo "To read and search the manual: $(BIN)/python -m http.server --bind 127.0.0.1 -d build/site"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(VENV)/.dev build/peers
	$(ALLOCATOR) OMP_NUM_THREADS=1 PYTHONPATH=build/peers $(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml requirements/pins.txt | $(BIN)/python
	$(INSTALL) --editable '.[plot]'
	$(COMPILE)
	touch $@

$(VENV)/.dev: $(VENV)/.demo requirements/dev.txt requirements/tests.txt
	$(INSTALL) --requirement requirements/dev.txt
	$(COMPILE)
	touch $@

# verl pins other versions than the main environment has. Lightning is left out, to show that the
# adapter does without it.
build/verl/.installed: requirements/verl.txt
	$(PYTHON) -m venv build/verl
	build/verl/bin/python -m pip install --quiet --no-compile --requirement requirements/verl.txt
	build/verl/bin/python -m pip install --quiet --no-compile --no-deps verl==0.9.1
	touch $@

# Text needs none of the media packages, and their CUDA builds fail to import beside a CPU torch.
build/vllm/.installed: requirements/vllm.txt
	$(PYTHON) -m venv build/vllm
	build/vllm/bin/python -m pip install --quiet --requirement requirements/vllm.txt
	build/vllm/bin/python -m pip uninstall --quiet --yes torchaudio torchcodec torchvision
	touch $@

# pip cannot choose the lowest versions, and uv can. Both take a build of torch for CUDA.
build/oldest/.installed: pyproject.toml requirements/tests.txt
	$(PYTHON) -m venv build/oldest
	build/oldest/bin/python -m pip install --quiet uv
	build/oldest/bin/python -m uv pip install --quiet --resolution lowest-direct --editable '.[plot]'
	build/oldest/bin/python -m uv pip freeze --exclude-editable --exclude setuptools > build/oldest/lowest.txt
	build/oldest/bin/python -m uv pip install --quiet --upgrade-package setuptools \
		--constraint build/oldest/lowest.txt --requirement requirements/tests.txt
	touch $@

build/newest/.installed: pyproject.toml requirements/tests.txt
	$(PYTHON) -m venv build/newest
	build/newest/bin/python -m pip install --quiet uv
	build/newest/bin/python -m uv pip install --quiet --upgrade --editable '.[plot,trl]' --requirement requirements/tests.txt
	touch $@

build/trl-0.24/.installed: requirements/trl-0.24.txt
	$(PYTHON) -m venv build/trl-0.24
	build/trl-0.24/bin/python -m pip install --quiet --no-compile --requirement requirements/trl-0.24.txt .
	touch $@

# Only verl's source is read, so its many dependencies are left out.
build/peers: | $(BIN)/python
	$(INSTALL) --no-deps --target $@ verl==0.9.1
