"""A synthetic coding agent. Its requests have the shapes of Claude Code's, around filler text.

The `current` layout keeps the environment and the lists in a system turn behind the task, and git
status in the first user message. The `legacy` layout keeps both in `system`, and rewrites its head
on every launch. Only the few phrases by which such text is recognised are the client's own.
"""

import json
import re
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal

from permafrost.align.wording import COMPACTED, reminder
from permafrost.dialects.trace import Record
from permafrost.emulator.prose import paragraphs, sentences, source

Json = dict[str, Any]

_BUILT_INS = {
    "Agent": 4500,
    "Bash": 4000,
    "Edit": 900,
    "Glob": 600,
    "Grep": 3000,
    "Read": 1900,
    "ScheduleWakeup": 4300,
    "Skill": 1700,
    "WebFetch": 1500,
    "Workflow": 5400,
    "Write": 600,
}
_SKILLS = ("charts", "release", "review", "simplify", "migrate", "profile", "document", "triage")
_MARKER = {"cache_control": {"type": "ephemeral"}}


def tool(name: str, chars: int = 300) -> Json:
    properties = {
        "target": {"type": "string", "description": sentences(f"{name} target", 50)},
        "limit": {"type": "integer", "minimum": 1},
    }
    schema = {"type": "object", "properties": properties, "required": ["target"]}
    return {"name": name, "description": sentences(name, chars), "input_schema": schema}


def server_tools(server: str, count: int = 8) -> list[Json]:
    return [tool(f"mcp__{server}__action_{n}") for n in range(count)]


def text(words: str) -> Json:
    return {"type": "text", "text": words}


@dataclass
class Workspace:
    """What a developer's machine tells the client."""

    developer: str
    home: str
    directory: str
    rules: list[str] = field(default_factory=lambda: [sentences(f"rule {n}", 80) for n in range(8)])
    status: list[str] = field(default_factory=list)
    commits: list[str] = field(default_factory=lambda: ["1a2b3c4 Begin"])
    skills: list[str] = field(default_factory=lambda: list(_SKILLS))
    date: str = "2026-12-21"

    def memory(self) -> str:
        slug = re.sub(r"[^0-9A-Za-z]", "-", self.directory)
        path = f"{self.home}/.claude/projects/{slug}/memory/"
        return f"You have a persistent file-based memory at `{path}`. Keep one fact in each file."

    def environment(self) -> str:
        facts = f"Primary working directory: {self.directory}", "Is a git repository: true"
        return "# Environment\n" + "\n".join(f" - {fact}" for fact in (*facts, "Platform: linux"))

    def git(self) -> str:
        return "\n\n".join(
            [
                "This is the git status at the start of the conversation.",
                "Current branch: main",
                f"Git user: {self.developer}",
                "\n".join(["Status:", *(self.status or ["(clean)"])]),
                "\n".join(["Recent commits:", *self.commits]),
            ]
        )

    def instructions(self) -> str:
        header = f"Contents of {self.directory}/CLAUDE.md (project instructions):"
        lead = "Codebase and user instructions are shown below."
        return "\n\n".join([lead, header, "\n".join(f"- {rule}" for rule in self.rules)])

    def lists(self) -> str:
        agents = (f"- {name}: {sentences(name, 300)}" for name in ("explore", "general", "plan"))
        skills = (f"- {name}: {sentences(name, 700)}" for name in self.skills)
        return "\n\n".join(
            [
                "\n".join(["Available agent types for the Agent tool:", *agents]),
                "The following skills are available for use with the Skill tool:",
                "\n".join(skills),
            ]
        )


