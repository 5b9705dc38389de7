"""Writes the dashboards. After a change here, run: python grafana/build.py

Totals come from the `booked_*` gauges, which every node reads from the ledger, so a query takes
their maximum over the nodes. Rates come from each node's counters, so a query sums those.
"""

import json
from pathlib import Path
from typing import Any

Json = dict[str, Any]

FOLDER = Path(__file__).parent / "dashboards"
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
USD, SHARE = "currencyUSD", "percentunit"

JOB = 'job=~"$job"'
PERIOD = f'{JOB}, period="$period"'
TEAM = f'{PERIOD}, team=~"$team"'
WHO = f'{TEAM}, developer=~"$developer", model=~"$model"'
MODEL = f'{JOB}, upstream=~"$upstream", model=~"$model"'
NODE = f'{JOB}, instance=~"$instance"'


def booked(name: str, match: str, by: str = "") -> str:
    return f"sum by ({by}) (max without (instance) (permafrost_{name}{{{match}}}))"


def rate(name: str, match: str, by: str = "") -> str:
    return f"sum by ({by}) (rate(permafrost_{name}_total{{{match}}}[$__rate_interval]))"


def hourly(name: str, match: str, by: str = "") -> str:
    return f"3600 * {rate(name, match, by)}"


def quantiles(name: str, match: str) -> dict[str, str]:
    buckets = f"sum by (le) (rate(permafrost_{name}_bucket{{{match}}}[$__rate_interval]))"
    return {f"p{n}": f"histogram_quantile({n / 100}, {buckets})" for n in (50, 99)}


def gauge(name: str) -> str:
    return f"permafrost_{name}{{{NODE}}}"


def panel(kind: str, title: str, text: str, unit: str, queries: dict[str, str], width: int) -> Json:
    """`queries` are by their legends."""
    instant = kind != "timeseries"
    targets = [
        {
            "refId": chr(ord("A") + number),
            "datasource": SOURCE,
            "expr": query,
            "legendFormat": legend,
            "instant": instant,
            "range": not instant,
        }
        for number, (legend, query) in enumerate(queries.items())
    ]
    defaults = {"unit": unit, "color": {"mode": "fixed", "fixedColor": "blue"}}
    return {
        "type": kind,
        "title": title,
        "description": text,
        "datasource": SOURCE,
        "targets": targets,
        "gridPos": {"w": width, "h": 4 if kind == "stat" else 9},
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "options": {"reduceOptions": {"calcs": ["lastNotNull"], "values": False}},
    }


def graded(made: Json, *steps: tuple[float | None, str]) -> Json:
    levels = [{"value": value, "color": colour} for value, colour in steps]
    made["fieldConfig"]["defaults"] |= {
        "color": {"mode": "thresholds"},
        "thresholds": {"mode": "absolute", "steps": levels},
    }
    return made


def stat(title: str, text: str, unit: str, query: str, width: int = 6) -> Json:
    made = panel("stat", title, text, unit, {title: query}, width)
    made["options"] |= {"graphMode": "none", "textMode": "value"}
    return made


def bars(
    title: str, text: str, unit: str, legend: str, query: str, width: int = 8, whole: bool = False
) -> Json:
    """Only the largest 15, unless it is `whole`."""
    shown = query if whole else f"topk(15, {query})"
    made = panel("bargauge", title, text, unit, {legend: f"sort_desc({shown})"}, width)
    made["options"] |= {"orientation": "horizontal", "displayMode": "basic"}
    if whole:  # bars keep their height, and the panel scrolls
        made["options"] |= {"sizing": "manual", "minVizHeight": 16, "maxVizHeight": 40}
    made["fieldConfig"]["defaults"]["min"] = 0
    return made


def lines(
    title: str, text: str, unit: str, queries: dict[str, str], width: int = 8, stacked: bool = False
) -> Json:
    made = panel("timeseries", title, text, unit, queries, width)
    stacking = {"mode": "normal" if stacked else "none"}
    custom = {"fillOpacity": 35 if stacked else 5, "stacking": stacking, "showPoints": "never"}
    made["fieldConfig"]["defaults"] |= {
        "min": 0,
        "color": {"mode": "palette-classic"},
        "custom": custom,
    }
    legend = {"showLegend": True, "displayMode": "list", "placement": "bottom"}
    made["options"] = {"legend": legend, "tooltip": {"mode": "multi", "sort": "desc"}}
    return made


