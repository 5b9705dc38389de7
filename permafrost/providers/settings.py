"""The settings of one upstream, which is one account at a provider."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from permafrost.dialects.names import DialectName, Route
from permafrost.providers.findings import Answers, amended
from permafrost.providers.known import PROFILES, Known, caching_like
from permafrost.providers.models import laid_over
from permafrost.providers.prices import ALWAYS
from permafrost.providers.profile import EVERY_MODEL, Model, Profile
from permafrost.providers.schema import ListedPrice
from permafrost.providers.steps import STEP_NAMES, StepName
from permafrost.settings.reader import FROM_OUTSIDE, Invalid, suggestion
from permafrost.settings.spelling import misspelt
from permafrost.settings.values import AddedHeader, Count, Id, Name, Rate, Secret, Url

DEFAULT_PROVIDER = "deepseek"

CacheObjects = Literal["auto", "always", "off"]


def _hinted_at(name: str, known: Known) -> set[str]:
    hints = ((provider, vendor.name_hint) for provider, vendor in known.vendors.items())
    return {provider for provider, hint in hints if hint and re.search(hint, name, re.IGNORECASE)}


def provider_named(name: str, known: Known) -> str | None:
    """A hint in the name settles it only for the default provider."""
    if exact := next((each for each in known if each.lower() == name.lower()), None):
        return exact
    return DEFAULT_PROVIDER if _hinted_at(name, known) == {DEFAULT_PROVIDER} else None


def provider_at(url: str, known: Known) -> str | None:
    """The provider whose own host this is."""
    vendor = known.vendor_with_host(url) if url else None
    return vendor if vendor in known else None


@dataclass(frozen=True, kw_only=True)
class PriceSetting(ListedPrice):
    """With no `since`, it replaces the model's own prices."""

    model: Name
    storage: Rate | None = None
    new_model: bool = False  # its name is meant, though it is close to a known model's


