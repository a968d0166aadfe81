# make run | test | lint | bench | acceptance. docs/development.md explains each.

# Each interpreter chosen with PYTHON= gets an environment of its own, named by version and place.
ifdef PYTHON
VENV := .venv-$(shell $(PYTHON) -c 'import platform, sys, zlib; \
	print(f"{platform.python_version()}-{zlib.crc32(sys.base_prefix.encode()):08x}")')
else
# pyhwloc, which many tests need, has no wheel for 3.11. This is asked only to make .venv.
PYTHON = $(shell for each in python3 python3.14 python3.13 python3.12; do \
	$$each -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null \
	&& echo $$each && exit; done; echo python3)
VENV := .venv
endif
BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
SOURCE := $(shell find api launcher mappers orted protocol docs/man -type f -not -name '*.pyc')

# Most tests wait rather than compute, so there are more workers than cores.
WORKERS ?= 6
TESTS ?= -m 'not slow'

.PHONY: run test mpi lint view format docs wheel bench acceptance clean

run: $(VENV)/.installed
	$(BIN)/pyrun -np 4 examples/hello.py

test: $(VENV)/.installed-tools mpi
	$(BIN)/pytest -n $(WORKERS) --dist worksteal $(TESTS)

mpi: $(VENV)/mpi/mpich/.installed $(VENV)/mpi/openmpi/.installed

lint: $(VENV)/.installed-tools view
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p pyrun
	PYTHONPATH=build/view $(BIN)/lint-imports

# The folders in the shape that they are installed in, for mypy, import-linter and editors.
view:
	@mkdir -p build/view/pyrun
	@find build/view/pyrun -maxdepth 1 -xtype l -delete
	@ln -sfr $(filter-out %/__pycache__,$(wildcard api/*)) launcher mappers orted protocol build/view/pyrun/

format: $(VENV)/.installed-tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.installed
	$(BIN)/python -m pyrun.launcher.options.help > docs/options.md
	$(BIN)/python -m pyrun.launcher.pyorted.reference > docs/pyorted.md
	$(BIN)/python -m pyrun.launcher.pyorted.man_pages docs/man

wheel: dist/.built

bench: $(VENV)/bench/.installed mpi
	$(VENV)/bench/bin/python -m benchmarks.run $(ONLY)

acceptance: $(VENV)/.installed-tools mpi
	$(BIN)/pytest -n 2 --dist loadfile tests/acceptance $(ACCEPTANCE)

clean:
	rm -rf .venv .venv-* build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-tools: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable '.[test,lint,stacks]'
	@touch $@ $(VENV)/.installed

# The wheels of two MPI libraries install the same files, so each has its own environment.
$(VENV)/mpi/%/.installed: | $(BIN)/python
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python $(INSTALL) $* mpi4py
	@touch $@

# setuptools would pack whatever an earlier build left in build/lib.
dist/.built: pyproject.toml $(SOURCE) | $(BIN)/python
	rm -rf dist build/lib
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir dist .
	@touch $@

# pip byte-compiles what it installs. The second install replaces a wheel of the same version.
$(VENV)/bench/.installed: dist/.built
	test -d $(@D) || $(BIN)/python -m venv $(@D)
	$(@D)/bin/python $(INSTALL) dist/*.whl matplotlib
	$(@D)/bin/python $(INSTALL) --force-reinstall --no-deps dist/*.whl
	@touch $@
