"""Keeps the directory of keys, and what has been spent, in step with the config and the store."""

import hashlib
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from twisted.internet import defer
from twisted.internet.defer import Deferred, DeferredLock
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from twisted.logger import LogLevel
from twisted.python.failure import Failure

from permafrost.config.history import snapshot
from permafrost.config.schema import NEED_A_RESTART, Config
from permafrost.dialects.refusal import Refusal
from permafrost.ledger.rows import dollars
from permafrost.state.ledger_writer import LedgerWriter
from permafrost.state.opening import count_afresh, read_standing
from permafrost.state.spooler import Spooler
from permafrost.state.worker import Backlog, OverShare, Worker
from permafrost.store.accounts import DEAD_S, FEED_S
from permafrost.store.interface import Damaged, News, Notice, Outdated, Standing, StoreError
from permafrost.store.reports import Reports
from permafrost.store.rows import Changes
from permafrost.store.stores import Stores
from permafrost.store.usage import LedgerReading
from permafrost.telemetry.logs import log, log_failure
from permafrost.telemetry.metrics import Metrics
from permafrost.tenants.admin import Admin
from permafrost.tenants.directory import Directory
from permafrost.tenants.in_flight import Amount
from permafrost.tenants.leases import Lease, unconfirmed
from permafrost.tenants.projects import Projects
from permafrost.tenants.records import Change, Event, Registry
from permafrost.tenants.roles import Actor, the_service
from permafrost.tenants.shares import ASKER
from permafrost.tenants.spending import Spending
from permafrost.transport.clocks import steady
from permafrost.warmth.endings import End

T = TypeVar("T")
R = TypeVar("R")

PATIENT_S = 30
CLOSING_S = 3  # a database that hangs must not hold up a stop
LISTEN_S = 0.5  # between a node's looks at a shared database
GRACE_S = 60  # for which budgets are judged by what was last known
CONFIRM_S = 5  # for the other nodes to confirm a change

_BEAT_S = 5
_DAY_S = 86_400
_ATTEMPTS = 5
# Looks in a row with no answer. Time alone does not tell, since the clock may have jumped.
_MISSED_TO_LAPSE, _MISSED_TO_FAIL = 4, 10


