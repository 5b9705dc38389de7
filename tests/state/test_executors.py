"""Which heads are aligned on the reactor."""

import json

import pytest

from permafrost.align.head import Head
from permafrost.state.executors import Executor, Executors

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
