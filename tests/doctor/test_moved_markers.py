"""A marker that is moved off a tail caches the history, and the saving claimed is a real one."""

import json

import pytest
from msgspec.structs import replace

from permafrost.emulator.prose import sentences
from tests.support.scripted import Run, record, reply, user

SYSTEM = sentences("system", 8000)
NOTES = "\n".join(sentences(f"note {n}", 60) for n in range(150))
MARKS = ("none", "end", "automatic", "system", "system and end", "last two prompts")


def request(last, marks, notes, ahead):
    turns = []
    for n in range(last + 1):
        texts = [sentences(f"ask {n}", 3000), *[f"{notes}It is 10:0{n}."] * (n == last)]
        turns += user("messages", *texts[:: -1 if ahead else 1]) + reply("messages", f"Did {n}.")
    one = record("messages", "anthropic", SYSTEM, turns[:-1], 20 * last)
    body = json.loads(one.body) | {"system": [{"type": "text", "text": SYSTEM}]}
    prompts = [turn["content"][-1] for turn in body["messages"][::2]]
    holders = {"automatic": [body], "end": prompts[-1:], "last two prompts": prompts[-2:]}
    holders |= {"system": body["system"], "system and end": [*body["system"], prompts[-1]]}
    for holder in holders.get(marks, ()):
        holder["cache_control"] = {"type": "ephemeral"}
    return replace(one, body=json.dumps(body))


def runs(marks, notes, ahead):
    records = [request(n, marks, notes, ahead) for n in range(7)]
    return (Run(records, "messages", "anthropic", mode) for mode in ("off", "safe"))


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("ahead", [True, False], ids=["ahead of the prompt", "behind it"])
@pytest.mark.parametrize("notes", [NOTES, ""], ids=["long", "short"])
def test_the_history_is_cached_and_no_more_is_claimed_than_was_saved(marks, notes, ahead):
    direct, proxied = runs(marks, notes, ahead)
    assert proxied.replay.totals.usage.hit >= direct.replay.totals.usage.hit
    assert proxied.verdicts[-1].snapshot.promise.hit > (len(SYSTEM) + 4 * 3000) / 6
    saved = float(sum(direct.costs) - sum(proxied.costs))
    claimed = float(sum(verdict.proxy_saved_usd for verdict in proxied.verdicts))
    slack = 0.03 * float(sum(direct.costs))
    assert 0 <= claimed <= saved + slack
    if marks != "last two prompts":  # how far those would have hit is not known
        assert claimed >= saved - slack


@pytest.mark.parametrize("marks", ["none", "end"])
def test_a_tail_ahead_of_the_prompt_is_not_written_to_the_cache(marks):
    _, proxied = runs(marks, NOTES, ahead=True)
    usage = proxied.replay.totals.usage
    assert usage.miss > 5 * len(NOTES) / 6
