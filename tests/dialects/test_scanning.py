"""The quick ways to read a body give what the plain ways give."""

import json
from random import Random

import pytest
from msgspec import DecodeError, Raw

from permafrost.dialects import rawjson, scanning, stored_files
from permafrost.dialects.parts import Turn, blocks_of


def test_a_scan_agrees_with_bytes_at_every_length_and_alignment():
    random = Random(0)
    for size in [*range(200), 4095, 4096, 4097]:
        data = bytes(random.choices(b'aB,"\xe2\0', k=size))
        view = memoryview(b"," * (size % 7) + data + b",")[size % 7 : -1]
        assert scanning.count(view, b",") == data.count(b",")
        assert scanning.lower(view) == data.lower()
        for length in (1, 2, 3, 4, 5, 8, 16, 52, 100):
            for word in filter(None, (data[:length], data[-length:], data[-length:] + b",")):
                assert scanning.contains(view, word) == (word in data)


@pytest.mark.parametrize("spacing", [{"separators": (",", ":")}, {}, {"indent": "\t"}])
@pytest.mark.parametrize("text", ["one, or, as it were,\nmore", "call(first, 1)"])
def test_the_quick_count_of_separators_leaves_out_text_and_no_value(spacing, text):
    values = ["", {}, [], -1, *range(10), True, False, None, text] * 5000
    data = json.dumps(values, **spacing).encode()
    assert rawjson.most_separators(data) >= rawjson.separators(data) == len(values) - 1
    assert rawjson.most_separators(data) < len(values) + 50


@pytest.mark.parametrize("name", ["file_id", "FileURI", "ragCorpora", "datastore", r"f\u0069le_id"])
def test_a_stored_file_is_found_wherever_a_step_of_the_search_ends(name):
    for padding in range(32 * 1024 - 40, 32 * 1024 + 2):
        turns = b'["%b",{"%b":"theirs"}]' % (b"x" * padding, name.encode())
        assert stored_files.in_request({"messages": Raw(turns)}) == ["theirs"]


@pytest.mark.parametrize(
    "spelt",
    [
        b'{"role":"user","content":[{"type":"text","text":"a"}]}',
        b'{"role":"assistant","content":[]}',
        b'{"role":"user","content":[{"a":1}] }',
        b'{"role":"user","content":[{"a":1}],"content":[{"b":2}]}',
        b'{"role":"user","content":[{"a":1}],"role":"system","more":[]}',
        b'{"role":"users","content":[{"a":1}]}',
    ],
)
def test_a_turn_that_begins_as_usual_is_read_like_any_other(spelt):
    turn, fields = Turn.parse(spelt), rawjson.split_object(spelt)
    blocks, fields["content"] = blocks_of(fields["content"]), rawjson.NULL
    assert turn == Turn(json.loads(spelt)["role"], blocks, fields, spelt)


def test_a_turn_whose_content_is_not_blocks_is_still_unreadable():
    with pytest.raises(DecodeError):
        Turn.parse(b'{"role":"user","content":[1]}')


def test_fields_are_sorted_alike_whether_small_or_large():
    names = ["b", "", "\U0001f600", "\uffff", "é", "ab", "a", '"', "A"]
    for value in (Raw(b"1"), rawjson.raw("x" * 20_000)):
        spelt = rawjson.join_sorted(dict.fromkeys(names, value))
        assert spelt == rawjson.encode(dict.fromkeys(sorted(names), value))