@dataclass(frozen=True)
class Upstream:
    provider: Id = DEFAULT_PROVIDER
    url: Url | None = None
    messages_url: Url | None = None
    api_key: Secret | None = field(default=None, repr=False)
    api_keys: dict[Id, Secret] = field(default_factory=dict, repr=False)
    concurrency: Count | None = None
    ca_file: Path | None = None
    steps: dict[StepName, bool] = field(default_factory=dict)
    holidays: tuple[date, ...] = ()
    prices: tuple[PriceSetting, ...] = ()
    search_usd_per_1000: Rate | None = None
    dialects: tuple[DialectName, ...] | None = None
    cache: Literal["prefix", "ephemeral"] | None = None
    prompt_cache_key: bool | None = None
    ask_usage: bool | None = None
    checks_keys: bool | None = None
    cache_objects: CacheObjects = "auto"
    affinity_header: AddedHeader | None = None
    known: Known = field(default=PROFILES, repr=False, metadata=FROM_OUTSIDE)
    served_as: str | None = field(default=None, metadata=FROM_OUTSIDE)  # see `for_model`
    found_profile: Profile | None = field(default=None, repr=False, metadata=FROM_OUTSIDE)

    def __post_init__(self) -> None:
        if self.served_as or self.found_profile:
            return
        if self.provider not in self.known:
            advice = suggestion(self.provider, self.known)
            raise Invalid(["provider"], f"cannot be {self.provider!r}. {advice}")
        base = self.known[self.provider]
        if self.api_key and self.api_keys:
            raise ValueError("give api_key or api_keys, not both")
        if not (self.url or base.url):
            example = "http://127.0.0.1:8000" + "/v1" * (base.kind == "server")
            raise ValueError(f"a {self.provider} server needs a url, such as {example}")
        if base.kind == "vendor" and self._url.endswith(("/v1", "/v1beta")):
            raise ValueError("url is the provider's root, so leave out the version at its end")
        caches = [base.cache, *base.optional_caches] if base.optional_caches else []
        if self.cache and self.cache not in caches:
            raise ValueError(f"the cache of {self.provider} is known; `cache` is for `compatible`")
        possible = base.dialects + base.optional_dialects
        if self.dialects is not None and not (self.dialects and set(self.dialects) <= {*possible}):
            raise ValueError(f"dialects must be some of: {', '.join(possible)}")
        if self.cache == "ephemeral" and self.dialects != ("messages",):
            raise ValueError("`cache: ephemeral` needs `dialects: [messages]`")
        if base.peak.hours and any(price.peak_multiplier is None for price in self.prices):
            raise ValueError(f"a price lacks peak_multiplier, which is 2 at {self.provider} today")
        suited = self.profile.steps | self.profile.optional_steps
        if unsuited := [step for step, on in self.steps.items() if on and step not in suited]:
            raise ValueError(f"the step {unsuited[0]} does not suit this provider's cache")

    @staticmethod
    def implied(name: str, given: Mapping[str, Any]) -> dict[str, str]:
        """Where the file gives no provider, the upstream's name or its host does."""
        known: Known = given.get("known", PROFILES)
        if "provider" in given:
            spelt = (each for each in known if each.lower() == given["provider"].lower())
            return {"provider": next(spelt, given["provider"])}
        named = provider_named(name, known)
        hosting = provider_at(given.get("messages_url") or given.get("url") or "", known)
        if named and hosting and named != hosting:
            raise ValueError(f"give its provider: its name says {named}, but its URL {hosting}")
        if not (named or hosting):
            hinting = [each for each, vendor in known.vendors.items() if vendor.name_hint]
            if _hinted_at(name, known) or misspelt(name, hinting):
                raise ValueError(f"give its provider, which is one of: {', '.join(known)}")
        return {"provider": named or hosting or DEFAULT_PROVIDER}

    @cached_property
    def profile(self) -> Profile:
        """The provider's profile, with all that the operator has said of it."""
        if self.found_profile:
            return self.found_profile
        base = self.known[self.provider]
        if self.cache and self.cache in base.optional_caches:
            other = self.known[base.optional_caches[self.cache]]
            base = replace(
                caching_like(base, other), searches=other.searches, us_only=other.us_only
            )
        elif self.served_as:
            base = caching_like(base, self.known[self.served_as])
        searches = self.search_usd_per_1000
        return replace(
            base,
            list_models=self._models,
            peak=replace(base.peak, holidays=frozenset(self.holidays)),
            searches=base.searches if searches is None else ((ALWAYS, searches),),
            dialects=self.dialects or base.dialects,
            affinity_header=self.affinity_header or base.affinity_header,
            routed_by_key=self.prompt_cache_key,
            must_ask_usage=base.must_ask_usage if self.ask_usage is None else self.ask_usage,
        )

    def load(self) -> None:
        """Blocks, so that no later look-up does."""
        self.profile.load()
        self.known.issuers_of(b"")
        for variant in self._variants.values():
            variant.load()

    def for_model(self, name: str) -> "Upstream":
        """With the cache of whoever serves this model there, and what the probe has found."""
        found = self._found.get(self.profile.proper_name(name)) if self._found else None
        return found[1] if found else self._serving(name)

    def amend(self, findings: Mapping[str, Answers]) -> None:
        """Puts these in force, by model. An upstream that `for_model` has given stays as it is."""
        for model in self._found.keys() - findings.keys():
            del self._found[model]
        for model, answers in findings.items():
            if model not in self._found or self._found[model][0] != answers:
                base = self._serving(model)
                profile = amended(base.profile, answers)
                self._found[model] = answers, replace(base, found_profile=profile)

    @property
    def inline_models(self) -> list[str]:
        """Those that were found to take a late tool as text."""
        forms = ((model, found.profile.tool_form) for model, (_, found) in self._found.items())
        return [model for model, form in forms if form in ("inline", "text")]

    @cached_property
    def _found(self) -> dict[str, tuple[Answers, "Upstream"]]:
        return {}

    @cached_property
    def server(self) -> str:
        """Tells what a finding was made of. It is a hash, since a URL may hold a token."""
        return hashlib.sha256(f"{self.provider} {self.base_url}".encode()).hexdigest()[:16]

    def _serving(self, name: str) -> "Upstream":
        if not self._variants:
            return self
        plain = name[:256].lower().removesuffix("[1m]").partition(":")[0]  # a router's options
        fitting = (
            to for each, to in self.profile.caches_like.items() if fnmatchcase(plain, each.lower())
        )
        return self._variants.get(next(fitting, ""), self)

    @cached_property
    def _variants(self) -> Mapping[str, "Upstream"]:
        others = () if self.served_as else {*self.profile.caches_like.values()} - {self.provider}
        return {other: replace(self, served_as=other) for other in others}

    @cached_property
    def is_keyless(self) -> bool:
        """Whether it is an engine that has no use for a caller's key."""
        if self.profile.kind != "engine" or self.checks_keys:
            return False
        known = self.known
        return not (known.vendor_with_host(self.root) or known.vendor_with_domain(self.root))

    def _models(self) -> list[Model]:
        known = self.known[self.provider]
        models = {model.name: model for model in known.models}
        for name in (setting.model for setting in self.prices):
            if name not in models:
                # Another name for a catalogued model keeps the facts about its cache.
                like = known.model(name)
                models[name] = (
                    replace(like, name=name, matches=None)
                    if like.matches
                    else Model(name, (name,) if name == EVERY_MODEL else (), prices=like.prices)
                )
        # A price for every model goes on first, so that a named one lies over it.
        for setting in sorted(
            self.prices, key=lambda s: (s.model != EVERY_MODEL, s.since or ALWAYS)
        ):
            every = setting.model == EVERY_MODEL
            for model in list(models.values()) if every else [models[setting.model]]:
                models[model.name] = replace(
                    model, prices=laid_over(model.prices, setting, "config")
                )
        return list(models.values())

    def steps_for(self, dialect: DialectName) -> frozenset[StepName]:
        steps = self.profile.steps_for(dialect) & self._switched_on
        is_needless = self.profile.keeps_system_turns and dialect == "messages"
        return steps - {"fold_system"} if is_needless and "fold_system" not in self.steps else steps

    @cached_property
    def _switched_on(self) -> frozenset[StepName]:
        return frozenset(s for s in STEP_NAMES if self.steps.get(s, s in self.profile.steps))

    @property
    def credentials(self) -> dict[str, str]:
        return {"default": self.api_key} if self.api_key else self.api_keys

    def url_of(self, route: Route, path: str) -> str:
        """`path` is the client's."""
        if self.messages_url and (
            route not in ("chat", "responses") or self.root == self.messages_url
        ):
            return self.messages_url + path
        root = self.profile.roots.get(route)
        return self.root + (path if root is None else root + path.removeprefix("/v1"))

    @property
    def root(self) -> str:
        """With `messages_url`, it is beside that, so that the key goes to no other host."""
        if not self.messages_url:
            return self._url
        return self.messages_url.removesuffix(self.profile.messages_path)

    @cached_property
    def _url(self) -> str:
        """Where it cannot be meant as a root, a base URL that was pasted gives its root."""
        base = self.known[self.provider]
        url = self.url or base.url
        if base.kind == "engine":
            return url.removesuffix("/v1")
        if self.url and self.known.vendor_with_host(url) == self.provider and base.kind == "vendor":
            path, usual = urlsplit(url).path, urlsplit(base.url).path
            if not usual and path in ("/v1", "/v1beta", base.messages_path, *base.roots.values()):
                return url.removesuffix(path)
        return url

    @property
    def base_url(self) -> str:
        """What a client of its first dialect would be given."""
        return self.messages_url or self.root + self.profile.messages_path

    @property
    def shown_url(self) -> str:
        """For logs and pages. A path that is not the provider's usual one may hold a token."""
        url = urlsplit(self.base_url)
        is_usual = url.path in ("", self.profile.messages_path, "/v1")
        return self.base_url if is_usual else f"{url.scheme}://{url.netloc}/..."
