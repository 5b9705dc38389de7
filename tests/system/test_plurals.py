"""No message says "1 requests"."""

import re

import pytest

from permafrost.cli.doctor import show_findings
from tests.support.processes import ROOT

# A value in a Python or JavaScript string, and then a plural noun with at most one word before it.
_NOUNS = (
    "byte|call|character|connection|conversation|day|developer|hour|item|job|key|line|lineage|"
    "message|minute|node|request|row|second|session|stream|team|time|token|tool|turn"
)
_COUNT = re.compile(rf"\{{([^{{}}]+)\}} (?:(?!of |the |and |if |for )[a-z]+ )?(?:{_NOUNS})s\b")
_CONSTANT = re.compile(r"[\w.]*\b[A-Z_]{2,}(:,)?")
_DEEPSEEKS_OWN_WORDS = "emulator/provider.py"


def bare_counts(source):
    return [found[0] for found in _COUNT.finditer(source) if not _CONSTANT.fullmatch(found[1])]


@pytest.mark.parametrize("source", ['f"{n:,} requests"', "`${sum(rows)} avoidable tokens`"])
def test_a_bare_count_is_noticed(source):
    assert len(bare_counts(source)) == 1


def test_every_count_that_can_be_one_goes_through_counted():
    paths = [path for kind in ("py", "js") for path in ROOT.glob(f"permafrost/**/*.{kind}")]
    ours = (path for path in paths if not path.match(_DEEPSEEKS_OWN_WORDS))
    assert [(path.name, bare) for path in ours for bare in bare_counts(path.read_text())] == []


@pytest.mark.parametrize(
    ("count", "words"), [(0, "0 requests"), (1, "1 request"), (1001, "1,001 requests")]
)
def test_the_doctor_counts_in_plain_english(capsys, count, words):
    empty = {"causes": [], "misses": [], "advice": []}
    show_findings({"key": "k", "mode": "safe", "requests": count, **empty})
    assert capsys.readouterr().out == f"Key k, mode safe: {words}\n"
