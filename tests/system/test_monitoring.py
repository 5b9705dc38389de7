"""The dashboards and the rules, against a real Prometheus and Grafana's schema."""

import json
import math
import re
import runpy
from urllib.parse import urlencode
from urllib.request import Request, urlopen

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from pytest_twisted import ensureDeferred

from permafrost.config.schema import Scraping
from permafrost.telemetry import metrics
from tests.support.browser import demo
from tests.support.offline import session
from tests.support.processes import (
    BIN,
    CLIENTS,
    ROOT,
    eventually,
    free_port,
    need,
    need_client,
    run,
    started,
)

RULES = ROOT / "deploy/prometheus/rules.yml"
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in ROOT.glob("grafana/dashboards/*")}


def bundled_prometheus(token_file):
    config = yaml.safe_load((RULES.parent / "prometheus.yml").read_text())
    config["scrape_configs"][0]["authorization"]["credentials_file"] = str(token_file)
    del config["alerting"]  # its host is in the stack's network
    return config | {"rule_files": [str(RULES.parent / name) for name in config["rule_files"]]}


def test_the_dashboards_are_as_built_and_fit_grafanas_schema(tmp_path):
    built = runpy.run_path(str(ROOT / "grafana/build.py"))["files"]()
    assert {path: path.read_text() for path in built} == built
    (teams,) = (p for p in DASHBOARDS["organisation"]["panels"] if p["title"] == "Spend by team")
    assert "topk" not in teams["targets"][0]["expr"]
    need_client("tsc")
    (tmp_path / "node_modules").symlink_to(CLIENTS.parent)

    def errors(*dashboards):
        (tmp_path / "check.ts").write_text(
            'import type { Dashboard } from "@grafana/schema";\n'
            "type Wide<T> = T extends string ? `${T}` : T extends number ? number"
            " : T extends object ? { [K in keyof T]: Wide<T[K]> } : T;\n"
            f"export const all: Wide<Dashboard>[] = {json.dumps(dashboards, indent=1)};"
        )
        flags = "--noEmit --strict --skipLibCheck --moduleResolution bundler --module esnext"
        command = [
            need("node", "nodejs"),
            CLIENTS / "tsc",
            *flags.split(),
            "--lib",
            "es2022",
            "check.ts",
        ]
        return run(command, tmp_path).stdout

    assert errors(*DASHBOARDS.values()) == ""
    assert "gridPoss" in errors(
        json.loads(json.dumps(DASHBOARDS["cache"]).replace("gridPos", "gridPoss"))
    )


def test_every_panel_has_data_under_demo_traffic_and_the_totals_agree_with_the_report(tmp_path):
    program, port = need("prometheus", "prometheus"), free_port()

    def ask(query):
        for name, value in {"$period": "monthly", "$__rate_interval": "2m"}.items():
            query = query.replace(name, value)
        query = urlencode({"query": re.sub(r"\$\w+", ".*", query)})
        found = json.load(urlopen(f"http://127.0.0.1:{port}/api/v1/query?{query}"))["data"][
            "result"
        ]
        return {"".join(row["metric"].values()): float(row["value"][1]) for row in found}

    token = tmp_path / "metrics_token"
    with demo(tmp_path, "--live", "0.05", "--requests", "190", "--token-file", token) as opening:
        # Two targets stand for two nodes that have one ledger.
        targets = [f"{host}:{opening['metrics_port']}" for host in ("127.0.0.1", "localhost")]
        config = bundled_prometheus(token) | {"global": {"scrape_interval": "500ms"}}
        config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
        (tmp_path / "p.yml").write_text(yaml.dump(config))

        def report(by):
            environ = {
                "PERMAFROST_URL": opening["url"],
                "PERMAFROST_ADMIN_TOKEN": opening["admin_token"],
            }
            command = [BIN / "permafrost", "report", "--by", by, "--format", "json"]
            return json.loads(run(command, tmp_path, **environ).stdout)

        flags = ["--config.file=p.yml", "--storage.tsdb.path=data", "--log.level=info"]
        with started([program, *flags, f"--web.listen-address=127.0.0.1:{port}"], tmp_path):
            done = "permafrost_booked_requests{period='monthly'}"
            eventually(lambda: ask(f"sum({done})") == {"": 2 * 190}, 120)
            shown = {}
            for panel in (panel for board in DASHBOARDS.values() for panel in board["panels"]):
                assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"]
                for target in panel["targets"]:
                    shown[panel["title"]] = values = ask(target["expr"])
                    assert values and not any(map(math.isnan, values.values())), panel["title"]
            reports = {by: report(by) for by in ("team", "developer", "model", "cause", "client")}
            scrapes = [
                urlopen(Request(f"http://{targets[0]}/metrics", headers=headers)).read().decode()
                for headers in ({}, {"authorization": f"Bearer {token.read_text()}"})
            ]

    for by in ("team", "developer", "model"):
        assert shown[f"Spend by {by}"] == pytest.approx({r[by]: r["cost_usd"] for r in reports[by]})
    for by in ("cause", "client"):
        wanted = {row[by]: row["avoidable_usd"] for row in reports[by] if row["avoidable_usd"]}
        assert shown[f"Avoidable misses, by {by}"] == pytest.approx(wanted)
    (whole,) = reports["model"]
    totals = {"Spend": "cost_usd", "Requests": "requests", "Hit rate": "hit_rate"}
    for title, name in (totals | {"Saved by Permafrost": "proxy_saved_usd"}).items():
        assert shown[title][""] == pytest.approx(whole[name], rel=1e-4)
    for scrape in scrapes:
        checked = run([need("promtool", "prometheus"), "check", "metrics"], tmp_path, given=scrape)
        assert (checked.returncode, checked.stderr) == (0, "")


