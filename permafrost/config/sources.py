"""Puts the settings together: a flag beats a `PERMAFROST_*` variable, which beats the file."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from permafrost.align.plan import ModeSetting
from permafrost.config import mistakes
from permafrost.config.schema import Config, Described
from permafrost.providers.known import PROFILES, Known
from permafrost.providers.profile import EVERY_MODEL
from permafrost.providers.settings import PriceSetting, Upstream
from permafrost.providers.steps import StepName
from permafrost.settings.reader import ConfigError, Invalid, convert, open_file
from permafrost.settings.values import DatabaseUrl, Port, Rate, Url, between

_STEP_VARIABLES: dict[StepName, str] = {"pins": "FREEZE_ENV", "sticky_beta": "NORMALIZE_BETA"}
_Interval = Annotated[float, between(0, 30 * 86_400)]  # 0 is off
_PORT = re.compile(r"^((?:tcp6?|ssl):(?:port=)?)\d+")
_INTERFACE = re.compile(r":interface=(?:\\.|[^:])*")


def load(
    flags: Mapping[str, str | None],
    environ: Mapping[str, str],
    check_more: Callable[[Config], None] = lambda config: None,
) -> Config:
    """`flags` is keyed by option name, such as `metrics-port`. `check_more` may raise Invalid."""

    def given(kind: Any, flag: str, variable: str = "") -> Any:
        name, text = f"--{flag}", flags.get(flag)
        if text is None and variable:
            name = f"PERMAFROST_{variable}"
            text = environ.get(name) or None
        try:
            return None if text is None else convert(kind, text)
        except ValueError as error:
            raise ConfigError(f"{name} {error}") from None

    path = given(Path, "config", "CONFIG")
    file = open_file(path.expanduser(), environ) if path else None
    described = file.read_part(Described, source="config").providers if file else {}
    known = Known(described) if described else PROFILES
    config = file.read(Config, known=known, source="config") if file else Config()

    if provider := given(str, "provider", "PROVIDER"):
        if file and file.has(["upstreams"]):
            raise ConfigError(f"an engine or provider was given, but {path} has its own upstreams")
        if provider not in known or not known[provider].url:
            usable = ", ".join(name for name, profile in known.items() if profile.url)
            raise ConfigError(f"PERMAFROST_PROVIDER must be one of: {usable}")
        config = replace(config, upstreams={provider: Upstream(provider, known=known)})
    upstream = config.upstream
    steps = dict(upstream.steps)
    for step, variable in _STEP_VARIABLES.items():
        if (on := given(bool, "", variable)) is not None and step in upstream.profile.steps:
            steps[step] = on
    upstream = replace(
        upstream,
        messages_url=given(Url, "upstream", "UPSTREAM") or upstream.messages_url,
        prices=given(Annotated[str, _flat_prices], "", "PRICES") or upstream.prices,
        steps=steps,
        known=known,
    )

    def varied(settings: Any, **variables: str) -> Any:
        kinds = get_type_hints(type(settings), include_extras=True)
        found = {name: given(kinds[name], "", variable) for name, variable in variables.items()}
        return replace(settings, **{name: v for name, v in found.items() if v is not None})

    keepalive = varied(config.keepalive, idle_stop_s="KEEPALIVE_IDLE_STOP_S")
    if (interval := given(_Interval, "", "KEEPALIVE_S")) is not None:
        keepalive = replace(keepalive, enabled=interval > 0, interval_s=interval or None)
    config = replace(
        config,
        coalesce=varied(
            config.coalesce,
            enabled="COALESCE",
            release="COALESCE_RELEASE",
            settle_ms="COALESCE_SETTLE_MS",
            timeout_s="COALESCE_TIMEOUT_S",
            heads="COALESCE_CAP",
        ),
        keepalive=keepalive,
        database=given(DatabaseUrl, "", "DATABASE") or config.database,
        dump_dir=given(Path, "", "DUMP_DIR") or config.dump_dir,
        listen=_moved(config.listen, given(Port, "port", "PORT"), given(str, "", "HOST")),
        metrics_listen=_moved(config.metrics_listen, given(Port, "metrics-port", "METRICS_PORT")),
        state_dir=(given(Path, "state-dir", "HOME") or config.state_dir).expanduser(),
        mode=given(ModeSetting, "mode", "MODE") or config.mode,
        upstreams=config.upstreams | {config.upstream_name: upstream},
    )
    if file:
        with_provider = [n for n in config.upstreams if file.has(["upstreams", n, "provider"])]
        try:
            mistakes.check(config, with_provider)
            check_more(config)
        except Invalid as mistake:
            raise file.locate(mistake) from None
    return config


def _flat_prices(text: str) -> tuple[PriceSetting]:
    figures = text.split(",")
    if len(figures) != 3:
        raise ValueError("must be the prices of a hit, a miss and output, such as 0.003,0.15,0.6")
    hit, miss, output = (convert(Rate, figure) for figure in figures)
    return (PriceSetting(model=EVERY_MODEL, hit=hit, miss=miss, output=output, peak_multiplier=1),)


def _moved(endpoint: str, port: int | None, host: str | None = None) -> str:
    """The endpoint on another port or address. Its other parts, such as TLS, stay."""
    if port is None and host is None:
        return endpoint
    if not _PORT.match(endpoint):
        raise ConfigError(f"a port or host was given, but {endpoint!r} has none to replace")
    if port is not None:
        endpoint = _PORT.sub(rf"\g<1>{port}", endpoint)
    if host is not None:
        address = "127.0.0.1" if host == "localhost" else host.strip("[]").replace(":", r"\:")
        endpoint = f"{_INTERFACE.sub('', endpoint)}:interface={address}"
    return endpoint