@dataclass
class Session:
    """One conversation. Change its fields between requests, as a user's actions would."""

    workspace: Workspace
    name: str
    task: str
    layout: Literal["current", "legacy"] = "current"
    model: str = "deepseek-flash"
    effort: str = "high"
    version: str = "2.1.358"
    agent: str = ""
    instructions: str = field(default_factory=lambda: paragraphs("instructions", 3600))
    tools: list[Json] = field(default_factory=lambda: [tool(n, c) for n, c in _BUILT_INS.items()])
    history: list[Json] = field(default_factory=list)
    requests: int = 0

    def __post_init__(self) -> None:
        self._launch()

    def resume(self, words: str) -> None:
        """Start the client again. The legacy layout then writes its head afresh."""
        if self.layout == "legacy":
            self._launch()
        self.say(words)

    def say(self, words: str) -> None:
        self.history.append({"role": "user", "content": [text(words)]})

    def compact(self) -> None:
        self.task = f"{COMPACTED}.\n\n{paragraphs(f'{self.name} summary {self.requests}', 1600)}"
        self.history = []
        self._launch()

    def step(self, at: float, lines: int = 60) -> Record:
        """A request that the model answers by reading this many lines, or, for 0, in words."""
        seed = f"{self.name} {self.agent} {self.requests}"
        call = f"call_{sha256(seed.encode()).hexdigest()[:24]}"
        reply: list[Json] = [
            {"type": "thinking", "thinking": sentences(seed, 120), "signature": call}
        ]
        if lines:
            target = {"target": f"src/part_{self.requests}.py"}
            reply.append({"type": "tool_use", "id": call, "name": "Read", "input": target})
        else:
            reply.append(text(sentences(f"{seed} reply", 300)))
        body = json.dumps(self.body(), ensure_ascii=False, separators=(",", ":"))
        record = Record(at, "POST", "/v1/messages?beta=true", self.headers(), body, reply)

        self.requests += 1
        self.history.append({"role": "assistant", "content": reply})
        if lines:
            result = {"type": "tool_result", "tool_use_id": call, "content": source(seed, lines)}
            self.history.append({"role": "user", "content": [result]})
        return record

    def headers(self) -> list[tuple[str, str]]:
        key = sha256(self.workspace.developer.encode()).hexdigest()[:16]
        return [
            ("authorization", f"Bearer sk-synthetic-{key}"),
            ("content-type", "application/json"),
            ("user-agent", f"claude-cli/{self.version} (external, cli)"),
            ("anthropic-version", "2023-06-01"),
            ("anthropic-beta", "claude-code-20250219,interleaved-thinking-2025-05-14"),
            ("x-claude-code-session-id", self.name),
            *([("x-claude-code-agent-id", self.agent)] if self.agent else []),
        ]

    def body(self) -> Json:
        nonce = sha256(f"{self.name} {self.requests}".encode()).hexdigest()
        billing = f"x-anthropic-billing-header: cc_version={self.version}.{nonce[:3]};"
        billing += f" cch={nonce[3:8]};" if self.layout == "legacy" else ""
        opening: list[Json] = [
            {"role": "user", "content": [*map(text, self._reminders), text(self.task)]},
            {"role": "system", "content": [text(self._system_turn)]},
        ]
        *earlier, last = opening + self.history
        marked = {**last, "content": [*last["content"][:-1], last["content"][-1] | _MARKER]}
        return {
            "model": self.model,
            "messages": [*earlier, marked],
            "system": [text(billing), text(f"{self.instructions}\n\n{self._personal}") | _MARKER],
            "tools": sorted(
                self.tools, key=lambda tool: (tool["name"].startswith("mcp__"), tool["name"])
            ),
            "metadata": {"user_id": json.dumps({"session_id": self.name})},
            "max_tokens": 32000,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": self.effort},
            "stream": True,
        }

    def _launch(self) -> None:
        place, today = self.workspace, f"Today's date is {self.workspace.date}."
        system = [] if self.agent else ["# Memory", place.memory()]
        system.append(paragraphs("closing", 2000))
        if self.layout == "legacy":
            system += [place.environment(), f"gitStatus: {place.git()}"]
            self._reminders = [
                reminder(f"# claudeMd\n{place.instructions()}\n# currentDate\n{today}")
            ]
            self._system_turn = place.lists()
        else:
            self._reminders = [
                reminder(place.instructions()),
                reminder(f"# gitStatus\n{place.git()}"),
            ]
            self._system_turn = "\n\n".join([place.environment(), place.lists(), today])
        self._personal = "\n\n".join(system)
