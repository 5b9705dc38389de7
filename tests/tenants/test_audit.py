"""The audit says who, from where, and what the value was."""

import json
from dataclasses import dataclass

import pytest
from pytest_twisted import ensureDeferred

from permafrost.config.history import History, after, snapshot
from permafrost.config.schema import Config
from permafrost.notices.settings import Notifying
from permafrost.settings.values import Name, Url
from permafrost.tenants.addresses import real_address
from permafrost.tenants.settings import Group
from permafrost.tenants.sign_in_settings import Membership, SignIn
from tests.support.rig import ORG_KEY
from tests.support.stored import stored_bytes


@pytest.mark.parametrize(
    ("peer", "headers", "address"),
    [
        ("192.0.2.1", [b"198.51.100.7"], "192.0.2.1"),
        ("10.0.0.1", [], "10.0.0.1"),
        ("10.0.0.1", [b"203.0.113.9, 198.51.100.7", b"10.0.0.2"], "198.51.100.7"),
        ("::ffff:10.0.0.1", [b"[2001:db8::1]:443"], "2001:db8::1"),
        ("10.0.0.1", [b"198.51.100.7:80"], "198.51.100.7"),
        ("10.0.0.1", [b"198.51.100.7, \xff"], "10.0.0.1"),
        ("10.0.0.1", [b"fe80::1%any text"], "fe80::1"),
        (None, [b"198.51.100.7"], "198.51.100.7"),
        (None, [], "local socket"),
    ],
)
def test_only_a_trusted_proxy_is_believed(peer, headers, address):
    assert real_address(peer, headers, ["10.0.0.0/24", "unix"]) == address


@ensureDeferred
async def test_a_change_has_its_actor_its_address_and_both_values(rig):
    key = await rig.start_for_org().issue(daily_usd=5)
    made = await rig.admin("tokens", {"name": "ci", "role": "admin"})
    forwarded = {"x-forwarded-for": "198.51.100.7"}
    for amount, was, address in ((6, "5", "127.0.0.1"), (7, "6", "198.51.100.7")):
        body = json.dumps({"scope": "developer", "name": "ana", "daily_usd": amount}).encode()
        wire = await rig.send(body, "/permafrost/admin/budgets", "POST", made["token"], forwarded)
        await wire.reply()
        event = (await rig.admin("audit"))[-1]
        assert (event["actor"], event["credential"], event["source"]) == ("ci", made["id"], address)
        assert (event["was"], event["details"]) == ({"daily_usd": was}, {"daily_usd": str(amount)})
        rig.write_config("trusted_proxies: [127.0.0.1]")
        await rig.admin("reload", {})
        await rig.quiet()
    assert (await rig.exchange(key=key, headers=forwarded)).header("x-forwarded-for") is None


@ensureDeferred
async def test_a_reload_and_a_restart_say_what_they_changed_but_no_secret(rig):
    rig.start_for_org("teams: {web: {daily_usd: 5}}")
    rig.write_config("teams: {web: {daily_usd: 6}}", "api_key: sk-hunter2")
    await rig.admin("reload", {})
    rig.write_config("mode: https://hooks.example/hunter2")
    await rig.admin("reload", {}, 400)
    for _ in range(2):
        await rig.stop()
        rig.start_for_org("mode: safe\nteams: {web: {daily_usd: 6.0}}", "api_key: sk-hunter2")
    key = {"upstreams.deepseek.api_key": "(hidden)"}
    assert [(e["action"], e["was"], e["details"]) for e in await rig.admin("audit")] == [
        ("reloaded", {"teams.web.daily_usd": "5", **key}, {"teams.web.daily_usd": "6", **key}),
        ("reload_refused", {}, {"line": "7"}),
        ("restarted", {"mode": "aggressive"}, {"mode": "safe"}),
    ]
    await rig.stop()
    assert not any(secret in stored_bytes(rig) for secret in (b"hunter2", ORG_KEY.encode()))


@dataclass(frozen=True)
class Later(Config):
    """With settings that nobody has marked as secret."""

    plain: str = "hunter2"
    hook: Url = "https://hunter2.example"
    hooks: tuple[str, ...] = ("hunter2",)
    by_address: dict[str, int] | None = None
    client_secret: Name = "hunter2"
    misplaced: Name = "mailto://ana:hunter2@example.com"


def test_a_new_setting_is_hidden_unless_its_type_is_harmless():
    config = Later(by_address={"hunter2": 1}, database="postgresql://ana:hunter2@db/x")
    found = snapshot(config, b"pepper")
    assert {"plain", "hook", "hooks", "by_address", "client_secret", "database"} <= found.keys()
    assert "hunter2" not in json.dumps(found)


def test_a_groups_role_is_shown_but_not_the_secrets_beside_it():
    groups = {"Platform admins": Membership(role="admin")}
    sign_in = SignIn("https://a.example", "https://b.example", "id", groups, "hunter2")
    notices = Notifying(("jsons://hunter2",), {"web": ("jsons://hunter2",)})
    found = snapshot(Config(sign_in=sign_in, notices=notices), b"pepper")
    assert found["sign_in.groups.Platform admins.role"] == "admin"
    assert "notices.teams.web" in found and "hunter2" not in json.dumps(found)


def test_a_change_is_told_once_however_many_nodes_make_it():
    history, told = History(), []
    for node, limit in ("a1", "b1", "a2", "b1", "b2", "c2", "d3", "a3", "a1"):
        config = Config(listen=f"unix:{node}", organisation=Group(daily_tokens=int(limit)))
        history, changed = after(history, node, snapshot(config, b""))
        told += [(node, *changed.was.values(), *changed.new.values())] * bool(changed.new)
    assert told == [("a", 1, 2), ("d", 2, 3), ("a", 3, 1)]


def test_a_new_admin_token_does_not_make_every_secret_look_new():
    history = History()
    for token in ("one", "two"):
        config = Config(admin_token=token, database="postgresql://db")
        history, changed = after(history, "", snapshot(config, token.encode()))
    assert changed.new == {"admin_token": "(hidden)"}
