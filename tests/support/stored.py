"""Ledger rows to store, and ways to read what a service has stored."""

import json
from contextlib import closing
from decimal import Decimal

import psycopg

from permafrost.config.schema import Config
from permafrost.ledger.rows import Row
from permafrost.store.stores import stores_for
from tests.support.rig import SATURDAY

EVER = (0, 2 * SATURDAY)
WHO = {"key": "k", "developer": "ana", "team": "", "payer": "org", "upstream": "u", "model": "m"}


def stored_bytes(rig):
    return b"".join(p.read_bytes() for p in (rig.folder / "state").rglob("*") if p.is_file())


def stored_texts(rig):
    """All files, and the rows of the lineages. The rows are read without migrating them."""
    if not rig.database:
        return stored_bytes(rig)
    with psycopg.connect(rig.database) as db:
        rows = db.execute("SELECT body FROM texts UNION ALL SELECT record FROM visits").fetchall()
    return b"".join(row[0] for row in rows) + stored_bytes(rig)


def row(number, state="final", **fields):
    return Row(**{"id": str(number), "at": SATURDAY, "state": state} | WHO | fields)


def states(rig):
    with closing(stores_for(Config(state_dir=rig.folder / "state", database=rig.database))) as made:
        return [row.state for row in made.reports.rows(EVER, {}, 99)]


async def book(rig, rows):
    accounts = rig.part("Accounts")
    await accounts.write(lambda: accounts.store.write({one.id: one for one in rows}))


async def get(rig, route, key=None, status=200):
    reply = await rig.view(route, key or rig.token)
    assert reply.status == status, reply.body
    return json.loads(reply.body, parse_float=Decimal)
