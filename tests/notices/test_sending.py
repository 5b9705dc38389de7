"""Notices from the running service, through the real Apprise, to receivers on loopback."""

import json
from email import message_from_string, policy
from unittest.mock import MagicMock

import pytest
from click.testing import CliRunner
from pytest_twisted import ensureDeferred
from twisted.internet.threads import deferToThread

from permafrost.cli.main import main
from permafrost.jobs.courier import TIMEOUT_S, deliver
from permafrost.notices.outbox import Message
from tests.support.receiver import SECRET, Receiver, tick
from tests.support.rig import Rig, until

HOSTILE = "<!channel> <b>R&D</b> <http://a.example|x>"


async def command(rig, *words):
    environ = {
        "PERMAFROST_URL": f"http://127.0.0.1:{rig.port}",
        "PERMAFROST_ADMIN_TOKEN": rig.token,
    }
    return await deferToThread(CliRunner().invoke, main, ["notices", *words], env=environ)


@pytest.mark.both_stores
@ensureDeferred
async def test_a_budget_is_told_to_its_team_once_across_restarts_and_nodes(rig, tmp_path):
    everyone, team = Receiver(rig), Receiver(rig)
    text = f"notices: {{to: ['{everyone.address}'], teams: {{Research: ['{team.address}']}}}}"
    rigs = [rig.start_for_org(text)]
    key = await rig.issue("ana", team="research", daily_tokens=1500)
    await rig.issue("bo", team="other")
    if rig.database:
        (tmp_path / "b").mkdir()
        rigs.append(Rig(tmp_path / "b", rig.database, rig.clock).start_for_org(text))
    await rig.exchange(key=key)
    await tick(*rigs)
    await rig.stop()
    rig.start_from_file()
    await tick(*rigs, seconds=700)
    await tick(*rigs, seconds=30)
    assert [each.part("Notices")._is_speaker for each in rigs].count(True) == 1
    for other in rigs[1:]:
        await other.stop()
    (line,) = team.lines
    assert line.startswith("The daily token budget of developer ana is 92% spent: 1,387 of 1,500.")
    assert everyone.lines == []
    (row,) = await rig.admin("notices?team=RESEARCH")
    assert row["deliveries"] == [{"receiver": "teams.Research[1]", "state": "sent", "attempts": 1}]
    assert await rig.admin("notices?team=other") == []
    for led, rows in (("research", [row]), ("other", [])):
        lead = (await rig.admin("tokens", {"name": led, "role": "lead", "team": led}))["token"]
        assert (await rig.view("admin/notices", lead)).json() == rows
    assert (await rig.view("admin/notices?team=research", lead)).status == 403
    assert line in (await command(rig)).output


@ensureDeferred
async def test_dead_receivers_hold_up_nothing_and_no_address_is_shown(rig):
    hung, broken, good = Receiver(rig, None), Receiver(rig, 500), Receiver(rig)
    rig.upstream.balances = [{"currency": "USD", "total_balance": "4.20"}]
    addresses = [f"{hung.address}?rto=60", broken.address, good.address]
    rig.start_for_org(f"notices: {{to: {addresses}}}")
    await until(rig.part("Balances").readings)
    await tick(rig, busy=1)
    await until(lambda: hung.bodies)
    await rig.exchange(key=await rig.issue())
    await tick(rig, seconds=TIMEOUT_S)
    broken.status = 200
    await tick(rig, seconds=60, busy=1)
    assert ["has 4.20 USD left" in line for line in good.lines] == [True]
    assert broken.lines == good.lines * 2
    assert [await rig.metric("notices_total", result=r) for r in ("sent", "failed")] == [2, 2]
    rig.write_config(f"notices: {{to: {addresses}, teams: {{a: ['{good.address}']}}}}")
    await rig.admin("reload", {})
    assert "notices.teams.a" in str(await rig.admin("audit"))
    shown = [await rig.admin("notices"), await rig.admin("audit"), await rig.scrape()]
    assert SECRET not in str([shown, rig.events, rig.service.config])
    await until(lambda: len(hung.hanging) == 2)
    await rig.stop()
    hung.hang_up()


