"""Nodes that share PostgreSQL, on one fake clock."""

import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
import pytest_twisted
from click.testing import CliRunner
from pytest_twisted import ensureDeferred
from twisted.internet.defer import Deferred

from permafrost.cli.main import main
from permafrost.config.schema import Config
from permafrost.emulator.agent import tool
from permafrost.state.lineages import WAIT_S
from permafrost.state.nodes import CONFIRM_S, LISTEN_S
from permafrost.state.store_health import GRACE_S
from permafrost.store.interface import Outdated, UnknownSchema
from permafrost.store.spool import Spool
from permafrost.store.stores import stores_for
from permafrost.tenants.records import Change, Key
from tests.support.flows import OUTPUT_USD, burst, flow
from tests.support.offline import session
from tests.support.processes import BIN, NOWHERE, run
from tests.support.relay import Relay
from tests.support.released import check_accounts, check_conversations_go_on, unpack
from tests.support.replaying import ON, start, turn
from tests.support.replies import spend_a_dollar
from tests.support.rig import KEY, SATURDAY, Rig, until
from tests.support.stored import EVER, row, states
from tests.support.talks import Talk, serve

pytestmark = pytest.mark.parametrize("database", ["postgres"], indirect=True)


@pytest_twisted.async_yield_fixture()
async def twin(rig):
    """A second node, with the same upstream."""
    (rig.folder / "twin").mkdir()
    made = Rig(rig.folder / "twin", rig.database, rig.clock)
    yield made
    if rig.service:
        rig.service.site.abort()
        await rig.stop()
    await made.close()


def both(rig, twin, text=""):
    rig.start_for_org(text)
    twin.upstream, twin.url = rig.upstream, rig.url
    twin.start_for_org(text)


async def wait(*nodes, seconds=2 * LISTEN_S):
    for _ in range(int(seconds / LISTEN_S)):
        await until(lambda: not any(w.pending for node in nodes for w in node.service.workers))
        nodes[0].clock.advance(LISTEN_S)
    await until(lambda: not any(w.pending for node in nodes for w in node.service.workers))


async def administered(call, *nodes):
    """The answer waits until the other nodes have had time to look."""
    asking = Deferred.fromCoroutine(call)
    while not asking.called:
        await wait(*nodes, seconds=LISTEN_S)
    return await asking


async def status(node, key):
    return (await (await node.send(key=key)).reply()).status


@ensureDeferred
async def test_a_key_its_spend_and_its_revocation_reach_the_other_node(rig, twin):
    both(rig, twin)
    key = await administered(rig.issue(daily_usd=2), rig, twin)
    await spend_a_dollar(twin, key)
    await spend_a_dollar(rig, key)
    assert await status(twin, key) == 402  # with no time for it to look
    assert (await twin.admin("report")) == (await rig.admin("report"))
    for node in (rig, twin):
        await wait(rig, twin)
        assert await node.metric("budget_spent_usd") == pytest.approx(2)
    name = (await twin.admin("keys"))[0]["id"]
    await administered(twin.admin(f"keys/{name}/revoke", {}), rig, twin)
    assert await status(rig, key) == 401


@ensureDeferred
async def test_a_stop_and_its_undoing_reach_the_other_node(rig, twin):
    both(rig, twin)
    key = await administered(rig.issue(), rig, twin)
    hers = await administered(rig.admin("tokens", {"name": "ana", "role": "admin"}), rig, twin)
    new = b'{"name": "script", "role": "admin"}'
    sent = await rig.send(new, "/permafrost/admin/tokens", key=hers["token"])
    seen = (await administered(sent.reply(), rig, twin)).json()["token"]
    for route, expected in (("stop", [401, 403]), ("resume", [200, 200])):
        await administered(twin.admin(route, {"developer": "ana"}), rig, twin)
        asked = ("stats", key), ("admin/keys", seen)
        assert [(await rig.view(*each)).status for each in asked] == expected


@ensureDeferred
async def test_what_one_node_has_in_flight_counts_on_the_other(rig, twin):
    both(rig, twin)
    key = await administered(rig.issue(daily_usd="0.000001"), rig, twin)
    await rig.send(key=key)
    await rig.call()
    assert (await status(twin, key), rig.upstream.count, states(rig)) == (429, 1, ["open"])


