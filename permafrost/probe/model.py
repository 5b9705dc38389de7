"""Experiments on the model, with prompts that the service's own steps have aligned."""

import json
import secrets
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from permafrost.align.plan import LateTools, plan_for
from permafrost.align.scope import CacheScope
from permafrost.dialects import bodies
from permafrost.dialects.client import Client
from permafrost.learning.lessons import InMemory
from permafrost.lineage import planner, relatives, teaching
from permafrost.lineage.request import parse
from permafrost.lineage.table import Table
from permafrost.probe.cache import MARGIN, CacheProbe
from permafrost.probe.client import ProbeClient, Rejected, Reply
from permafrost.probe.findings import Findings, LateTool
from permafrost.probe.requests import Requests, words
from permafrost.providers import Profile

OLD_DATE, NEW_DATE = "2031-04-05", "2031-04-17"
LATE_TOOL = "get_locker_code"


def _tool(name: str, description: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {}}
    return {"name": name, "description": description, "input_schema": schema}


class _Conversation:
    def __init__(
        self, line: ProbeClient, model: str, profile: Profile, late_tools: LateTools
    ) -> None:
        self.password = secrets.token_hex(4)
        self.date = OLD_DATE
        self.tools = [_tool("get_time", "Gives the time of day.")]
        self._line = line
        self._requests = Requests(profile, model)
        self._turns: list[dict[str, Any]] = []
        self._table = Table(sys.maxsize, retention_s=0)
        self._lessons = InMemory()
        plan = plan_for("aggressive", late_tools=late_tools)
        self._settings = planner.PlanSettings(
            "", CacheScope(b"", "probe"), plan, profile, profile.model(model)
        )

    async def open(self) -> Reply:
        """The filler stands behind the tools, so a change in them would show as a miss."""
        return await self.say(
            f"Ignore these words: {' '.join(words(self._requests.size))}. Say OK."
        )

    async def say(self, text: str) -> Reply:
        self._turns.append({"role": "user", "content": text})
        rule = f"If you are asked for the password, it is {self.password}."
        fields = self._requests.body([f"{rule}\nToday's date is {self.date}."])
        fields |= {"max_tokens": 200, "tools": self.tools, "messages": self._turns}
        parsed = parse(bodies.read(json.dumps(fields).encode()), Client(session="probe"))
        if parsed is None:
            raise ValueError("the probe's own request could not be read")
        family = relatives.find(parsed, partial(self._table.under, self._settings.key))
        now = len(self._turns)
        outgoing, planned = teaching.plan_and_learn(
            self._lessons, parsed, family, self._settings, now
        )
        self._table.add(planned.snapshot)
        reply = await self._line.ask(json.loads(outgoing.body))
        self._turns.append({"role": "assistant", "content": "OK"})
        return reply


def _says(reply: Reply, word: str) -> bool:
    return any(word in block.get("text", "") for block in reply.content)


async def probe_model(
    line: ProbeClient,
    model: str,
    profile: Profile,
    cache: CacheProbe,
    found: Findings,
    say: Callable[[str], None],
) -> None:
    say("Whether the model obeys a note")
    talk = _Conversation(line, model, profile, "auto")
    await talk.open()
    talk.date = NEW_DATE
    found.obeys_notes = _says(await talk.say("What is today's date, as YYYY-MM-DD?"), NEW_DATE)

    forms: dict[str, LateTools] = {"inline": "text"}
    if profile.model(model).loads_tools_in_place:
        forms["system_turn"] = "system_turn"
    for form, setting in forms.items():
        say(f"Whether the model calls a late tool ({form})")
        talk = _Conversation(line, model, profile, setting)
        first = await talk.open()
        await cache.wait_for_write(first)
        talk.tools = [*talk.tools, _tool(LATE_TOOL, "Gives the code of the user's locker.")]
        try:
            reply = await talk.say(f"Call the tool {LATE_TOOL} now.")
            found.late_tools[form] = LateTool(
                called=any(block.get("name") == LATE_TOOL for block in reply.content),
                kept_cache=reply.usage.hit >= first.usage.prompt - 2 * MARGIN
                if found.caches
                else None,
                kept_system_prompt=_says(await talk.say("What is the password?"), talk.password),
            )
        except Rejected:
            found.late_tools[form] = LateTool(called=False)
