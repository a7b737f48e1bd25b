# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest -q -n auto --dist worksteal

.PHONY: demo test slow optimised fuzz integration lint bench clean

demo: $(VENV)/has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/has-test
	$(PYTEST) tests -m "not slow" $(ARGS)

# Every record through the rule tester, random programs, the special functions and the examples in the docs.
slow: $(VENV)/has-test
	$(PYTEST) tests -m slow $(ARGS)

# As users run: XLA's optimisations on, and one device.
optimised: $(VENV)/has-test
	$(PYTEST) fuzz $(ARGS)

MINUTES ?= 20
fuzz: $(VENV)/has-test
	$(BIN)/python -m fuzz --minutes $(MINUTES) $(ARGS)

integration: $(VENV)/has-integration
	$(PYTEST) integration $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf .venv .venv-* benchmarks/results

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One marker for each extra of pyproject.toml. PINS fixes versions, as in PINS="jax==0.10.2 jaxlib==0.10.2".
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]" $(PINS)
	touch $@