@ensureDeferred
async def test_any_node_continues_a_conversation_with_the_same_bytes_and_forgets_it(rig, twin):
    rig.emulate()
    both(rig, twin)
    agent, before = session(layout="legacy"), ""
    for number, node in enumerate([rig, twin, twin, rig, twin, rig]):
        agent.workspace.date = f"2027-01-0{1 + number // 2}"
        agent.resume("Go on.")
        prompt = (await node.play(agent.step(0), authorization="sk-own")).prompt
        assert prompt.startswith(before.rpartition("Go on.")[0])
        before = prompt
        await wait(rig, twin)
    assert before.count("The date changed") == 2
    await rig.view("forget", "sk-own", "POST")
    await wait(rig, twin)
    assert (await twin.view("notes", "sk-own")).json()["lineages"] == []


@ensureDeferred
async def test_conversations_that_move_at_once_keep_their_prefixes_however_long_the_queue(
    rig, twin
):
    both(rig, twin, "coalesce: {enabled: false}")
    key, sent = await administered(rig.issue(), rig, twin), {}
    agents = [
        session(name=f"s{n}", task=f"Task {n}.", layout="legacy", tools=[tool("Read")])
        for n in range(60)
    ]

    async def send_all(node, date):
        for agent in agents:
            agent.workspace.date = date
            agent.resume("Go on.")
        return [await node.send(agent.step(0, 0).body.encode(), key=key) for agent in agents]

    async def answer_all(wires):
        calls = [await rig.call() for _ in wires]
        for call in calls:
            call.answer()
        for wire in wires:
            await wire.reply()
        bodies = [
            call.body.decode().replace(',"cache_control":{"type":"ephemeral"}', "")
            for call in calls
        ]
        return {re.search(r"Task \d+", body)[0]: json.loads(body) for body in bodies}

    for date in ("2027-01-01", "2027-01-02"):
        sent = await answer_all(await send_all(rig, date))
    await wait(rig, twin)
    gate, lineages = threading.Semaphore(0), twin.part("Lineages")
    twin.spoil("lineages", "find", lambda: gate.acquire(timeout=20))
    wires = await send_all(twin, "2027-01-02")
    await until(lambda: lineages.worker.pending == 60)
    for left in range(50, -1, -10):  # ten lookups in each of six seconds
        gate.release(10)
        await until(lambda left=left: rig.upstream.count >= 180 - left)
        rig.clock.advance(WAIT_S)
    for task, body in (await answer_all(wires)).items():
        before = sent[task]["messages"]
        assert "The date changed" in str(before)
        assert (body["system"], body["messages"][: len(before)]) == (sent[task]["system"], before)


@ensureDeferred
async def test_a_lone_turn_takes_three_round_trips(rig):
    with closing(Relay(rig.database)) as relay:
        rig.database = relay.url
        key, agent, trips = await rig.start_for_org().issue(daily_usd=9), session(), []
        for turn_ in range(7):
            relay.trips, relay.delay_s = 0, 0.05 * (turn_ > 1)  # the first two prepare statements
            await rig.exchange(agent.step(0).body.encode(), key=key)
            await rig.part("Lineages")._save()  # with no look for news, which a tick would bring
            await rig.quiet()
            trips.append(relay.trips)
        await rig.stop()
    assert (min(trips[2:]), max(trips[2:]) <= 6) == (3, True)


@ensureDeferred
async def test_a_save_that_another_node_had_waiting_does_not_undo_a_forgetting(rig, twin):
    both(rig, twin)
    agent = session()
    for _ in range(3):
        await twin.exchange(agent.step(0).body.encode())
    key = (await rig.view("forget", method="POST")).json()["key"]
    await wait(rig, twin, seconds=2)
    assert await rig.part("Lineages").latest(key, 9) == []


@ensureDeferred
async def test_a_conversation_that_has_moved_on_is_not_replayed(rig, twin):
    emulator = rig.emulate()
    both(rig, twin, "keepalive: {enabled: true, interval_s: 20}")
    agent = session()
    await rig.play(agent.step(0))
    last = await twin.play(agent.step(0))
    await wait(rig, twin, seconds=15)
    await until(lambda: len(emulator.answers) == 3)
    assert emulator.answers[-1].prompt == last.prompt
    assert await rig.metric("keepalive_stops_total", reason="newer_turn") == 1


