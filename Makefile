# Each target makes the environment that it needs in $(VENV). To choose versions:
#   make test PYTHON=python3.11 VENV=.venv-old REQUIRE=jax==0.10.2
PYTHON ?= python3
VENV ?= .venv
REQUIRE ?=
BIN := $(VENV)/bin

.PHONY: demo test test-accelerators test-tpu test-cuda lint finetune
.PRECIOUS: $(VENV)/%.installed $(VENV)-%/plugin.installed

demo: $(VENV)/examples.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/test.installed
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --dist loadfile

test-accelerators: test-tpu test-cuda

# Each plugin gets an environment of its own, and no network: libtpu would ask a cloud's metadata server where it is.
test-tpu test-cuda: test-%: $(VENV)-%/plugin.installed
	TPU_SKIP_MDS_QUERY=1 unshare --net --map-root-user $(VENV)-$*/bin/python -m pytest -q tests/accelerators \
		--platform $* --numprocesses auto --maxprocesses 4

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

finetune: $(VENV)/finetune.installed
	$(BIN)/python examples/finetune_gpt2.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)-%/plugin.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]' pytest pytest-xdist absl-py $(REQUIRE)
	touch $@

# The stem names an extra of pyproject.toml.
$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]' $(REQUIRE)
	touch $@
