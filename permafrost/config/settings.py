"""Every setting, with its type and default. docs/configuration.md says what each is for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from permafrost.align.plan import LateTools, Mode, Plan, StepName, plan_for
from permafrost.profiles import PROFILES, Profile, Route
from permafrost.tenants.keys import Share

MIB = 1024 * 1024


def _between(low: float, high: float) -> Callable[[float], float]:
    def check(number: float) -> float:
        if not low <= number <= high:
            raise ValueError(f"must be from {low:g} to {high:,}")
        return number

    return check


def _url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("must be a URL that starts with http:// or https://")
    if url.username or url.query or url.fragment or not text.isascii() or len(text.split()) > 1:
        raise ValueError("must be a plain ASCII URL, with no password, query or space")
    return url.geturl().rstrip("/")


def _endpoint(text: str) -> str:
    kind, _, rest = text.partition(":")
    if not (kind.isalnum() and kind[0].isalpha() and rest) or kind == "localhost":
        raise ValueError("must be a Twisted endpoint, such as tcp:8787:interface=127.0.0.1")
    return text


Url = Annotated[str, _url]
Endpoint = Annotated[str, _endpoint]
Port = Annotated[int, _between(0, 65535)]
Seconds = Annotated[float, _between(0.001, 86_400)]
Count = Annotated[int, _between(1, 1_000_000)]


@dataclass(frozen=True)
class Upstream:
    provider: Literal["deepseek"] = "deepseek"
    url: Url | None = None
    messages_url: Url | None = None
    ca_file: Path | None = None
    steps: dict[StepName, bool] = field(default_factory=dict)
    holidays: tuple[date, ...] = ()

    @property
    def profile(self) -> Profile:
        return PROFILES[self.provider]

    def url_of(self, route: Route, path: str) -> str:
        if self.messages_url:
            return self.messages_url + path
        return (self.url or self.profile.url) + self.profile.paths[route]

    @property
    def base_url(self) -> str:
        return self.url_of("messages", "/v1/messages").removesuffix("/v1/messages")


@dataclass(frozen=True)
class Timeouts:
    headers_s: Seconds = 30
    body_s: Seconds = 300
    connect_s: Seconds = 15
    first_byte_s: Seconds = 900
    silence_s: Seconds = 300
    stalled_client_s: Seconds = 300
    drain_s: Seconds = 60


@dataclass(frozen=True)
class Limits:
    body_mib: Annotated[int, _between(1, 1024)] = 48
    buffered_mib: Count = 1024
    connections: Count = 10_000
    count_tokens_per_minute: Count = 600


@dataclass(frozen=True)
class Lineages:
    retention_days: Annotated[float, _between(0.001, 3650)] = 14
    memory_mib: Count = 64
    disk_mib: Count = 1024

    @property
    def retention_s(self) -> float:
        return self.retention_days * 86_400


@dataclass(frozen=True)
class Config:
    listen: Endpoint = "tcp:8787:interface=127.0.0.1"
    metrics_listen: Endpoint = "tcp:9787:interface=127.0.0.1"
    state_dir: Path = Path("~/.permafrost")
    log_format: Literal["text", "json"] = "text"
    mode: Mode = "aggressive"
    share: Share = "org"
    late_tools: LateTools = "auto"
    pin_instructions: bool = False
    recording: bool = False
    upstreams: dict[str, Upstream] = field(default_factory=lambda: {"deepseek": Upstream()})
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    lineages: Lineages = Lineages()

    def __post_init__(self) -> None:
        if not self.upstreams:
            raise ValueError("upstreams must name at least one upstream")
        if self.limits.buffered_mib < self.limits.body_mib:
            raise ValueError("limits.buffered_mib must be at least limits.body_mib")

    @property
    def upstream_name(self) -> str:
        return next(iter(self.upstreams))

    @property
    def upstream(self) -> Upstream:
        return self.upstreams[self.upstream_name]

    def plan(self, mode: Mode | None = None) -> Plan:
        off = [step for step, on in self.upstream.steps.items() if not on]
        return plan_for(mode or self.mode, off, self.late_tools, self.pin_instructions)
