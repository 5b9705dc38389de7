"""Keeps the upstreams' profiles in step with the findings in the store."""

from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime

from permafrost.config.schema import Config
from permafrost.providers.findings import Answers, Finding
from permafrost.providers.probe_runs import Run
from permafrost.state.accounts import Accounts, log_event
from permafrost.tenants.roles import Actor


@dataclass(eq=False)
class StoredFindings:
    accounts: Accounts
    clock: IReactorTime

    def __post_init__(self) -> None:
        self.store = self.accounts.stores.findings
        self.all: list[Finding] = []
        self.runs: list[Run] = []
        self._is_current = False

    def load(self) -> None:
        """Blocks, so it is for the start. Raises StoreError."""
        if self.accounts.directory.complete:
            self._adopt(*self.store.read())

    async def refresh(self) -> None:
        """Answers lapse on time even if the store is away."""
        self.apply(self.accounts.config)
        if self.accounts.health.is_up and (self.accounts.store.shared or not self._is_current):
            await self.read()

    async def read(self) -> None:
        self._is_current = False
        self._adopt(*await self.accounts.readers.read(self.store.read))

    def apply(self, config: Config) -> None:
        now = self.clock.seconds()
        for name, upstream in config.upstreams.items():
            own = (f for f in self.all if (f.upstream, f.server) == (name, upstream.server))
            upstream.amend({found.model: found.in_force(now) for found in own})

    def about(self, name: str, model: str) -> Finding | None:
        """Only if it was made of the server that the upstream names now."""
        subject = name, model, self.accounts.config.upstreams[name].server
        return next((f for f in self.all if (f.upstream, f.model, f.server) == subject), None)

    async def keep(
        self, name: str, model: str, server: str, answers: Answers, finished: bool, actor: Actor
    ) -> None:
        now = self.clock.seconds()
        dates = dict.fromkeys(answers.given, now)
        found = Finding(name, model, server, answers, dates, now if finished else None)
        event = actor.did(now, "finding_stored", f"{name} {model}", answers.given)
        await self.accounts.write(partial(self.store.keep, found, event))
        log_event(event)
        await self.read()

    async def drop(self, name: str | None, model: str | None, actor: Actor) -> list[Finding]:
        event = actor.did(self.clock.seconds(), "finding_dropped", "")
        gone = await self.accounts.write(partial(self.store.drop, name, model, event))
        for found in gone:
            log_event(replace(event, subject=f"{found.upstream} {found.model}"))
        await self.read()
        return gone

    def _adopt(self, findings: list[Finding], runs: list[Run]) -> None:
        self.all, self.runs, self._is_current = findings, runs, True
        self.apply(self.accounts.config)
