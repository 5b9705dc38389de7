"""What the model said in a whole reply, as the content blocks of Messages, whatever the dialect."""

import json
from collections.abc import Callable
from itertools import groupby
from typing import Any

from permafrost.dialects.names import DialectName

Json = dict[str, Any]
Said = tuple[str, list[Json]]  # the reply's id, and its blocks

UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def said_in(reply: bytes, streamed: bool, dialect: DialectName = "messages") -> Said:
    """Raises one of UNREADABLE."""
    if streamed:
        data = (line[5:].strip() for line in reply.splitlines() if line.startswith(b"data:"))
        events = [json.loads(each) for each in data if each not in (b"", b"[DONE]")]
    else:
        events = whole if isinstance(whole := json.loads(reply), list) else [whole]
    return _READERS[dialect](events)


def _messages(events: list[Json]) -> Said:
    message = events[0].get("message", events[0])
    blocks: dict[int, Json] = dict(enumerate(message.get("content") or []))
    pieces: dict[tuple[int, str], list[str]] = {}
    for event in events:
        if event.get("type") == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event.get("type") == "content_block_delta":
            for name in event["delta"].keys() & {"text", "thinking", "signature", "partial_json"}:
                pieces.setdefault((event["index"], name), []).append(event["delta"][name])
    for (index, name), parts in pieces.items():
        if name == "partial_json":
            blocks[index]["input"] = json.loads("".join(parts) or "{}")
        else:
            blocks[index][name] = blocks[index].get(name, "") + "".join(parts)
    return message.get("id", ""), list(blocks.values())


def _chat(events: list[Json]) -> Said:
    choices = [c for event in events for c in event.get("choices") or [] if not c.get("index")]
    deltas = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    calls: dict[int, list[Json]] = {}
    for delta in deltas:
        for number, call in enumerate(delta.get("tool_calls") or []):
            part = {"id": call.get("id"), **(call.get("function") or call.get("custom") or {})}
            calls.setdefault(call.get("index", number), []).append(part)
    return events[0].get("id", ""), [
        *_words("thinking", _joined(deltas, "reasoning_content") or _joined(deltas, "reasoning")),
        *_words("text", _joined(deltas, "content") + _joined(deltas, "refusal")),
        *(
            _call(parts[0]["id"], parts[0].get("name"), _joined(parts, "arguments", "input"))
            for parts in calls.values()
        ),
    ]


def _responses(events: list[Json]) -> Said:
    response = events[-1].get("response", events[-1])
    # Some servers leave the items out of a stream's last event.
    done = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
    blocks = []
    for item in done or response.get("output") or []:
        parts = item.get("content") or item.get("summary") or []
        if item["type"] in ("function_call", "custom_tool_call"):
            given = _joined([item], "arguments", "input")
            blocks.append(_call(item["call_id"], item["name"], given))
        elif item["type"] in ("message", "reasoning"):
            kind = "text" if item["type"] == "message" else "thinking"
            blocks += _words(kind, _joined(parts, "text", "refusal"))
    return response.get("id", ""), blocks


def _gemini(events: list[Json]) -> Said:
    def kind_of(part: Json) -> str:
        return "call" if "functionCall" in part else "thinking" if part.get("thought") else "text"

    answers = [c for event in events for c in (event.get("candidates") or [])[:1]]
    parts = [part for answer in answers for part in answer.get("content", {}).get("parts", [])]
    blocks = []
    for kind, run in groupby(parts, kind_of):
        if kind == "call":
            calls = (part["functionCall"] for part in run)
            blocks += [_call(c.get("id"), c["name"], json.dumps(c.get("args", {}))) for c in calls]
        else:
            blocks += _words(kind, _joined(list(run), "text"))
    return events[0].get("responseId", ""), blocks


def _joined(parts: list[Json], *names: str) -> str:
    return "".join(part.get(name) or "" for part in parts for name in names)


def _words(kind: str, text: str) -> list[Json]:
    return [{"type": kind, kind: text}] if text else []


def _call(call_id: str | None, name: str | None, arguments: str) -> Json:
    try:
        given = json.loads(arguments or "{}")
    except ValueError:  # a custom tool takes free text
        given = arguments
    return {"type": "tool_use", "id": call_id or "", "name": name or "", "input": given}


_READERS: dict[DialectName, Callable[[list[Json]], Said]] = {
    "messages": _messages,
    "chat": _chat,
    "responses": _responses,
    "gemini": _gemini,
}
