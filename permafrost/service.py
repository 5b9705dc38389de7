"""Starts the listeners and the background work, and stops them in an order that loses nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from twisted.application.service import Service
from twisted.internet import defer
from twisted.internet.defer import Deferred, maybeDeferred
from twisted.internet.endpoints import serverFromString
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import LoopingCall, deferLater
from twisted.logger import LogLevel
from twisted.python.failure import Failure

from permafrost import __version__
from permafrost.api.scrape import MetricsRoutes
from permafrost.config.schema import Config
from permafrost.dialects.refusal import Refusal
from permafrost.jobs.keepalive import Keepalive
from permafrost.proxy.exchange import Proxy
from permafrost.settings.reader import ConfigError
from permafrost.settings.spelling import counted
from permafrost.state.accounts import Accounts
from permafrost.state.findings import StoredFindings
from permafrost.state.folder import admin_token, make_private, metrics_token, own_secret
from permafrost.state.lineages import Lineages
from permafrost.state.live_config import LiveConfig
from permafrost.state.worker import Worker
from permafrost.store.interface import Replaced, StoreError, UnknownSchema
from permafrost.store.stores import mix_up
from permafrost.telemetry.logs import log, log_error
from permafrost.telemetry.traces import Traces
from permafrost.tenants.roles import the_service
from permafrost.transport import descriptors, shortcuts
from permafrost.transport.clocks import steady
from permafrost.transport.listener import Site

BACKLOG = 4096
ENOUGH = 0.9  # of limits.connections, below which the operator is warned
LAST_WORD_S = 2  # for the error events of interrupted streams to leave


class StartError(SystemExit):
    """Ends the process with status 1 and the message, and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"permafrost: {message}")


Job = Callable[[], object]  # which may give something to wait for


