"""True and false alarms about a new client version, on seeded traffic."""

import json
from contextlib import closing

import pytest
from click.testing import CliRunner
from pytest_twisted import ensureDeferred

from permafrost.cli import credentials, report
from permafrost.config.schema import Config
from permafrost.ledger import drift
from permafrost.ledger.rows import BUCKET_S
from permafrost.store.stores import stores_for
from tests.support.rig import SATURDAY
from tests.support.starts import HEAD, NEW, OLD, line, traffic, usual
from tests.support.stored import row


def unexplained(developer, number):
    return "cold_start", HEAD, 0


def upgrade(developer, number):
    """Each pays once, as when no cache is shared, and again after a lapse."""
    return {0: ("unshared_release", HEAD, HEAD), 3: ("cold_start", HEAD, 0)}.get(number) or usual(
        0, 0
    )


def once_each(developer, number):
    return (line if developer and not number else usual)(developer, number)


def one_odd(developer, number):
    return (usual if developer else line)(developer, number)


def drifted(*parts):
    sums = [starts for part in parts for starts in part]
    return {v.client: v.extra_tokens for v in drift.versions(sums, SATURDAY) if v.extra_tokens}


@pytest.mark.parametrize(
    ("old", "new", "size", "extra"),
    [
        (usual, line, {}, HEAD),
        (usual, unexplained, {}, HEAD),
        (usual, once_each, {}, HEAD / 6),
        (usual, line, {"developers": 2}, HEAD),
        (usual, usual, {}, 0),
        (usual, upgrade, {}, 0),
        (usual, one_odd, {}, 0),
        (usual, one_odd, {"developers": 2, "each": 40}, 0),
        (usual, line, {"developers": 1, "each": 40}, 0),
        (usual, line, {"developers": 3, "each": 3}, 0),
        (line, line, {}, 0),
        (line, usual, {}, 0),
    ],
)
def test_only_a_real_rise_is_drift(old, new, size, extra):
    for seed in range(20):
        found = drifted(traffic(OLD, 6, old, seed=seed), traffic(NEW, 2, new, seed=seed, **size))
        assert found == ({NEW: pytest.approx(extra, rel=0.1)} if extra else {}), seed


def test_early_adopters_who_always_started_cold_are_no_drift():
    def two_odd(developer, number):
        return (line if developer < 2 else usual)(developer, number)

    assert drifted(traffic(OLD, 6, two_odd), traffic(NEW, 1, line, developers=2)) == {}


def test_a_repair_ends_the_alarm_and_another_agent_is_no_baseline():
    assert drifted(traffic(OLD, 9, usual), traffic(NEW, 5, line), traffic(NEW, 1, usual)) == {}
    assert drifted(traffic("opencode/1.0.0", 6, usual), traffic(NEW, 1, line)) == {}


def test_made_up_versions_are_bounded_and_hide_no_real_one():
    names = [f"claude-cli/2.1.{n}" for n in range(101, 200)] + ["secret/1.0.0", "claude-cli/x"]
    noise = [starts for name in names for starts in traffic(name, 1, line, developers=1)]
    sums = [*noise, *traffic(OLD, 6, usual), *traffic(NEW, 1, line)]
    assert len(drift.versions(sums, SATURDAY)) == drift.MAX_VERSIONS
    assert list(drifted(sums)) == [NEW]


@pytest.mark.both_stores
@ensureDeferred
async def test_the_metric_and_the_report_tell_of_what_the_ledger_holds(rig, monkeypatch):
    rows = [
        row(
            n,
            at=starts.bucket * BUCKET_S,
            client=starts.client,
            developer=starts.developer,
            cause=starts.cause,
            miss=starts.missed,
            avoidable_tokens=starts.avoidable,
        )
        for n, starts in enumerate([*traffic(OLD, 2, usual), *traffic(NEW, 1, line)])
    ]
    (rig.folder / "state").mkdir(0o700)
    with closing(stores_for(Config(state_dir=rig.folder / "state", database=rig.database))) as made:
        made.accounts.write({r.id: r for r in rows})
    rig.start_for_org()
    await rig.part("Booked").refresh()
    extra = await rig.metric("booked_start_drift_tokens", client=NEW, previous=OLD)
    assert extra == pytest.approx(HEAD, rel=0.1)

    answers = {"drift": await rig.admin("drift"), "report": await rig.admin("report?by=client")}
    monkeypatch.setattr(report, "admin", lambda method, route, **query: answers[route])
    monkeypatch.setattr(credentials, "has_only_an_own_key", lambda: False)
    text, listed = (
        CliRunner().invoke(report.report, ["--by", "client", "--format", form]).stdout
        for form in ("text", "json")
    )
    assert f"{NEW} misses about {extra:,.0f} tokens more than one of {OLD}" in " ".join(
        text.split()
    )
    found = {r["client"]: r["drift"] and r["drift"]["extra_tokens"] for r in json.loads(listed)}
    assert found == {OLD: None, NEW: extra}
