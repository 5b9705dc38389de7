"""Agents of 200 keys, whose requests meet every kind of trouble.

Every conversation is new. Half have one of a few common tasks, so that keys hold conversations that
are the same to the ids of their tool calls, and differ only in their marks.
"""

import asyncio
import json
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from urllib.parse import quote

import aiohttp

from benchmarks.soak.people import COUNT, People
from benchmarks.soak.service import TOKEN, Service
from permafrost.emulator.agent import Session, Workspace, server_tools, text, tool

ERRORS = ("429", "500", "queue-timeout")  # the last is an error under a 200
BREAKS = ("drop", "hang", "cut", "eof", "stall")
HABITS = ("vanishes in its upload", "vanishes in the reply", "sends slowly", "reads slowly")
TROUBLES = dict.fromkeys([*ERRORS, *BREAKS, *HABITS], 1) | {"hang": 0.2, "stall": 0.2, "": 90}

_TOOLS = tool("Read", 60), tool("Bash", 60)
_CONVENTIONS = "\n".join(f"- Keep to convention {n} of this repository." for n in range(30))
_OWN_VIEWS = "doctor", "notes", "stats", "sessions", "page/view"
_ADMIN_VIEWS = "", "by=project", "by=session", "by=cause", "view=saving", "view=keys"
_NAME = re.compile(r"\bdev\d+")
_MARK = re.compile(r"MARK\d+")


@dataclass
class Seen:
    """By session: the counts of each reply that ended well, and how many were interrupted."""

    requests: int = 0
    features: Counter = field(default_factory=Counter)
    troubles: Counter = field(default_factory=Counter)
    finished: dict = field(default_factory=lambda: defaultdict(Counter))
    interrupted: Counter = field(default_factory=Counter)
    met: dict = field(default_factory=lambda: defaultdict(list))  # for a fault's report
    faults: Counter = field(default_factory=Counter)