@ensureDeferred
async def test_an_exit_that_one_node_hears_of_ends_the_replays_on_another(rig, twin):
    both(rig, twin, ON)
    for name in ("gone", "live"):
        await turn(rig, headers={"x-claude-code-session-id": name})
    assert (await twin.view("replays?session=gone", method="DELETE")).status == 200
    await wait(rig, twin)
    held = (await rig.view("replays")).json()["sessions"]
    assert {s["session"]: s["stopped"] for s in held} == {"gone": "ended", "live": None}


@ensureDeferred
async def test_the_cap_on_replays_counts_those_of_every_node(rig, twin):
    both(rig, twin, ON)
    key = await administered(rig.issue(), rig, twin)
    await turn(rig, key)
    wire = await rig.send(b"", "/permafrost/warm", key=key)
    (await rig.call()).answer(start(19_968))
    await wire.reply()
    await wait(rig, twin)
    here, there = [(await n.view("replays", key)).json()["spent_today_usd"] for n in (rig, twin)]
    assert here == there > 0


@pytest.mark.parametrize("stops", [False, True])
@ensureDeferred
async def test_in_an_outage_budgets_last_a_minute_and_rows_are_spooled_and_booked_once(
    rig, postgres, stops
):
    rig.start_for_org("timeouts: {lease_s: 600}")
    capped, free = await rig.issue(daily_usd=9), await rig.issue("bo")
    postgres.let_in(rig.database, False)
    await wait(rig, seconds=GRACE_S - 1)
    await rig.exchange(key=capped)
    await wait(rig, seconds=2)
    assert await status(rig, capped) == 503
    await rig.exchange(key=free)
    spooled = rig.stores.spool.read()
    assert [found.state for found in spooled.values()] == ["final"] * 2
    assert (await rig.metric("store_up"), await rig.metric("ledger_spooled_rows")) == (0, 2)

    if stops:
        await rig.stop()
    postgres.let_in(rig.database, True)
    await wait(rig.start_for_org() if stops else rig, seconds=2)
    assert rig.stores.spool.read() == {}
    await rig.exchange(key=capped)
    rig.stores.spool.put(spooled)  # as if it had died before it could clear the spool
    await rig.stop()
    report = await rig.start_for_org().admin("report")
    assert [(r["developer"], r["requests"]) for r in report] == [("ana", 2), ("bo", 1)]


def test_a_dead_nodes_open_row_becomes_an_estimate_and_a_living_ones_does_not(stores, database):
    with closing(stores_for(Config(database=database))) as other:
        for node in (stores, other):
            node.accounts.open(SATURDAY)
        other.accounts.write({"1": row(1, "open", node=other.accounts.node, cost=5)})
        for seconds, state in ((20, "open"), (40, "estimate")):
            stores.accounts.beat(SATURDAY + seconds)
            assert [found.state for found in stores.reports.rows(EVER, {}, 9)] == [state]
        other.accounts.write({"1": row(1, cost=7)})  # it was only cut off
        heard = [
            sum(s.cost for n in node.accounts.news().notices for s in n.spend)
            for node in (stores, other)
        ]
    assert heard == [7, 0]


def test_a_change_that_was_worked_out_from_old_records_is_not_stored(stores):
    version = stores.accounts.open(SATURDAY).registry.version
    stores.accounts.apply(Change([Key("k", "ana", revoked_at=1)]), version)
    with pytest.raises(Outdated):
        stores.accounts.apply(Change([Key("k", "ana")]), version)


def test_nodes_that_start_at_once_migrate_once_and_refuse_a_later_schema(stores, database):
    def start(_):
        with closing(stores_for(Config(database=database))) as made:
            made.lineages.open()
            return made.accounts.open(SATURDAY).salt

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(start, range(8)))) == 1
    with stores.lineages._database.transaction() as db:
        db.execute("UPDATE versions SET version = 999")
    with pytest.raises(UnknownSchema):
        start(0)


