"""The routes that show a key its own spend, misses and warmth."""

from contextlib import suppress
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from permafrost.api.health import setting, upstream_of
from permafrost.api.missing_findings import missing_findings
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import TO_MESSAGES
from permafrost.jobs.keepalive import Keepalive
from permafrost.ledger.status_line import status_line
from permafrost.ledger.totals import RunningTotals
from permafrost.providers.settings import Upstream
from permafrost.proxy.admit import routed
from permafrost.proxy.hold import Holding
from permafrost.state.accounts import Accounts
from permafrost.state.findings import StoredFindings
from permafrost.tenants.directory import Caller
from permafrost.transport.listener import Handler, Request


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
            "statusline": {b"GET": self.statusline},
            "warm": {b"POST": self.warm},
        }

    async def stats(self, request: Request) -> None:
        now, accounts = self.clock.seconds(), self.accounts
        (caller, upstream), config = self._spender(request), accounts.config
        request.answer_json(
            {
                "key": caller.key,
                "developer": caller.developer,
                "team": caller.team or None,
                "payer": caller.payer,
                "uptime_s": round(now - self._started, 1),
                **setting(config, caller.policy, upstream),
                "model": caller.policy.model,
                "prompts_are_dumped": config.dump_dir is not None,
                "budgets": accounts.spending.report(caller.budgets, config.budget_warning, now),
                "coalesce": self._coalescing(caller.key),
                "keepalive": self._keepalive(caller, upstream),
                **self.totals.of(caller.key).tally.report(self._started),
            }
        )

    async def statusline(self, request: Request) -> None:
        caller, _ = self._spender(request)
        level, now = self.accounts.config.budget_warning, self.clock.seconds()
        session = request.arguments.get("session") or None
        totals = self.totals.of(caller.key).tally.of_session(session)
        line = status_line(totals, self.accounts.spending.report(caller.budgets, level, now))
        request.answer(200, line.encode(), "text/plain; charset=utf-8")

    async def doctor(self, request: Request) -> None:
        key = request.label.key
        missing = await missing_findings(self.findings, self._caller(request))
        report = self.totals.of(key).diagnoses.report() | {"missing_findings": missing}
        report["advice"] += [each["message"] for each in missing]
        if advice := self.totals.of(key).tally.of_session(None).count_advice:
            report["advice"].append(advice)
        request.answer_json(
            {
                "key": key,
                "mode": self._caller(request).policy.mode,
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
            "tracked_anchors": self.totals.of(key).tally.anchors(),
            "learned": self.holding.paces.report(key),
        }

    def _keepalive(self, caller: Caller, upstream: Upstream) -> dict[str, object]:
        profile = upstream.profile
        settings = self.accounts.config.keepalive.under(caller.policy.keepalive)
        return {
            "enabled": settings.enabled,
            "interval_s": settings.interval_s or profile.keepalive_interval_s,
            "slots": len(self.keepalive.of_key(caller.key)),
            **self.totals.of(caller.key).tally.keepalive(self.clock.seconds()),
        }

    def _spender(self, request: Request) -> tuple[Caller, Upstream]:
        """Where this key's requests go, with the budgets that bind it there if it works there."""
        caller, config = self._caller(request), self.accounts.config
        upstream, directory = upstream_of(config, caller.policy), self.accounts.directory
        with suppress(Refusal):
            upstream = config.upstreams[routed(request, caller, TO_MESSAGES, config, directory)]
            if upstream.is_keyless or self.totals.accepted(caller.key):
                caller = directory.spender(caller.key, upstream, self.clock.seconds())
        return caller, upstream

    def _caller(self, request: Request) -> Caller:
        return self.accounts.directory.caller(request.label.key, self.clock.seconds())
