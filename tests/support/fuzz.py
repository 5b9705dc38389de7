"""What must hold of each parser, whatever bytes it is given, and some bytes to start from.

tests/dialects/test_fuzz.py feeds these seeded mutations, and benchmarks/fuzz.py runs atheris.
"""

import json
from contextlib import suppress
from functools import partial
from itertools import cycle, pairwise
from types import SimpleNamespace

import msgspec
from twisted.web.http import _ChunkedTransferDecoder, _MalformedChunkedDataError

from permafrost.align.plan import plan_for
from permafrost.align.scope import CacheScope
from permafrost.align.state import Marking
from permafrost.dialects import bodies, client
from permafrost.dialects.chat import UsageHider
from permafrost.dialects.rawjson import UNREADABLE
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.reply import scanner_for
from permafrost.dialects.targets import DIALECTS, target_of
from permafrost.dialects.usage import Usage
from permafrost.emulator import wire, wire_chat, wire_gemini, wire_messages, wire_responses
from permafrost.emulator.agent import text, tool
from permafrost.emulator.base import Answer
from permafrost.lineage import bookmarks, relatives
from permafrost.lineage.bookmarks import ParseCache
from permafrost.lineage.planner import PlanSettings, as_it_came, plan_request
from permafrost.lineage.request import parse
from permafrost.lineage.table import Table
from permafrost.providers import DEEPSEEK, OTHER, PROFILES
from permafrost.transport.bypass import Bypass
from permafrost.transport.shortcuts import ClientProtocol, WholeChunks
from tests.support import fuzz_files, fuzz_routes
from tests.support.fuzz_files import reading, ruling
from tests.support.fuzz_routes import calling
from tests.support.prompts import MARK, NUDGE
from tests.support.talks import Talk

NAMES = list(DIALECTS)
MAY_GO = {"cache_control", "system", "systemInstruction", "system_instruction"}
PIECES = [
    *(
        b'{"role":"user","content":"x"},',
        b',"messages":[]',
        b',"model":"other"',
        b"\\ud83d",
        b"\xff",
    ),
    *(b'"cache_control":{},', b"null", b"[]", b"{}", b" ", b",", b'"', b"\\", b"\r\n", b"\n\n"),
    *(b'"usage":{"input_tokens":1},', b'"type":"error",', b"data: [DONE]\n", b"0\r\n\r\n", b"-1"),
]


def _talk(dialect):
    return Talk(
        dialect, "deepseek-flash", "Be good.\nToday's date is 2026-12-21.", "Go.", [tool("a", 9)]
    )


def align(proxy, talk, data, profile=DEEPSEEK):
    plan = plan_for("aggressive", late_tools="inline", offered=profile.steps_for(talk.dialect))
    terms = PlanSettings(
        "k",
        CacheScope(b"secret", "u"),
        plan,
        profile,
        profile.models[0] if profile.models else OTHER,
        marking=Marking(last_turn=True),
    )
    target = target_of(talk.path.partition("?")[0])
    earlier = bookmarks.fitting(proxy.parse_cache.of("k"), data)
    body = bodies.skim(data, target, earlier.indexed) if earlier else None
    if body is None:
        body, earlier = bodies.read(data, target), None
    sender = client.identify({"user-agent": "claude-cli/2.1.358"}, body.prompt)
    for trail in (earlier.trail if earlier else None, None):
        if (request := parse(body, sender, trail)) is None:
            return body, as_it_came(body, sender, terms), None
        family = relatives.find(request, partial(proxy.table.under, "k"))
        if relatives.is_complete(request.ancestry, family.parent):
            break
    if bookmark := bookmarks.make(data, body, request.ancestry.trail, earlier):
        proxy.parse_cache.put("k", bookmark, earlier)
    outgoing, planned = plan_request(request, family, terms, 0)
    proxy.table.add(planned.snapshot)
    return body, outgoing, planned


def memory():
    return SimpleNamespace(table=Table(10**9, 10**9), parse_cache=ParseCache())


def _pairs(data):
    text = data.decode(errors="surrogateescape")
    return json.loads(text, object_pairs_hook=list, parse_int=str, parse_float=str)


