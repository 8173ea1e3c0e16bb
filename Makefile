# Each target sets up what it needs in .venv. The versions are pinned in requirements/.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint requirements/pins.txt
# pip compiles on one core. Some packages hold files for other Pythons, which fail to compile.
COMPILE := $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true

.PHONY: demo test lint bench clean

demo: $(VENV)/.demo
	$(BIN)/python examples/grpo_lightning.py $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Without these settings, the peers spend most of their time in page faults.
bench: $(VENV)/.dev build/peers
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 OMP_NUM_THREADS=1 PYTHONPATH=build/peers \
		$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml requirements/pins.txt | $(BIN)/python
	$(INSTALL) --editable '.[plot]'
	$(COMPILE)
	touch $@

$(VENV)/.dev: $(VENV)/.demo requirements/dev.txt
	$(INSTALL) --requirement requirements/dev.txt
	$(COMPILE)
	touch $@

# Only verl's source is read, so its many dependencies are left out.
build/peers: | $(BIN)/python
	$(INSTALL) --no-deps --target $@ verl==0.9.1
