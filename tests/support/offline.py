"""Conversations played through the service's decisions and the emulator, with no sockets."""

import json
from copy import deepcopy

from permafrost.align.plan import plan_for
from permafrost.align.rules import SHIPPED
from permafrost.dialects.trace import Record
from permafrost.emulator.agent import Session, Workspace, text
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.provider import Provider
from permafrost.emulator.replay import Replay
from permafrost.lineage.table import Table
from permafrost.providers import DEEPSEEK
from tests.support.rig import SATURDAY

FLASH, PRO = "deepseek-flash", "deepseek-v4-pro"


def session(developer="dev1", name="s1", task="Fix the rounding.", home=None, **options):
    home = home or f"/home/{developer}"
    return Session(Workspace(developer, home, f"{home}/shop"), name, task, **options)


def fork(original, **changes):
    copy = deepcopy(original)
    vars(copy).update(changes)
    return copy


class Recorder(Provider):
    def answer(self, body, now, **more):
        self.body = body
        return super().answer(body, now, **more)


class Reloaded(Table):
    """Memory after a restart: each lookup is answered from the store."""

    def __init__(self, store, root):
        super().__init__(10**9, 10**9)
        self.store, self.root, self.opening = store, root, b"[]"

    def under(self, key, name):
        for snapshot in self.store.find(key, [name], self.root, self.opening):
            if not self.has(snapshot):
                self.add(snapshot)
        return super().under(key, name)


class Bench:
    def __init__(self, mode="aggressive", rule=None, profile=DEEPSEEK, rules=SHIPPED, **plan):
        plan.setdefault("offered", profile.steps_for("messages") & profile.steps)
        self.provider = Recorder(rule or CacheRule())
        self.replay = Replay(plan_for(mode, **plan), self.provider, SATURDAY, rules)
        self.replay.aligned_for = profile
        self.now = SATURDAY
        self.answer = self.verdict = None

    def step(self, agent, lines=60, edit=None, headers=None):
        """Plays the agent's next request. `edit` changes its body on the way."""
        record = agent.step(self.now, lines)
        body = json.loads(record.body)
        if edit:
            edit(body)
        fields = dict(record.headers) | (headers or {})
        return self.send(body, fields, record.reply)

    def work(self, agent, steps=3):
        for left in reversed(range(steps)):
            self.step(agent, 60 if left else 0)
        return self.answer

    def send(self, body, headers=None, reply=None):
        body = body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)
        fields = list(({"authorization": "Bearer k"} | (headers or {})).items())
        record = Record(self.now, "POST", "/v1/messages", fields, body, reply or [text("Yes.")])
        self.now += 20
        self.previous = self.answer
        self.answer, self.verdict = self.replay.play(record)
        return self.answer

    @property
    def extended(self):
        return self.answer.prompt.startswith(self.previous.prompt)

    @property
    def new_text(self):
        assert self.extended
        return self.answer.prompt[len(self.previous.prompt) :]

    @property
    def cause(self):
        return self.verdict.miss and self.verdict.miss.reason.cause

    @property
    def tool_names(self):
        return [tool["name"] for tool in self.answer.request["tools"]]

    def report(self):
        (key,) = self.replay.keys
        return self.replay.by_key.of(key).diagnoses.report()
