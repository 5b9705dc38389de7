"""Which requests are aligned on the reactor."""

import json
from threading import current_thread

import pytest
from pytest_twisted import ensureDeferred

from permafrost.align import tail
from permafrost.align.head import Head
from permafrost.state.executors import Executor, Executors
from tests.support.tails import Attacher

EXECUTORS = Executors(Executor("quick"), Executor("slow"))


def head(system):
    return Head(json.dumps([{"type": "text", "text": system}]).encode(), b"[]", b"[]")


@pytest.mark.parametrize("system", ["word " * 5000, "a\n" * 1000], ids=["long", "many lines"])
def test_a_long_head_goes_to_a_thread_only_when_it_is_new_or_has_changed(system):
    earlier = [None, head(system + "."), head(system)]
    workers = [EXECUTORS.for_aligning(head(system), each).worker for each in earlier]
    assert workers == ["quick", "quick", None]


def test_a_short_head_is_aligned_at_once():
    assert EXECUTORS.for_aligning(head("Be brief."), None).worker is None


@ensureDeferred
async def test_a_tail_is_never_compared_on_the_reactor(rig, monkeypatch):
    threads, find = [], tail.find
    monkeypatch.setattr(tail, "find", lambda *a: threads.append(current_thread()) or find(*a))
    rig.start()
    agent = Attacher("messages", fields={"stream": True})
    for _ in range(3):
        call = await rig.exchange(agent.body())
        agent.advance()
    assert call.body.count(b"## Memory") == 1
    assert len(threads) == 2 and current_thread() not in threads
