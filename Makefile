PYTHON ?= python3
CLIENTS = @anthropic-ai/claude-code@2.1.358 opencode-ai@1.19.5 @openai/codex@0.177.3 @google/gemini-cli@0.72.0

.PHONY: run install demo test lint clients benchmark first-token soak fuzz

# Flags go in ARGS, as in: make run ARGS="--config permafrost.yaml"
run: .venv/.service
	@exec .venv/bin/twistd permafrost $(ARGS)

install: .venv/.service

demo: .venv/.service
	@.venv/bin/permafrost demo

# Four workers suit two cores as well, since many tests wait for another process.
test: .venv/.dev
	PYTHONDONTWRITEBYTECODE= .venv/bin/pytest --numprocesses 4 --dist worksteal $(ARGS)

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict permafrost twisted/plugins/permafrost_plugin.py

# These three take from ten to forty minutes each on two cores, and need Linux.
benchmark: .venv/.bench
	.venv/bin/python -m benchmarks.gateways $(ARGS)

soak: .venv/.bench
	.venv/bin/python -m benchmarks.soak $(ARGS)

fuzz: .venv/.bench
	.venv/bin/python -m benchmarks.fuzz $(ARGS)

# About three minutes. It needs Linux and llama-server, and downloads a model of 270 MB.
first-token: .venv/.bench
	.venv/bin/python -m benchmarks.first_token $(ARGS)

# The real agents, an accessibility checker, an identity provider and Grafana's schema, for the tests that use them.
clients:
	npm install --no-audit --no-fund --prefix .clients $(CLIENTS) axe-core@4.14.1 oidc-provider@9.16.1 @grafana/schema@13.2.3 typescript@5

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.service: EXTRAS =
.venv/.dev: EXTRAS = [emulator,dev]
.venv/.bench: EXTRAS = [emulator,dev,bench]
.venv/.service .venv/.dev .venv/.bench: pyproject.toml | .venv/bin/python
	.venv/bin/pip install --quiet --disable-pip-version-check --editable '.$(EXTRAS)'
	@touch $@
