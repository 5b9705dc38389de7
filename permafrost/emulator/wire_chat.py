"""A reply as Chat Completions spells it, whole or as a stream."""

import json

from permafrost.emulator import wire
from permafrost.emulator.base import Json
from permafrost.emulator.wire import Reply


def whole(reply: Reply) -> Json:
    message: Json = {"role": "assistant", **_texts(reply)}
    if reply.calls:
        message["tool_calls"] = [_call(call) for call in reply.calls]
    choice = {"index": 0, "message": message, "finish_reason": _reason(reply)}
    return _frame(reply, "chat.completion", choice) | {"usage": _usage(reply)}


def stream(reply: Reply) -> list[bytes]:
    """DeepSeek always gives counts, with the last choice. OpenAI gives them apart, if asked."""
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    deltas += [{name: part} for name, text in _texts(reply).items() for part in wire.cut(text)]
    deltas += [{"tool_calls": [{"index": n, **_call(call)}]} for n, call in enumerate(reply.calls)]
    choices: list[Json] = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": _reason(reply)})
    asked = (reply.answer.request.get("stream_options") or {}).get("include_usage")
    blank: Json = {"usage": None} if asked else {}
    chunks = [_frame(reply, "chat.completion.chunk", choice) | blank for choice in choices]
    if reply.extends_chat:
        chunks[-1]["usage"] = _usage(reply)
    elif asked:
        chunks.append(_frame(reply, "chat.completion.chunk") | {"usage": _usage(reply)})
    return [*map(wire.event, chunks), b"data: [DONE]\n\n"]


def _texts(reply: Reply) -> dict[str, str]:
    def joined(kind: str) -> str:
        return "".join(block[kind] for block in reply.answer.content if block["type"] == kind)

    thoughts = {"reasoning_content": joined("thinking")} if reply.extends_chat else {}
    return thoughts | {"content": joined("text")}


def _call(block: Json) -> Json:
    function = {"name": block["name"], "arguments": json.dumps(block["input"])}
    return {"id": block["id"], "type": "function", "function": function}


def _reason(reply: Reply) -> str:
    return "tool_calls" if reply.calls else "stop"


def _frame(reply: Reply, kind: str, *choices: object) -> Json:
    model = reply.answer.request["model"]
    return {"id": reply.id, "object": kind, "created": 0, "model": model, "choices": choices}


def _usage(reply: Reply) -> Json:
    usage = reply.answer.usage
    own = {"prompt_cache_hit_tokens": usage.hit, "prompt_cache_miss_tokens": usage.miss}
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.hit, "cache_write_tokens": usage.write},
        **(own if reply.extends_chat else {}),
    }
