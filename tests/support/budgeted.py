"""Runs a real client with its own choice of models, under a budget, and prints the ledger as JSON.

tests/system/test_clients.py starts this in a network namespace that has only loopback.
"""

import json
import os
import sys
from pathlib import Path

from tests.support.commands import operator
from tests.support.isolated import CALLS, COMMANDS, EDITS, KEY, agent, call, codex, gemini, opencode
from tests.support.processes import CLIENTS, emulator, run, service


def in_code(number, command):
    """Codex's default model calls its tools from JavaScript."""
    thinking, use = call(number, "exec")
    return [thinking, use | {"input": f"text(await tools.exec_command({{cmd: {command!r}}}))"}]


SCRIPTS = CALLS | {"codex": [in_code(*step) for step in enumerate(COMMANDS)]}


def claude_code(folder, base):
    command = ["--allowedTools", "Read,Edit,Bash", "-p"]
    environ = {"ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_BASE_URL": base, "DISABLE_AUTOUPDATER": "1"}
    yield from agent(folder, base, command, **environ)
    for alias in ("haiku", "sonnet", "opus", "fable"):  # its helpers and subagents use these
        command = [CLIENTS / "claude", "--model", alias, "--tools", "", "-p", "Hello."]
        result = run(command, folder, PATH=os.environ["PATH"], **environ)
        assert result.returncode == 0, result.stdout + result.stderr


def main(client, provider, folder):
    folder = Path(folder)
    script = [*SCRIPTS.get(client, EDITS), [{"type": "text", "text": "Rounded."}]]
    (folder / "script.json").write_text(json.dumps(script))
    (folder / "c.yaml").write_text(
        f"upstreams: {{main: {{provider: {provider}, api_key: sk-organisation}}}}\n"
        f"keys: {{ana: {{key: {KEY}, developer: ana}}}}\ndevelopers: {{ana: {{daily_usd: 50}}}}"
    )
    with (
        emulator(folder, "--provider", provider, "--script", "script.json") as url,
        service(folder, url, "--config", "c.yaml") as (process, base),
    ):
        tasks = {"claude": claude_code, "codex": codex, "gemini": gemini, "opencode": opencode}
        found = {"results": list(tasks[client](folder, base))}
        permafrost = operator(folder, base)
        found["ledger"] = permafrost("ledger", "--format", "json")
        found["budgets"] = permafrost("budgets", "list", "--format", "json")
        process.terminate()
        found["log"] = [line for line in process.stdout if " outcome=" in line]
    print(json.dumps(found, default=float))


if __name__ == "__main__":
    if sys.argv[1] == "codex_models":
        command = [CLIENTS / "codex", "debug", "models", "--bundled"]
        print(run(command, Path.home(), PATH=os.environ["PATH"]).stdout)
    else:
        main(*sys.argv[1:])
