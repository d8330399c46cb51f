PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test test-lowest lint bench

demo: .venv/installed
	$(BIN)/conceptrt demo

# DATA adds the tests that need the model hub and real photos: see docs/architecture.md.
# The hub's client overflows on a very long timeout, so none is inherited.
REAL := HF_HUB_ETAG_TIMEOUT=600 CONCEPTRT_DATA=$(abspath $(DATA)) $(BIN)/pytest -m ''
# A file stays with one worker, so that its fixtures are made once.
test: .venv/installed-dev
	$(if $(DATA),$(REAL),$(BIN)/pytest) -n auto --maxprocesses 4 --dist loadfile

# The tests that need no torch and take seconds, with the oldest release of each dependency that we admit.
LOWEST := .venv/lowest
test-lowest: .venv/installed-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct '.[cluster,dicom]'
	$(BIN)/uv pip install --quiet --python $(LOWEST) hypothesis psutil pycocotools pytest
	$(LOWEST)/bin/pytest tests/test_stored_formats.py tests/export/test_foreign_files.py tests/engine/cli \
		tests/engine/runtime/test_threads.py tests/engine/data --ignore tests/engine/data/test_datasets.py \
		--ignore tests/engine/cli/test_interrupted_commands.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright

bench: .venv/installed-bench
	$(BIN)/python benchmarks/speed.py $(DATA)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# uv unpacks torch in a fraction of pip's time.
.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$*]'
	touch $@
