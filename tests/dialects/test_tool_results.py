import json

import pytest

from permafrost.dialects import bodies, tool_results
from permafrost.dialects.targets import target_of


def result(**more):
    return {"type": "tool_result", "tool_use_id": "a", "content": '"is_error":true', **more}


def answer(**response):
    return {"functionResponse": {"name": "f", "response": response}}


def shell(**outcome):
    return {"type": "shell_call_output", "call_id": "a", "output": [{"outcome": outcome}]}


ASK, SAID = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}
OLD = {"role": "user", "content": [result(is_error=True)]}
NEW = {"role": "user", "content": [result(is_error=True), result(is_error=False), result()]}
SPOKEN = [{"role": role, "parts": [{"text": "hi"}]} for role in ("user", "model")]
ANSWERS = {"role": "user", "parts": [answer(error="no"), answer(output="error")]}
OUTPUTS = [
    {"type": "apply_patch_call_output", "call_id": "a", "status": "failed"},
    {"type": "function_call_output", "call_id": "a", "output": "failed"},
    *(shell(type="exit", exit_code=0), shell(type="exit", exit_code=2), shell(type="timeout")),
]


@pytest.mark.parametrize(
    ("path", "fields", "counts"),
    [
        ("/v1/messages", {"messages": [ASK]}, (0, 0)),
        ("/v1/messages", {"messages": [ASK, SAID, OLD, SAID, NEW]}, (3, 1)),
        ("/v1/chat/completions", {"messages": [ASK, SAID, ASK | {"role": "tool"}]}, (0, 0)),
        ("/v1/responses", {"input": [ASK, SAID, *OUTPUTS]}, (4, 3)),
        ("/v1beta/models/m:generateContent", {"contents": [*SPOKEN, ANSWERS]}, (2, 1)),
    ],
)
def test_only_the_newest_results_that_can_be_marked_are_counted(path, fields, counts):
    body = bodies.read(json.dumps({"model": "m", **fields}).encode(), target_of(path))
    assert tool_results.newest(body.prompt) == counts
