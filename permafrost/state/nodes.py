"""This node among those that share a database: it hears what they do, and says what it has."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

import msgspec
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from twisted.python.failure import Failure

from permafrost.config.schema import NEED_A_RESTART, Config
from permafrost.state.store_health import StoreHealth
from permafrost.state.worker import Backlog, Worker
from permafrost.store.accounts import DEAD_S
from permafrost.store.interface import News, StoreError
from permafrost.store.stores import Stores
from permafrost.telemetry.logs import log_failure
from permafrost.telemetry.metrics import Metrics
from permafrost.tenants.leases import Lease, unconfirmed
from permafrost.transport.clocks import steady

LISTEN_S = 0.5  # between a node's looks at a shared database
CONFIRM_S = 5  # for the other nodes to confirm a change

_BEAT_S = 5


@dataclass(eq=False)
class Nodes:
    name: str
    stores: Stores
    writer: Worker
    health: StoreHealth
    hear: Callable[[News], object]
    clock: IReactorTime
    metrics: Metrics

    def __post_init__(self) -> None:
        self._beat_at = steady(self.clock).seconds()
        self._confirmed: Lease | None = None
        self._is_looking = False

    def configure(self, config: Config, version: bytes) -> None:
        """What this node has in force. `version` is the registry's."""
        self._config, self._version = _digest(config), version
        self._lease_s = config.timeouts.lease_s

    def look(self) -> None:
        """It does not wait, since the database may hang."""
        self.health.asked()
        if self._is_looking:
            return
        now, steady_now = self.clock.seconds(), steady(self.clock).seconds()
        beats, self._is_looking = steady_now - self._beat_at >= _BEAT_S, True
        self._beat_at = steady_now if beats else self._beat_at
        # The node goes on hearing for a while after its last beat, so its word is for longer.
        until, last = now + self._lease_s + DEAD_S, self._confirmed
        lease = Lease(self.name, self._version, until, self._config)

        def look() -> News:
            if beats:
                self.stores.accounts.beat(now)
            if beats or not last or (last.version, last.config) != (lease.version, lease.config):
                self.stores.leases.renew(lease, now, first=last is None)
                self._confirmed = lease
            return self.stores.accounts.news()

        def failed(failure: Failure) -> None:
            failure.trap(StoreError, Backlog)
            self.metrics.store_errors.labels("accounts").inc()

        looking = self.writer.run(look).addCallbacks(self.hear, failed)
        looking.addErrback(log_failure, "background_error")
        looking.addBoth(lambda _: setattr(self, "_is_looking", False))

    async def behind(self, reloaded: bool = False) -> list[Lease]:
        """Waits for every node to have this one's registry, or config. Gives those that do not."""
        version, deadline = self._version, steady(self.clock).seconds() + CONFIRM_S
        while self.stores.accounts.shared:
            leases, latest = await self.health.bounded(self.writer.run(self.stores.leases.others))
            wanted = [self._config] if reloaded else [version, latest]
            behind = unconfirmed(leases, wanted, self.clock.seconds())
            if not behind or steady(self.clock).seconds() >= deadline:
                return behind
            await deferLater(self.clock, LISTEN_S / 2)
        return []


def _digest(config: Config) -> bytes:
    """Of all that a reload puts in force. Nodes may keep the same files in different folders."""
    values = [getattr(config, f.name) for f in fields(config) if f.name not in NEED_A_RESTART]
    text = msgspec.json.encode(values, enc_hook=lambda v: v.name if isinstance(v, Path) else str(v))
    return hashlib.sha256(text).digest()
