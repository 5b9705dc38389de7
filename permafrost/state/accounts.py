"""Keeps the directory of keys, and what has been spent, in step with the config and the store."""

import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from twisted.internet.defer import Deferred, DeferredLock
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel

from permafrost.config.history import snapshot
from permafrost.config.schema import Config
from permafrost.dialects.refusal import Refusal
from permafrost.ledger.rows import dollars
from permafrost.state.ledger_writer import LedgerWriter
from permafrost.state.nodes import Nodes
from permafrost.state.opening import count_afresh, read_standing
from permafrost.state.readers import Readers
from permafrost.state.spooler import Spooler
from permafrost.state.store_health import CLOSING_S, StoreHealth
from permafrost.state.worker import Worker
from permafrost.store.interface import News, Notice, Outdated, Standing, StoreError
from permafrost.store.rows import Changes
from permafrost.store.stores import Stores
from permafrost.telemetry.logs import log, log_failure
from permafrost.telemetry.metrics import Metrics
from permafrost.tenants.admin import Admin
from permafrost.tenants.directory import Directory
from permafrost.tenants.in_flight import Amount
from permafrost.tenants.projects import Projects
from permafrost.tenants.records import Change, Event, Registry
from permafrost.tenants.roles import Actor, the_service
from permafrost.tenants.spending import Spending
from permafrost.warmth.endings import End

T = TypeVar("T")
R = TypeVar("R")

_DAY_S = 86_400
_ATTEMPTS = 5


def log_event(event: Event) -> None:
    log("admin", action=event.action, subject=event.subject, source=event.source, actor=event.actor)


