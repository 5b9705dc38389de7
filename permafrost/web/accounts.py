"""Keeps the directory of keys, and what has been spent, in step with the config and the store."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from twisted.internet import defer
from twisted.internet.defer import Deferred, DeferredLock
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel

from permafrost.config.settings import Config
from permafrost.dialects.refusal import Refusal
from permafrost.ledger.rows import dollars
from permafrost.store.interface import AccountStore, StoreError
from permafrost.tenants import periods
from permafrost.tenants.admin import Admin
from permafrost.tenants.directory import Directory
from permafrost.tenants.records import Change, Registry
from permafrost.tenants.spending import Spending
from permafrost.warmth.cache_objects import CacheObject
from permafrost.web.ledger import Ledger
from permafrost.web.logs import log, log_failure
from permafrost.web.metrics import Metrics
from permafrost.web.worker import Backlog, Worker

T = TypeVar("T")

PATIENT_S = 30
# At the start, the spend of this many of the dearest sessions is read, from this far back.
SESSIONS, SESSION_DAYS = 10_000, 14

_DAY_S = 86_400


@dataclass(frozen=True)
class Loaded:
    salt: bytes
    registry: Registry
    spent: dict[float, list[dict[str, Any]]]  # since the month began, and since midnight
    sessions: list[dict[str, Any]]
    cache_objects: list[CacheObject]


class Accounts:
    def __init__(
        self,
        config: Config,
        store: AccountStore,
        writer: Worker,
        reader: Worker,
        clock: IReactorTime,
        metrics: Metrics,
    ) -> None:
        self.store = store
        self.on_load: Callable[[list[CacheObject]], None] = lambda objects: None
        self.ledger = Ledger(store, writer, clock, metrics)
        self.spending = Spending(config.time_zone)
        self.admin_token = secrets.token_bytes(32)
        self._salt = secrets.token_bytes(32)
        self._registry: Registry | None = None
        self._writer = writer
        self._reader = reader
        self._clock = clock
        self._metrics = metrics
        self._changing = DeferredLock()
        self.configure(config)
        labels = "scope", "name", "period"
        metrics.watch_each("budget_limit_usd", "A budget.", labels, partial(self._budgets, False))
        metrics.watch_each("budget_spent_usd", "Spent of it.", labels, partial(self._budgets, True))

    def configure(self, config: Config) -> None:
        self.directory = Directory(config, self._registry, self._salt, self.admin_token)

    def check_entries(self) -> None:
        idle = self.directory.idle_entries() if self.directory.complete else []
        if idle:
            reason = "these match no key, or declare a secret or an id that a stored key has"
            log("keys_in_config_unused", LogLevel.warn, names=", ".join(idle), reason=reason)

    def load(self) -> Loaded:
        """Blocks. Raises StoreError."""
        now, zone = self._clock.seconds(), self.directory.config.time_zone
        today = periods.day_of(now, zone)
        month, day = (
            periods.start_of(d, zone) for d in (periods.first_day("monthly", today), today)
        )
        salt, registry = self.store.open()
        spent = {
            span[0]: self.store.sums(("developer", "team"), span, {"payer": "org"})
            for span in ((month, day), (day, periods.end_of(today, zone)))
        }
        recent = now - SESSION_DAYS * _DAY_S, now + _DAY_S
        sessions = self.store.sums(("key", "session"), recent, {}, SESSIONS)
        return Loaded(salt, registry, spent, sessions, self.store.cache_objects())

    def adopt(self, loaded: Loaded) -> None:
        self._salt, self._registry = loaded.salt, loaded.registry
        for at, rows in loaded.spent.items():
            for row in rows:
                self.spending.add(row["developer"], row["team"], dollars(row["cost"]), at)
        for row in loaded.sessions:
            self.spending.add_to_session(row["key"], row["session"], dollars(row["cost"]))
        self.configure(self.directory.config)
        self.check_entries()
        self.ledger.start()
        self.on_load(loaded.cache_objects)

    def unavailable(self, error: Exception) -> None:
        self._metrics.store_errors.labels("open").inc()
        log("accounts_unavailable", LogLevel.error, reason=str(error))

    async def recover(self) -> None:
        """Try again, if the store could not be opened at the start."""
        if self._registry is None and not self._writer.pending:
            try:
                self.adopt(await self._writer.run(self.load))
                log("accounts_recovered")
            except StoreError:
                self._metrics.store_errors.labels("open").inc()

    async def administer(self, source: str, operation: Callable[[Admin], T]) -> T:
        """One at a time, and in force only once it is stored, even if its caller has left."""

        async def apply() -> T:
            self._need_store()
            admin = Admin(self.directory, self._clock.seconds(), source)
            result = operation(admin)
            await self._writer.run(lambda: self.store.apply(admin.change))
            self._registry = self.directory.registry.after(admin.change)
            self.configure(self.directory.config)
            for event in admin.change.events:
                log("admin", action=event.action, subject=event.subject, source=source)
            return result

        applied: Deferred[T] = self._changing.run(lambda: Deferred.fromCoroutine(apply()))
        watched: Deferred[T] = Deferred()
        applied.chainDeferred(watched)
        return await self._bounded(watched)

    def audit(self, change: Change) -> None:
        if self._registry is not None:
            self._writer.run(lambda: self.store.apply(change)).addErrback(log_failure, "audit_lost")

    async def read(self, job: Callable[[], T]) -> T:
        self._need_store()
        await self.ledger.flushed()
        return await self._bounded(self._reader.run(job))

    async def write(self, job: Callable[[], T]) -> T:
        self._need_store()
        await self.ledger.flushed()
        return await self._bounded(self._writer.run(job))

    async def roll_up(self) -> None:
        before = self._clock.seconds() - self.directory.config.ledger_days * _DAY_S
        more = self._registry is not None
        while more:
            more = await self.write(lambda: self.store.roll_up(before))

    async def close(self) -> None:
        await self.ledger.close()
        await self._bounded(self._reader.run(self.store.close_reader))
        await self._bounded(self._writer.run(self.store.close))

    def _budgets(self, spent: bool) -> Iterator[tuple[tuple[str, ...], float]]:
        now = self._clock.seconds()
        for budget in self.directory.budgets(now, idle_too=False):
            amount = self.spending.spent(budget, now) if spent else budget.limit
            yield (budget.scope, budget.name, budget.period), float(amount)

    def _need_store(self) -> None:
        if self._registry is None:
            raise Refusal(503, "The store cannot be opened; the service's log says why.", 10)

    async def _bounded(self, job: Deferred[T]) -> T:
        try:
            return await job.addTimeout(PATIENT_S, self._clock)
        except (StoreError, Backlog, defer.TimeoutError) as error:
            self._metrics.store_errors.labels("accounts").inc()
            reason = str(error) if isinstance(error, StoreError) else "it did not answer in time"
            raise Refusal(503, f"The store failed: {reason}.", retry_after=10) from None
