"""Growing agent conversations, each different from every other, and stretches of recorded ones."""

import json
from base64 import b64encode
from collections import defaultdict
from functools import cache
from itertools import count, islice
from random import Random

from permafrost.dialects import trace
from permafrost.emulator.agent import Session, Workspace, server_tools
from permafrost.emulator.prose import source

KEYS = [f"pf-benchmark-key-number-{n:04}" for n in range(200)]

_NUMBERS = count()
_TALK, _DEVELOPER = "TALKNUMBER", "DEVELOPERNAME"
_CONVERSATION = ("x-claude-code-session-id", "x-claude-code-agent-id")
_NOT_REPLAYED = ("authorization", "host", "content-length", "connection")


class Conversation:
    """Each request adds a call of a tool and its result. The middle one is of about `size`."""

    def __init__(self, size, requests):
        self._number = next(_NUMBERS)
        self._patterns = _patterns(size, requests)
        self.headers = {
            "x-api-key": KEYS[self._number % len(KEYS)],
            "content-type": "application/json",
            "user-agent": "claude-cli/2.1.358 (external, cli)",
            "anthropic-version": "2023-06-01",
            "x-claude-code-session-id": f"session-{self._number}",
        }

    def __iter__(self):
        for pattern in self._patterns:
            body = pattern.replace(_TALK.encode(), b"%010d" % self._number)
            yield body.replace(_DEVELOPER.encode(), b"developer%04d" % (self._number % len(KEYS)))


class Stretch:
    """Successive requests of one recorded conversation, under a key that has not sent it before."""

    def __init__(self, key, records):
        self._bodies = [record.body.encode() for record in records]
        headers = {name.lower(): value for name, value in records[0].headers}
        self.headers = {n: v for n, v in headers.items() if n not in _NOT_REPLAYED}
        self.headers["x-api-key"] = key

    def __iter__(self):
        return iter(self._bodies)


def stretches(path, bodies, keys, length):
    """One for each key. They begin at even steps through the recording's first bodies."""
    talks = defaultdict(list)
    for record in islice((record for record in trace.read(path) if record.target), bodies):
        headers = {name.lower(): value for name, value in record.headers}
        talks[tuple(headers.get(name) for name in _CONVERSATION)].append(record)
    places = [(talk, turn) for talk in talks.values() for turn in range(len(talk))]
    for number, key in enumerate(KEYS[-keys:]):
        talk, turn = places[number * len(places) // keys]
        yield Stretch(key, talk[max(0, min(turn, len(talk) - length)) :][:length])


def _session():
    place = Workspace(_DEVELOPER, f"/home/{_DEVELOPER}", f"/home/{_DEVELOPER}/shop")
    session = Session(place, _TALK, f"Fix ticket {_TALK}.")
    session.tools += server_tools("tracker", 14)
    return session


def _grow(session):
    call = f"call_{_TALK}_{len(session.history)}"
    thought = {"type": "thinking", "thinking": "Read the next part. " * 6, "signature": call}
    use = {"type": "tool_use", "id": call, "name": "Read", "input": {"target": "src/part.py"}}
    result = {"type": "tool_result", "tool_use_id": call, "content": source(call, 75)}
    turns = [
        {"role": "assistant", "content": [thought, use]},
        {"role": "user", "content": [result]},
    ]
    session.history += turns
    return len(_spelt(turns))


def _spelt(value):
    return json.dumps(value, separators=(",", ":")).encode()


@cache
def _patterns(size, requests):
    session = _session()
    length, step = len(_spelt(session.body())), 0
    while length + step * requests // 2 < size:
        length += (step := _grow(session))
    return [_spelt(session.body()) for _ in range(requests) if _grow(session)]


def huge_bodies(size):
    """One that is mostly pictures, and one that is all short turns."""
    session = _session()
    _grow(session)
    data = b64encode(Random(0).randbytes(size * 3 // 16)).decode()
    picture = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": data},
    }
    session.history[-1]["content"][0]["content"] = [picture] * 4
    return {"pictures": _spelt(session.body()), "turns": _patterns(size, 1)[0]}