@dataclass(eq=False)
class Accounts:
    config: Config
    stores: Stores
    writer: Worker
    reader: Worker
    glancer: Worker
    surveyor: Worker
    spooler: Spooler
    clock: IReactorTime
    metrics: Metrics

    def __post_init__(self) -> None:
        config, clock, metrics = self.config, self.clock, self.metrics
        self.store, self.reports = self.stores.accounts, self.stores.reports
        self.on_forget: Callable[[str], object] = lambda key: None
        self.on_end: Callable[[End], object] = lambda end: None
        self.ledger_writer = LedgerWriter(
            self.store, self.writer, self.spooler, self._hear, clock, metrics
        )
        self.ledger_writer.before_write = self.stores.checks.installation.refuse_if_lost
        self.health = health = StoreHealth(self.stores, self.ledger_writer, clock, metrics)
        threads = self.reader, self.glancer, self.surveyor
        self.readers = Readers(self.stores, *threads, self.ledger_writer, health)
        name = f"{socket.gethostname()}:{config.state_dir}"
        self.nodes = Nodes(name, self.stores, self.writer, health, self._hear, clock, metrics)
        self.spending = Spending(config.time_zone)
        self.projects = Projects()
        self.admin_token = secrets.token_bytes(32)
        self.own_secret = secrets.token_bytes(32)
        self._salt = secrets.token_bytes(32)
        self._registry: Registry | None = None
        self._changing = DeferredLock()
        self._lapsed = False
        self.configure(config)
        labels = "scope", "name", "period", "team"
        for unit in ("usd", "tokens"):
            for name, text in (("limit", "A budget."), ("spent", "Spent of it.")):
                read = partial(self._budgets, f"{name}_{unit}")
                metrics.watch_each(f"budget_{name}_{unit}", text, labels, read)
        metrics.watch("store_up", "1 while the ledger's database answers.", lambda: health.is_up)

    def configure(self, config: Config) -> None:
        self.config = config
        self.directory = Directory(
            config, self._registry, self._salt, self.admin_token, self._lapsed
        )
        self.nodes.configure(config, self.directory.registry.version)

    def check_entries(self) -> None:
        idle = self.directory.idle_entries() if self.directory.complete else []
        if idle:
            reason = "these match no key, or declare a secret or an id that a stored key has"
            log("keys_in_config_unused", LogLevel.warn, names=", ".join(idle), reason=reason)

    def load(self) -> Standing:
        """Blocks. Raises StoreError."""
        now = self.clock.seconds()
        standing = read_standing(self.stores, self.config, now, self.metrics)
        self._note_config(self.config, the_service("start").did(now, "restarted", "config"), False)
        return standing

    def adopt(self, standing: Standing) -> None:
        self._salt, self._registry = standing.salt, standing.registry
        self._lapsed = False
        self.health.opened()
        count_afresh(self.spending, standing)
        self.configure(self.config)
        self.check_entries()
        self.ledger_writer.start()

    def unavailable(self, error: Exception) -> None:
        self.metrics.store_errors.labels("open").inc()
        if self.health.is_loaded or str(error) != str(self.health.faults.get("open", "")):
            log("accounts_unavailable", LogLevel.error, reason=str(error))
        if not self.health.is_loaded:
            self.health.faults["open"] = error

    async def recover(self) -> None:
        """Loads again, if the store could not be opened or has been away for too long."""
        if not (self.health.is_loaded or self.writer.pending):
            try:
                self.adopt(await self.writer.run(self.load))
                log("accounts_recovered")
            except StoreError as error:
                self.unavailable(error)
        if self.store.revocations.unsaved:
            try:
                await self.write(self.store.revocations.save)
            except Refusal as refusal:
                log("revocations_unsaved", LogLevel.error, reason=refusal.message)

    async def listen(self) -> None:
        """Looks for what other nodes have done. One that is cut off from them serves no key."""
        self._set_lapsed(self.health.has_lapsed(self.config.timeouts.lease_s))
        if self.health.is_loaded:
            self.nodes.look()

    async def administer(
        self, actor: Actor, operation: Callable[[Admin], T], is_long: bool = False
    ) -> T:
        """One at a time, and in force only once it is stored, even if its caller has left.

        A long operation is worked out, and logged, off the reactor.
        """

        async def run(job: Callable[[], R]) -> R:
            return await self.writer.beside("admin", job) if is_long else job()

        async def attempt() -> T:
            if self.store.shared:
                self._hear(await self.writer.run(self.store.news))
            admin = Admin(before := self.directory, self.clock.seconds(), actor)
            result, change = await run(lambda: (operation(admin), admin.finished()))
            version = before.registry.version
            version = await self.writer.run(lambda: self.store.apply(change, version))
            self._registry = before.registry.after(change, version)
            self.configure(self.config)
            await run(lambda: [*map(log_event, change.events)])
            return result

        async def apply() -> T:
            self.health.need_store()
            for _ in range(_ATTEMPTS - 1):
                with suppress(Outdated):
                    return await attempt()
            return await attempt()

        watched: Deferred[T] = Deferred()
        self._changing.run(apply).chainDeferred(watched)
        return await self.health.bounded(watched)

    def audit(self, change: Change) -> None:
        if self._registry is not None:
            self.writer.run(lambda: self.store.apply(change, b"")).addErrback(
                log_failure, "audit_lost"
            )

    def audit_config(self, event: Event) -> None:
        """Adds to the event what has changed in the config."""
        if self._registry is not None:
            noting = self.writer.run(partial(self._note_config, self.config, event, True))
            noting.addErrback(log_failure, "audit_lost")

    def _note_config(self, config: Config, event: Event, always: bool) -> None:
        node = self.nodes.name if self.store.shared else ""
        self.store.note_config(node, snapshot(config, self.admin_token), event, always)

    async def write(self, job: Callable[[], T], flushed: bool = True) -> T:
        """`flushed`: the ledger's rows that wait are stored first."""
        self.health.need_store()
        if flushed:
            await self.ledger_writer.flushed()
        return await self.health.bounded(self.writer.run(job))

    async def adjust(self, changes: Changes) -> Changes:
        """Gives those that were made. Budgets follow, even if the caller has left by then."""

        def follow(result: tuple[Changes, Notice]) -> Changes:
            self._count(result[1])
            return result[0]

        now, watched = self.clock.seconds(), Deferred[Changes]()
        made = self.writer.run(lambda: self.store.adjust(changes, now))
        made.addCallback(follow).chainDeferred(watched)
        return await self.health.bounded(watched)

    async def roll_up(self) -> None:
        now = self.clock.seconds()
        before, more = now - self.config.ledger_days * _DAY_S, self._registry is not None
        while more:
            more = await self.write(lambda: self.store.roll_up(before, now))

    async def close(self) -> None:
        await self.ledger_writer.close()
        await self.spooler.close()
        if self.store.shared and self.health.is_up:
            with suppress(Refusal):
                await self.health.bounded(self.writer.run(self.store.leave), CLOSING_S)
        await self.readers.close()
        await self.health.bounded(self.writer.run(self.store.close), CLOSING_S)

    def _hear(self, news: News) -> None:
        self.health.heard()
        for notice in news.notices:
            self._count(notice)
            for key in notice.forgotten:
                self.on_forget(key)
            for end in notice.ended:
                self.on_end(end)
        self.spending.reserved_elsewhere(
            (who, team, Amount(dollars(n), tokens)) for who, team, n, tokens in news.reserved
        )
        # One with no version has been emptied, and would bring back every revoked own key.
        if news.registry and news.registry.version and not self.stores.checks.installation.lost:
            self._registry = news.registry
            self.configure(self.config)
        self._set_lapsed(False)

    def _count(self, notice: Notice) -> None:
        for spend in notice.spend:
            self.spending.add_to_session(spend.key, spend.session, dollars(spend.cost))
            if spend.kind == "keepalive":
                self.spending.add_replay(spend.developer, dollars(spend.cost), spend.at)
            if spend.payer == "org":
                self.spending.add(
                    spend.developer, spend.team, dollars(spend.cost), spend.at, spend.tokens
                )

    def _set_lapsed(self, lapsed: bool) -> None:
        if lapsed != self._lapsed:
            self._lapsed = lapsed
            self.configure(self.config)
            if lapsed:
                reason = "the database has not answered for timeouts.lease_s, so no key is served"
                log("lease_lapsed", LogLevel.error, reason=reason)
            else:
                log("lease_renewed")

    def _budgets(self, figure: str) -> Iterator[tuple[tuple[str, ...], float]]:
        now = self.clock.seconds()
        for budget in self.directory.budgets(now, idle_too=False):
            if (amount := self.spending.figures(budget, now).get(figure)) is not None:
                team = self.directory.team_of(budget)
                yield (budget.scope, budget.name, budget.period, team), float(amount)
