"""The routes that show a key its own spend, misses and warmth."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from twisted.internet.interfaces import IReactorTime

from permafrost.api.health import setting, store_fault, upstream_of
from permafrost.api.missing_findings import missing_findings
from permafrost.api.usage import named_period
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import TO_MESSAGES
from permafrost.jobs.keepalive import Keepalive
from permafrost.ledger import own
from permafrost.ledger.advising import Adviser
from permafrost.ledger.totals import RunningTotals
from permafrost.ledger.usage import Period
from permafrost.providers.settings import Upstream
from permafrost.proxy.admit import routed
from permafrost.proxy.hold import Holding
from permafrost.state.accounts import Accounts
from permafrost.state.findings import StoredFindings
from permafrost.store import own as store
from permafrost.tenants import periods
from permafrost.tenants.directory import Caller
from permafrost.transport.listener import Handler, Request

PATIENT_S = 2  # `wrap` waits for three


@dataclass
class Stats:
    accounts: Accounts
    findings: StoredFindings
    totals: RunningTotals
    holding: Holding
    keepalive: Keepalive
    clock: IReactorTime

    def __post_init__(self) -> None:
        self._started = self.clock.seconds()

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {
            "stats": {b"GET": self.stats},
            "doctor": {b"GET": self.doctor},
            "warm": {b"POST": self.warm},
        }

    async def stats(self, request: Request) -> None:
        request.answer_json(await self.report(request, named_period(request) or Period()))

    async def report(self, request: Request, period: Period) -> dict[str, Any]:
        """Commands ask for it to learn the key's settings, so it outlasts a failing store."""
        now, accounts = self.clock.seconds(), self.accounts
        key, config = request.label.key, accounts.config
        span, recent = period.span(now, config.time_zone), self.totals.of(key).recent
        standing, error = own.Standing(), None
        try:
            standing = await accounts.readers.glance(
                partial(store.standing, key=key, span=span), PATIENT_S
            )
        except Refusal as refusal:
            error = refusal.message
        is_known = standing.is_booked or self.totals.accepted(key) or key in accounts.directory.keys
        caller, upstream = self.spender(request, standing.is_booked)
        figures = own.figures(standing, recent.anchor_of, self._started)
        if error:
            figures = dict.fromkeys(figures) | {"remarks": [], "sessions": {}, "lineages": {}}
        elif not accounts.health.is_up:
            figures["remarks"].append(
                "The store is failing, so the latest requests may be missing."
            )
        return {
            "key": caller.key,
            "known": is_known or (None if error else False),
            "developer": caller.developer,
            "team": caller.team or None,
            "payer": caller.payer,
            "uptime_s": round(now - self._started, 1),
            **setting(config, caller.policy, upstream),
            "model": caller.policy.model,
            "prompts_are_dumped": config.dump_dir is not None,
            "budgets": accounts.spending.report(caller.budgets, config.budget_warning, now),
            "session_ceiling": self._ceiling(caller, standing),
            "refused": self._refusal(caller),
            "period": period.described(now, config.time_zone),
            "as_of": periods.spelt(now, config.time_zone),
            "ledger_error": error,
            **store_fault(accounts),
            "failures": own.failures(
                standing, self.totals.unbooked.of(key, span), config.time_zone
            ),
            "coalesce": self._coalescing(key),
            "keepalive": self._keepalive(caller, upstream) | own.keepalive(standing, now),
            "count_advice": recent.count_advice or None,
            "first_token": recent.first_tokens.report(),
            **figures,
        }

    async def doctor(self, request: Request) -> None:
        caller, period = self._caller(request), named_period(request) or Period()
        key, now, zone = caller.key, self.clock.seconds(), self.accounts.config.time_zone
        span, counts, notes = period.span(now, zone), None, []
        try:
            found = await self.accounts.readers.glance(
                partial(store.causes, key=key, span=span), PATIENT_S
            )
            adviser = Adviser(caller.policy.mode, self.accounts.config.upstreams)
            counts = own.counts(*found, span, adviser)
        except Refusal as refusal:
            notes.append(f"{refusal.message} These counts are only since the service started.")
        missing = await missing_findings(self.findings, caller)
        remembered = self.totals.of(key)
        report = remembered.diagnoses.report(counts) | {"missing_findings": missing}
        notes += [*(each["message"] for each in missing), remembered.recent.count_advice]
        report["advice"] += filter(None, notes)
        request.answer_json(
            {
                "key": key,
                "mode": caller.policy.mode,
                "period": period.described(now, zone),
                "coalesce": self._coalescing(key),
                **report,
            }
        )

    async def warm(self, request: Request) -> None:
        try:
            usage = await self.keepalive.warm(request.label.key)
        except Refusal as refusal:
            request.answer_json({"warmed": False, "reason": refusal.message}, 409)
        else:
            counts = {"hit": usage.hit, "miss": usage.miss, "output": usage.output}
            request.answer_json({"warmed": True, "usage": {"input": usage.prompt, **counts}})

    def _coalescing(self, key: str) -> dict[str, object]:
        events = self.holding.events(key)
        return {
            "enabled": self.accounts.config.coalesce.enabled,
            "leaders": events["led"],
            "followers_held": events["held"],
            "followers_released": events["released"] + events["promoted"],
            "timeouts": events["timed_out"],
            "tracked_anchors": self.totals.of(key).recent.distinct_anchors,
            "learned": self.holding.paces.report(key),
        }

    def _keepalive(self, caller: Caller, upstream: Upstream) -> dict[str, object]:
        profile = upstream.profile
        settings = self.accounts.config.keepalive.under(caller.policy.keepalive)
        return {
            "enabled": settings.enabled,
            "interval_s": settings.interval_s or profile.keepalive_interval_s,
            "slots": len(self.keepalive.of_key(caller.key)),
        }

    def _ceiling(self, caller: Caller, standing: own.Standing) -> dict[str, object] | None:
        """A conversation that names no session is held to the ceiling by its lineage."""
        if caller.policy.session_usd is None:
            return None
        names = [sums["name"] for sums in (*standing.sessions, *standing.lineages)]
        reached = [name for name in names if self.accounts.spending.ceiling_reached(caller, name)]
        return {"limit_usd": caller.policy.session_usd, "reached": reached}

    def _refusal(self, caller: Caller) -> str | None:
        """Why the key's requests are refused, if a budget is used up."""
        try:
            self.accounts.spending.check(caller, self.clock.seconds())
        except Refusal as refusal:
            return refusal.message
        return None

    def spender(self, request: Request, is_booked: bool = False) -> tuple[Caller, Upstream]:
        """Where this key's requests go, with the budgets that bind it there if it works there."""
        caller, config = self._caller(request), self.accounts.config
        upstream, directory = upstream_of(config, caller.policy), self.accounts.directory
        with suppress(Refusal):
            upstream = config.upstreams[routed(request, caller, TO_MESSAGES, config, directory)]
            if upstream.is_keyless or is_booked or self.totals.accepted(caller.key):
                caller = directory.spender(caller.key, upstream, self.clock.seconds())
        return caller, upstream

    def _caller(self, request: Request) -> Caller:
        return self.accounts.directory.caller(request.label.key, self.clock.seconds())