def counter(name, before, after, **labels):
    """It rises by so much a minute, and by another amount after four hours."""
    values = f"0+{before}x239 {240 * before}+{after}x90"
    return gauge(f"{name}_total", values, **labels)


def gauge(name, values, **labels):
    pairs = ",".join(f'{k}="{v}"' for k, v in ({"job": "permafrost"} | labels).items())
    return {"series": f"{'' if name == 'up' else 'permafrost_'}{name}{{{pairs}}}", "values": values}


def client(avoidable):
    return [
        counter("client_prompt_tokens", 0, 10**5, client="claude-cli/9.9.9"),
        counter("client_avoidable_tokens", 0, avoidable, client="claude-cli/9.9.9"),
    ]


def budget(unit, spent):
    return [
        gauge(f"budget_{name}_{unit}", f"_x295 {n}x5", instance=node, scope="team", team="research")
        for name, n in (("limit", 100), ("spent", spent))
        for node in "ab"
    ]


def failures(blame, count):
    return [
        counter("requests", 100, 100, route="messages", outcome="ok"),
        counter("requests", 0, count, route="messages", outcome="upstream_error"),
        counter("upstream_failures", 0, count, blame=blame),
    ]


# Each gives series that should fire the alert, or else keep it quiet.
ALERTS = {
    "HitRateFell": lambda bad: [
        counter("cache_hit_tokens", 95_000, 60_000 if bad else 90_000),
        counter("cache_miss_tokens", 5000, 40_000 if bad else 10_000),
        counter("cache_write_tokens", 0, 0),
    ],
    "NewClientBreaksCache": lambda bad: client(30_000 if bad else 2000),
    "NewClientStartsCold": lambda bad: [
        gauge("booked_start_drift_tokens", values, instance=node, client="a/2", previous="a/1")
        for node in "ab"
        for values in ["0x270 9000x60" if bad else "0x295 9000x5 0x30"]
    ],
    "BudgetNearlySpent": lambda bad: budget("usd", 91 if bad else 60),
    "BudgetSpent": lambda bad: budget("tokens", 100 if bad else 99),
    "BalanceNearlySpent": lambda bad: [
        gauge("account_balance", f"500-{0.5 if bad else 0.1}x330", currency="CNY"),
        gauge("account_balance", "0x330", currency="USD"),
    ],
    "UpstreamErrors": lambda bad: failures("provider", 20 if bad else 2),
    "UnpricedModel": lambda bad: [counter("unpriced_requests", 0, int(bad))],
    "LedgerBehind": lambda bad: [gauge("store_up", "1x290 0x40" if bad else "1x299 0 1x30")],
    "NodeDown": lambda bad: [gauge("up", "1x290 0x40" if bad else "1x299 0 1x30")],
}


def needed_by(rule, rules):
    """The rule, after those that record what it reads."""
    read = set(re.findall(r"\w+:\w+:\w+", rule["expr"]))
    found = [r for each in rules if each.get("record") in read for r in needed_by(each, rules)]
    return [each for each in rules if each in found or each is rule]