def choice(name: str, metric: str) -> Json:
    match = "" if name == "job" else f"{{{JOB}}}"
    return {
        "type": "query",
        "name": name,
        "label": name.capitalize(),
        "datasource": SOURCE,
        "query": f"label_values(permafrost_{metric}{match}, {name})",
        "refresh": 2,
        "sort": 1,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }


PERIODS = {
    "type": "custom",
    "name": "period",
    "label": "Totals for",
    "query": "this month : monthly,today : daily",
    "current": {"text": "this month", "value": "monthly"},
}


def dashboard(name: str, question: str, variables: list[Json], panels: list[Json]) -> Json:
    x = y = 0
    for number, made in enumerate(panels, 1):
        made["id"], place = number, made["gridPos"]
        place |= {"x": x, "y": y}
        x, y = (0, y + place["h"]) if x + place["w"] >= 24 else (x + place["w"], y)
    source = {
        "type": "datasource",
        "name": "datasource",
        "label": "Data source",
        "query": "prometheus",
    }
    return {
        "uid": f"permafrost-{name}",
        "title": f"Permafrost: {name.capitalize()}",
        "description": question,
        "tags": ["permafrost"],
        "schemaVersion": 41,
        "editable": True,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {"list": [source, choice("job", "build_info"), *variables]},
        "panels": panels,
    }


def organisation() -> Json:
    tokens = booked("booked_tokens", f'{TEAM}, kind=~"hit|miss|write"')
    hits = booked("booked_tokens", f'{TEAM}, kind="hit"')

    def used(unit: str) -> str:
        spent, limit = (
            booked(f"budget_{n}_{unit}", JOB, "scope, name, period") for n in ("spent", "limit")
        )
        return f'label_replace({spent} / ({limit} > 0), "unit", "{unit}", "", "")'

    budgets = bars(
        "Budgets used",
        "The fullest budgets. At 100% requests are refused.",
        SHARE,
        "{{scope}} {{name}}, {{period}} {{unit}}",
        f"{used('usd')} or {used('tokens')}",
        12,
    )
    budgets["fieldConfig"]["defaults"]["max"] = 1
    balance = f"min by (upstream, currency) (permafrost_account_balance{{{JOB}}})"
    by_model = f'{JOB}, model=~"$model"'
    net = f"{hourly('proxy_saved_usd', by_model)} - {hourly('proxy_added_usd', by_model)}"
    return dashboard(
        "organisation",
        "What do we spend, who spends it, and what was saved?",
        [PERIODS, *(choice(name, "booked_usd") for name in ("team", "developer", "model"))],
        [
            stat(
                "Spend",
                "From the ledger, as in `permafrost report`. It includes own keys.",
                USD,
                booked("booked_usd", WHO),
            ),
            stat(
                "Saved by Permafrost",
                "An estimate against going direct, for the chosen teams.",
                USD,
                booked("booked_proxy_saved_usd", TEAM),
            ),
            stat(
                "Hit rate",
                "Hit tokens over the prompt tokens with a cached count, for the chosen teams.",
                SHARE,
                f"{hits} / ({tokens} > 0)",
            ),
            stat(
                "Requests",
                "Billed requests of the chosen teams, without replays.",
                "short",
                booked("booked_requests", TEAM),
            ),
            *(
                stat(title, text, unit, booked(f"booked_keepalive_{name}", TEAM), 8)
                for name, title, text, unit in (
                    ("replays", "Keepalive's replays", "They are in no hit rate.", "short"),
                    ("cost_usd", "Keepalive's cost", "It is part of the spend.", USD),
                    ("net_usd", "Keepalive's net gain", "At most. Below zero it is a loss.", USD),
                )
            ),
            *(
                bars(
                    f"Spend by {by}",
                    f"{'Every team' if by == 'team' else 'The dearest 15'}, from the ledger.",
                    USD,
                    f"{{{{{by}}}}}",
                    booked("booked_usd", WHO, by),
                    whole=by == "team",
                )
                for by in ("team", "developer", "model")
            ),
            lines(
                "Spend so far, by team",
                "It starts again with each period.",
                USD,
                {"{{team}}": booked("booked_usd", WHO, "team")},
                12,
                True,
            ),
            graded(budgets, (None, "green"), (0.8, "orange"), (1, "red")),
            lines(
                "Spend an hour, by model",
                "Of all teams.",
                USD,
                {"{{model}}": f"{hourly('cost_usd', by_model, 'model')} > 0"},
                stacked=True,
            ),
            lines(
                "Savings an hour",
                "The cache's are against missing everything, and include Permafrost's.",
                USD,
                {"by the cache": hourly("saved_usd", by_model), "by Permafrost": net},
            ),
            lines(
                "Account balance",
                "What DeepSeek says is left, in the account's currency.",
                "short",
                {"{{upstream}}, {{currency}}": balance},
            ),
        ],
    )