def _digest(config: Config) -> bytes:
    """Of all that a reload puts in force. Nodes may keep the same files in different folders."""
    values = [getattr(config, f.name) for f in fields(config) if f.name not in NEED_A_RESTART]
    text = msgspec.json.encode(values, enc_hook=lambda v: v.name if isinstance(v, Path) else str(v))
    return hashlib.sha256(text).digest()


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
        self.faults: dict[str, BaseException] = {}  # by what found each
        self.spending = Spending(config.time_zone)
        self.projects = Projects()
        self.admin_token = secrets.token_bytes(32)
        self.own_secret = secrets.token_bytes(32)
        self._salt = secrets.token_bytes(32)
        self._registry: Registry | None = None
        self._changing = DeferredLock()
        self._heard_at = self._beat_at = steady(clock).seconds()
        self._looks_missed = 0
        self._name = f"{socket.gethostname()}:{config.state_dir}"
        self._confirmed: Lease | None = None
        self._lapsed = False
        self._is_looking = False
        self.configure(config)
        labels = "scope", "name", "period", "team"
        for unit in ("usd", "tokens"):
            for name, text in (("limit", "A budget."), ("spent", "Spent of it.")):
                read = partial(self._budgets, f"{name}_{unit}")
                metrics.watch_each(f"budget_{name}_{unit}", text, labels, read)
        metrics.watch("store_up", "1 while the ledger's database answers.", lambda: self.healthy)

    @property
    def healthy(self) -> bool:
        return self.ledger_writer.healthy and not (self.is_cut_off or self.faults)

    @property
    def fault(self) -> str | None:
        """In a word, as `StoreError.fault` has it."""
        errors = *self.faults.values(), self.ledger_writer.error
        words = (getattr(error, "fault", StoreError.fault) for error in errors)
        telling = next((word for word in words if word != StoreError.fault), StoreError.fault)
        return None if self.healthy else telling

    @property
    def is_loaded(self) -> bool:
        return self._registry is not None and not self._has_missed_feed

    @property
    def is_cut_off(self) -> bool:
        return self._looks_missed >= _MISSED_TO_FAIL

    @property
    def is_stale(self) -> bool:
        """Whether other nodes may have spent much that this one does not know of."""
        ledger, now = self.ledger_writer, steady(self.clock).seconds()
        # A database that takes no rows takes none of theirs either, however well it reads.
        unwritten = not ledger.healthy and now - ledger.failing_since > GRACE_S
        return (self.store.shared and unwritten) or self._is_deaf

    @property
    def _unheard_s(self) -> float:
        return steady(self.clock).seconds() - self._heard_at

    @property
    def _is_deaf(self) -> bool:
        return self.is_cut_off and self._unheard_s > GRACE_S

    @property
    def _has_missed_feed(self) -> bool:
        """Whether the store has been away for most of the time that its feed is kept."""
        return self._is_deaf and self._unheard_s > FEED_S / 2

    def configure(self, config: Config) -> None:
        self.config, self._config_digest = config, _digest(config)
        self.directory = Directory(
            config, self._registry, self._salt, self.admin_token, self._lapsed
        )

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
        self._heard_at, self._looks_missed, self._lapsed = steady(self.clock).seconds(), 0, False
        self.faults.pop("open", None)
        count_afresh(self.spending, standing)
        self.configure(self.config)
        self.check_entries()
        self.ledger_writer.start()

    def unavailable(self, error: Exception) -> None:
        self.metrics.store_errors.labels("open").inc()
        if self.is_loaded or str(error) != str(self.faults.get("open", "")):
            log("accounts_unavailable", LogLevel.error, reason=str(error))
        if not self.is_loaded:
            self.faults["open"] = error

    async def recover(self) -> None:
        """Loads again, if the store could not be opened or has been away for too long."""
        if not (self.is_loaded or self.writer.pending):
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
        """Looks for what other nodes have done. It does not wait, since the database may hang."""
        now, lease_s = self.clock.seconds(), self.config.timeouts.lease_s
        self._set_lapsed(self._looks_missed >= _MISSED_TO_LAPSE and self._unheard_s >= lease_s)
        if self._registry is None or self._has_missed_feed:
            return
        self._looks_missed += 1
        if self._is_looking:
            return
        steady_now = steady(self.clock).seconds()
        beats, self._is_looking = steady_now - self._beat_at >= _BEAT_S, True
        self._beat_at = steady_now if beats else self._beat_at
        # The node goes on hearing for a while after its last beat, so its word is for longer.
        until, last = now + lease_s + DEAD_S, self._confirmed
        lease = Lease(self._name, self._registry.version, until, self._config_digest)

        def look() -> News:
            if beats:
                self.store.beat(now)
            if beats or not last or (last.version, last.config) != (lease.version, lease.config):
                self.store.renew(lease, now, first=last is None)
                self._confirmed = lease
            return self.store.news()

        def failed(failure: Failure) -> None:
            failure.trap(StoreError, Backlog)
            self.metrics.store_errors.labels("accounts").inc()

        looking = self.writer.run(look).addCallbacks(self._hear, failed)
        looking.addErrback(log_failure, "background_error")
        looking.addBoth(lambda _: setattr(self, "_is_looking", False))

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
            self._need_store()
            for _ in range(_ATTEMPTS - 1):
                with suppress(Outdated):
                    return await attempt()
            return await attempt()

        watched: Deferred[T] = Deferred()
        self._changing.run(apply).chainDeferred(watched)
        return await self._bounded(watched)

    async def await_nodes(self, reloaded: bool = False) -> list[Lease]:
        """Waits for every node to have this one's registry, or config. Gives those that do not."""
        version, deadline = (
            self.directory.registry.version,
            steady(self.clock).seconds() + CONFIRM_S,
        )
        while self.store.shared:
            leases, latest = await self._bounded(self.writer.run(self.store.leases))
            wanted = [self._config_digest] if reloaded else [version, latest]
            behind = unconfirmed(leases, wanted, self.clock.seconds())
            if not behind or steady(self.clock).seconds() >= deadline:
                return behind
            await deferLater(self.clock, LISTEN_S / 2)
        return []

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
        node = self._name if self.store.shared else ""
        self.store.note_config(node, snapshot(config, self.admin_token), event, always)

    async def read(self, job: Callable[[], T]) -> T:
        self._need_store()
        await self.ledger_writer.flushed()
        return await self._bounded(self.reader.run(job, ASKER.get()))

    async def glance(self, job: Callable[[LedgerReading], T], seconds: float) -> T:
        """A short read of one key's figures. It waits for no report, and for no failing writer."""

        def read() -> T:
            with self.stores.glances.reading() as ledger:
                return job(ledger)

        async def once_stored() -> T:
            if self.ledger_writer.healthy:
                await self.ledger_writer.flushed()
            return await self.glancer.run(read, ASKER.get())

        self._need_store()
        if self.is_cut_off:
            raise Refusal(503, "The store failed: it does not answer.", retry_after=10)
        return await self._bounded(Deferred.fromCoroutine(once_stored()), seconds)

    async def survey(self, job: Callable[[Reports], T]) -> T:
        """A long read that nobody waits for. It has a thread of its own, so it holds up no view."""
        self._need_store()
        await self.ledger_writer.flushed()
        return await self._bounded(self.surveyor.run(lambda: job(self.stores.surveys)))

    async def write(self, job: Callable[[], T], flushed: bool = True) -> T:
        """`flushed`: the ledger's rows that wait are stored first."""
        self._need_store()
        if flushed:
            await self.ledger_writer.flushed()
        return await self._bounded(self.writer.run(job))

    async def adjust(self, changes: Changes) -> Changes:
        """Gives those that were made. Budgets follow, even if the caller has left by then."""

        def follow(result: tuple[Changes, Notice]) -> Changes:
            self._count(result[1])
            return result[0]

        now, watched = self.clock.seconds(), Deferred[Changes]()
        made = self.writer.run(lambda: self.store.adjust(changes, now))
        made.addCallback(follow).chainDeferred(watched)
        return await self._bounded(watched)

    async def roll_up(self) -> None:
        now = self.clock.seconds()
        before, more = now - self.config.ledger_days * _DAY_S, self._registry is not None
        while more:
            more = await self.write(lambda: self.store.roll_up(before, now))

    async def close(self) -> None:
        await self.ledger_writer.close()
        await self.spooler.close()
        if self.store.shared and self.healthy:
            with suppress(Refusal):
                await self._bounded(self.writer.run(self.store.leave), CLOSING_S)
        await self._bounded(self.reader.run(self.reports.close), CLOSING_S)
        await self._bounded(self.glancer.run(self.stores.glances.close), CLOSING_S)
        await self._bounded(self.surveyor.run(self.stores.surveys.close), CLOSING_S)
        await self._bounded(self.writer.run(self.store.close), CLOSING_S)

    def _hear(self, news: News) -> None:
        self._heard_at, self._looks_missed = steady(self.clock).seconds(), 0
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

    def _need_store(self) -> None:
        if self._registry is None:
            raise Refusal(503, "The store cannot be opened; the service's log says why.", 10)
        if self.stores.checks.installation.lost:
            raise Refusal(
                503, "The store was deleted or replaced; the service's log says more.", 10
            )

    async def _bounded(self, job: Deferred[T], seconds: float = PATIENT_S) -> T:
        try:
            return await job.addTimeout(seconds, self.clock)
        except OverShare:
            raise Refusal(429, "You have too many reports waiting.", retry_after=5) from None
        except (StoreError, Backlog, defer.TimeoutError) as error:
            self.metrics.store_errors.labels("accounts").inc()
            if isinstance(error, Damaged):  # until a scan finds it whole
                self.faults["scan"] = error
            reason = str(error) if isinstance(error, StoreError) else "it did not answer in time"
            raise Refusal(503, f"The store failed: {reason}.", retry_after=10) from None
