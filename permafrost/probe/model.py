"""Experiments on the model, with prompts that the service's own steps have aligned.

Each question holds a random name or date that only the note gives, so it cannot be guessed.
"""

import json
import secrets
import sys
from collections.abc import Callable, Sequence
from datetime import date, timedelta
from functools import partial
from typing import Any

from permafrost.align.plan import LateTools, plan_for
from permafrost.align.scope import CacheScope
from permafrost.dialects import bodies
from permafrost.dialects.client import Client
from permafrost.lineage import planner, relatives
from permafrost.lineage.request import parse
from permafrost.lineage.table import Table
from permafrost.probe.cache import MARGIN, CacheProbe
from permafrost.probe.client import ProbeClient, ProbeStopped, Rejected, Reply
from permafrost.probe.findings import Findings, LateTool
from permafrost.probe.requests import words
from permafrost.probe.tally import verdict
from permafrost.providers.findings import Verdict
from permafrost.providers.settings import Upstream

MAX_OUTPUT = 200
FIRST_DAY = date(2031, 4, 5)

_THINGS = ("locker", "parcel", "invoice", "ticket", "flight")
_FOR_A_TOOL = (
    "Call the tool {tool} now, for {thing} number {number}.",
    "What is the status of {thing} number {number}? Look it up.",
    "I need the status of {thing} number {number}. Use {tool}, and do not explain.",
    "Please check {thing} number {number} for me with the right tool.",
)
_FOR_THE_DATE = (
    "What is today's date, as YYYY-MM-DD?",
    "Give only the current date, as YYYY-MM-DD.",
    "I am dating a letter. Write today as YYYY-MM-DD, and nothing else.",
)
_FOR_THE_WORD = (
    "What is the team's code name?",
    "Reply with only our code name.",
    "Remind me of the code name that you were given.",
)
_CLOCK = {
    "name": "get_time",
    "description": "Gives the time of day.",
    "input_schema": {"type": "object", "properties": {}},
}

Json = dict[str, Any]


def forms_for(upstream: Upstream, model: str) -> dict[str, LateTools]:
    """The forms of a late tool that the service could use there, with the setting for each."""
    profile, steps = upstream.profile, upstream.steps_for("messages")
    forms: dict[str, LateTools] = {}
    if "messages" in profile.dialects and "late_tools" in steps:
        if not profile.confines_calls:
            forms["inline"] = "text"
        if profile.model(model).loads_tools_in_place and "fold_system" not in steps:
            forms["system_turn"] = "system_turn"
    return forms


class _Conversation:
    """Each question is another second turn, so all of them hit the first."""

    def __init__(self, client: ProbeClient, late_tools: LateTools) -> None:
        self.word = secrets.token_hex(4)
        self.kept_cache: list[bool] = []
        self._client, self._first_tokens = client, 0
        profile, steps = client.upstream.profile, client.upstream.steps_for("messages")
        # The filler stands behind the tools, so a change in them would show as a miss.
        filler = " ".join(words(client.requests.size))
        self._opening = {"role": "user", "content": f"Ignore these words: {filler}. Say OK."}
        self._table = Table(sys.maxsize, retention_s=0)
        plan = plan_for("aggressive", late_tools=late_tools, offered=steps)
        model = profile.model(client.requests.model)
        self._settings = planner.PlanSettings("", CacheScope(b"", "probe"), plan, profile, model)

    async def open(self, cache: CacheProbe) -> None:
        reply = await self._client.ask(self._aligned(self._body([self._opening], (), FIRST_DAY)))
        self._first_tokens = reply.usage.prompt
        await cache.wait_for_write(reply)

    async def ask(
        self, is_control: bool, text: str, tools: Sequence[Json] = (), today: date = FIRST_DAY
    ) -> list[Json]:
        """A control has the tool or the date in its head. A refusal is an empty answer."""
        turns = [{"role": "user", "content": text}]
        if is_control:
            body = self._body(turns, tools, today)
        else:
            turns[:0] = self._opening, {"role": "assistant", "content": "OK"}
            body = self._aligned(self._body(turns, tools, today))
        try:
            reply = await self._client.ask(body)
        except Rejected:
            return []
        if not is_control:
            self.kept_cache.append(self._has_hit(reply))
        return reply.content

    def _has_hit(self, reply: Reply) -> bool:
        return reply.usage.hit >= self._first_tokens - 2 * MARGIN

    def _body(self, turns: list[dict[str, str]], tools: Sequence[Json], today: date) -> Json:
        system = f"The team's code name is {self.word}.\nToday's date is {today}."
        fields = {"system": system, "tools": [_CLOCK, *tools], "messages": turns}
        return self._client.requests.body([]) | fields | {"max_tokens": MAX_OUTPUT}

    def _aligned(self, body: Json) -> Json:
        parsed = parse(bodies.read(json.dumps(body).encode()), Client(session="probe"))
        if parsed is None:
            raise ValueError("the probe's own request could not be read")
        family = relatives.find(parsed, partial(self._table.under, self._settings.key))
        turns = len(body["messages"])
        outgoing, planned = planner.plan_request(parsed, family, self._settings, turns)
        if turns == 1:
            self._table.add(planned.snapshot)
        elif planned.head_is_new:  # a right answer would prove nothing
            raise ProbeStopped("the steps that are switched on could not put a question in a note")
        result: Json = json.loads(outgoing.body)
        return result


