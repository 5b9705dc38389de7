"""What a client has to know of an upstream to be set up for it. The service sends this as JSON."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from permafrost.providers.known import PROFILES, Known
from permafrost.providers.profile import Model, Profile
from permafrost.providers.settings import DEFAULT_PROVIDER

CLAUDE_KEY = "sk-ant-"  # how its keys and its logins begin


class StandIn(Struct, frozen=True):
    name: str
    aliases: tuple[str, ...] = ()
    loads_tools_in_place: bool = False


class ClientFacts(Struct, frozen=True):
    """`vendor` is whose keys the upstream is sent.

    `stand_ins` are its models, if it serves Claude's names with models of its own.
    """

    vendor: str
    takes_claude_keys: bool
    stand_ins: tuple[StandIn, ...]

    def serving(self, name: str) -> StandIn | None:
        """A name such as `opus` is short for one of Claude's."""
        plain = name.lower().removesuffix("[1m]")
        named = (model for model in self.stand_ins if model.name.lower() == plain)
        aliased = (
            model
            for each in (plain, f"claude-{plain}")
            for model in self.stand_ins
            if Model(model.name, model.aliases).answers_to(each)
        )
        return next(named, None) or next(aliased, None)


def client_facts(profile: Profile, vendor: str, known: Known) -> ClientFacts:
    stands_in = any(
        alias.startswith("claude") and "claude" not in model.name
        for model in profile.models
        for alias in model.aliases
    )
    models = profile.usual_models if stands_in else []
    return ClientFacts(
        vendor,
        vendor in known.issuers_of(CLAUDE_KEY.encode()),
        tuple(StandIn(m.name, m.aliases, m.loads_tools_in_place) for m in models),
    )


def told_by(stats: Mapping[str, Any]) -> ClientFacts:
    """What the service has not said is taken from the built-in provider, or the default one."""
    try:
        return msgspec.convert(stats, ClientFacts)
    except msgspec.ValidationError:
        name = str(stats.get("provider", DEFAULT_PROVIDER))
        if name not in PROFILES:
            return ClientFacts(name, False, ())
        return client_facts(PROFILES[name], name, PROFILES)


class TokenPrices(Struct, frozen=True):
    """Dollars per million tokens."""

    hit: float
    miss: float
    write: float
    output: float


class Offer(Struct, frozen=True):
    """Where a key's requests in one dialect go.

    `model` is the one to use if the user names none. `prices` are those in force now, by the name
    that a client asks for.
    """

    vendor: str
    self_hosted: bool
    forwards_key: bool
    model: str | None
    prices: dict[str, TokenPrices]
