"""Long answers are streamed: whole, in little memory, and holding up nobody else."""

import csv
import random
from http.client import IncompleteRead

import pytest
from pytest_twisted import ensureDeferred
from twisted.internet import reactor

from permafrost.store import reports
from permafrost.transport import pieces
from permafrost.transport.listener import as_json
from tests.support.rig import SATURDAY, until
from tests.support.stored import book, row


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(reports, "_AT_ONCE", 7)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 100)


@pytest.mark.usefixtures("small_pieces")
@ensureDeferred
async def test_a_long_list_is_whole_and_in_order(rig):
    rig.start_for_org()
    ids = [f"{n:03}" for n in range(260)]
    await book(rig, [row(name, at=SATURDAY - 99 + int(name) // 10) for name in ids])
    for limit in (1, 7, 210, 260, 999):
        assert [r["id"] for r in await rig.admin(f"ledger?limit={limit}")] == ids[-limit:]
    reply = await rig.view("admin/export?limit=210", rig.token)
    assert (reply.headers["transfer-encoding"], reply.body[-2:]) == ("chunked", b"}\n")
    rest = await rig.admin(f"export?limit=50&after={reply.json()['next']}")
    assert ([r["id"] for r in reply.json()["rows"] + rest["rows"]], rest["next"]) == (ids, None)
    empty = await rig.view("admin/export?team=none", rig.token)
    assert empty.body == as_json({"rows": [], "next": None})


@pytest.mark.usefixtures("small_pieces")
@ensureDeferred
async def test_the_audit_and_a_csv_file_are_whole(rig, monkeypatch):
    monkeypatch.setattr("permafrost.api.answers._AT_ONCE", 4)
    rig.start_for_org()
    names = [*(f"dev{n:02}" for n in range(15)), "zo\u00eb"]
    for name in names:
        await rig.issue(name)
    whole = await rig.admin("audit")
    assert len(whole) >= len(names)
    assert await rig.admin("audit?limit=9") == whole[-9:]
    body = (await rig.view("admin/people.csv", rig.token)).body
    assert body.startswith(b"\xef\xbb\xbf")
    assert [r["developer"] for r in csv.DictReader(body.decode("utf-8-sig").splitlines())] == names


@ensureDeferred
async def test_others_are_served_between_the_pieces_and_a_failure_cuts_the_answer(rig, monkeypatch):
    rig.start_for_org()
    await book(rig, [row(n) for n in range(2000)])
    reader, real, order = rig.part("Accounts").reader, reports.rows.select, []

    def select(*given):
        order.append("rows")
        if order.count("rows") == 1:
            reactor.callFromThread(reader.run, lambda: order.append("another's page"))
        if order.count("rows") == 3:
            raise OSError("the disk has gone")
        return real(*given)

    monkeypatch.setattr(reports.rows, "select", select)
    with pytest.raises(IncompleteRead):
        await rig.view("admin/ledger?limit=2000", rig.token)
    assert order == ["rows", "another's page", "rows", "rows"]


@pytest.mark.parametrize("reads_on", [True, False])
@ensureDeferred
async def test_an_answer_waits_for_its_client_but_not_for_ever(rig, reads_on):
    rig.start()
    key, data = (await rig.view("record")).json()["key"], random.randbytes(4096) * 3000
    (rig.folder / "state/recordings").mkdir(exist_ok=True)
    (rig.folder / f"state/recordings/{key}.jsonl.xz").write_bytes(data)
    wire = await rig.send(b"", "/permafrost/recording", "GET")
    wire.transport.pauseProducing()
    await until(lambda: rig.service.site.buffered)
    for _ in range(len(data) // pieces.PIECE_BYTES):
        await rig.view("health")
    (sending,) = (c.transport for c in rig.service.site.channels if c.request_line[1][-1:] == b"g")
    assert 0 < len(sending.dataBuffer) + sending._tempDataLen <= 2 * pieces.PIECE_BYTES
    if not reads_on:
        await rig.pause(rig.service.config.timeouts.stalled_client_s)
        assert rig.logged()[-1]["status"] == 408
    wire.transport.resumeProducing()
    await until(lambda: wire.closed)
    if reads_on:
        assert (await wire.reply()).body == data
    else:
        assert len(wire.data) < len(data)
    assert rig.service.site.buffered == 0
