"""`probe` reports the settings of emulators that are set up each way."""

import json
import re
import signal
from dataclasses import replace
from decimal import Decimal
from functools import partial

import pytest
from click.testing import CliRunner
from pytest_twisted import ensureDeferred
from twisted.internet import reactor
from twisted.internet.task import deferLater

from permafrost.cli.main import main
from permafrost.config.sources import load
from permafrost.dialects.usage import Usage
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.render import Rejected
from permafrost.emulator.stub_model import answer_probe
from permafrost.probe.client import TIMEOUTS, DirectLine, ProbeClient
from permafrost.probe.findings import Findings, LateTool, config_lines
from permafrost.probe.requests import Requests
from permafrost.probe.run import cap_for, investigate
from permafrost.providers import DEEPSEEK
from permafrost.providers.settings import Upstream
from permafrost.transport.client import Connector
from tests.support.commands import CONFIG
from tests.support.offline import FLASH, PRO
from tests.support.processes import BIN, NOWHERE, emulator, service, started

INLINE, IN_A_TURN = LateTool("yes", True), LateTool("yes", True, "yes")
NO_NOTES = {"pins": False, "late_tools": False}


async def probed(
    rig,
    model=FLASH,
    lifetime=None,
    cap=None,
    lacks=(),
    split_by=(),
    stores=True,
    troubles=(),
    asks_the_model=False,
    **rule,
):
    """The findings, and the config that their lines make."""
    upstream = rig.emulate(
        CacheRule(**rule), script=partial(answer_probe, lacks), split_by=split_by
    )
    if not stores:  # events take real time, so that a request can be closed between them
        upstream._stores_unfinished = False
        upstream._clock = type(
            "Paced", (), {"seconds": rig.clock.seconds, "callLater": reactor.callLater}
        )

    begin = upstream.provider.begin

    def moody(call):
        if call.caller["key"] == "Bearer b" and "second key" in troubles:
            raise Rejected(401, "Authentication Fails")
        if "slow start" in troubles and not upstream.books:
            rig.clock.advance(3)
        answer = begin(call)
        if "stray misses" in troubles and len(upstream.books) % 7 == 1:
            return replace(answer, usage=Usage(miss=answer.usage.prompt, output=1))
        return answer

    upstream.provider.begin = moody

    async def sleep(seconds):
        await deferLater(reactor, 0)
        rig.clock.advance(seconds)

    settings = Upstream(url=rig.upstream_url(), steps={} if asks_the_model else NO_NOTES)
    connector, found = Connector(reactor, rig.clock, settings, TIMEOUTS, {}), Findings()
    rates = DEEPSEEK.model(model).prices[-1].peak
    requests, line = Requests(settings.profile, model), DirectLine(connector, settings, ("a", "b"))
    send = line.send

    async def paced(exchange):
        upstream._pace_s = 0.02 * (exchange.close_early and not stores)
        await send(exchange)

    line.send = paced
    cap = Decimal(cap or cap_for(requests, rates))
    client = ProbeClient(line, settings, requests, rates, cap, rig.clock, sleep, True)
    await investigate(client, lifetime, found, list)
    await connector.close()
    assert rates.cost(upstream.provider.billed) <= cap
    (rig.folder / "found.yaml").write_text("\n".join(config_lines(found, "deepseek")) or "{}")
    return found, load({"config": str(rig.folder / "found.yaml")}, {})


@pytest.mark.parametrize(
    ("interval", "delay", "bounds"),
    [(128, 0, (0, 0)), (640, 1.2, (1, 1.5)), (8192, 25, (20, 30))],
)
@ensureDeferred
async def test_it_finds_the_interval_and_the_write_delay(rig, interval, delay, bounds):
    found, _ = await probed(rig, interval=interval, write_delay_s=delay)
    assert found == Findings(
        caches=True,
        gives_counts=True,
        grain=128,
        late_system_turn="kept",
        write_delay_s=bounds,
        unit_interval=interval,
        split_by={"user_id": False, "headers": False, "key": False},
        closed_early_stores=True,
    )
    assert found.answers.write_delay_s == bounds[1]


@ensureDeferred
async def test_with_no_fixed_units_coalescing_is_left_to_adapt(rig):
    found, config = await probed(rig, interval=2**20)
    assert (found.unit_interval, config.coalesce.enabled) == (0, True)


@ensureDeferred
async def test_an_endpoint_that_does_not_cache(rig):
    found, config = await probed(rig, lifetime_s=-1, lifetime=600)
    assert (found.caches, found.unit_interval, found.lifetime_s, config.mode) == (
        False,
        None,
        None,
        "off",
    )


@pytest.mark.parametrize("splitter", ["user_id", "headers", "key"])
@ensureDeferred
async def test_it_finds_what_splits_the_cache(rig, splitter):
    found, _ = await probed(rig, split_by=[splitter])
    assert [name for name, splits in found.split_by.items() if splits] == [splitter]