@dataclass
class Agent:
    client: aiohttp.ClientSession
    seen: Seen
    service: Service
    people: People
    random: Random

    async def work(self, requests):
        while self.seen.requests < requests:
            await self._converse(self.random.randrange(COUNT))

    async def _converse(self, key):
        random, mark = self.random, f"MARK{key}"
        session, has_tail = self._session(key, mark), random.random() < 0.15
        project = {"x-permafrost-project": f"acme/repository-{random.randrange(12)}"}
        self.seen.features["conversations"] += 1
        for turn in range(random.choice([1, 2, 4, 8, 16])):
            if random.random() < 0.03:
                await self.people.renew(key)
            if random.random() < 0.1:
                session.workspace.status = [f" M {mark}-{turn}.py"]
                session.resume("Go on.")
            if random.random() < 0.03:
                session.tools += server_tools(f"{mark}_{turn}", 1)
            body = session.body()
            if has_tail and turn:
                now = f"The clock says 10:{turn:02}:{random.randrange(60):02} for {mark}."
                tail = text(f"<context>\n{_CONVENTIONS}\n\n{now}\n</context>")
                body["messages"][-1]["content"].append(tail)
            await self._ask(session.name, key, dict(session.headers()) | project, body)
            call = {"type": "tool_use", "id": f"call_{turn}", "name": "Read", "input": {}}
            result = {"type": "tool_result", "tool_use_id": f"call_{turn}", "content": "Lines."}
            thought = {"type": "thinking", "thinking": "Read it.", "signature": "s"}
            session.history += [
                {"role": "assistant", "content": [thought, call]},
                {"role": "user", "content": [result, text(f"Turn {turn}.")]},
            ]
            if random.random() < 0.05:
                await self._look(f"statusline?session={session.name}", key)
        if random.random() < 0.05:
            await self._look(random.choice(_OWN_VIEWS), key)
        if random.random() < 0.02:
            await self._look(f"page/view?place={quote(random.choice(_ADMIN_VIEWS))}")

    def _session(self, key, mark):
        """Its head has values that no rule of wording knows, and that have to be learned."""
        random, name = self.random, f"{key}-{self.random.getrandbits(64):x}"
        place = Workspace(mark, f"/home/{mark}", f"/home/{mark}/shop", [f"Obey {mark}."], skills=[])
        ticket = random.randrange(random.choice([3, 10**9]))
        instructions = f"Be good.\nThis is build {random.randrange(10**6)}.\n\n{_CONVENTIONS}"
        layout, task = random.choice(["current", "legacy"]), f"Fix ticket {ticket}."
        return Session(place, name, task, layout, instructions=instructions, tools=list(_TOOLS))

    async def _look(self, route, key=None):
        """With no key, it is the operator who looks. They see names, but nobody's text."""
        calm, faults, status = await self.service.watch(), self.seen.faults, None
        bearer = {"authorization": f"Bearer {self.people.keys.get(key, TOKEN)}"}
        url, view = f"{self.service.url}/permafrost/{route}", route.partition("?")[0]
        with suppress(aiohttp.ClientError):
            async with self.client.get(url, headers=bearer) as reply:
                shown, status = await reply.text(), reply.status
            if set(_MARK.findall(shown)) - {f"MARK{key}"}:
                faults["a view showed another key's text"] += 1
            if key is not None and set(_NAME.findall(shown)) - {f"dev{key}"}:
                faults["a view showed another developer"] += 1
        if status == 200:
            self.seen.features[view] += 1
        elif calm():
            faults[f"{view} failed with {status}"] += 1

    async def _ask(self, session, key, headers, request):
        await self.service.up.wait()
        seen, kills, mark = self.seen, len(self.service.kills), f"MARK{key}"
        headers["authorization"] = f"Bearer {self.people.keys[key]}"
        (trouble,) = self.random.choices(list(TROUBLES), list(TROUBLES.values()))
        seen.requests += 1
        seen.troubles[trouble or "none"] += 1
        if trouble in ERRORS + BREAKS:
            headers = headers | {"x-emulator-fault": trouble}
        status, reply = await self._send(trouble, headers, json.dumps(request).encode())
        if trouble or status != 200 or len(self.service.kills) != kills:
            seen.met[session].append((trouble, status, len(self.service.kills) - kills))
        events = [json.loads(line) for line in re.findall(rb"data: (.*)\n", reply)]
        if status == 200 and events and events[-1].get("type") == "message_stop":
            usage = events[-2]["usage"]
            names = "cache_read_input_tokens", "input_tokens", "output_tokens"
            seen.finished[session][tuple(usage[name] for name in names)] += 1
            said = "".join(event.get("delta", {}).get("text", "") for event in events)
            seen.features["kept tails"] += "Tails." in said
            if _MARK.findall(said) != [mark]:
                seen.faults["a prompt held another key's text, or lacked its own"] += 1
            if trouble in ERRORS + BREAKS:
                seen.faults[f"{trouble} looked like a whole reply"] += 1
        elif trouble in (*BREAKS, "vanishes in the reply") or len(self.service.kills) != kills:
            seen.interrupted[session] += 1
        elif trouble not in (*ERRORS, "vanishes in its upload"):
            seen.faults[f"a sound request failed with {status}"] += 1
        elif trouble in ERRORS and status != (int(trouble) if trouble.isdigit() else 200):
            seen.faults[f"{trouble} came back as {status}"] += 1

    async def _send(self, trouble, headers, body):
        async def in_halves():
            yield body[: len(body) // 2]
            await asyncio.sleep(0.2)
            if trouble == "vanishes in its upload":
                raise ConnectionResetError
            yield body[len(body) // 2 :]

        data = in_halves() if trouble in ("vanishes in its upload", "sends slowly") else body
        status, reply, url = None, b"", f"{self.service.url}/v1/messages"
        with suppress(aiohttp.ClientError, ConnectionResetError):
            async with self.client.post(url, data=data, headers=headers) as response:
                status = response.status
                if trouble == "vanishes in the reply":
                    response.close()
                    return status, b""
                await asyncio.sleep(0.3 * (trouble == "reads slowly"))
                async for piece in response.content.iter_any():
                    reply += piece
        return status, reply