def cache() -> Json:
    def hit_rate(by: str) -> str:
        hit, miss, write = (
            rate(f"cache_{kind}_tokens", MODEL, by) for kind in ("hit", "miss", "write")
        )
        return f"{hit} / ({hit} + {miss} + {write} > 0)"

    avoidable = f'{JOB}, cause!~"cold_start|compaction|changing_tail"'
    drift = booked("booked_start_drift_tokens", JOB, "client")
    buckets = f'permafrost_first_token_seconds_bucket{{{JOB}, upstream=~"$upstream"}}'
    waits = f"sum by (le, cache) (rate({buckets}[$__rate_interval]))"
    share = (
        f"{rate('client_avoidable_tokens', JOB, 'client')} / "
        f"({rate('client_prompt_tokens', JOB, 'client')} > 0)"
    )
    return dashboard(
        "cache",
        "Is the cache hitting, and what do the misses cost?",
        [PERIODS, *(choice(name, "cost_usd_total") for name in ("upstream", "model"))],
        [
            graded(
                stat("Hit rate now", "Agent traffic usually has over 90%.", SHARE, hit_rate(""), 8),
                (None, "red"),
                (0.7, "orange"),
                (0.85, "green"),
            ),
            stat(
                "Avoidable misses",
                "What they cost over a hit, from the ledger.",
                USD,
                f"{booked('booked_avoidable_usd', PERIOD)} or vector(0)",
                8,
            ),
            stat(
                "Saved by Permafrost",
                "An estimate against going direct.",
                USD,
                booked("booked_proxy_saved_usd", PERIOD),
                8,
            ),
            lines(
                "Hit rate, by model",
                "Hit tokens over the prompt tokens with a cached count.",
                SHARE,
                {"{{model}}": hit_rate("model")},
            ),
            bars(
                "Avoidable misses, by cause",
                "docs/doctor.md explains each cause.",
                USD,
                "{{cause}}",
                booked("booked_avoidable_usd", PERIOD, "cause"),
            ),
            bars(
                "Avoidable misses, by client",
                "Versions of known agents; the rest are `other`.",
                USD,
                "{{client}}",
                booked("booked_avoidable_usd", PERIOD, "client"),
            ),
            lines(
                "Prompt tokens a second",
                "The counts are disjoint. `unknown` came with no cached count.",
                "short",
                {
                    kind: rate(f"cache_{kind}_tokens", MODEL)
                    for kind in ("hit", "miss", "write", "unknown")
                },
                stacked=True,
            ),
            lines(
                "Avoidable misses an hour",
                "By cause.",
                USD,
                {"{{cause}}": f"{hourly('missed_usd', avoidable, 'cause')} > 0"},
                stacked=True,
            ),
            lines(
                "Tokens missed avoidably, by client",
                "A version that stands out breaks the cache.",
                SHARE,
                {"{{client}}": share},
            ),
            lines(
                "Missed by a first request, by client",
                "The mean of the last three days, from the ledger.",
                "short",
                {"{{client}}": booked("booked_start_missed_tokens", JOB, "client")},
            ),
            lines(
                "Drift of new client versions",
                "Tokens that a first request misses over the last version's. Above 0, ask someone "
                "who uses it to run `permafrost doctor`.",
                "short",
                {"{{client}}": f"{drift} or vector(0)"},
            ),
            lines(
                "Coalescing, an hour",
                "Many that time out mean that leaders are slow to begin.",
                "short",
                {"{{event}}": hourly("coalesce_events", JOB, "event")},
            ),
            lines(
                "Keepalive, an hour",
                "If it costs more than the most that it saved, switch it off.",
                USD,
                {
                    "cost": hourly("keepalive_cost_usd", MODEL),
                    "saved at most": hourly("keepalive_saved_usd", MODEL),
                },
            ),
            lines(
                "Rewrites given up, an hour",
                "Such requests go on unaligned. Both should be at zero.",
                "short",
                {
                    "refused by the provider": hourly("rewrites_refused", JOB),
                    "steps that failed": hourly("step_failures", JOB),
                },
            ),
            lines(
                "Time to the first token",
                "The median. A request is a hit if at least half of its prompt was cached.",
                "s",
                {"{{cache}}": f"histogram_quantile(0.5, {waits}) >= 0"},
                12,
            ),
            lines(
                "Tokens missed avoidably, an hour",
                "By cause. It includes models with no price.",
                "short",
                {"{{cause}}": f"{hourly('missed_tokens', avoidable, 'cause')} > 0"},
                12,
                True,
            ),
        ],
    )