@dataclass(eq=False, kw_only=True)
class Permafrost(Service):
    """`chores` are run at the start, and then every so many seconds. `closers` are run in order."""

    reactor: Any
    clock: IReactorTime
    live: LiveConfig
    accounts: Accounts
    open_stores: Callable[[], None]
    site: Site
    metrics_site: Site
    proxy: Proxy
    keepalive: Keepalive
    traces: Traces
    chores: Sequence[tuple[float, Job]]
    closers: Sequence[Job]
    workers: Sequence[Worker]

    def __post_init__(self) -> None:
        self.ports: list[Any] = []
        self._loops: list[LoopingCall] = []
        self._chores: set[Deferred[None]] = set()

    @property
    def config(self) -> Config:
        return self.live.config

    def hang_up(self) -> None:
        Deferred.fromCoroutine(_guarded(lambda: self.live.reload(the_service("SIGHUP"))))

    def privilegedStartService(self) -> None:
        self._fit(self.config)
        self._listen("listen", self.config.listen, self.site)
        self._listen("metrics_listen", self.config.metrics_listen, self.metrics_site)

    def startService(self) -> None:
        super().startService()
        self.open_stores()
        self.traces.start()
        for worker in self.workers:
            worker.start()
        self.live.on_change = self._apply
        for seconds, chore in self.chores:
            self._every(seconds, chore)
        listen, metrics = (_address(port) for port in self.ports)
        log(
            "started",
            version=__version__,
            listen=listen,
            metrics=metrics,
            upstream=self.config.upstream.shown_url,
            mode=self.config.mode,
            state_dir=str(self.config.state_dir),
        )
        self._warn_of_room(self.config)

    def stopService(self) -> Deferred[None]:
        super().stopService()
        return Deferred.fromCoroutine(self._stop())

    async def _stop(self) -> None:
        log("draining", open_streams=len(self.proxy.open))
        self.keepalive.close()
        if self.accounts.store.shared and self.config.timeouts.lame_duck_s:
            self.site.leaving = True
            await deferLater(self.clock, self.config.timeouts.lame_duck_s)
        await maybeDeferred(self.ports[0].stopListening)
        if not await self._drained(self.site, self.config.timeouts.drain_s):
            self.proxy.interrupt()
            if not await self._drained(self.site, LAST_WORD_S):
                self.site.abort()
                await self.site.drain()
        await maybeDeferred(self.ports[1].stopListening)
        self.metrics_site.abort()
        await self.metrics_site.drain()
        for loop in self._loops:
            loop.stop()
        for chore in list(self._chores):
            chore.cancel()
        # Each of these runs behind whatever its worker has still to write.
        for close in self.closers:
            await _guarded(close)
        for worker in self.workers:
            worker.stop()
        log("stopped")

    async def _drained(self, site: Site, seconds: float) -> bool:
        try:
            await site.drain().addTimeout(seconds, self.clock)
        except defer.TimeoutError:
            return False
        return True

    def _listen(self, setting: str, endpoint: str, site: Site) -> None:
        takes_backlog = endpoint.startswith(("tcp:", "tcp6:", "ssl:", "unix:"))
        backlog = f":backlog={BACKLOG}" if takes_backlog and "backlog=" not in endpoint else ""
        results: list[Any] = []
        server = maybeDeferred(serverFromString, self.reactor, endpoint + backlog)
        server.addCallback(lambda server: server.listen(site)).addBoth(results.append)
        if not results or isinstance(results[0], Failure):
            error = results[0].value if results else "this kind of endpoint is not supported"
            raise StartError(f"{setting} {endpoint}: {getattr(error, 'socketError', error)}")
        shortcuts.shorten_writes(results[0])
        site.door.guard(results[0])
        self.ports.append(results[0])

    def _apply(self, config: Config) -> None:
        self.site.timeouts, before = config.timeouts, self.site.limits
        self._fit(config)
        if self.site.limits != before:
            self._warn_of_room(config)

    def _fit(self, config: Config) -> None:
        fitting = descriptors.make_room(
            self.reactor, config.limits.connections, len(config.upstreams)
        )
        self.site.limits = replace(config.limits, connections=fitting)

    def _warn_of_room(self, config: Config) -> None:
        fitting, wanted = self.site.limits.connections, config.limits.connections
        if fitting < ENOUGH * wanted:
            needed = descriptors.needed_for(wanted, len(config.upstreams))
            reason = (
                f"the limit on open files leaves room for {counted(fitting, 'connection')}: "
                f"raise it to {needed}, or lower limits.connections"
            )
            log("few_descriptors", LogLevel.warn, reason=reason)

    def _every(self, seconds: float, job: Job) -> None:
        def run() -> Deferred[None]:
            chore = Deferred.fromCoroutine(_guarded(job))
            self._chores.add(chore)
            return chore.addBoth(lambda _: self._chores.discard(chore))

        loop = LoopingCall(run)
        loop.clock = steady(self.clock)
        loop.start(seconds)
        self._loops.append(loop)


def open_stores(
    accounts: Accounts, findings: StoredFindings, lineages: Lineages, scraping: MetricsRoutes
) -> None:
    """Runs before the reactor does. A store that fails is done without, and tried again."""
    config, folder = accounts.config, accounts.config.state_dir
    try:
        make_private(folder)
        accounts.admin_token = (config.admin_token or "").encode() or admin_token(folder)
        accounts.own_secret = own_secret(folder)
        scraper = (config.metrics.token or "").encode() or metrics_token(folder)
    except ConfigError as error:
        raise StartError(str(error)) from None
    scraping.tokens = (scraper, accounts.admin_token)
    if mistake := mix_up(config):
        raise StartError(mistake)
    accounts.configure(config)
    for open_store, failed in (
        (lambda: accounts.adopt(accounts.load()), accounts.unavailable),
        (findings.load, accounts.unavailable),
        (lineages.store.open, partial(lineages.failed, "open")),
    ):
        try:
            open_store()
        except UnknownSchema as error:
            where = "" if config.database else f" in {folder}"
            raise StartError(f"cannot use the database{where}: {error}") from None
        except Replaced as error:
            raise StartError(str(error)) from None
        except StoreError as error:
            failed(error)


async def _guarded(job: Job) -> None:
    """For work that nobody waits on. A looping call would stop for good after one exception."""
    try:
        await maybeDeferred(job)
    except (Refusal, defer.CancelledError):
        pass  # a refusal has been logged or counted where it arose
    except Exception as error:
        log_error("background_error", error)


def _address(port: Any) -> str:
    address = port.getHost()
    return f"{address.host}:{address.port}" if hasattr(address, "port") else str(address)