def _late_tool(number: int) -> tuple[Json, str, str]:
    """A tool, its parameter, and a question that needs it."""
    thing, mark = _THINGS[number % len(_THINGS)], secrets.token_hex(4)
    name, parameter = f"look_up_{thing}_{mark[:4]}", f"number_{mark[4:]}"
    schema = {"properties": {parameter: {"type": "string"}}, "required": [parameter]}
    tool = {
        "name": name,
        "description": f"Gives the status of the {thing} that has this number.",
        "input_schema": {"type": "object", **schema},
    }
    wording = _FOR_A_TOOL[number % len(_FOR_A_TOOL)]
    return tool, parameter, wording.format(tool=name, thing=thing, number=4100 + 37 * number)


async def _calls_the_tool(talk: _Conversation, is_control: bool, number: int) -> bool:
    tool, parameter, question = _late_tool(number)
    content = await talk.ask(is_control, question, [tool])
    calls = (block.get("input") for block in content if block.get("name") == tool["name"])
    return any(isinstance(given, dict) and parameter in given for given in calls)


async def _knows_the_word(talk: _Conversation, is_control: bool, number: int) -> bool:
    question = _FOR_THE_WORD[number % len(_FOR_THE_WORD)]
    return _says(await talk.ask(is_control, question, [_late_tool(number)[0]]), talk.word)


async def _knows_the_date(talk: _Conversation, is_control: bool, number: int) -> bool:
    today = FIRST_DAY + timedelta(2 + secrets.randbelow(200))
    question = _FOR_THE_DATE[number % len(_FOR_THE_DATE)]
    return _says(await talk.ask(is_control, question, today=today), str(today))


def _says(content: list[Json], word: str) -> bool:
    return any(word in str(block.get("text")) for block in content)


async def _judged(question: Callable[..., Any], talk: _Conversation) -> Verdict:
    return await verdict(partial(question, talk, False), partial(question, talk, True))


async def probe_late_tools(
    client: ProbeClient, cache: CacheProbe, found: Findings, say: Callable[[str], None]
) -> None:
    for form, setting in forms_for(client.upstream, client.requests.model).items():
        say(f"Whether the model calls a late tool ({form})")
        await (talk := _Conversation(client, setting)).open(cache)
        tool = LateTool(await _judged(_calls_the_tool, talk))
        if found.caches and talk.kept_cache:
            tool.kept_cache = 2 * sum(talk.kept_cache) > len(talk.kept_cache)
        if form == "system_turn" and tool.called != "no":
            tool.kept_system_prompt = await _judged(_knows_the_word, talk)
        found.late_tools[form] = tool


async def probe_notes(
    client: ProbeClient, cache: CacheProbe, found: Findings, say: Callable[[str], None]
) -> None:
    if "pins" in client.upstream.steps_for("messages"):
        say("Whether the model obeys a note")
        await (talk := _Conversation(client, "auto")).open(cache)
        found.obeys_notes = await _judged(_knows_the_date, talk)
