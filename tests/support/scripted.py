"""Conversations that are written out as plain texts, and played in any dialect at any provider."""

import json

from permafrost.align.plan import plan_for
from permafrost.dialects.trace import Record
from permafrost.emulator.anthropic import Anthropic
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.gemini import Gemini
from permafrost.emulator.openai import OpenAI
from permafrost.emulator.provider import Provider
from permafrost.emulator.replay import Replay
from tests.support.rig import SATURDAY
from tests.support.tails import Attacher

DIALECTS = ("messages", "chat", "responses", "gemini")
PLACES = {
    "deepseek": (lambda: Provider(CacheRule()), "deepseek-flash", DIALECTS[:3]),
    "anthropic": (Anthropic, "claude-sonnet-4-5", ("messages",)),
    "openai": (OpenAI, "gpt-5", ("chat", "responses")),
    "gemini": (Gemini, "gemini-2.5-flash", ("gemini",)),
}


def place_for(dialect):
    return "gemini" if dialect == "gemini" else "deepseek"


def user(dialect, *texts):
    if dialect == "gemini":
        return [{"role": "user", "parts": [{"text": text} for text in texts]}]
    kind = "input_text" if dialect == "responses" else "text"
    return [{"role": "user", "content": [{"type": kind, "text": text} for text in texts]}]


def reply(dialect, text):
    if dialect == "gemini":
        return [{"role": "model", "parts": [{"text": text}]}]
    return [{"role": "assistant", "content": text}]


def tool_run(dialect, number, output):
    """The model's call, and its result."""
    name, arguments = f"call_{number}", {"step": number}
    call = {"name": "run", "arguments": json.dumps(arguments)}
    return {
        "messages": [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": name, "name": "run", "input": arguments}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": name, "content": output}],
            },
        ],
        "chat": [
            {
                "role": "assistant",
                "reasoning_content": "",
                "tool_calls": [{"id": name, "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": name, "content": output},
        ],
        "responses": [
            {"type": "function_call", "call_id": name, **call},
            {"type": "function_call_output", "call_id": name, "output": output},
        ],
        "gemini": [
            {"role": "model", "parts": [{"functionCall": {"name": "run", "args": arguments}}]},
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": "run", "response": {"output": output}}}],
            },
        ],
    }[dialect]


def record(dialect, place, system, turns, at, headers=()):
    model = PLACES[place][1]
    body = {
        "messages": {"model": model, "max_tokens": 99, "system": system, "messages": turns},
        "chat": {"model": model, "messages": [{"role": "system", "content": system}, *turns]},
        "responses": {"model": model, "instructions": system, "input": turns},
        "gemini": {"systemInstruction": {"parts": [{"text": system}]}, "contents": turns},
    }[dialect]
    path, said = Attacher(dialect, model=model).path, [{"type": "text", "text": "Done."}]
    return Record(at, "POST", path, list(headers), json.dumps(body), said)


class Run:
    def __init__(self, records, dialect, place=None, mode="off"):
        provider = PLACES[place or place_for(dialect)][0]()
        steps = provider.profile.steps_for(dialect) & provider.profile.steps
        self.replay = Replay(plan_for(mode, offered=steps), provider, SATURDAY)
        self.verdicts, self.costs = [], []
        for one in records:
            before = self.replay.totals.cost
            self.verdicts.append(self.replay.play(one)[1])
            self.costs.append(self.replay.totals.cost - before)

    def report(self, key=0):
        return self.replay.by_key.of(list(self.replay.keys)[key]).diagnoses.report()

    @property
    def avoidable(self):
        return {c["cause"]: c["requests"] for c in self.report()["causes"] if c["avoidable"]}
