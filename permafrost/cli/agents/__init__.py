"""The agents other than Claude Code that `wrap` and `env` set up, a file each."""

from permafrost.cli.agents.agent import Agent
from permafrost.cli.agents.codex import CODEX
from permafrost.cli.agents.gemini import GEMINI_CLI
from permafrost.cli.agents.opencode import OPENCODE

AGENTS: dict[str, Agent] = {agent.program: agent for agent in (OPENCODE, CODEX, GEMINI_CLI)}
