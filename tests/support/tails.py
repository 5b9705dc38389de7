"""An agent that attaches 16 KB of context after its history, written in three ways, in any dialect.

- `as_written` takes the block off each turn and puts it on the next.
- `in_history` leaves each turn's copy where it was.
- `split` has the constant lines in its system prompt, and attaches only the three that change.

The sections that never change are 85% of the block.
"""

import json
from dataclasses import dataclass, field

from permafrost.dialects.trace import Record
from permafrost.emulator.prose import sentences

STYLES = ("as_written", "in_history", "split")
PATHS = {"messages": "/v1/messages", "chat": "/v1/chat/completions", "responses": "/v1/responses"}
TURNS = 10


def _section(title, lines):
    return "\n".join([f"## {title}", *(f"- {sentences(f'{title} {n}', 60)}" for n in range(lines))])


SYSTEM = f"You are a coding agent.\n\n{sentences('system', 1200)}"
CONSTANT = "\n\n".join(
    [_section("Memory", 60), _section("Conventions", 54), _section("Project layout", 30)]
)
COMMITS = _section("Git state", 24)


def changing(turn):
    return (
        f"Modified: shop/orders/step_{turn}.py\nAhead of origin/main by {turn + 2} commits",
        f"The time is 2026-03-07 10:{turn % 60:02}:{turn * 7 % 60:02} UTC.",
    )


def block(turn):
    git, time = changing(turn)
    return f"<context>\n{CONSTANT}\n\n{COMMITS}\n{git}\n\n## Time\n{time}\n</context>"


@dataclass
class Attacher:
    """With `own_message`, the block is a message of its own, and else a part of the last one."""

    dialect: str = "chat"
    style: str = "as_written"
    model: str = "deepseek-flash"
    own_message: bool = True
    task: str = "Fix the rounding."
    fields: dict = field(default_factory=dict)
    turn: int = 0
    system: str = SYSTEM

    @property
    def path(self):
        return PATHS.get(self.dialect) or f"/v1beta/models/{self.model}:generateContent"

    @property
    def reply(self):
        return f"Step {self.turn} is done. {sentences(f'reply {self.turn}', 200)}"

    def attached(self, turn):
        return "\n".join(changing(turn)) if self.style == "split" else block(turn)

    def request(self):
        turns = []
        for n in range(self.turn + 1):
            texts = [f"Go on with step {n}. {sentences(f'ask {n}', 1200)}" if n else self.task]
            if n == self.turn or self.style == "in_history":
                texts.append(self.attached(n))
            groups = [[text] for text in texts] if self.own_message else [texts]
            turns += [self._message("user", group) for group in groups]
            if n < self.turn:
                said = Attacher(turn=n).reply
                turns.append(self._message("assistant", [said]))
        system = self.system + f"\n\n{CONSTANT}\n\n{COMMITS}" * (self.style == "split")
        model = {"model": self.model}
        return {
            "messages": model | {"max_tokens": 999, "system": system, "messages": turns},
            "chat": model | {"messages": [{"role": "system", "content": system}, *turns]},
            "responses": model | {"instructions": system, "input": turns},
            "gemini": {"systemInstruction": {"parts": [{"text": system}]}, "contents": turns},
        }[self.dialect] | self.fields

    def body(self):
        return json.dumps(self.request()).encode()

    def advance(self):
        self.turn += 1

    def records(self, turns=TURNS, start=0.0, key="k"):
        """The next turns as a trace has them, 20 seconds apart."""
        found = []
        for n in range(turns):
            headers = [("authorization", f"Bearer {key}")]
            reply = [{"type": "text", "text": self.reply}]
            body = self.body().decode()
            found.append(Record(start + 20 * n, "POST", self.path, headers, body, reply))
            self.advance()
        return found

    def _message(self, role, texts):
        if self.dialect == "gemini":
            parts = [{"text": text} for text in texts]
            return {"role": role.replace("assistant", "model"), "parts": parts}
        if self.own_message or role == "assistant":
            return {"role": role, "content": texts[0]}
        kind = "input_text" if self.dialect == "responses" else "text"
        return {"role": role, "content": [{"type": kind, "text": text} for text in texts]}