def test_each_alert_fires_and_stays_quiet_and_says_what_to_do(tmp_path):
    """Each alert is evaluated alone and only every 5 minutes, which is far quicker."""
    promtool = need("promtool", "prometheus")
    rules = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    alerts = {rule["alert"].removeprefix("Permafrost"): rule for rule in rules if "alert" in rule}
    assert alerts.keys() == ALERTS.keys()
    cases = {
        name: [(series(bad), "300m", bad) for bad in (True, False)]
        for name, series in ALERTS.items()
    }
    old = [
        series | {"values": f"0+{step}x1700"}
        for series, step in zip(client(0), (10**5, 30_000), strict=True)
    ]
    cases["NewClientBreaksCache"].append((old, "1690m", False))
    cases["BudgetNearlySpent"].append((budget("usd", 100), "300m", False))
    cases["BudgetNearlySpent"].append((budget("usd", 95) + budget("tokens", 100), "300m", False))
    cases["UpstreamErrors"] += [
        (failures("credential", 20), "300m", True),
        (failures("caller", 90), "300m", False),
    ]
    labels = {
        "BudgetNearlySpent": '{severity="warning",team="research"}',
        "BudgetSpent": '{severity="critical",team="research"}',
    }
    for name, rule in alerts.items():
        assert rule["annotations"]["action"]
        firing = f'ALERTS{{alertname="Permafrost{name}",alertstate="firing"}}'
        wanted = labels.get(name) or f'{{severity="{rule["labels"]["severity"]}"}}'
        tests = [
            {
                "name": f"{name}, case {number}",
                "interval": "1m",
                "input_series": series,
                "promql_expr_test": [
                    {
                        "expr": f"count by (severity, team) ({firing})",
                        "eval_time": at,
                        "exp_samples": [{"labels": wanted, "value": 1}] * fires,
                    }
                ],
            }
            for number, (series, at, fires) in enumerate(cases[name])
        ]
        group = {"name": name, "rules": needed_by(rule, rules)}
        (tmp_path / f"{name}.rules").write_text(json.dumps({"groups": [group]}))
        suite = {"rule_files": [f"{name}.rules"], "evaluation_interval": "5m", "tests": tests}
        (tmp_path / name).write_text(json.dumps(suite))
    (tmp_path / "token").touch()
    (tmp_path / "p.yml").write_text(yaml.dump(bundled_prometheus(tmp_path / "token")))
    for arguments in (["test", "rules", *alerts], ["check", "config", "p.yml"]):
        result = run([promtool, *arguments], tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr


@ensureDeferred
async def test_every_family_is_declared_at_the_start_and_is_in_the_manual(rig):
    families = {
        f.name.removeprefix("permafrost_")
        for f in text_string_to_metric_families(await rig.start().scrape())
    }
    manual = (ROOT / "docs/metrics.md").read_text()
    assert [
        n for n in families if not re.search(rf"`{n}(_total)?`", manual) and "process_" not in n
    ] == []
    used = re.findall(
        r"(?<![:\w])permafrost_(\w+?)(?:_total|_bucket)?\b",
        RULES.read_text() + json.dumps(DASHBOARDS),
    )
    assert set(used) <= families


def samples_by_family(scrape):
    families = text_string_to_metric_families(scrape)
    return {family.name.removeprefix("permafrost_"): family.samples for family in families}


@ensureDeferred
async def test_names_and_money_are_shown_only_for_a_token(rig):
    rig.start_for_org("teams: {research: {monthly_usd: 500}}")
    await rig.exchange(key=await rig.issue("mariana", team="research", daily_usd=7))
    await rig.settled()
    await rig.quiet()
    await rig.part("Booked").refresh()
    await rig.part("Balances").poll()

    text = (await rig.scrape_with(None)).body.decode()
    public, whole = samples_by_family(text), samples_by_family(await rig.scrape())
    assert public.keys() == whole.keys()
    assert {name for name in whole if whole[name] and not public[name]} == {
        *(f"booked_keepalive_{name}" for name in ("replays", "cost_usd", "net_usd")),
        *("booked_usd", "booked_requests", "booked_tokens", "booked_proxy_saved_usd"),
        *("budget_limit_usd", "budget_spent_usd", "account_balance"),
        *("cost_usd", "saved_usd", "missed_usd", "proxy_saved_usd", "proxy_added_usd"),
        *(
            "forecast_cost_usd",
            "forecast_saved_usd",
            "forecast_added_usd",
            "keepalive_cost_usd",
            "keepalive_saved_usd",
        ),
    }
    assert sum(sample.value for sample in public["cache_hit_tokens"]) == 1280
    assert {sample.labels["team"] for sample in whole["budget_spent_usd"]} == {"research"}
    as_admin = (await rig.scrape_with(rig.token)).body.decode()
    for name in ("mariana", "research"):
        assert name in as_admin and name not in text


@ensureDeferred
async def test_the_scrape_token_is_private_lasts_and_opens_only_the_metrics(rig):
    rig.start_for_org()
    file = rig.folder / "state/metrics_token"
    token = file.read_text().strip()
    assert file.stat().st_mode & 0o777 == 0o600
    for wrong in (token[:-1], token + "0", "\xe9", await rig.issue()):
        reply = await rig.scrape_with(wrong)
        assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer")
    assert (await rig.view("admin/keys", token)).status == 403
    assert (await (await rig.send(key=token)).reply()).status == 401
    await rig.restart()
    assert (await rig.scrape_with(token)).status == 200

    shared = "a-token-for-every-node"
    await rig.restart(metrics=Scraping(shared))
    assert [(await rig.scrape_with(each)).status for each in (shared, token)] == [200, 401]


@ensureDeferred
async def test_only_the_latest_versions_of_known_clients_become_labels(rig, monkeypatch):
    monkeypatch.setattr(metrics, "MAX_CLIENTS", 3)
    rig.emulate()
    rig.start()
    for agent in [*(f"claude-cli/2.1.{n}" for n in range(5)), "secret-project/1.0"]:
        await rig.play(session().step(0), **{"user-agent": agent})
    labels = set(re.findall(r'_total{client="(.*?)"', await rig.scrape()))
    assert labels == {"claude-cli/2.1.3", "claude-cli/2.1.4", "other"}