@ensureDeferred
async def test_a_sqlite_installation_moves_over_whole_but_not_while_it_runs(rig):
    url, rig.database = rig.database, None
    expected = unpack(rig)

    def move():
        flags = ["--state-dir", str(rig.folder / "state"), "--format", "json"]
        return CliRunner().invoke(
            main, ["move-to-postgres", *flags], env={"PERMAFROST_DATABASE": url}
        )

    rig.start_for_org()
    assert "stop it first" in move().stderr
    await rig.stop()
    assert json.loads(move().stdout)["visits"] > 0
    assert list((rig.folder / "state").glob("lineages*")) == []
    rig.database = url
    await check_accounts(rig.start_for_org(), expected)
    await check_conversations_go_on(rig, expected)
    await rig.issue("new")


@ensureDeferred
async def test_a_database_that_reads_but_takes_no_rows_stops_budgeted_keys_after_a_minute(rig):
    rig.start_for_org()
    capped = await rig.issue(daily_usd=9)
    rig.spoil("accounts", "write")
    await rig.exchange(key=capped)
    await wait(rig, seconds=GRACE_S - 1)
    await rig.exchange(key=capped)
    await wait(rig, seconds=2)
    assert await status(rig, capped) == 503
    rig.mend("accounts", "write")
    await wait(rig, seconds=2)
    await rig.exchange(key=capped)


@ensureDeferred
async def test_a_damaged_spool_is_set_aside_and_named(rig):
    (rig.folder / "state").mkdir()
    (rig.folder / "state/spool.db").write_text("junk" * 1000)
    await rig.start_for_org().exchange(key=await rig.issue())
    assert rig.logged("spool_damaged")[0]["kept_as"] == str(rig.folder / "state/spool.damaged")


@pytest.mark.parametrize(("harm", "least"), [("record", 199), ("page", 190), ("index", 200)])
@ensureDeferred
async def test_what_can_be_read_of_a_damaged_spool_is_booked(rig, harm, least):
    (rig.folder / "state").mkdir()
    with closing(Spool(path := rig.folder / "state/spool.db")) as spool:
        spool.put({str(number): row(number) for number in range(200)})
    data = bytearray(path.read_bytes())
    at = 2 * 4096 if harm == "index" else data.index(b'{"id":"100"')
    at -= 0 if harm == "record" else at % 4096
    data[at : at + 8] = b"damaged!"
    path.write_bytes(data)
    await rig.start_for_org().issue()
    with psycopg.connect(rig.database) as db:
        (booked,) = db.execute("SELECT count(*) FROM ledger").fetchone()
    assert rig.logged("spool_damaged")[0]["read"] == booked >= least
    assert await rig.metric("store_errors_total", operation="spool") == 1


def test_a_start_on_the_wrong_side_of_a_move_is_refused(tmp_path, database):
    def start(**environ):
        flags = "--upstream", NOWHERE, "--port", "0", "--metrics-port", "0", "--state-dir", "."
        result = run([BIN / "twistd", "permafrost", *flags], tmp_path, **environ)
        assert result.returncode == 1
        return result.stderr + result.stdout

    (tmp_path / "accounts.db").touch()
    assert "move-to-postgres` first" in start(PERMAFROST_DATABASE=database)
    (tmp_path / "accounts.db").rename(tmp_path / "accounts.moved")
    assert "has moved to PostgreSQL" in start()


CALLS = ("accounts", "beat"), ("leases", "renew"), ("accounts", "news"), ("accounts", "write")


def cut_off(node):
    for call in CALLS:
        node.spoil(*call)


async def readiness(node):
    return [(await node.view(route)).status for route in ("ready", "ready?last_resort=1")]


@ensureDeferred
async def test_a_node_that_is_cut_off_is_named_leaves_the_balancer_and_then_stops(rig, twin):
    both(rig, twin)
    key = await administered(rig.issue(), rig, twin)
    revoke = f"keys/{(await rig.admin('keys'))[0]['id']}/revoke"
    cut_off(twin)
    message = await administered(rig.admin(revoke, {}, 503), rig, twin)
    assert f"have not confirmed it: {socket.gethostname()}:{twin.folder / 'state'}. " in message
    await wait(rig, twin)
    assert (await readiness(rig), await readiness(twin)) == ([200, 200], [503, 200])
    await wait(rig, twin, seconds=40)
    await twin.exchange()
    await administered(rig.admin(revoke, {}, 503), rig, twin)  # though it is taken for dead
    await wait(rig, twin, seconds=20 - 2 * CONFIRM_S)
    assert [await status(node, key) for node in (rig, twin)] == [401, 503]
    assert (await status(twin, KEY), await readiness(twin)) == (503, [503, 503])
    await wait(rig, twin, seconds=30)
    await rig.admin(revoke, {})

    for call in CALLS:
        twin.mend(*call)
    await wait(rig, twin)
    assert (await status(twin, key), await readiness(twin)) == (401, [200, 200])


