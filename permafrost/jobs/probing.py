"""With `probe: auto`, asks about each model in use that has no fresh finding."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from cachetools import TTLCache
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from twisted.logger import LogLevel

from permafrost.dialects.refusal import Refusal
from permafrost.jobs.probe_line import BookedLine
from permafrost.ledger.rows import BUCKET_S
from permafrost.probe.client import ProbeClient
from permafrost.probe.findings import Findings
from permafrost.probe.requests import Requests
from permafrost.probe.run import ESSENTIAL_PROMPTS, cap_for, investigate
from permafrost.providers import probe_runs
from permafrost.providers.prices import Rates, in_force, usd
from permafrost.providers.probe_runs import Run
from permafrost.state.findings import StoredFindings
from permafrost.state.live_config import LiveConfig
from permafrost.telemetry.logs import log
from permafrost.tenants.roles import the_service
from permafrost.transport.clocks import steady
from permafrost.upstream.dispatch import Dispatcher

LOOK_S = 15
IN_USE_S = 3600
MAX_MODELS = 100  # the dearest of those in use


@dataclass(eq=False)
class Probing:
    live: LiveConfig
    findings: StoredFindings
    dispatcher: Dispatcher
    clock: IReactorTime

    def __post_init__(self) -> None:
        self._told: TTLCache[object, bool] = TTLCache(1000, 86_400, steady(self.clock).seconds)

    async def look(self) -> None:
        """Makes at most one run. Raises Refusal if the store fails."""
        accounts, now = self.findings.accounts, self.clock.seconds()
        if self.live.config.probe != "auto" or not accounts.health.is_up:
            return
        span, columns = (now - IN_USE_S, now + BUCKET_S), ("upstream", "model")
        read = partial(accounts.reports.sums, columns, span, {"kind": "request"}, MAX_MODELS)
        in_use = [
            (r["upstream"], r["model"]) for r in await accounts.readers.read(read) if r["requests"]
        ]
        for run, rates in self._due(in_use):
            line = BookedLine(self.live, accounts, self.dispatcher, self.clock, run)
            cap = self.live.config.probe_monthly_usd
            if reason := probe_runs.obstacle(run, self.findings.runs, cap):
                self._put_off(run, reason)
                continue
            try:
                if not line.has_room(run.usd):
                    continue
            except Refusal as refusal:
                self._put_off(run, refusal.message)
                continue
            is_ours = await accounts.write(partial(self.findings.store.begin, run, cap))
            await self.findings.read()
            if is_ours:
                await self._ask(run, rates, line)
            return

    def _due(self, in_use: list[tuple[str, str]]) -> Iterator[tuple[Run, Rates]]:
        """An engine is left alone, since a probe would take its slots from real conversations."""
        now = self.clock.seconds()
        for name, model in in_use:
            upstream = self.live.config.upstreams.get(name)
            if not (upstream and upstream.credentials) or upstream.profile.self_hosted:
                continue
            profile, model = upstream.for_model(model).profile, upstream.profile.proper_name(model)
            found, price = (
                self.findings.about(name, model),
                in_force(profile.model(model).prices, now),
            )
            if price and not (found and found.is_fresh(now)):
                cap = cap_for(Requests(profile, model), price.peak, ESSENTIAL_PROMPTS)
                yield Run(name, model, upstream.server, now, cap), price.peak

    async def _ask(self, run: Run, rates: Rates, line: BookedLine) -> None:
        upstream, found = line.upstream, Findings()
        requests, sleep = Requests(upstream.profile, run.model), partial(deferLater, self.clock)
        client = ProbeClient(line, upstream, requests, rates, run.usd, steady(self.clock), sleep)
        subject = {"upstream": run.upstream, "model": run.model}
        log("probe_started", LogLevel.info, **subject, cap_usd=usd(run.usd))
        await investigate(client, None, found, lambda step: None, essentials=True)
        if line.has_waited:  # and that wait may be in it
            found.write_delay_s = None
        level = LogLevel.warn if found.stopped else LogLevel.info
        log("probe_ended", level, **subject, cost_usd=usd(client.spent), reason=found.stopped)
        if found.answers.given or not found.stopped:
            what = run.upstream, run.model, run.server, found.answers
            await self.findings.keep(
                *what, finished=not found.stopped, actor=the_service("probe: auto")
            )
        await self.findings.accounts.write(partial(self.findings.store.end, run, client.spent))
        await self.findings.read()

    def _put_off(self, run: Run, reason: str) -> None:
        """It is logged once a day."""
        if (run.upstream, run.model) not in self._told:
            self._told[run.upstream, run.model] = True
            log("probe_put_off", upstream=run.upstream, model=run.model, reason=reason)
