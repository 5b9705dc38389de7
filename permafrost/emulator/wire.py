"""An answer as DeepSeek's Messages endpoint spells it, whole or as a stream."""

import json
from collections.abc import Iterator
from typing import Any

from permafrost.emulator.provider import Answer

_DELTA_CHARS = 24


def whole(answer: Answer, message_id: str) -> bytes:
    message = _message(answer, message_id) | {"content": answer.content} | _ending(answer)
    return json.dumps(message | {"usage": _usage(answer)}, ensure_ascii=False).encode()


def stream(answer: Answer, message_id: str) -> list[bytes]:
    return [
        f"event: {event['type']}\ndata: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
        for event in _events(answer, message_id)
    ]


def _events(answer: Answer, message_id: str) -> Iterator[dict[str, Any]]:
    opening = _message(answer, message_id) | {"usage": _usage(answer) | {"output_tokens": 0}}
    yield {"type": "message_start", "message": opening}
    yield {"type": "ping"}
    for index, block in enumerate(answer.content):
        empty, deltas = _deltas(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": _ending(answer), "usage": _usage(answer)}
    yield {"type": "message_stop"}


def _deltas(block: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """The fields that a block starts empty, and the deltas that fill them."""

    def cut(kind: str, name: str, text: str) -> list[dict[str, str]]:
        starts = range(0, len(text), _DELTA_CHARS)
        return [{"type": kind, name: text[at : at + _DELTA_CHARS]} for at in starts]

    if block["type"] == "tool_use":
        return {"input": {}}, cut("input_json_delta", "partial_json", json.dumps(block["input"]))
    if block["type"] == "thinking":
        signature = {"type": "signature_delta", "signature": block.get("signature", "")}
        thoughts = cut("thinking_delta", "thinking", block["thinking"])
        return {"thinking": "", "signature": ""}, [*thoughts, signature]
    return {"text": ""}, cut("text_delta", "text", block["text"])


def _message(answer: Answer, message_id: str) -> dict[str, Any]:
    return {
        "id": message_id,
        "type": "message",
        "role": "assistant",
        "model": answer.request["model"],
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
    }


def _ending(answer: Answer) -> dict[str, Any]:
    calls = any(block["type"] == "tool_use" for block in answer.content)
    return {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}


def _usage(answer: Answer) -> dict[str, Any]:
    return {
        "input_tokens": answer.usage.miss,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": answer.usage.hit,
        "output_tokens": answer.usage.output,
        "service_tier": "standard",
    }