@ensureDeferred
async def test_a_new_secret_is_shown_and_a_budget_is_stored_though_a_node_is_silent(rig, twin):
    both(rig, twin)
    await administered(rig.issue(), rig, twin)
    cut_off(twin)
    route = f"keys/{(await rig.admin('keys'))[0]['id']}/rotate"
    rotated = await administered(rig.admin(route, {"overlap_hours": 0}), rig, twin)
    assert "have not confirmed" in rotated["unconfirmed"]
    budget = {"scope": "organisation", "daily_usd": 0}
    await administered(rig.admin("budgets", budget, 503), rig, twin)
    assert await status(rig, rotated["key"]) == 402


@pytest.mark.parametrize(
    "new", ["", "keys: {ci: {developer: bot, key: pf-another-secret-of-ours}}"]
)
@ensureDeferred
async def test_a_reload_names_the_nodes_where_a_removed_key_still_works(
    rig, twin, new, monkeypatch
):
    key = "pf-declared-in-the-config"
    both(rig, twin, f"keys: {{ci: {{developer: bot, key: {key}}}}}")
    await twin.exchange(key=key)
    await wait(rig, twin)
    assert "unconfirmed" not in await administered(rig.admin("reload", {}), rig, twin)
    for node in (rig, twin):
        node.write_config(new)
    result = await administered(rig.admin("reload", {}), rig, twin)
    assert f"another: {socket.gethostname()}:{twin.folder / 'state'}. " in result["unconfirmed"]
    monkeypatch.setattr("permafrost.cli.operate.admin", lambda *_: result)
    shown = CliRunner().invoke(main, ["reload"])
    assert (shown.exit_code, shown.output) == (1, f"Error: {result['unconfirmed']}\n")
    assert "unconfirmed" not in await administered(twin.admin("reload", {}), rig, twin)
    assert [await status(node, key) for node in (rig, twin)] == [401, 401]


@pytest.mark.parametrize("killed", [False, True])
@ensureDeferred
async def test_a_process_that_has_stopped_or_been_replaced_is_not_waited_for(rig, twin, killed):
    both(rig, twin)
    await wait(rig, twin)
    if killed:
        twin.spoil("accounts", "leave")
    await twin.stop()
    nodes = [rig, twin.start_for_org()] if killed else [rig]
    await administered(rig.admin("keys/own-0123456789abcdef/revoke", {}), *nodes)


@ensureDeferred
async def test_a_node_that_only_heard_of_a_revocation_upholds_it_when_the_store_goes_back(
    rig, twin
):
    both(rig, twin)
    key = await administered(rig.issue(), rig, twin)
    with psycopg.connect(rig.database, autocommit=True) as db:
        name, record = db.execute("SELECT id, record FROM keys").fetchone()
        await administered(rig.admin(f"keys/{name}/revoke", {}), rig, twin)
        await rig.stop()
        with db.transaction():
            db.execute("UPDATE keys SET record = %s", (record,))
            db.execute("UPDATE settings SET value = 'earlier' WHERE name = 'registry'")
    await wait(twin)
    for path in rig.folder.glob("state/revocations.db*"):
        path.unlink()
    assert [await status(node, key) for node in (twin, rig.start_for_org())] == [401, 401]


@ensureDeferred
async def test_streams_on_two_nodes_share_a_budget_and_each_node_lets_one_finish(rig, twin):
    both(rig, twin)
    key = await administered(rig.issue(daily_usd="0.10"), rig, twin)
    streams = await burst([(rig, key), (twin, key)] * 10, 32_000)
    await flow(streams, 32_000, lambda: wait(rig, twin))
    assert [b"message_stop" in wire.data for wire, _ in streams] == [True] * 2 + [False] * 18
    assert all(b"daily budget of developer ana" in wire.data for wire, _ in streams[2:])
    (booked,) = await rig.admin("report")
    assert 0.10 < booked["cost_usd"] < 0.10 + float(2 * 32_000 * OUTPUT_USD)


