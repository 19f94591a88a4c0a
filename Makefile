PYTHON ?= python3
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda || echo "$${MAMBA_EXE:-$$CONDA_EXE}")
CRECHE_PEERS ?= .venv-peers

BIN := .venv/bin
CREATE = "$(CONDA)" create --yes --quiet --override-channels --channel conda-forge --prefix

.PHONY: demo test test-servers bench check format

# Six tasks through a tiny model on this CPU. The first run downloads it.
demo: .venv-demo/.installed
	@rm -rf .demo && mkdir .demo
	.venv-demo/bin/creche batch docs/examples/demo.py:agent docs/examples/tasks.jsonl -o .demo/results.jsonl --print

# Every test that needs no model and no server program.
test: .venv/.installed
	$(BIN)/pytest

# The rest, against the local model, llama.cpp, Ollama, PostgreSQL and Temporal.
test-servers: .servers/.installed .venv/.installed
	CRECHE_SERVERS="$(CURDIR)/.servers" $(BIN)/pytest -m servers

# Speed, memory and survival, beside four other frameworks. ARGS=--help lists the parts and options.
bench: .venv/.installed $(CRECHE_PEERS)/.installed
	CRECHE_PEERS="$(CRECHE_PEERS)" $(BIN)/python tests/benchmarks/run.py $(ARGS)

check: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

format: .venv/.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

.venv/.installed: EXTRA := dev
.venv-demo/.installed: EXTRA := local
.venv/.installed .venv-demo/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "creche needs Python 3.11 or later. Name yours, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[$(EXTRA)]'
	@touch $@

$(CRECHE_PEERS)/.installed: tests/benchmarks/peers.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	@touch $@

# Ollama has a prefix of its own: beside llama.cpp it loads that package's libggml, and crashes.
.servers/.installed: Makefile
	@test -n "$(CONDA)" || \
		{ echo "The servers come from conda-forge. Install micromamba, mamba or conda, or name one: make test-servers CONDA=PATH" >&2; exit 1; }
	rm -rf .servers
	$(CREATE) "$(CURDIR)/.servers" 'llama.cpp=9222=cpu*' postgresql temporalio-cli
	$(CREATE) "$(CURDIR)/.servers/ollama" 'ollama=0.24.0=cpu*'
	@touch $@
