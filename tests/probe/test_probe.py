"""`probe` reports the settings of emulators that are set up each way."""

import json
import signal
from decimal import Decimal
from functools import partial

import pytest
from pytest_twisted import ensureDeferred
from twisted.internet import reactor
from twisted.internet.task import deferLater

from permafrost.config.sources import load
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.render import Rejected
from permafrost.emulator.stub_model import answer_probe
from permafrost.probe.client import TIMEOUTS, ProbeClient
from permafrost.probe.findings import Findings, LateTool, config_lines
from permafrost.probe.requests import Requests
from permafrost.probe.run import investigate
from permafrost.providers import DEEPSEEK
from permafrost.providers.settings import Upstream
from permafrost.transport.client import Connector
from tests.support.commands import CONFIG, operator
from tests.support.offline import FLASH, PRO
from tests.support.processes import BIN, emulator, run, service, started

WORKS = LateTool(True, True, True)


async def probed(
    rig,
    model=FLASH,
    lifetime=None,
    cap="0.05",
    lacks=(),
    split_by=(),
    stores=True,
    troubles=(),
    **rule,
):
    """The findings, and the config that their lines make."""
    upstream = rig.emulate(
        CacheRule(**rule), script=partial(answer_probe, lacks), split_by=split_by
    )
    if not stores:  # events take real time, so that a request can be closed between them
        upstream._stores_unfinished, upstream._pace_s = False, 0.02
        upstream._clock = type(
            "Paced", (), {"seconds": rig.clock.seconds, "callLater": reactor.callLater}
        )

    begin = upstream.provider.begin

    def moody(call):
        if call.caller["key"] == "Bearer b" and "second key" in troubles:
            raise Rejected(401, "Authentication Fails")
        if "slow start" in troubles and not upstream.books:
            rig.clock.advance(3)
        return begin(call)

    upstream.provider.begin = moody

    async def sleep(seconds):
        await deferLater(reactor, 0)
        rig.clock.advance(seconds)

    settings = Upstream(url=rig.upstream_url())
    connector, found = Connector(reactor, rig.clock, settings, TIMEOUTS, {}), Findings()
    rates = DEEPSEEK.model(model).prices[-1].peak
    line = ProbeClient(
        connector,
        settings,
        Requests(settings.profile, model),
        ("a", "b"),
        rates,
        Decimal(cap),
        rig.clock,
        sleep,
    )
    await investigate(line, lifetime, found, list)
    await connector.close()
    assert rates.cost(upstream.provider.billed) <= Decimal(cap)
    (rig.folder / "found.yaml").write_text("\n".join(config_lines(found, "deepseek")))
    return found, load({"config": str(rig.folder / "found.yaml")}, {})


@pytest.mark.parametrize(
    ("interval", "delay", "bounds"),
    [(128, 0, (0, 0)), (640, 1.2, (1, 1.5)), (2048, 5.5, (5, 6)), (8192, 25, (20, 30))],
)
@ensureDeferred
async def test_it_finds_the_interval_and_the_write_delay(rig, interval, delay, bounds):
    found, config = await probed(rig, interval=interval, write_delay_s=delay)
    assert found == Findings(
        caches=True,
        gives_counts=True,
        grain=128,
        late_system_turn="kept",
        write_delay_s=bounds,
        unit_interval=interval,
        split_by={"user_id": False, "headers": False, "key": False},
        closed_early_stores=True,
        obeys_notes=True,
        late_tools={"inline": WORKS, "system_turn": WORKS},
    )
    assert (config.coalesce.settle_ms, config.late_tools) == (None, "inline")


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
        (["notes"], "inline", {"pins": False}),
        (["inline"], "system_turn", {}),
        (["system_turn"], "text", {}),
        (["first_system"], "text", {}),
        (["inline", "system_turn"], "auto", {"late_tools": False}),
    ],
)
@ensureDeferred
async def test_it_finds_what_the_model_does_not_obey(rig, lacks, late_tools, steps):
    found, config = await probed(rig, lacks=lacks)
    inline, turn = found.late_tools["inline"], found.late_tools["system_turn"]
    answers = {"notes": found.obeys_notes, "inline": inline.called, "system_turn": turn.called}
    answers["first_system"] = turn.kept_system_prompt
    assert [name for name, answer in answers.items() if not answer] == lacks
    assert (config.late_tools, config.upstream.steps) == (late_tools, steps)


@ensureDeferred
async def test_on_pro_only_the_inline_form_is_tried(rig):
    found, config = await probed(rig, PRO, cap="0.20")
    assert (found.late_tools, found.stopped, config.late_tools) == (
        {"inline": WORKS},
        None,
        "inline",
    )


@ensureDeferred
async def test_the_cap_stops_it_and_what_was_found_is_kept(rig):
    found, _ = await probed(rig, cap="0.002")
    assert (found.caches, found.unit_interval, "cap of $0.002" in found.stopped) == (
        True,
        None,
        True,
    )


def test_the_command_asks_first_shows_progress_and_books_what_it_spent(tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG)
    flags = "--interval", "1024", "--split-by", "user_id"
    with (
        emulator(tmp_path, *flags) as url,
        service(tmp_path, url, "--config", "c.yaml") as (_, base),
    ):
        command = [BIN / "permafrost", "probe", "--upstream", url, "--config", "c.yaml"]
        unasked = run(command, tmp_path, PERMAFROST_URL=base)
        assert (unasked.returncode, "at most $0.05" in unasked.stderr) == (1, True)
        assert operator(tmp_path, base)("ledger", "--format", "json") == []

        shown = run([*command, "--yes"], tmp_path, PERMAFROST_URL=base)
        assert (shown.returncode, "What splits the cache ..." in shown.stderr) == (0, True)
        assert "1,024 tokens" in shown.stdout
        assert "late_tools: inline" in shown.stdout
        assert {row["kind"] for row in operator(tmp_path, base)("ledger", "--format", "json")} == {
            "probe"
        }

        own = run([*command[:4], "-y", "--format", "json"], tmp_path, DEEPSEEK_API_KEY="sk-own")
        assert json.loads(own.stdout)["split_by"] == {"user_id": True, "headers": False}
        warmed = run(
            [BIN / "permafrost", "warm"], tmp_path, PERMAFROST_URL=base, ANTHROPIC_API_KEY="k"
        )
        assert (warmed.returncode, "No request of this key" in warmed.stderr) == (1, True)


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


def test_a_probe_that_is_interrupted_shows_what_it_found_and_books_what_it_spent(tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG)
    with emulator(tmp_path) as url, service(tmp_path, url, "--config", "c.yaml") as (_, base):
        command = [BIN / "permafrost", "probe", "--upstream", url, "--config", "c.yaml", "-y"]
        with started([*command, "--lifetime"], tmp_path, PERMAFROST_URL=base) as (process, _):
            next(line for line in process.stdout if "Whether an entry lasts" in line)
            process.send_signal(signal.SIGINT)
            shown = process.stdout.read()
        assert ("2,048 tokens" in shown, "interrupted" in shown, "Traceback" in shown) == (
            True,
            True,
            False,
        )
        assert len(operator(tmp_path, base)("ledger", "--format", "json")) > 20