@pytest.mark.parametrize(
    ("lasts", "stores", "bounds", "renews", "interval"),
    [
        (5000, True, (3600, 7200), True, 2880),
        (5000, False, (3600, 7200), False, None),
        (10**6, True, (28_800, None), None, None),
    ],
)
@ensureDeferred
async def test_it_finds_the_lifetime_and_whether_a_closed_replay_renews(
    rig, lasts, stores, bounds, renews, interval
):
    found, config = await probed(
        rig, lifetime=28_800, lifetime_s=lasts, write_delay_s=2, stores=stores
    )
    assert (found.lifetime_s, found.closed_early_renews, found.closed_early_stores) == (
        bounds,
        renews,
        stores,
    )
    assert (config.keepalive.enabled, config.keepalive.interval_s) == (
        interval is not None,
        interval,
    )


@pytest.mark.parametrize(
    ("lacks", "late_tools", "steps"),
    [
        (["notes", "first_system"], "text", {"pins": False}),
        (["inline"], "system_turn", {}),
        (["inline", "system_turn"], "auto", {"late_tools": False}),
    ],
)
@ensureDeferred
async def test_it_finds_what_the_model_does_not_obey(rig, lacks, late_tools, steps):
    found, config = await probed(rig, lacks=lacks, asks_the_model=True)
    inline, turn = found.late_tools["inline"], found.late_tools["system_turn"]
    answers = {"notes": found.obeys_notes, "inline": inline.called, "system_turn": turn.called}
    answers["first_system"] = turn.kept_system_prompt
    assert [name for name, answer in answers.items() if answer == "no"] == lacks
    assert (config.late_tools, config.upstream.steps) == (late_tools, steps)


@ensureDeferred
async def test_the_default_cap_pays_for_every_question_and_stray_misses_decide_none(rig):
    found, config = await probed(
        rig,
        lifetime=28_800,
        lifetime_s=20_000,
        write_delay_s=1.2,
        asks_the_model=True,
        troubles=["stray misses"],
    )
    assert found.late_tools == {"inline": INLINE, "system_turn": IN_A_TURN}
    assert (found.obeys_notes, found.stopped, config.late_tools) == ("yes", None, "inline")
    assert (found.lifetime_s, found.write_delay_s, found.grain) == ((14_400, 28_800), (1, 1.5), 128)
    assert not any(found.split_by.values())


@ensureDeferred
async def test_the_cap_stops_it_and_what_was_found_is_kept(rig):
    found, _ = await probed(rig, cap="0.002")
    assert (found.caches, found.unit_interval, "cap of $0.002" in found.stopped) == (
        True,
        None,
        True,
    )


def test_the_command_asks_first_books_what_it_spent_and_applies_what_it_found(tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG)
    with (
        emulator(tmp_path, "--interval", "1024") as url,
        service(tmp_path, url, "--config", "c.yaml") as (_, base),
    ):
        environ = {"PERMAFROST_URL": base, "PERMAFROST_HOME": str(tmp_path / ".permafrost")}

        def permafrost(*words):
            return CliRunner().invoke(main, words, env=environ)

        words = ["probe", "--config", str(tmp_path / "c.yaml"), "--model", PRO, "--apply"]
        elsewhere = permafrost(*words, "--upstream", NOWHERE, "--yes")
        assert "could not use the finding" in elsewhere.output
        words += ["--upstream", url]
        unasked = permafrost(*words)
        assert (unasked.exit_code, "at most $0.20" in unasked.output) == (1, True)
        assert json.loads(permafrost("ledger", "--format", "json").stdout) == []

        # It is interrupted at its last question, and keeps what it has.
        command = [BIN / "permafrost", *words, "--yes", "--lifetime"]
        with started(command, tmp_path, PERMAFROST_URL=base) as (process, _):
            next(line for line in process.stdout if "Whether an entry lasts" in line)
            process.send_signal(signal.SIGINT)
            shown = process.stdout.read()
        assert all(part in shown for part in ("1,024 tokens", "interrupted", "now acts on this"))
        assert "Traceback" not in shown
        rows = json.loads(permafrost("ledger", "--format", "json").stdout)
        assert (len(rows) > 20, {row["kind"] for row in rows}) == (True, {"probe"})
        assert re.search(r"Late tool as text +yes +new +current", permafrost("findings").output)
        assert PRO in permafrost("findings", "drop", "deepseek").output
        assert "no findings" in permafrost("findings").output
        environ["ANTHROPIC_API_KEY"] = "k"
        assert "No request of this key" in permafrost("warm").output


@ensureDeferred
async def test_a_slow_first_reply_and_a_wrong_second_key_spoil_no_other_finding(rig):
    found, _ = await probed(rig, write_delay_s=3.5, troubles=["slow start", "second key"])
    assert (found.write_delay_s, found.unit_interval, found.stopped) == ((3, 4), 2048, None)
    assert found.split_by == {"user_id": False, "headers": False}


def test_the_advised_keepalive_outlasts_the_entry(tmp_path):
    lines = config_lines(Findings(caches=True, lifetime_s=(10_800, 21_600)), "deepseek")
    (tmp_path / "c.yaml").write_text("\n".join(lines))
    advised = load({"config": str(tmp_path / "c.yaml")}, {}).keepalive
    assert advised.interval_s < advised.lifetime_s < advised.idle_stop_s
