"""The packed and the grouped tables answer as plain ones would."""

from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_digest

from permafrost.memory import room
from permafrost.memory.records import Records
from permafrost.memory.shelves import Shelves
from permafrost.tenants import session_spend
from permafrost.tenants.session_spend import SessionSpend
from tests.support.sizes import held_by

NAMES = ["", "a", "b", "\ud83d"]
# A value may look like the hash of a name.
VALUES = st.sampled_from([bytes(8), *(xxh3_64_digest(name.encode()) for name in NAMES[:3])])


@given(st.lists(st.tuples(st.sampled_from(NAMES), VALUES, st.integers(0, 9)), max_size=10))
def test_records_answer_as_a_dict_would(steps):
    records, plain = Records(8), {}
    for name, value, most in steps:
        records.put(name, value)
        records.keep_latest(most)
        plain.pop(name, None)
        plain = dict([*plain.items(), (name, value)][::-1][:most][::-1])
        assert [*map(records.get, NAMES)] == [*map(plain.get, NAMES)]
        assert records.values() == [*plain.values()]


def test_full_shelves_lose_single_entries_and_tell_of_each():
    dropped = []
    shelves = Shelves(9000, 3, dropped.append)
    for name in "abc":
        shelves.put("ana", "ana", name, name, 0)
    shelves.get("ana", "a")
    shelves.put("ana", "ana", "d", "d", 0)
    assert (shelves.on("ana"), dropped) == (["c", "a", "d"], ["b"])
    for number in range(20):
        shelves.put(str(number), str(number), 0, number, 0)
        shelves.get("ana", "d")
    assert (shelves.on("ana"), dropped[:4], shelves.size <= 9000) == (["d"], [*"bca", 0], True)
    for place in shelves.places():
        shelves.drop(*place)
    assert (shelves.size, len(dropped)) == (0, 24)


def test_a_sessions_spend_is_exact_and_takes_few_bytes():
    spend = SessionSpend()
    for number in range(2000):
        spend.add(f"key{number % 10}", f"{number:036}", Decimal("0.000000000001"))
    for cost in ("9999999999.1", "0.2", "-0.3"):
        spend.add("key0", f"{0:036}", Decimal(cost))
    assert spend.of("key0", f"{0:036}") == Decimal("9999999999.000000000001")
    assert spend.of("key1", f"{0:036}") == 0
    assert held_by(spend) - 1000 <= spend.size < 2000 * 30


def test_sessions_in_use_outlast_floods_of_sessions_and_of_keys(monkeypatch):
    monkeypatch.setattr(room, "SESSION_SPEND", 30_000)
    monkeypatch.setattr(session_spend, "MAX_PER_KEY", 400)
    spend = SessionSpend()
    for key in ("idle", "flood0"):
        spend.add(key, "long", Decimal(5))
    for number in range(3000):
        spend.add(f"flood{number // 1000 * (number % 3)}", str(number), Decimal(1))
        assert (spend.of("flood0", "long"), spend.size <= 30_000) == (5, True)
    assert (spend.of("idle", "long"), spend.of("flood0", "0")) == (5, 0)
    for number in range(300):
        spend.add(f"stranger{number}", "", Decimal(1))
        assert (spend.of("flood0", "long"), spend.size <= 30_000) == (5, True)
    assert spend.of("idle", "long") == 0
