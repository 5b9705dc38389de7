PYTHON ?= python3
CLAUDE_CODE = 2.1.358

.PHONY: run demo test lint clients

# Flags go in ARGS, as in: make run ARGS="--config permafrost.yaml"
run: .venv/.service
	@exec .venv/bin/twistd permafrost $(ARGS)

demo: .venv/.emulator
	@.venv/bin/permafrost demo

test: .venv/.dev
	.venv/bin/pytest $(ARGS)

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --strict permafrost twisted/plugins/permafrost_plugin.py

# The real Claude Code, for the tests that drive it.
clients:
	npm install --no-audit --no-fund --prefix .clients @anthropic-ai/claude-code@$(CLAUDE_CODE)

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.service: EXTRAS =
.venv/.emulator: EXTRAS = [emulator]
.venv/.dev: EXTRAS = [emulator,dev]
.venv/.service .venv/.emulator .venv/.dev: pyproject.toml | .venv/bin/python
	.venv/bin/pip install --quiet --disable-pip-version-check --editable '.$(EXTRAS)'
	@touch $@
