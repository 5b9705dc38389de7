"""Plays traffic through the real planner to the emulator, and books it as the service does."""

from collections.abc import Iterable
from datetime import UTC
from functools import partial

from msgspec.structs import replace

from permafrost.align.plan import Draw, plan_for
from permafrost.align.scope import CacheScope
from permafrost.dialects import bodies, client
from permafrost.dialects.targets import TO_MESSAGES
from permafrost.dialects.trace import Record
from permafrost.doctor.carry_over import CarryOver
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.provider import Provider
from permafrost.learning.lessons import InMemory
from permafrost.ledger.forecast import Forecaster
from permafrost.ledger.pricing import billed, with_forecast
from permafrost.ledger.rows import Row, pico
from permafrost.ledger.trial_rows import in_trial
from permafrost.lineage import relatives, teaching
from permafrost.lineage.planned import answered
from permafrost.lineage.planner import PlanSettings
from permafrost.lineage.request import parse
from permafrost.lineage.table import Table
from permafrost.lineage.trial import trial_of
from permafrost.providers import DEEPSEEK
from permafrost.tenants import holdout

MEMORY = 256 * 1024**2, 86_400.0


def run(
    records: Iterable[Record],
    mode: str,
    fraction: float = 0,
    secret: bytes = b"",
    provider: Provider | None = None,
) -> list[Row]:
    """A row for each request. With the mode `off` or `forecast`, that is going direct."""
    provider = provider or Provider(CacheRule())
    table, lessons, forecaster = Table(*MEMORY), InMemory(), Forecaster(*MEMORY)
    carry_over = CarryOver()
    steps = DEEPSEEK.steps_for("messages") & DEEPSEEK.steps
    aggressive = plan_for("aggressive", offered=steps)
    plan, rows = aggressive if mode == "aggressive" else plan_for("off"), []
    for record in records:
        headers, now = {name.lower(): value for name, value in record.headers}, record.t
        key = headers.get("authorization") or headers["x-api-key"]
        body, scope = bodies.read(record.body.encode()), CacheScope(secret, key)
        request, model = (
            parse(body, client.identify(headers, body.prompt)),
            DEEPSEEK.model(body.model),
        )
        draw = holdout.draw(scope, fraction, now, UTC)
        settings = PlanSettings(key, scope, plan, DEEPSEEK, model, draw=draw)
        family = relatives.find(request, partial(table.under, key))
        outgoing, planned = teaching.plan_and_learn(lessons, request, family, settings, now)
        provider.script = lambda _, reply=record.reply: reply
        usage = provider.answer(outgoing.body, now).usage
        snapshot = table.add(answered(planned, usage, DEEPSEEK, now))

        row = Row(str(len(rows)), now, "final", key, key, "", "org", "deepseek", body.model)
        cache = f"{key} {model.name} {snapshot.effort}"
        trial = planned.trial or trial_of(request, family, Draw("control", "", 1), cache)
        hits, lost = carry_over.tokens(replace(planned, trial=trial), snapshot, usage, DEEPSEEK)
        row, own = in_trial(row, trial, usage, snapshot, hits)
        row = billed(row, usage, DEEPSEEK, own=own)
        row = replace(row, proxy_saved=-pico(DEEPSEEK.rates(model, now).penalty(lost)))
        if mode == "forecast":
            shadow = replace(settings, plan=aggressive)
            sketch = forecaster.sketch(request, TO_MESSAGES, shadow, planned.cache, now)
            row = with_forecast(
                row, body.model, usage, forecaster.usage(sketch, usage, now), DEEPSEEK
            )
        rows.append(row)
    return rows
