"""Agents of 200 keys, whose requests meet every kind of trouble.

All keys hold the same conversations, to the ids of their tool calls. Only their marks differ.
"""

import asyncio
import json
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

import aiohttp

from permafrost.emulator.agent import Session, Workspace, server_tools, text, tool

KEYS = [f"pf-soak-key-number-{n:06}" for n in range(200)]
ERRORS = ("429", "500", "queue-timeout")  # the last is an error under a 200
BREAKS = ("drop", "hang", "cut", "eof", "stall")
HABITS = ("vanishes in its upload", "vanishes in the reply", "sends slowly", "reads slowly")
TROUBLES = dict.fromkeys([*ERRORS, *BREAKS, *HABITS], 1) | {"hang": 0.2, "stall": 0.2, "": 90}

# The emulator's tokenizer would be most of the work.
_FILLER = re.compile(r"[A-Z][a-z]+ the [a-z]+ of each [a-z ]+\. ")
_MARK = re.compile(r"MARK\d+")


@dataclass
class Seen:
    """By session: the counts of each reply that ended well, and how many were interrupted."""

    requests: int = 0
    troubles: Counter = field(default_factory=Counter)
    finished: dict = field(default_factory=lambda: defaultdict(Counter))
    interrupted: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)


@dataclass
class Agent:
    client: aiohttp.ClientSession
    url: str
    seen: Seen
    service: object
    random: Random

    async def work(self, requests):
        while self.seen.requests < requests:
            await self._converse(self.random.randrange(len(KEYS)))

    async def _converse(self, key):
        random, mark = self.random, f"MARK{key}"
        place = Workspace(mark, f"/home/{mark}", f"/home/{mark}/shop", [f"Obey {mark}."], skills=[])
        # Few enough that the tables of sessions and lineages stop filling, and a leak would show.
        name, task = f"{key}-{random.randrange(6)}", f"Fix ticket {random.randrange(3)}."
        tools = [tool("Read", 60), tool("Bash", 60)]
        layout = random.choice(["current", "legacy"])
        session = Session(place, name, task, layout, instructions="Be good.", tools=tools)
        for turn in range(random.choice([1, 2, 4, 8, 16])):
            if random.random() < 0.1:
                place.status = [f" M {mark}-{turn}.py"]
                session.resume("Go on.")
            if random.random() < 0.03:
                session.tools += server_tools(f"{mark}_{turn}", 1)
            headers = dict(session.headers()) | {"authorization": f"Bearer {KEYS[key]}"}
            body = _FILLER.sub("", json.dumps(session.body()))
            await self._ask(name, mark, headers, body.encode())
            call = {"type": "tool_use", "id": f"call_{turn}", "name": "Read", "input": {}}
            result = {"type": "tool_result", "tool_use_id": f"call_{turn}", "content": "Lines."}
            thought = {"type": "thinking", "thinking": "Read it.", "signature": "s"}
            session.history += [
                {"role": "assistant", "content": [thought, call]},
                {"role": "user", "content": [result, text(f"Turn {turn}.")]},
            ]
        if random.random() < 0.05:
            await self._look(mark, headers)

    async def _look(self, mark, headers):
        route = self.random.choice(["doctor", "notes", "stats", "sessions"])
        with suppress(aiohttp.ClientError):
            async with self.client.get(f"{self.url}/permafrost/{route}", headers=headers) as reply:
                if set(_MARK.findall(await reply.text())) - {mark}:
                    self.seen.faults["a view showed another key's text"] += 1

    async def _ask(self, session, mark, headers, body):
        await self.service.up.wait()
        seen, kills = self.seen, self.service.kills
        (trouble,) = self.random.choices(list(TROUBLES), list(TROUBLES.values()))
        seen.requests += 1
        seen.troubles[trouble or "none"] += 1
        if trouble in ERRORS + BREAKS:
            headers = headers | {"x-emulator-fault": trouble}
        status, reply = await self._send(trouble, headers, body)
        events = [json.loads(line) for line in re.findall(rb"data: (.*)\n", reply)]
        if status == 200 and events and events[-1].get("type") == "message_stop":
            usage = events[-2]["usage"]
            names = "cache_read_input_tokens", "input_tokens", "output_tokens"
            seen.finished[session][tuple(usage[name] for name in names)] += 1
            said = "".join(event.get("delta", {}).get("text", "") for event in events)
            if _MARK.findall(said) != [mark]:
                seen.faults["a prompt held another key's text, or lacked its own"] += 1
            if trouble in ERRORS + BREAKS:
                seen.faults[f"{trouble} looked like a whole reply"] += 1
        elif trouble in (*BREAKS, "vanishes in the reply") or self.service.kills != kills:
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
        status, reply, url = None, b"", f"{self.url}/v1/messages"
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
