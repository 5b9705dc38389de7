"""A stand-in for a model that can answer the probe's three questions, or be made unable to."""

import json
import random
import re
from collections.abc import Collection
from typing import Any

from permafrost.emulator.base import Content, acknowledge

_LATE_TOOL = re.compile(r"(look_up_[a-z]+_\w{4})\b.{0,300}?(number_\w{4})")


def answer_probe(lacks: Collection[str], request: dict[str, Any], share: float = 1) -> Content:
    """It gets wrong that `share` of the questions about what it `lacks`."""
    turns = request.get("messages", [])
    users = [json.dumps(turn.get("content")) for turn in turns if turn["role"] == "user"]
    question, everything = "".join(users[-1:]), json.dumps([request.get("system"), turns])
    late_system_turn = any(turn["role"] == "system" for turn in turns[2:])
    lacks = lacks if random.random() < share else ()
    if "YYYY-MM-DD" in question:
        dates = re.findall(r"Today's date is (\d{4}-\d\d-\d\d)", everything) or ["unknown"]
        return _words(dates[0 if "notes" in lacks else -1])
    if "code name" in question:
        found = re.search(r"code name is (\w+)", json.dumps(request.get("system")))
        forgot = late_system_turn and "first_system" in lacks
        return _words(found[1] if found and not forgot else "I do not know.")
    if asked := re.search(r" number (\d{4})\b", question):
        declared = _LATE_TOOL.search(json.dumps(request.get("tools")))
        if tool := declared or _LATE_TOOL.search(question.partition("now available")[2]):
            if (late_system_turn and "system_turn" in lacks) or (
                not declared and "inline" in lacks
            ):
                return _words("I have no such tool.")
            call = {"name": tool[1], "input": {tool[2]: asked[1]}}
            return [{"type": "tool_use", "id": "call_emulated", **call}]
    return acknowledge(request)


def _words(text: str) -> Content:
    return [{"type": "text", "text": text}]
