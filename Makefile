PYTHON ?= python3
FSDD ?= examples/digits/recordings
OUT ?= exp/digits
DEVICE ?= gpu
BIN := .venv/bin
export RAY_USAGE_STATS_ENABLED := 0

.PHONY: install demo digits test test-slow lint docs bench gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/quickstart/generate.py
	$(BIN)/raytrain train examples/quickstart/tones.yaml --overwrite

digits: install
	$(BIN)/raytrain train examples/digits/digits.yaml -o "output=$(OUT)" \
		-o "data.train.path=$(FSDD)" -o "data.valid.path=$(FSDD)"

# Torch's idle threads must sleep: while they spin, the other process's tests wait for a core.
test: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -m 'not slow and not ray' --numprocesses 2 --dist loadfile
	$(BIN)/pytest -m 'not slow and ray'

test-slow: install
	$(BIN)/pytest -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build

# Installs nothing, so that it needs no network. Without .venv it uses the Python that is there.
gpu-check:
	@$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check --device $(DEVICE)

.peers/installed: benchmarks/install-peers .venv/installed
	benchmarks/install-peers
	touch $@

bench: .peers/installed
	$(if $(wildcard $(FSDD)),FSDD="$(abspath $(FSDD))") $(BIN)/python -m benchmarks $(ONLY)