@ensureDeferred
async def test_only_the_organisations_credential_is_told_of_or_counts_against_the_provider(rig):
    hook = Receiver(rig)
    rig.start_for_org(f"mode: off\nnotices: {{to: ['{hook.address}']}}")
    issued = await rig.issue()

    async def fail(key, *statuses, error=None):
        for status in statuses:
            wire = await rig.send(key=key)
            body = {"error": error or {"message": 'You sent {"reason": "API_KEY_INVALID"}'}}
            (await rig.call()).answer(json.dumps(body).encode(), status)
            assert (await wire.reply()).status == status
        await tick(rig)
        blames = "caller", "credential", "provider"
        return [await rig.metric("upstream_failures_total", blame=blame) for blame in blames]

    assert await fail("sk-test-own", 400, 401, 402, 429, 503) == [4, 0, 1]
    assert await fail(issued, 400, 404, 429) == [6, 0, 2]
    assert hook.lines == []
    assert [await fail(issued, 401), await fail(issued, 401)] == [[6, 1, 2], [6, 2, 2]]
    (line,) = hook.lines
    assert "deepseek/" in line and "status 401" in line
    await tick(rig, seconds=3600)
    await rig.exchange(key=issued)
    await tick(rig, seconds=30)
    await fail(issued, 402)
    assert "status 402" in hook.lines[1]
    googles = {"details": [{"@type": "ErrorInfo", "reason": "API_KEY_INVALID"}]}
    assert await fail(issued, 400, error=googles) == [6, 4, 2]


@ensureDeferred
async def test_a_store_that_cannot_be_opened_is_told_once_across_a_restart(rig):
    hook = Receiver(rig)
    rig.spoil("accounts", "open")
    rig.write_config(f"notices: {{to: ['{hook.address}']}}")
    for _ in range(2):
        rig.start_from_file()
        for _ in range(3):
            await tick(rig, seconds=60)
        assert ["cannot write the ledger" in line for line in hook.lines] == [True]
        await rig.stop()


@ensureDeferred
async def test_a_test_notice_says_which_address_failed(rig):
    good, broken = Receiver(rig), Receiver(rig, 403)
    rig.start_for_org(f"notices: {{teams: {{a: ['{good.address}', '{broken.address}']}}}}")
    result = await command(rig, "test", "--team", "a")
    assert result.exit_code == 1
    assert "notices.teams.a[1]: sent\nnotices.teams.a[2]: failed\n" in result.output
    assert good.lines[0].startswith("Notices for the team a")
    assert "Set `notices.to`" in (await command(rig, "test")).output


@pytest.mark.parametrize(
    "address", ["https://127.0.0.1/{}", "slak://{}", "slack://{}", "json://[/{}", "json://a/{} b"]
)
def test_check_refuses_a_bad_address_without_showing_it(tmp_path, address):
    (tmp_path / "c.yaml").write_text(f"notices:\n  to: ['{address.format(SECRET)}']")
    result = CliRunner().invoke(main, ["check", str(tmp_path / "c.yaml")])
    assert result.exit_code == 1 and SECRET not in result.output
    assert "line 2: notices.to has an address that Apprise cannot use" in result.output


def test_names_stay_text_in_slack_and_mail(monkeypatch):
    post = MagicMock(return_value=MagicMock(status_code=200, content=b"ok", text="ok"))
    server = MagicMock()
    server.return_value.sendmail.return_value = {}
    monkeypatch.setattr("requests.Session.request", post)
    monkeypatch.setattr("smtplib.SMTP", server)
    message = Message("to[1]", "budget_near", (), HOSTILE)
    assert deliver(message, "https://hooks.slack.com/services/T000/B000/XXXX")
    payload = json.loads(post.call_args.kwargs["data"])
    escaped = "&lt;!channel&gt; &lt;b&gt;R&amp;D&lt;/b&gt; &lt;http://a.example|x&gt;"
    assert (payload["mrkdwn"], payload["attachments"][0]["text"]) == (False, escaped)
    assert deliver(message, "mailto://localhost:1?from=a@example.com&to=b@example.com")
    sent = server.return_value.sendmail.call_args.args[2]
    mail = message_from_string(sent, policy=policy.default)
    assert (mail.get_content_type(), mail.get_content().strip()) == ("text/plain", HOSTILE)