def splitting(data):
    """A body is refused, or is read as the standard library reads it and is sent on as JSON."""
    talk = _talk(NAMES[data[0] % 4] if data else "messages")
    with suppress(Refusal, *UNREADABLE):
        body, outgoing, _ = align(memory(), talk, data[1:])
        fields = dict(_pairs(body.mended))
        assert {name: _pairs(bytes(value)) for name, value in body.fields.items()} == fields
        assert {*dict(_pairs(outgoing.body))} >= {*fields} - MAY_GO
        names = [name for name, _ in _pairs(bodies.for_model(body, body.model).mended)]
        assert sorted(names) == sorted(fields)


def alignment(data):
    """The bytes steer a conversation. Reading from bookmarks gives what reading all of it does."""
    choices = iter(data[:120])
    pick = partial(next, choices, 0)
    talk, skimming, thorough = _talk(NAMES[pick() % 4]), memory(), memory()
    profile = PROFILES["anthropic"] if talk.dialect == "messages" and pick() % 3 == 0 else DEEPSEEK
    if talk.dialect != "gemini" and len(data) % 3 == 0:
        profile = PROFILES["llamacpp"]
    spacing = [{"separators": (",", ":")}, {}, {"indent": 1}][pick() % 3]
    for action in choices:
        _act(talk, action % 12, pick)
        body = json.loads(talk.body())
        if action % 5 == 0 and isinstance(
            last := body.get("messages", [{}])[-1].get("content"), list
        ):
            last[-1] |= MARK
        sent = json.dumps(body, **spacing).encode()
        if action > 220:
            at = (pick() * 256 + pick()) % len(sent)
            sent = sent[:at] + PIECES[pick() % len(PIECES)] + sent[at + pick() % 3 :]
        thorough.parse_cache, results = ParseCache(), []
        for proxy in (skimming, thorough):
            try:
                read, outgoing, way = align(proxy, talk, sent, profile)
                results.append((outgoing, way, read.fields, read.repeats, read.model))
            except Refusal as refusal:
                results.append(refusal.message)
            except UNREADABLE:  # the service sends such a request on as it came
                results.append(None)
        assert results[0] == results[1]
        if isinstance(results[0], tuple) and action <= 220:
            assert not results[0][1].failed
            json.loads(results[0][0].body)
    return skimming


def _act(talk, action, pick):
    said = talk.history.append
    match action:
        case 0:
            talk.say(["Go on.", "\ud83d", 'a\\"},{"role":"user"}', "\u00e9" * 40_000][pick() % 4])
        case 1:
            talk.system = f"Be good.\nToday's date is 2027-01-{pick() % 28 + 1:02}."
        case 2:
            talk.tools = [tool("a", 9), *(tool(f"mcp__s__{n}", 9) for n in range(pick() % 3))]
        case 3:
            del talk.history[pick() % (len(talk.history) + 1) :]
        case 4 if talk.dialect == "messages" and talk.history:
            said({"role": "system", "content": [text(NUDGE)]})
        case 5 if talk.dialect == "messages" and talk.history:
            reference = {"type": "tool_reference", "tool_name": "mcp__s__0"}
            result = {"type": "tool_result", "tool_use_id": "t", "content": [reference]}
            said({"role": "user", "content": [result]})
        case 6 if talk.dialect != "gemini" and talk.history:
            said({"role": "system", "content": ["Late.", "", "\u27e6system"][pick() % 3]})
        case _:
            talk.advance(1)


def _cut(data, sizes):
    places, at = [0], 0
    for size in cycle(sizes or b"\0"):
        if (at := at + size + 1) >= len(data):
            return [data[a:b] for a, b in pairwise([*places, len(data)])]
        places.append(at)
    return []


