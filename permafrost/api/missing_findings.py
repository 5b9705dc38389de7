"""What a key's late tools have cost on models that nobody has asked about them."""

from contextlib import suppress
from shlex import quote
from typing import Any

from permafrost.config.schema import Config
from permafrost.dialects.refusal import Refusal
from permafrost.ledger.rows import BUCKET_S, dollars
from permafrost.ledger.shown import money
from permafrost.probe.model import forms_for
from permafrost.providers.findings import FRESH_S
from permafrost.settings.spelling import counted
from permafrost.state.findings import StoredFindings
from permafrost.store import rows
from permafrost.tenants.directory import Caller

_MOST = 5
_PATIENT_S = 2


async def missing_findings(findings: StoredFindings, caller: Caller) -> list[dict[str, Any]]:
    """The dearest first. There are none while the ledger cannot be read."""
    accounts, now = findings.accounts, findings.clock.seconds()
    config, sums = accounts.config, list[dict[str, Any]]()
    if config.late_tools == "auto" and caller.policy.mode == "aggressive" and accounts.health.is_up:
        span, filters = (now - FRESH_S, now + BUCKET_S), {"key": caller.key, "cause": "tool_added"}
        with suppress(Refusal):
            sums = await accounts.readers.glance(
                lambda ledger: rows.sums(ledger.db, ("upstream", "model"), span, filters, 100),
                _PATIENT_S,
            )
    missing = [row for row in sums if _is_missing(findings, row["upstream"], row["model"], now)]
    missing.sort(key=lambda row: -row["avoidable_cost"])
    return [_described(row, config) for row in missing[:_MOST]]


def _is_missing(findings: StoredFindings, name: str, model: str, now: float) -> bool:
    upstream = findings.accounts.config.upstreams.get(name)
    if not (upstream and forms_for(upstream.for_model(model), model)):
        return False
    found = findings.about(name, upstream.profile.proper_name(model))
    if found is None:
        return True
    answers = found.in_force(now)
    return not (found.is_fresh(now) or "yes" in (answers.inline_tools, answers.system_turn_tools))


def _described(row: dict[str, Any], config: Config) -> dict[str, Any]:
    name, model, cost = row["upstream"], row["model"], dollars(row["avoidable_cost"])
    which = f" --upstream-name {name}" * (name != config.upstream_name)
    command = f"permafrost probe --apply{which} --model {quote(model)}"
    lost = counted(row["avoidable_tokens"], "token") + f" ({money(cost)})" * bool(cost)
    upstream = config.upstreams[name]
    can_ask = config.probe != "auto" and upstream.credentials and not upstream.profile.self_hosted
    return {
        "upstream": name,
        "model": model,
        "requests": row["requests"],
        "missed_tokens": row["avoidable_tokens"],
        "missed_usd": cost,
        "command": command,
        "message": (
            f"In the last 30 days, tools that came late on {model} made you miss {lost}. The "
            "service can avoid most such misses if the model accepts a late tool, but has no "
            f"current finding on that. The operator can run `{command}`, with the service's "
            f"--config if it has one{', or set `probe: auto`' if can_ask else ''}."
        ),
    }
