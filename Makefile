PYTHON ?= python3
WORKERS ?= auto
VENV := .venv
HOOKED := .venv-hooked
HOOKED_TESTS := $(addprefix tests/,$(addsuffix .py, \
	$(addprefix models/test_,loading verbs edits edit_places adapters adapter_checkpoints changed_weights module_attributes) \
	$(addprefix probing/test_,prompts features attribution interventions lexical_cues relation_scores) \
	tracing/test_trace tracing/test_studies flow/test_knockout flow/test_conflict flow/test_circuit models/test_scaling_edits \
	flow/test_lens_and_direct_effects experiments/test_ask \
	knowledge_scores/test_knowledge linear_maps/test_lre questions/test_asking))

.PHONY: setup demo test test-real test-slow test-hooked lint docs notebooks wheel benchmarks gpu-check

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

$(HOOKED)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(HOOKED)
	grep -v '^transformer-lens' constraints.txt > $(HOOKED)/constraints.txt
	$(HOOKED)/bin/pip install --quiet -c $(HOOKED)/constraints.txt -e ".[hooked,test]"
	touch $@

demo: setup
	$(VENV)/bin/relrecall demo

test: setup
	OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 $(VENV)/bin/pytest -q -m "not slow and not real" -n $(WORKERS) --maxprocesses 4 --dist loadfile

test-real: setup
	$(VENV)/bin/pytest -q -m "real and not slow"

test-slow: setup
	$(VENV)/bin/pytest -q -m slow

test-hooked: $(HOOKED)/.installed
	$(HOOKED)/bin/pytest -q -m "not slow" $(HOOKED_TESTS)

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: setup
	rm -rf out/site
	$(VENV)/bin/python docs/site/build.py out/site

notebooks: setup
	PATH="$(CURDIR)/$(VENV)/bin:$$PATH" jupyter execute notebooks/*.ipynb

wheel: setup
	bash .ci/check-wheel

benchmarks: setup
	$(VENV)/bin/python benchmarks/run.py

gpu-check: setup
	RELRECALL_TEST_GPU=1 $(VENV)/bin/pytest -q tests/test_devices.py -k gpu
	$(VENV)/bin/python benchmarks/gpu_check.py
