"""The config that is in force, and its replacement while streams go on."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from twisted.internet.defer import Deferred, DeferredLock
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel

from permafrost.config.schema import NEED_A_RESTART, Config
from permafrost.dialects.refusal import Refusal
from permafrost.settings.reader import ConfigError
from permafrost.state.accounts import Accounts
from permafrost.state.worker import Worker
from permafrost.telemetry.logs import log
from permafrost.telemetry.metrics import Metrics
from permafrost.tenants.records import Change, Event
from permafrost.tenants.roles import Actor
from permafrost.transport.client import Connector


@dataclass(frozen=True)
class Setup:
    """A request keeps the setup that it began with."""

    config: Config
    connectors: Mapping[str, Connector]


@dataclass(eq=False)
class LiveConfig:
    """`read` gives the config afresh, and `connect` the connectors for one. Both may block.

    `amend` lays the probe's findings over a config.
    """

    read: Callable[[], Config]
    connect: Callable[[Config], Mapping[str, Connector]]
    amend: Callable[[Config], None]
    accounts: Accounts
    worker: Worker
    clock: IReactorTime
    metrics: Metrics

    def __post_init__(self) -> None:
        self.on_change: Callable[[Config], None] = lambda config: None
        self._reloading = DeferredLock()
        self._use(self._set_up(self.accounts.config))

    @property
    def config(self) -> Config:
        return self.setup.config

    def reload(self, actor: Actor) -> Deferred[list[str]]:
        """Gives the settings that have changed but wait for a restart. Fails with Refusal."""
        return self._reloading.run(self._reload, actor)

    async def close(self) -> None:
        for connector in self.setup.connectors.values():
            await connector.close()

    async def _reload(self, actor: Actor) -> list[str]:
        old = self.setup
        kept = {name: getattr(old.config, name) for name in NEED_A_RESTART}

        def prepare() -> tuple[Setup, list[str]]:
            config = self.read()
            waiting = [name for name, value in kept.items() if getattr(config, name) != value]
            return replace(self._set_up(config), config=replace(config, **kept)), waiting

        try:
            setup, waiting = await self.worker.run(prepare)
        except ConfigError as error:
            self._log("reload_refused", actor, LogLevel.error, reason=str(error))
            # The reason may quote a secret that is in the wrong place, and viewers read the audit.
            line = re.search(r", line (\d+): ", str(error))
            self.accounts.audit(
                Change(events=[self._event("reload_refused", actor, line=line and line[1])])
            )
            raise Refusal(400, f"The old config stays in force. {error}") from None
        self._use(setup)
        for connector in old.connectors.values():
            connector.close()
        self._log("reloaded", actor, LogLevel.info, needs_restart=", ".join(waiting))
        self.accounts.audit_config(self._event("reloaded", actor, needs_restart=", ".join(waiting)))
        return waiting

    def _set_up(self, config: Config) -> Setup:
        """Blocks."""
        for upstream in config.upstreams.values():
            upstream.load()
        return Setup(config, self.connect(config))

    def _use(self, setup: Setup) -> None:
        self.amend(setup.config)
        self.setup = setup
        self.accounts.configure(setup.config)
        self.accounts.check_entries()
        self.metrics.declare({name: u.profile for name, u in setup.config.upstreams.items()})
        self.on_change(setup.config)

    def _log(self, action: str, actor: Actor, level: object, **details: str) -> None:
        self.metrics.reloads.labels(action.removeprefix("reload_")).inc()
        log(action, level, source=actor.address, **details)

    def _event(self, action: str, actor: Actor, **details: str | None) -> Event:
        given = {name: value for name, value in details.items() if value}
        return actor.did(self.clock.seconds(), action, "config", given)
