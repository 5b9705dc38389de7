"""Every setting, with its type and default. docs/settings.md says what each is for."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

from permafrost.align.plan import LateTools, Mode, ModeSetting, Plan, Share, plan_for
from permafrost.align.rule_settings import Changes
from permafrost.align.rules import Rules, configured
from permafrost.dialects.names import DialectName
from permafrost.notices.settings import Notifying
from permafrost.providers.schema import Provider
from permafrost.providers.settings import DEFAULT_PROVIDER, Upstream
from permafrost.settings.reader import Invalid, suggestion
from permafrost.settings.values import (
    Count,
    DatabaseUrl,
    Dollars,
    Endpoint,
    Id,
    Seconds,
    Token,
    between,
)
from permafrost.tenants.addresses import Network
from permafrost.tenants.settings import Policy, Tenancy, near_team
from permafrost.warmth.settings import Coalesce, Keepalive

MIB = 1024 * 1024

_LOOPBACK = re.compile(r"^unix:|:interface=(127(\.\d+){3}|localhost|\\:\\:1)(:|$)")

# These are read once, when the service starts.
NEED_A_RESTART = (
    "listen",
    "metrics_listen",
    "state_dir",
    "log_format",
    "time_zone",
    "lineages",
    "database",
    "admin_token",
    "metrics",
)


@dataclass(frozen=True)
class Timeouts:
    headers_s: Seconds = 30
    body_s: Seconds = 300
    queue_s: Seconds = 120
    connect_s: Seconds = 15
    first_byte_s: Seconds = 900
    silence_s: Seconds = 300
    stalled_client_s: Seconds = 300
    drain_s: Seconds = 60
    lame_duck_s: Annotated[float, between(0, 600)] = 3
    lease_s: Seconds = 60  # for which a node that is cut off from PostgreSQL trusts its keys


@dataclass(frozen=True)
class Limits:
    body_mib: Annotated[int, between(1, 1024)] = 48
    buffered_mib: Count = 1024
    connections: Count = 10_000
    count_tokens_per_minute: Count = 600


@dataclass(frozen=True)
class Lineages:
    retention_days: Annotated[float, between(0.001, 3650)] = 14
    memory_mib: Count = 64
    disk_mib: Count = 1024

    @property
    def retention_s(self) -> float:
        return self.retention_days * 86_400


@dataclass(frozen=True)
class Scraping:
    token: Token | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Described:
    """The part of the file that is read first, since the upstreams go by it."""

    providers: dict[Id, Provider] = field(default_factory=dict)


@dataclass(frozen=True)
class Config(Tenancy):
    listen: Endpoint = "tcp:8787:interface=127.0.0.1"
    metrics_listen: Endpoint = "tcp:9787:interface=127.0.0.1"
    state_dir: Path = Path("~/.permafrost")
    log_format: Literal["text", "json"] = "text"
    late_tools: LateTools = "auto"
    probe: Literal["off", "auto"] = "off"
    probe_monthly_usd: Dollars = Decimal(1)
    pin_instructions: bool = False
    rules: Changes = field(default_factory=dict)
    recording: bool = False
    dump_dir: Path | None = None
    upstreams: dict[Id, Upstream] = field(default_factory=lambda: {DEFAULT_PROVIDER: Upstream()})
    providers: dict[Id, Provider] = field(default_factory=dict)
    coalesce: Coalesce = field(default_factory=Coalesce)
    keepalive: Keepalive = field(default_factory=Keepalive)
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    lineages: Lineages = Lineages()
    database: DatabaseUrl | None = field(default=None, repr=False)
    admin_token: Token | None = field(default=None, repr=False)
    trusted_proxies: tuple[Network, ...] = ()
    metrics: Scraping = Scraping()
    notices: Notifying = field(default_factory=Notifying)
    ledger_days: Annotated[int, between(1, 36_500)] = 90

    def __post_init__(self) -> None:
        if not self.upstreams:
            raise Invalid(["upstreams"], "must name at least one upstream")
        _ = self.rules_in_force
        if self.limits.buffered_mib < self.limits.body_mib:
            raise Invalid(["limits"], "needs a buffered_mib that is at least its body_mib")
        for path, level in self.levels():
            for name in ("upstream", "fallback"):
                _check_name([*path, name], getattr(level, name), self.upstreams)
            for name in level.upstreams or ():
                _check_name([*path, "upstreams"], name, self.upstreams)
            if level.upstream and level.upstreams is not None:
                raise Invalid([*path, "upstreams"], "cannot stand beside upstream")
            if level.credential and not level.upstream and len(self.upstreams) > 1:
                raise Invalid([*path, "credential"], "needs an upstream beside it")
            credentials = self.upstreams[level.upstream or self.upstream_name].credentials
            _check_name([*path, "credential"], level.credential, credentials)
        for section in ("teams", "developers"):
            seen: set[str] = set()
            for name in getattr(self, section):
                if name.casefold() in seen:
                    raise Invalid([section, name], "differs from another name only by its case")
                seen.add(name.casefold())
        for name, developer in self.developers.items():
            if meant := near_team(developer.team or "", self.teams):
                advice = f"Did you mean {meant!r}? If not, declare it under `teams`"
                raise Invalid(["developers", name, "team"], f"is not a declared team. {advice}")
        for name, given in self.sign_in.groups.items() if self.sign_in else ():
            if meant := near_team(given.team or "", self.teams):
                advice = f"Did you mean {meant!r}? If not, declare it under `teams`"
                path = ["sign_in", "groups", name, "team"]
                raise Invalid(path, f"is not a declared team. {advice}")
        for name in self.notices.teams:
            if meant := near_team(name, self.teams):
                advice = f"Did you mean {meant!r}? If not, declare it under `teams`"
                raise Invalid(["notices", "teams", name], f"is not a declared team. {advice}")
        secrets = [key.key or key.sha256 for key in self.keys.values()]
        for name, secret in zip(self.keys, secrets, strict=True):
            if secret and secrets.count(secret) > 1:
                raise Invalid(["keys", name], "is the same key as another")

    @cached_property
    def rules_in_force(self) -> Rules:
        return configured(self.rules)

    @property
    def listens_on_loopback(self) -> bool:
        return _LOOPBACK.search(self.listen) is not None

    @property
    def upstream_name(self) -> str:
        """The first upstream."""
        return next(iter(self.upstreams))

    @property
    def upstream(self) -> Upstream:
        return self.upstreams[self.upstream_name]

    def plan(
        self,
        mode: ModeSetting | None = None,
        upstream: Upstream | None = None,
        dialect: DialectName = "messages",
        share: Share | None = None,
    ) -> Plan:
        steps = (upstream or self.upstream).steps_for(dialect)
        mode, share = mode or self.mode, share or self.share
        sent: Mode = "off" if mode == "forecast" else mode
        return plan_for(sent, (), self.late_tools, self.pin_instructions, steps, share)

    def levels(self) -> Iterator[tuple[list[str], Policy]]:
        """Each level, with its place in the file."""
        yield ["organisation"], self.organisation
        for section in ("teams", "developers", "keys"):
            for name, level in getattr(self, section).items():
                yield [section, name], level


def _check_name(path: list[str], name: str | None, known: Collection[str]) -> None:
    if name and name not in known:
        raise Invalid(path, f"names {name!r}, which is not defined. {suggestion(name, known)}")