def service() -> Json:
    faults = f'{NODE}, outcome=~"upstream_.*|internal_error"'
    node = "{{instance}}"
    return dashboard(
        "service",
        "Is the service well?",
        [choice("instance", "build_info")],
        [
            stat(
                "Nodes",
                "Those that answered the last scrape.",
                "short",
                f"count({gauge('build_info')}) or vector(0)",
            ),
            stat(
                "Open streams",
                "Requests that are being relayed.",
                "short",
                f"sum({gauge('open_streams')})",
            ),
            graded(
                stat(
                    "Errors",
                    "The share of requests that the upstream or a bug failed.",
                    SHARE,
                    f"{rate('requests', faults)} / ({rate('requests', NODE)} > 0)",
                ),
                (None, "green"),
                (0.01, "orange"),
                (0.05, "red"),
            ),
            graded(
                stat(
                    "Nodes without their store",
                    "Their rows wait on their own disks.",
                    "short",
                    f"sum(1 - {gauge('store_up')})",
                ),
                (None, "green"),
                (1, "red"),
            ),
            lines(
                "Requests, by route",
                "Keepalive's replays have a route of their own.",
                "reqps",
                {"{{route}}": f"{rate('requests', NODE, 'route')} > 0"},
                stacked=True,
            ),
            lines(
                "Requests that did not end well",
                "docs/operating.md explains each outcome.",
                "reqps",
                {"{{outcome}}": rate("requests", f'{NODE}, outcome!="ok"', "outcome")},
                stacked=True,
            ),
            lines(
                "Requests that are waiting",
                "For a place at the upstream, or for a leader.",
                "short",
                {
                    "queued": f"sum({gauge('queued_requests')})",
                    "coalescing": f"sum({gauge('coalesce_waiting')})",
                },
            ),
            lines(
                "The upstream's first byte",
                "From sending a request to its reply's headers.",
                "s",
                quantiles("upstream_first_byte_seconds", NODE),
            ),
            lines(
                "Added latency",
                "From a request's last byte to sending it on.",
                "s",
                quantiles("added_latency_seconds", NODE),
            ),
            lines(
                "Reactor lag",
                "How late timers ran. Over 0.1 s, add a node.",
                "s",
                quantiles("reactor_lag_seconds", NODE),
            ),
            lines(
                "CPU",
                "Of one core, which is all that a node can use.",
                SHARE,
                {node: rate("process_cpu_seconds", NODE, "instance")},
                6,
            ),
            lines(
                "Memory", "Resident.", "bytes", {node: gauge("process_resident_memory_bytes")}, 6
            ),
            lines(
                "Ledger rows not yet stored",
                "From 50,000 on, issued keys are refused.",
                "short",
                {node: gauge("ledger_pending_rows")},
                6,
            ),
            lines(
                "Store errors, an hour",
                "The log says why.",
                "short",
                {"{{operation}}": hourly("store_errors", NODE, "operation")},
                6,
            ),
        ],
    )


def files() -> dict[Path, str]:
    built = (organisation, cache, service)
    return {FOLDER / f"{make.__name__}.json": json.dumps(make(), indent=1) + "\n" for make in built}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
