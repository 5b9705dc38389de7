"""`permafrost ledger` and `reprice`, as processes, against a running service."""

import csv
import time
from contextlib import closing
from decimal import Decimal

import pytest

from permafrost.cli.ledger import PAGE
from permafrost.config.schema import Config
from permafrost.store.stores import stores_for
from tests.support.commands import operator
from tests.support.processes import BIN, NOWHERE, run, service
from tests.support.stored import row

COUNT = 2 * PAGE + 129
SINCE = "--since", "2000-01-01"


@pytest.fixture
def served(tmp_path):
    (tmp_path / ".permafrost").mkdir()
    same = {"at": time.time(), "upstream": "deepseek", "model": "deepseek-flash", "miss": 1000}
    rows = [
        row(f"r{n:05}", developer="Zoë" if n == COUNT else "ana", **same) for n in range(COUNT + 1)
    ]
    with closing(stores_for(Config(state_dir=tmp_path / ".permafrost"))) as stores:
        stores.accounts.write({r.id: r for r in rows})
    with service(tmp_path, NOWHERE) as (_, base):
        yield base


def test_csv_has_every_row_and_whatever_is_cut_says_so(tmp_path, served):
    def ledger(*words):
        done = run([BIN / "permafrost", "ledger", *SINCE, *words], tmp_path, PERMAFROST_URL=served)
        assert done.returncode == 0
        return done.stdout, done.stderr

    text, remark = ledger("--format", "csv")
    rows = list(csv.DictReader(text.removeprefix("\ufeff").splitlines()))
    assert [r["id"] for r in rows] == [f"r{n:05}" for n in range(COUNT + 1)]
    assert (text[0], rows[-1]["developer"], remark) == ("\ufeff", "Zoë", "")
    for words in ([], ["--format", "json"], ["--format", "csv", "--limit", "100"]):
        assert "cut to the newest 100" in ledger(*words)[1]
    assert ledger("--developer", "zoë", "--limit", "1")[1] == ""


def test_reprice_books_only_once_it_is_confirmed(tmp_path, served):
    permafrost = operator(tmp_path, served)
    assert f"would adjust {COUNT + 1:,} rows" in permafrost("reprice", *SINCE, "--dry-run")
    assert "Aborted" in permafrost("reprice", *SINCE, code=1)
    shown = permafrost("reprice", *SINCE, "--dry-run", "--format", "json")
    done = run(
        [BIN / "permafrost", "reprice", *SINCE], tmp_path, given="y\n", PERMAFROST_URL=served
    )
    assert f"Adjusted {COUNT + 1:,} rows" in done.stdout
    assert "Nothing changes" in permafrost("reprice", *SINCE, "--yes")
    report = permafrost("report", *SINCE, "--format", "json")
    assert sum(r["cost_usd"] for r in report) == shown["adjustment_usd"] > Decimal("0.1")
    assert "Repricing changed the spend" in permafrost("report", *SINCE)
