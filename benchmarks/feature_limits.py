"""The limits on learning, tails, recordings, dumps and reports. benchmarks/limits.py runs these."""

import json
import os
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime
from itertools import count
from random import Random

import pytest

from permafrost.config.schema import MIB, Config
from permafrost.store.stores import stores_for
from tests.support.capped import ISSUED, TOKEN, answer, capped_service, status, tries
from tests.support.processes import eventually
from tests.support.prompts import of_size
from tests.support.rig import ask, message
from tests.support.scripted import reply, user
from tests.support.stored import row

KIB, GIB, DAY_S = 1024, 1024 * MIB, 86_400
PROSE = "Review the change with care, and say what you would do differently and why.\n"

_serials = count()


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    with capped_service(tmp_path_factory.mktemp("limits"), recording=True) as service:
        yield service


def word():
    """One that has not been used, and that is no value."""
    draw = Random(next(_serials)).choice
    return "".join(draw("bdklmnprst") + draw("aeiou") for _ in range(4))


def new_key(capped):
    return json.loads(capped.admin("keys", {"developer": word()})[1])


def forwarded(capped, key, **fields):
    assert status(capped(message(ask(**fields), key=key["key"]))) == 200
    return capped.upstream.last_body


class Text:
    """A system prompt of its own, with a number on each line of the given lengths."""

    def __init__(self, capped, lengths, prose=PROSE * 800):
        self.capped, self.prose = capped, f"You are the {word()} bot.\n{prose}"
        self.lines = [f"The {word()} step takes %d turns".ljust(n - 1, "h") + "." for n in lengths]

    def lifted(self, changed=(), value=11, key=None):
        """How many lines leave the prompt when a key sends it, with that value on some of them."""
        lines = [line % (value if n in changed else 10) for n, line in enumerate(self.lines)]
        system, task = self.prose + "\n".join(lines), user("messages", f"Do the {word()} job.")
        sent = forwarded(self.capped, key or new_key(self.capped), system=system, messages=task)
        assert all(line.encode() in sent for line in lines)
        left = json.dumps(json.loads(sent)["system"])
        return sum(line not in left for line in lines)


@tries("Learning")
@pytest.mark.parametrize(
    ("lengths", "lifted"),
    [([40] * 16, 16), ([40] * 17, 0), ([500] * 12, 12), ([500] * 11 + [501], 0)],
)
def test_the_lines_that_one_key_has_lifted(capped, lengths, lifted):
    text = Text(capped, lengths)
    assert [text.lifted(), text.lifted(range(len(lengths)))] == [0, lifted]


@pytest.mark.parametrize(
    ("lengths", "each", "lifted"),
    [
        ([40] * 49, 16, [16, 32, 48, 48]),
        ([500] * 24, 8, [8, 16, 24]),
        ([500] * 23 + [501], 8, [8, 16, 16]),
    ],
)
def test_the_lines_that_all_keys_have_lifted(capped, lengths, each, lifted):
    (text := Text(capped, lengths)).lifted()
    assert [text.lifted(range(n, n + each)) for n in range(0, len(lengths), each)] == lifted


def test_the_comparisons_that_a_key_gets(capped):
    text, key = Text(capped, [40] * 5), new_key(capped)
    text.lifted()
    assert [text.lifted([n], key=key) for n in range(5)] == [1, 2, 3, 4, 4]


def test_the_keys_whose_version_is_kept(capped):
    text = Text(capped, [40] * 20, PROSE * 50)
    assert not any(text.lifted(range(20), value) for value in range(10, 41))  # too unlike to teach
    assert [text.lifted([0]), text.lifted([1])] == [1, 1]


