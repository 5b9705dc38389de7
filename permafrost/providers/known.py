"""The providers that a config knows: the built-in ones, with what the operator adds or amends."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from datetime import UTC
from functools import cached_property, partial
from urllib.parse import urlsplit

from permafrost.providers.facts import CacheFacts, Facts, Vendor
from permafrost.providers.models import models_of
from permafrost.providers.prices import ALWAYS, PeakHours
from permafrost.providers.profile import Profile
from permafrost.providers.schema import SHIPPED, Provider, shipped, shipped_vendors
from permafrost.providers.steps import PREFIX_STEPS, TEMPLATE_STEPS


class Known(Mapping[str, Profile]):
    """A provider's file is checked, and its profile made, only when it is first wanted."""

    def __init__(self, described: Mapping[str, Provider]) -> None:
        self._described = described
        self._names = tuple(dict.fromkeys([*SHIPPED, *described]))
        self._profiles: dict[str, Profile] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and self._described == other._described

    def __hash__(self) -> int:
        return hash(self._names)

    def __getitem__(self, name: str) -> Profile:
        if name not in self._profiles:
            if name not in self:
                raise KeyError(name)
            self._profiles[name] = _profile(name, self._described.get(name) or shipped(name))
        return self._profiles[name]

    @cached_property
    def vendors(self) -> Mapping[str, Vendor]:
        """Blocks the first time."""
        return {**shipped_vendors(), **self._described}

    def issuers_of(self, key: bytes) -> frozenset[str]:
        """The vendors that issue keys of this shape. There are none if the shape does not tell."""
        text = key[:512].decode("latin-1")
        shapes = ((name, vendor.key_shape) for name, vendor in self.vendors.items())
        return frozenset(name for name, shape in shapes if shape and re.match(shape, text))

    def vendor_with_host(self, url: str) -> str | None:
        host = urlsplit(url).hostname
        return next((name for name, vendor in self.vendors.items() if host in vendor.hosts), None)

    def vendor_with_domain(self, url: str) -> str | None:
        host = urlsplit(url).hostname or ""
        domains = ((name, d) for name, vendor in self.vendors.items() for d in vendor.domains)
        return next((name for name, domain in domains if host.endswith(f".{domain}")), None)


PROFILES = Known({})


def caching_like(profile: Profile, other: Profile) -> Profile:
    """With the other's cache, and the steps that suit it."""
    facts = {each.name: getattr(other, each.name) for each in fields(CacheFacts)}
    facts["stated"] = profile.stated | other.stated
    return replace(profile, **facts, steps=other.steps, optional_steps=other.optional_steps)


def _profile(name: str, provider: Provider) -> Profile:
    usual = PREFIX_STEPS | TEMPLATE_STEPS if provider.has_chat_template else PREFIX_STEPS
    usual = usual if provider.only_steps is None else frozenset(provider.only_steps)
    searches = sorted((fee.since or ALWAYS, fee.usd) for fee in provider.searches)
    peak, facts = provider.peak, {each.name: getattr(provider, each.name) for each in fields(Facts)}
    facts["fixed_lifetime"] |= provider.cache == "ephemeral"
    optional = frozenset(provider.optional_steps)
    return Profile(
        **facts,
        name=name,
        url=provider.url or "",
        steps=frozenset(s for s in (*usual, *provider.steps) if provider.steps.get(s, True)),
        # A finding may switch this one on.
        optional_steps=optional if provider.kind == "vendor" else optional | {"fold_system"},
        stated=frozenset(provider.stated),
        list_models=partial(models_of, provider),
        searches=tuple(searches),
        peak=PeakHours(peak.time_zone, frozenset(peak.hours), peak.country and peak.country.upper())
        if peak
        else PeakHours(UTC, frozenset()),
    )
