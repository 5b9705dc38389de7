"""Starts the listeners and the background work, and stops them in an order that loses nothing."""

import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twisted.application.service import Service
from twisted.internet import defer
from twisted.internet.defer import Deferred, maybeDeferred
from twisted.internet.endpoints import serverFromString
from twisted.internet.task import LoopingCall
from twisted.python.failure import Failure

from permafrost import __version__
from permafrost.config.settings import Config
from permafrost.store.interface import NewerSchema, Store, StoreError
from permafrost.web.exchange import Exchange, Parts
from permafrost.web.logs import log, log_error
from permafrost.web.routes import Routes
from permafrost.web.site import Site
from permafrost.web.worker import Worker

BACKLOG = 4096
LAG_INTERVAL_S = 0.25
SWEEP_INTERVAL_S = 600
LAST_WORD_S = 2  # for the error events of interrupted streams to leave


class StartError(SystemExit):
    """Ends the process with status 1 and the message, and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"permafrost: {message}")


@dataclass(eq=False)
class Permafrost(Service):
    reactor: Any
    config: Config
    parts: Parts
    store: Store
    routes: Routes
    site: Site
    metrics_site: Site
    exchanges: set[Exchange]
    workers: Sequence[Worker]

    def __post_init__(self) -> None:
        self.ports: list[Any] = []
        self._loops: list[LoopingCall] = []
        self._ticked_at = 0.0

    def privilegedStartService(self) -> None:
        _raise_descriptor_limit(2 * self.config.limits.connections + 256)
        self._listen("listen", self.config.listen, self.site)
        self._listen("metrics_listen", self.config.metrics_listen, self.metrics_site)

    def startService(self) -> None:
        super().startService()
        self.routes.salt = self._open_store()
        for worker in self.workers:
            worker.start()
        self._every(LAG_INTERVAL_S, self._measure_lag)
        self._every(SWEEP_INTERVAL_S, lambda: Deferred.fromCoroutine(self._sweep()))
        listen, metrics = (_address(port) for port in self.ports)
        log(
            "started",
            version=__version__,
            listen=listen,
            metrics=metrics,
            upstream=self.config.upstream.base_url,
            mode=self.config.mode,
            state_dir=str(self.config.state_dir),
        )

    def stopService(self) -> Deferred[None]:
        super().stopService()
        return Deferred.fromCoroutine(self._stop())

    async def _stop(self) -> None:
        log("draining", open_streams=len(self.exchanges))
        await maybeDeferred(self.ports[0].stopListening)
        if not await self._drained(self.site, self.config.timeouts.drain_s):
            for exchange in list(self.exchanges):
                exchange.interrupt()
            if not await self._drained(self.site, LAST_WORD_S):
                self.site.abort()
                await self.site.drain()
        await maybeDeferred(self.ports[1].stopListening)
        self.metrics_site.abort()
        await self.metrics_site.drain()
        for loop in self._loops:
            loop.stop()
        await self._sweep(recordings_only=True)  # it runs behind any record still to be written
        await self.parts.lineages.close()
        await self.parts.connector.close()
        for worker in self.workers:
            worker.stop()
        log("stopped")

    async def _drained(self, site: Site, seconds: float) -> bool:
        try:
            await site.drain().addTimeout(seconds, self.parts.clock)
        except defer.TimeoutError:
            return False
        return True

    def _listen(self, setting: str, endpoint: str, site: Site) -> None:
        takes_backlog = endpoint.startswith(("tcp:", "tcp6:", "ssl:", "unix:"))
        full = (
            f"{endpoint}:backlog={BACKLOG}"
            if takes_backlog and "backlog=" not in endpoint
            else endpoint
        )
        results: list[Any] = []
        maybeDeferred(lambda: serverFromString(self.reactor, full).listen(site)).addBoth(
            results.append
        )
        if not results or isinstance(results[0], Failure):
            error = results[0].value if results else "this kind of endpoint is not supported"
            raise StartError(f"{setting} {endpoint}: {getattr(error, 'socketError', error)}")
        self.ports.append(results[0])

    def _open_store(self) -> bytes:
        """Runs before the reactor does. Without a store, lineages last until the next restart."""
        folder = self.config.state_dir
        _make_private(folder)
        try:
            return self.store.salt()
        except NewerSchema as error:
            raise StartError(f"cannot use the database in {folder}: {error}") from None
        except StoreError as error:
            self.parts.lineages.failed("open", error)
            return secrets.token_bytes(32)

    def _every(self, seconds: float, job: Any) -> None:
        loop = LoopingCall(job)
        loop.clock = self.parts.clock
        loop.start(seconds)
        self._loops.append(loop)

    def _measure_lag(self) -> None:
        now = self.parts.clock.seconds()
        if self._ticked_at:
            self.parts.metrics.reactor_lag.observe(max(0, now - self._ticked_at - LAG_INTERVAL_S))
        self._ticked_at = now

    async def _sweep(self, recordings_only: bool = False) -> None:
        try:  # a looping call stops for good after one exception
            if not recordings_only:
                await self.parts.lineages.sweep()
            await self.parts.recorder.sweep()
        except Exception as error:
            log_error("sweep_failed", error)


def _make_private(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError as error:
        raise StartError(f"cannot use state_dir {folder}: {error.strerror}") from None


def _address(port: Any) -> str:
    address = port.getHost()
    return f"{address.host}:{address.port}" if hasattr(address, "port") else str(address)


def _raise_descriptor_limit(wanted: int) -> None:
    """A stream needs two descriptors, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):  # macOS refuses more than its own ceiling
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
