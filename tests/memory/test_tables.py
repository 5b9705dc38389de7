"""Every table is bounded in the bytes that it really takes, and is shared fairly between keys."""

import gc
import math
import re
import tracemalloc
from decimal import Decimal
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from permafrost.config.schema import Config
from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.memory.prefixes import PrefixTable
from permafrost.warmth.coalescer import HEAD_BYTES
from tests.support.processes import ROOT


def taken_by(fill):
    gc.collect()
    tracemalloc.start()
    try:
        table = fill()
        gc.collect()
        return table, tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("owners", [1, 3000])
@pytest.mark.parametrize(
    "value", [Decimal, lambda n: (n / 3, f"\N{SNOWMAN}{n}" * 40), lambda n: {f"{n}a", f"{n}b"}]
)
def test_a_full_table_takes_no_more_than_its_bytes_and_not_much_less(value, owners):
    def fill():
        table = FairCache(500_000)
        for n in range(3000):
            key = f"{n % owners:016}"
            table.put(key, (key, f"session-{n}"), value(n))
        return table

    table, taken = taken_by(fill)
    assert len(table) < 3000
    assert 250_000 < taken <= 500_000


def test_one_keys_flood_costs_the_others_only_their_oldest_quarter():
    table = FairCache(1_000_000)
    for n in range(800):
        table.put(f"key{n % 40}", n, True, 1000)
    for n in range(1000, 6000):
        table.put("flood", n, True, 1000)
    assert all(n in table for n in range(220, 800))
    assert (0 in table, 1000 in table, 5999 in table) == (False, False, True)


def test_a_flood_makes_room_in_batches_since_each_takes_a_search():
    dropped, searches = [], 0
    table = FairCache(1_000_000, dropped.append)
    for n in range(800):
        table.put(f"key{n % 40}", n, True, 1000)
    for n in range(1000, 3000):
        before = len(dropped)
        table.put("flood", n, True, 1000)
        searches += len(dropped) > before
    assert len(dropped) > 10 * searches


def test_a_key_that_is_alone_has_all_the_room_and_gives_it_up_to_others():
    dropped = []
    table = FairCache(1_000_000, dropped.append)
    table.put("ana", "old", True, 1000)
    for n in range(2000):
        table.put("flood", n, True, 1000)
    assert len(table) > 780
    table.put("ana", "too large", True, 1_000_000)
    assert ("old" in table, dropped[0], dropped[-1]) == (True, 0, "too large")
    table.forget("flood")
    table.pop("old")
    assert (len(table), table.size) == (0, 0)


@given(st.lists(st.lists(st.integers(0, 2), max_size=8), max_size=12))
def test_runs_of_prefixes_answer_as_an_entry_for_each_would(prompts):
    table, plain = PrefixTable(10**6, 0), {}
    for number, lines in enumerate(prompts):
        prefixes = list(accumulate(lines, lambda before, line: 4 * before + line + 1, initial=0))
        assert table.known(prefixes) == [plain[p] for p in prefixes if p in plain]
        values = [(number, n) for n in range(len(prefixes))]
        table.put("ana", prefixes, values)
        plain |= zip(prefixes, values, strict=True)


def test_a_prefix_that_all_share_outlasts_what_follows_it_within_the_bytes():
    def fill():
        table = PrefixTable(200_000, 0)
        for n in range(1, 500):
            table.put(f"key{n % 9}", [1, 2, *range(100 * n, 100 * n + 60)], [True] * 62)
        return table

    table, taken = taken_by(fill)
    assert (len(table.known([1, 2, 200])), len(table.known([1, 2, 49_900]))) == (2, 3)
    assert 100_000 < taken <= 200_000


def test_the_manual_states_the_room_of_all_tables():
    rooms = {name: size for name, size in vars(room).items() if name.isupper() and name != "MIB"}
    forecast = sum(size for name, size in rooms.items() if name.startswith("FORECAST"))
    kept = (ROOT / "docs/limits.md").read_text().partition("## Memory")[2]
    *parts, whole = map(int, re.findall(r"^\|[^|]+\| (\d+) \|", kept, re.MULTILINE))
    config = Config()
    settable = config.lineages.memory_mib + config.keepalive.memory_mib
    settable += math.ceil(config.coalesce.heads * HEAD_BYTES / room.MIB)
    assert sum(parts) == whole == (sum(rooms.values()) - forecast) // room.MIB + settable
    assert f"`forecast` adds {forecast // room.MIB} MiB" in kept
