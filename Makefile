# Each target creates the environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
TYPED := .venv/typed

# ONNX Runtime, which the tests use as an oracle, would otherwise send usage data.
export ORT_DISABLE_TELEMETRY = 1

.PHONY: demo test lint wheel operators clean

demo: .venv/with-demo
	$(BIN)/python examples/resnet18.py

test: .venv/with-test
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

# The checkers cannot follow the mapping of folders in pyproject.toml, so they read links laid out as the package is installed.
lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(TYPED) && mkdir -p $(TYPED)/armlet
	ln -s "$(CURDIR)"/runtime/* "$(CURDIR)/backends" "$(CURDIR)/tools" $(TYPED)/armlet
	MYPYPATH=$(TYPED) $(BIN)/mypy -p armlet
	PYTHONPATH=$(TYPED) $(BIN)/python -c 'from importlinter.cli import lint_imports_command as run; run()' --no-cache

wheel: $(BIN)/pip
	rm -rf build dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

operators: .venv/with-lint
	$(BIN)/python -m armlet.tools.operator_page docs/operators.md

clean:
	rm -rf .venv build dist armlet.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