@pytest.mark.parametrize(
    ("prose", "lifted"),
    [
        ("Go on.\n" * 7990, 1),
        ("Go on.\n" * 8001, 0),
        (PROSE * (511 * KIB // (len(PROSE) + 1)), 1),
        (PROSE * (513 * KIB // len(PROSE)), 0),
    ],
    ids=["lines", "more lines", "bytes", "more bytes"],
)
def test_the_largest_head_that_is_searched(capped, prose, lifted):
    text = Text(capped, [40], prose)
    assert [text.lifted(), text.lifted([0])] == [0, lifted]


@pytest.mark.parametrize("length", [200, 201])
def test_the_longest_title(capped, length):
    prose = f"You are the {word()} bot.\n{PROSE * 50}"
    for title in ((words * 40)[: length - 1] + "x" for words in ("fix it ", "drop that ")):
        sent = forwarded(capped, new_key(capped), system=f"{prose}Title: {title}\nGo on.")
    assert (title in json.dumps(json.loads(sent)["system"])) == (length > 200)


def lessons(capped, statement, *values):
    with closing(sqlite3.connect(capped.path.parent / ".permafrost/lineages.db")) as db, db:
        return db.execute(statement, values).fetchone()


def test_what_is_stored_for_a_key(capped):
    key, held = new_key(capped), []
    for _ in range(16):
        numbers = "".join(f"It takes {n} turns.\n" for n in range(4000))
        forwarded(capped, key, system=f"You are the {word()} bot.\n{numbers}")
        held += lessons(capped, "SELECT sum(size) FROM lessons WHERE key = ?", key["id"])
    assert held == [held[0] * min(n, 512 * KIB // held[0]) for n in range(1, 17)]
    assert held[-1] == held[-2]


@pytest.mark.parametrize(("whose", "most"), [("shared_by", 32 * MIB), ("'other'", 64 * MIB)])
@pytest.mark.parametrize("excess", [0, 1])
def test_what_is_stored_for_a_group_and_for_all(capped, whose, most, excess):
    """One lesson that claims a great size stands for the many that would fill the room."""
    Text(capped, [40], PROSE * 9).lifted(key=(first := new_key(capped)))
    (size,) = lessons(capped, "SELECT size FROM lessons WHERE key = ?", first["id"])
    fill = f"shared_by = {whose}, size = size + ? - (SELECT sum(size) FROM lessons)"
    lessons(capped, f"UPDATE lessons SET {fill} WHERE key = ?", most - size + excess, first["id"])
    Text(capped, [40], PROSE * 9).lifted()
    (stored,) = lessons(capped, "SELECT sum(size) FROM lessons")
    lessons(capped, "DELETE FROM lessons WHERE key = ?", first["id"])
    assert stored == (most - size + excess if excess else most)


def block(size, clock=""):
    """Its lines, apart from the clock, have that many characters in all."""
    lines = [f"- {word()} ".ljust(99, "h") + "." for _ in range((size - 19) // 100)]
    lines[-1] += "." * (size - 19 - 100 * len(lines))
    return "\n".join(["<context>", *lines, *[clock] * bool(clock), "</context>"])


class Chat:
    """A conversation whose client puts a tail on each newest turn."""

    def __init__(self, capped, history=100):
        self.capped, self.key = capped, new_key(capped)
        self.turns = user("messages", "Begin.") + reply("messages", "h" * history)

    def send(self, *tail):
        said = f"Now the {word()} step."
        turns = self.turns + user("messages", said, *tail)
        self.turns += user("messages", said) + reply("messages", "Done.")
        return forwarded(self.capped, self.key, messages=turns)


@tries("Tails")
@pytest.mark.parametrize(
    ("sizes", "is_pinned"),
    [
        ([1024], True),
        ([1023], False),
        ([300] * 8, True),
        ([300] * 9, False),
        ([259_500], True),  # and 2,595 line ends
        ([259_600], False),
    ],
)
def test_the_least_and_the_most_that_is_a_tail(capped, sizes, is_pinned):
    chat, tail = Chat(capped), [*map(block, sizes)]
    chat.send(*tail)
    sent = chat.send(*tail)
    assert (sent.index(b"<context>") < sent.index(b"Done.")) == is_pinned


@pytest.mark.parametrize(("history", "most"), [(10_000, 128), (600_000, 1024)])
def test_the_most_notes_of_a_tail(capped, history, most):
    """A rebase drops the first copy."""
    chat, tail = Chat(capped, history), block(1030, "The count is %d.")
    kept = [b"The count is 0." in chat.send(tail % n) for n in range(most + 2)]
    assert kept.index(False) == 1 + most


@pytest.mark.parametrize(("size", "room"), [(3000, 32 * KIB), (20_000, 80_000)])
def test_the_room_for_the_notes_of_a_tail(capped, size, room):
    """They may be as long as the rest of the prompt, and longer by the room."""
    chat, tail, over = Chat(capped, 20_000), block(size - 1000, "%s"), []
    while len(over) < 2 or over[-1] > over[-2]:
        sent = json.loads(chat.send(tail % block(1000).partition("\n")[2].rpartition("\n")[0]))
        over.append(len(json.dumps(sent["messages"])) - 2 * len(json.dumps(chat.turns)) - size)
    assert abs(over[-2] - room) < 3000, over  # a note has 2,000 bytes, and the JSON adds some


def recording(capped, key, method="GET"):
    return json.loads(answer(capped(message(b"", "/permafrost/record", method, key["key"])))[1])


def sparse(path, size):
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.truncate(size)
    return path


@tries("Recordings")
@pytest.mark.parametrize(("whose", "most"), [(None, 128 * MIB), ("another", GIB)])
def test_the_room_for_recordings(capped, whose, most):
    folder, key = capped.path.parent / ".permafrost/recordings", new_key(capped)
    recording(capped, key, "POST")
    filler = sparse(folder / f"{whose or key['id']}.jsonl.xz", most - 40 * KIB)
    lost = []
    for _ in range(2):
        forwarded(capped, key, system=Random(0).randbytes(30 * KIB).hex())
        lost.append(recording(capped, key)["lost"])
    used = sum(path.stat().st_size for path in folder.iterdir())
    for path in {filler, folder / f"{key['id']}.jsonl.xz"}:
        path.unlink()
    assert lost == [{}, {"the recording is full": 1}]
    assert most - 10 * KIB < used <= most


def test_the_requests_that_wait_for_a_slow_disk(capped):
    """A pipe that nobody reads stands in for the disk."""
    folder, key = capped.path.parent / ".permafrost/recordings", new_key(capped)
    recording(capped, key, "POST")
    folder.mkdir(exist_ok=True)
    os.mkfifo(pipe := folder / f"{key['id']}.jsonl.xz")
    for size in [32 * MIB - 4 * KIB] * 8 + [40 * KIB]:
        assert status(capped(message(of_size(size), key=key["key"]))) == 200
    pipe.rename(folder / "pipe").read_bytes()
    found = eventually(lambda: (state := recording(capped, key)).get("bytes") and state, 300)
    assert found["lost"] == {"the disk could not keep up": 1}


@tries("Dumps")
@pytest.mark.parametrize(("files", "size"), [(9999, 0), (1, GIB - 40 * KIB)])
def test_the_room_for_dumps_and_that_emptying_it_makes_more(capped, tmp_path, files, size):
    def dumped():
        forwarded(capped, key, system="h" * 30 * KIB)
        recording(capped, key)  # which waits for the same thread
        return len(list(tmp_path.iterdir()))

    old = [sparse(tmp_path / f"req-{n + 1:03}-old.json", size) for n in range(files)]
    key = new_key(capped)
    assert capped.reload(dump_dir=str(tmp_path))
    assert [dumped(), dumped()] == [files + 1] * 2
    old[0].unlink()
    assert dumped() == files + 1
    assert capped.reload()


@tries("Rows of a report")
def test_the_most_rows_of_a_report_and_of_a_file(tmp_path):
    sessions = [10_000, 10_001, 5000, 5001, *[1] * 7, 69_991, 1]  # on each day, 100,001 in all
    start = (time.time() // DAY_S - 20) * DAY_S
    (tmp_path / ".permafrost").mkdir(mode=0o700)
    with closing(stores_for(Config(state_dir=tmp_path / ".permafrost"))) as stores:
        stores.accounts.open(start)
        for day, number in enumerate(sessions):
            at, names = start + day * DAY_S, [f"{day}-{n}" for n in range(number)]
            stores.accounts.write({n: row(n, at=at, session=n, miss=1, cost=1) for n in names})

    def days(first, last):
        ends = (datetime.fromtimestamp(start + n * DAY_S, UTC).date() for n in (first, last))
        return "since={}&until={}".format(*ends)

    def summed(by, first, last):
        """For each day that has a row of others, the sessions in it."""
        rows = json.loads(capped.admin(f"report?by={by}&{days(first, last)}")[1])
        assert sum(one["requests"] for one in rows) == sum(sessions[first : last + 1])
        return [one["requests"] for one in rows if one["session"] == "(others)"]

    def file(last):
        path = f"/permafrost/usage?by=session&format=csv&{days(0, last)}"
        return answer(capped(message(b"", path, "GET", TOKEN)))

    with capped_service(tmp_path, time_zone="UTC") as capped:
        assert [summed("session", 0, 0), summed("session", 1, 1)] == [[], [2]]
        assert summed("day,session", 0, 1) == [2]
        assert summed("day,session", 2, 11) == [2, 69_991 - 4999]
        code, text = file(11)
        assert (code, text.count(b"\n"), file(12)[0]) == (200, 1 + 100_000, 400)
        assert status(capped(message(key=ISSUED))) == 200