@ensureDeferred
async def test_a_budget_in_tokens_counts_what_streams_on_another_node_have_used(rig, twin):
    both(rig, twin)
    key = await administered(rig.issue(daily_tokens=9000), rig, twin)
    streams = await burst([(rig, key), (twin, key)] * 2, 3000)
    await flow(streams, 3000, lambda: wait(rig, twin))  # each node's two come to 8,760
    assert [b"message_stop" in wire.data for wire, _ in streams] == [True] * 2 + [False] * 2
    await wait(rig, twin)
    assert (await status(rig, key), await status(twin, key)) == (402, 402)


@ensureDeferred
async def test_a_stream_goes_on_telling_other_nodes_its_cost_when_the_clock_steps_back(rig):
    key = await administered(rig.start_for_org().issue(daily_usd="10"), rig)
    streams, told = await burst([(rig, key)], 6000), set()
    rig.step_s = -4000

    async def look():
        await wait(rig)
        with psycopg.connect(rig.database) as db:
            told.update(db.execute("SELECT output FROM ledger WHERE state = 'open'"))

    await flow(streams, 6000, look)
    assert len(told) > 1


@ensureDeferred
async def test_a_rolling_restart_reuses_a_cache_object_and_books_its_rent_once(rig, twin):
    gemini = serve(rig, "gemini", "cache_objects: always", implicit=False)
    twin.upstream, twin.url = rig.upstream, rig.url
    serve(twin, "gemini", "cache_objects: always", emulated=False)
    talk = Talk("gemini", "gemini-3.8-flash", key=await administered(rig.issue(), rig, twin))
    await talk.step(rig, pause=0)
    await talk.step(rig, pause=0)
    for node, other in ((rig, twin), (twin, rig)):
        await node.stop()
        assert "cachedContent" in (await talk.step(other, pause=0)).request
        node.start_from_file()
        for serving in (node, other):
            await wait(rig, twin, seconds=70)
            assert "cachedContent" in (await talk.step(serving, pause=0)).request
    await wait(rig, twin, seconds=70)
    (booked,), (held,) = await rig.admin("report"), gemini.objects.values()
    assert booked["cache_write_tokens"] == held.tokens
    now = rig.clock.seconds()
    assert gemini.rent(now - 61) <= booked["other_cost_usd"] <= gemini.rent(now)


@ensureDeferred
async def test_a_repricing_moves_the_budget_on_every_node_once(rig, twin):
    both(rig, twin)
    key = await administered(rig.issue(daily_usd=1), rig, twin)
    await spend_a_dollar(twin, key)
    await wait(rig, twin)
    rig.write_config(
        upstream="api_key: k, prices: [{model: deepseek-flash, hit: 0, miss: 0.125, output: 0,"
        " peak_multiplier: 1}]"
    )
    await administered(rig.admin("reload", {}), rig, twin)
    assert (await rig.admin("reprice", {}))["changed"] == 1
    await wait(rig, twin)
    for node in (rig, twin):
        assert [budget["spent_usd"] for budget in await node.admin("budgets")] == [0.5]


@ensureDeferred
async def test_a_named_token_and_a_change_of_the_config_are_one_for_all_nodes(rig, twin):
    both(rig, twin, f"admin_token: {'t' * 20}")
    for node in (rig, twin):
        (node.folder / "state/admin.token").write_text("t" * 20)
    made = await administered(rig.admin("tokens", {"name": "ci", "role": "viewer"}), rig, twin)
    assert (await twin.view("admin/keys", made["token"])).status == 200
    await administered(twin.admin(f"tokens/{made['id']}/revoke", {}), rig, twin)
    assert (await rig.view("admin/keys", made["token"])).status == 403
    for node in (rig, twin):
        node.write_config(f"admin_token: {'t' * 20}\nmode: safe")
        node.service.hang_up()
    await until(lambda: len(rig.logged("reloaded")) == 2)
    await wait(rig, twin)
    assert [(e["source"], e["details"]) for e in await rig.admin("audit")][2:] == [
        ("SIGHUP", {"mode": "safe"})
    ]
