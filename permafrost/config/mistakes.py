"""Finds settings that are well formed, but would misprice a model or send a key astray."""

import re
from collections.abc import Collection, Iterable, Iterator
from urllib.parse import urlsplit

from permafrost.config.schema import Config
from permafrost.providers import PROFILES, Model, Profile, catalogue
from permafrost.providers.prices import countries
from permafrost.providers.schema import Provider
from permafrost.providers.settings import Upstream, provider_at, provider_named
from permafrost.settings.reader import Invalid, suggestion
from permafrost.settings.spelling import misspelt
from permafrost.settings.values import member_name
from permafrost.tenants.settings import Policy

_PATTERN = re.compile(r"[*?]")
_IF_NEW = "If it is another model, give it a row under `prices` or `models` with `new_model: true`."


def check(config: Config, with_provider: Collection[str]) -> None:
    """`with_provider` names the upstreams whose `provider` the operator gave. Raises Invalid."""
    for name, provider in config.providers.items():
        _check_provider(name, provider, config.upstream.known[name])
    for name, upstream in config.upstreams.items():
        path = ["upstreams", name]
        addressed = upstream.url or upstream.messages_url
        if not (name in with_provider or provider_named(name, upstream.known) or addressed):
            raise Invalid(path, f"lacks provider, which is one of: {', '.join(upstream.known)}")
        _check_keys(path, upstream)
        own = [upstream.known[upstream.provider]]
        for row, price in enumerate(upstream.prices):
            if not price.new_model:
                _check_model([*path, "prices", str(row), "model"], price.model, own)
    known = [upstream.profile for upstream in config.upstreams.values()]
    for path, level in config.levels():
        _check_members(path, level)
        for place, model in _models_in(level):
            _check_model([*path, *place], model, known)


def _check_provider(name: str, provider: Provider, profile: Profile) -> None:
    def choose(place: list[str], given: str, choices: Collection[str]) -> None:
        if given not in choices:
            advice = suggestion(given, choices)
            raise Invalid(["providers", name, *place], f"cannot be {given!r}. {advice}")

    if provider.catalogue:
        choose(["catalogue"], provider.catalogue, catalogue.vendors())
    if provider.peak and provider.peak.country:
        choose(["peak", "country"], provider.peak.country.upper(), countries())
    built_in = [PROFILES[base]] if (base := provider.like or name) in PROFILES else []
    for number, row in enumerate(row for row in provider.models if row.source == "config"):
        if row.priced_as:
            choose(["models", str(number), "priced_as"], row.priced_as, _names(profile.models))
        if not row.new_model:
            _check_model(["providers", name, "models", str(number), "name"], row.name, built_in)


def _check_keys(path: list[str], upstream: Upstream) -> None:
    """A gateway may take any vendor's key, but a provider takes only its own."""
    receiver = provider_at(upstream.root, upstream.known)
    for name, key in upstream.credentials.items():
        issuers = upstream.known.issuers_of(key.encode())
        if receiver and issuers and receiver not in issuers:
            vendor = " or ".join(sorted(issuers))
            place = ["api_key"] if upstream.api_key else ["api_keys", name]
            host = urlsplit(upstream.root).hostname
            raise Invalid([*path, *place], f"is a key for {vendor}, but would be sent to {host}")


def _check_members(path: list[str], level: Policy) -> None:
    names = [(path, path[1])] if path[0] in ("teams", "developers") else []
    for field in ("team", "developer"):
        names.append(([*path, field], getattr(level, field, None) or ""))
    for place, name in names:
        try:
            member_name(name)
        except ValueError as error:
            raise Invalid(place, f"{error}.") from None


def _models_in(level: Policy) -> Iterator[tuple[list[str], str]]:
    if level.model:
        yield ["model"], level.model
    for row, model in enumerate(level.models or ()):
        yield ["models", str(row)], model
    for alias, model in (level.aliases or {}).items():
        yield ["aliases", alias], model


def _names(models: Iterable[Model]) -> list[str]:
    names = (name for model in models for name in (model.name, *model.aliases))
    return [name for name in names if not _PATTERN.search(name)]


def _check_model(path: list[str], name: str, profiles: Collection[Profile]) -> None:
    """Among the catalogue's hundreds of names, a new one would often look like a typo."""
    if _PATTERN.search(name) or any(name in _names(profile.models) for profile in profiles):
        return
    if meant := misspelt(name, _names(m for profile in profiles for m in profile.usual_models)):
        raise Invalid(
            path, f"is {name!r}, which is no known model. Did you mean {meant!r}? {_IF_NEW}"
        )
