PYTHON ?= python3
CLIENTS = @anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5 @openai/codex@0.177.3 @google/gemini-cli@0.72.0

.PHONY: run install demo test lint clients

# Flags go in ARGS, as in: make run ARGS="--config permafrost.yaml"
run: .venv/.service
	@exec .venv/bin/twistd permafrost $(ARGS)

install: .venv/.service

demo: .venv/.service
	@.venv/bin/permafrost demo

test: .venv/.dev
	.venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict permafrost twisted/plugins/permafrost_plugin.py

# The real agents, and Grafana's schema, for the tests that use them.
clients:
	npm install --no-audit --no-fund --prefix .clients $(CLIENTS) @grafana/schema@13.2.3 typescript@5

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.service: EXTRAS =
.venv/.dev: EXTRAS = [emulator,dev]
.venv/.service .venv/.dev: pyproject.toml | .venv/bin/python
	.venv/bin/pip install --quiet --disable-pip-version-check --editable '.$(EXTRAS)'
	@touch $@
