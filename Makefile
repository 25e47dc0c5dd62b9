# `make run` segments PHOTOS into OUT, or without PHOTOS the demo set. `make test` runs the tests.
BIN := .venv/bin
export OUT ?= out
export PHOTOS
DATA ?= ../shared/data

.PHONY: run test oracle lint docs reference benchmarks gpu tools FORCE

run: .venv/installed
	@if [ -n "$$PHOTOS" ]; then $(BIN)/cosegment run "$$PHOTOS" -o "$$OUT"; else $(BIN)/cosegment demo -o "$$OUT"; fi

test: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Compare both networks with `transformers`. PyTorch takes 5 GB, so uv keeps it in its cache, outside .venv.
oracle: .venv/installed-test
	$(BIN)/uv run --no-project --python $(BIN)/python --with-editable '.[peers]' \
		python -m pytest tests/tasks/networks/test_transformers_oracle.py

lint: .venv/installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

# The manual as a searchable site, in site/. Fails on a broken link or anchor.
docs: .venv/installed-docs
	$(BIN)/zensical build --clean --strict

# Regenerate docs/reference/cli.md and api.md.
reference: .venv/installed
	$(BIN)/python scripts/generate_reference.py

# Measure the manual's tables again, or those in TABLES, and write them into docs/.
benchmarks: .venv/installed-test
	$(BIN)/python -m pip install --quiet --prefer-binary --editable '.[peers]'
	$(BIN)/python benchmarks/update_tables.py '$(DATA)' $(TABLES)

# Every GPU test and benchmark, and print their tables.
gpu: .venv/installed-test
	$(BIN)/python -m pip install --quiet --prefer-binary --editable '.[gpu]' pyamg
	$(BIN)/python benchmarks/gpu.py '$(DATA)'

# The S3 server and the Compose validator. The tests that need them skip without.
tools: .tools/bin/weed

.tools/bin/weed:
	micromamba create --yes --quiet --prefix ./.tools --channel conda-forge seaweedfs docker-compose

# Checked on every call. The file changes only when .venv is rebuilt, which reinstalls the package.
.venv/pyvenv.cfg: FORCE
	@sh scripts/create_venv.sh

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --prefer-binary --editable .
	touch $@

.venv/installed-test: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --prefer-binary --editable '.[test]'
	touch .venv/installed $@

.venv/installed-docs: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --prefer-binary --editable '.[docs]'
	touch .venv/installed $@