def scanning(data):
    """What a reply is found to say does not depend on where it was cut."""
    kind, sizes, reply = data[0] if data else 0, data[1:4], data[4:]

    def scan(pieces):
        scanner, hider = scanner_for(DIALECTS[NAMES[kind % 4]], streamed=kind < 192), UsageHider()
        for piece in pieces:
            scanner.feed(piece)
        scanner.close()
        assert min(n for n in msgspec.structs.astuple(scanner.usage) if isinstance(n, int)) >= 0
        shown = b"".join(map(hider.feed, pieces)) + hider.rest()
        seen = scanner.usage, scanner.complete, scanner.failed, scanner.final, scanner.ids
        return *seen, scanner.output_seen(), shown if len(reply) < 16_000 else None

    assert scan([reply]) == scan(_cut(reply, sizes))


def dechunking(data):
    """The shortcuts give the body, the end and the errors that Twisted's own decoder does.

    What the bypass sends on is whole chunks that hold just what it says has passed.
    """

    def decode(kind, pieces):
        got, ends, protocol, sent = bytearray(), [], ClientProtocol(), []
        bypass = Bypass(sent.append, lambda events: b"usage" in events, float)

        def catch_up(more=b""):
            relayed, passed = bytearray(), bypass.shut()
            (plain := _ChunkedTransferDecoder(relayed.extend, None)).dataReceived(b"".join(sent))
            assert (relayed, plain.state, plain._buffer) == (passed, "CHUNK_LENGTH", b"")
            assert b"usage" not in passed
            got.extend(passed + more)
            sent.clear()
            bypass.room = 200

        decoder = kind(catch_up, ends.append)
        protocol._parser = _Parser(decoder, bypass)
        feed = decoder.dataReceived if kind is _ChunkedTransferDecoder else protocol.dataReceived
        protocol._giveUp = lambda failure: failure.raiseException()
        try:
            for piece in pieces:
                if not ends:
                    feed(piece)
        except (_MalformedChunkedDataError, RuntimeError):
            ends.append("malformed")
        catch_up()
        return bytes(got), ends, decoder.state

    for pieces in (_cut(data[2:], data[:2]), data[2:].split(b"|")):
        assert decode(WholeChunks, pieces) == decode(_ChunkedTransferDecoder, pieces)


class _Parser:
    def __init__(self, decoder, bypass):
        self.bodyDecoder, self.dataReceived = decoder, decoder.dataReceived
        self.response = SimpleNamespace(_bodyProtocol=SimpleNamespace(bypass=bypass))


def _bodies():
    for number, dialect in enumerate(NAMES):
        talk = _talk(dialect)
        talk.advance(1)
        yield bytes([number]) + talk.body()


def _replies():
    content = [text("Yes."), {"type": "tool_use", "id": "c", "name": "a", "input": {}}]
    request = {"model": "m", "stream_options": {"include_usage": True}}
    answer = Answer(request, "m", "", content, Usage(128, 9, 0, 4), lambda at: None)
    reply = wire.Reply(answer, "id", extends_chat=True)
    for number, spelling in enumerate([wire_messages, wire_chat, wire_responses, wire_gemini]):
        yield bytes([number, 3, 50, 200]) + b"".join(spelling.stream(reply))
        yield bytes([192 + number, 0, 9, 90]) + wire.encoded(spelling.whole(reply))


SEEDS = {
    splitting: list(_bodies()),
    alignment: [
        bytes([n, n + 1, n, 7, 8, 1, 3, 9, 4, 10, 2, 1, 5, 11, 7, 250, 1, 9, 2, 0, 8])
        for n in range(8)
    ],
    scanning: list(_replies()),
    dechunking: [
        b"\x07\x20"
        + b"3\r\nabc\r\n|A\r\n0123\r\n6789\r\n|1\r\nx\r\n2;e\r\nyz\r\n|1\r\nq\r\n0\r\n\r\n",
        b"\x08\x10"
        + b"3\r\na\n\n\r\n|3\r\nb\n\n\r\n|1\r\nc\r\n2\r\n\n\n\r\n|7\r\nusage\n\n\r\n|0\r\n\r\n",
    ],
    ruling: fuzz_files.RULES,
    reading: fuzz_files.FILES,
    calling: fuzz_routes.CALLS,
}


def words_for(check):
    """What a mutation may put into an input."""
    more = fuzz_files.WORDS * (check in (ruling, reading, calling))
    return PIECES + more + fuzz_routes.WORDS * (check is calling)
