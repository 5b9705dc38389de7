"""Growing agent conversations, each different from every other."""

import json
from base64 import b64encode
from functools import cache
from itertools import count
from random import Random

from permafrost.emulator.agent import Session, Workspace, server_tools
from permafrost.emulator.prose import source

KEYS = [f"pf-benchmark-key-number-{n:04}" for n in range(200)]

_NUMBERS = count()
_TALK, _DEVELOPER = "TALKNUMBER", "DEVELOPERNAME"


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
