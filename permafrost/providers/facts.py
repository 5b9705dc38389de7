"""What a back end does. Each field is a setting of a provider's file, and a part of its profile.

docs/settings.md describes them.
"""

from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

from permafrost.dialects.names import DialectName, Route
from permafrost.settings.values import (
    AddedHeader,
    Count,
    Factor,
    Fee,
    Header,
    Host,
    Id,
    Name,
    Regex,
    Seconds,
    UrlPath,
    between,
)

Cache = Literal["prefix", "ephemeral", "gemini-context"]
Tokens = Annotated[int, between(0, 1_000_000)]

# Of an entry, in a cache that has a `fixed_lifetime`.
LIFETIME_S = 300
LONG_LIFETIME_S = 3600


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """How to tell a vendor's hosts and keys, so that its keys go to no other."""

    hosts: tuple[Host, ...] = ()  # they refuse a made-up key
    domains: tuple[Host, ...] = ()  # whoever rents a host below one may have left it open
    key_shape: Regex | None = None
    key_shape_is_common: bool = False  # servers and gateways issue keys of that shape too
    name_hint: Regex | None = None


@dataclass(frozen=True, kw_only=True)
class Fees:
    """What is charged for tiers of service, and for the tools that the provider runs itself."""

    tiers: dict[Name, Factor] = field(default_factory=dict)  # multipliers that the catalogue lacks
    tools: dict[Name, Fee] = field(default_factory=dict)  # dollars for one
    searching: Fee | None = None  # for all of a call's searches, in place of a price for each
    flex_hits: bool = True  # whether `flex` lowers the price of hits too


@dataclass(frozen=True, kw_only=True)
class CacheFacts:
    """How prompts are cached. A model that another provider serves has that provider's."""

    cache: Cache = "prefix"
    min_cached: Tokens = 0
    grain: Count = 128  # hits are multiples of this many tokens
    unit_interval: Count = 2048  # tokens between the prefixes that are stored unasked
    write_delay_s: Annotated[float, between(0, 600)] = 0
    settle_ms: Annotated[int, between(0, 600_000)] | None = None  # None: the whole write delay
    fixed_lifetime: bool = False  # an entry lasts five minutes, or an hour if that was asked for
    prewarms: bool = False  # a Messages request for no output renews the cache
    cache_life_s: Seconds = 300
    keepalive_interval_s: Seconds = 1800
    keepalive_idle_stop_s: Seconds = 7200
    sorts_tools: bool = True  # if not, `tool_order` only keeps a conversation's first order
    checks_signatures: bool = False  # it refuses thinking that another provider signed
    overflow: Name = "maximum context length"  # in the error for too long a prompt


@dataclass(frozen=True, kw_only=True)
class Facts(CacheFacts):
    kind: Literal["vendor", "server", "engine"] = "vendor"
    dialects: tuple[DialectName, ...] = ("chat",)
    optional_dialects: tuple[DialectName, ...] = ()
    optional_caches: dict[Cache, Id] = field(default_factory=dict)  # and whose facts come with it
    caches_like: dict[Name, Id] = field(default_factory=dict)  # by the first pattern that fits
    keeps_markers: tuple[Name, ...] = ()  # patterns for models whose marked hits are the cheaper
    cache_salt: tuple[DialectName, ...] = ()  # where that field selects a cache
    affinity_header: AddedHeader | None = None
    reports_cost: bool = False  # as `usage.cost`
    roots: dict[Route, UrlPath] = field(default_factory=dict)  # what stands for the client's `/v1`
    key_header: Header = "authorization"
    balance_path: UrlPath | None = None
    keeps_state: bool = True  # what one call stores, another can name by its id
    splits_by_user: bool = False  # the request's user id selects a cache
    outputs_follow_calls: bool = False  # it refuses a message between a call and its output
    needs_reasoning: bool = False  # with tools, it refuses a Chat reply with no reasoning_content
    has_chat_template: bool = False  # which may hoist, drop or refuse a late system turn
    confines_calls: bool = False  # the model can call only the tools that are declared
    must_ask_usage: bool = False  # in a Chat stream
    chat_limit: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    default_effort: Name | None = None
    efforts: dict[Name, Name] = field(default_factory=dict)  # names that render as another does
    usual: tuple[Name, ...] = ()  # patterns for those of the catalogue's models that agents use
    fees: dict[Name, Fees] = field(default_factory=dict)  # by the first pattern that fits the model
    search_yuan_per_dollar: Fraction | None = None
    us_only: Factor = Decimal(1)
    omits_zero_count: bool = False  # it leaves out a cached count of zero
    count_advice: Name | None = None  # how to turn the cached count on, where it can be off
    probe_model: Name | None = None
    owned_by: Name | None = None  # how an engine signs its list of models
    loaded_path: UrlPath = "/v1/models"
    load_path: UrlPath | None = None
    context_path: UrlPath | None = None
    context_advice: Name = "Start the engine with a larger one."

    @property
    def self_hosted(self) -> bool:
        """So a model with no price is free."""
        return self.kind == "engine"
