PYTHON ?= python3
BIN := .venv/bin
# Another machine may need another torch: make demo CONSTRAINTS=
CONSTRAINTS ?= -c tested-versions.txt

.PHONY: demo test lint bench gpu-check docs site install

demo: install
	$(BIN)/avalanche-dgp demo

test: lint site
	$(BIN)/pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m experiments.speed $(ARGS)

gpu-check: install
	$(BIN)/python -m experiments.gpu_check $(ARGS)

docs: install
	$(BIN)/python -m experiments.publish

site: install
	$(BIN)/sphinx-build -q -W docs site

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml tested-versions.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(CONSTRAINTS) -e ".[dev,gem]"
	@# It pins a version of requests that Sphinx refuses, and that its attacks do not use.
	$(BIN)/python -m pip install $(CONSTRAINTS) --no-deps torchattacks
	touch $@
