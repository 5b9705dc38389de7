"""A provider as the service uses it: its facts, its models, and their prices at a time."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Literal

from msgspec.structs import replace

from permafrost.dialects.names import DialectName, undated
from permafrost.dialects.usage import Usage
from permafrost.providers.facts import Facts, Fees
from permafrost.providers.prices import PeakHours, Price, Rates, in_force
from permafrost.providers.steps import StepName

ToolForm = Literal["auto", "system_turn", "inline", "text", "rebase"]

_LONGEST_NAME = 256
_LONG_CONTEXT = "[1m]"  # Claude Code's suffix, which changes no price

EVERY_MODEL = "*"

# These steps go by the wording of Claude Code or the blocks of Messages.
_ONLY_MESSAGES = frozenset[StepName](
    {"billing_block", "sticky_beta", "breakpoints", "todo_reminder", "late_tools"}
) | frozenset[StepName]({"lift_lifetime", "drop_billing", "plain_references"})
_NO_USE_IN: Mapping[DialectName, frozenset[StepName]] = {
    "messages": frozenset({"cache_key"}),
    "chat": _ONLY_MESSAGES,
    "responses": _ONLY_MESSAGES | {"cache_control"},
    "gemini": _ONLY_MESSAGES | {"cache_control", "cache_key", "fold_system"},
}


@dataclass(frozen=True)
class Model:
    """`loads_tools_in_place`: a deferred tool is rendered at its reference, not in the head."""

    name: str
    aliases: tuple[str, ...] = ()
    matches: Callable[[str], bool] | None = None  # the catalogue's test for its other names
    prices: tuple[Price, ...] = ()
    loads_tools_in_place: bool = False
    concurrency: int | None = None  # requests at once, for a whole account
    yuan_per_dollar: Fraction | None = None  # the ratio of the provider's two price lists
    min_cached: int | None = None  # a shorter prefix is not cached; None takes the profile's
    routed_by_key: bool = False  # `prompt_cache_key` steers requests to a cache, and splits none
    shares_heads: bool = True  # a request can hit the head of one that goes on differently

    @property
    def is_catch_all(self) -> bool:
        """Whether it stands for many models, which have at most a price in common."""
        return self is OTHER or self.name == EVERY_MODEL

    def answers_to(self, name: str) -> bool:
        aliased = any(fnmatchcase(name, alias) for alias in self.aliases)
        return aliased or bool(self.matches and self.matches(name))

    def in_head(self, deferred: bool) -> bool:
        """Whether a declared tool is rendered in the head."""
        return not (deferred and self.loads_tools_in_place)


# Every name that no profile knows, so that typing errors add no metric series.
OTHER = Model("other")


@dataclass(frozen=True, kw_only=True)
class Profile(Facts):
    name: str
    url: str
    steps: frozenset[StepName]
    optional_steps: frozenset[StepName]  # off unless the operator asks
    list_models: Callable[[], Iterable[Model]]  # may be slow, and is called once
    searches: tuple[tuple[datetime, Decimal], ...]  # since when, and dollars per 1,000
    peak: PeakHours
    routed_by_key: bool | None = None  # the operator's word, in place of the model's
    stated: frozenset[str] = frozenset()  # the settings and steps that the config gives it
    # Only a finding of the probe sets these.
    tool_form: ToolForm = "auto"  # what `late_tools: auto` stands for
    keeps_system_turns: bool = False  # in Messages, its template leaves a late one in its place
    lapsed_by_s: float = 0  # an unused entry is taken to be gone by then

    def load(self) -> None:
        """Blocks, so that no later look-up does."""
        self.model("")
        self.peak.public_holidays()

    @cached_property
    def models(self) -> tuple[Model, ...]:
        """A name that is none of theirs is billed as the first that answers to it."""
        return tuple(self.list_models())

    @property
    def usual_models(self) -> list[Model]:
        """Without the catalogue's many old and special ones."""
        return [
            model
            for model in self.models
            if not model.matches or any(fnmatchcase(model.name, usual) for usual in self.usual)
        ]

    def model(self, name: str) -> Model:
        return self._look_up(name[:_LONGEST_NAME])

    def cached_as(self, name: str) -> Model:
        """A model that the profile does not know keeps its name, since it has its own cache."""
        model = self.model(name)
        if not model.is_catch_all:
            return model
        return dataclasses.replace(model, name=name[:_LONGEST_NAME])

    def proper_name(self, name: str) -> str:
        """One name for a model and its snapshots. The catalogue also joins those of one price."""
        name = name[:_LONGEST_NAME]
        model = self.model(name)
        if model.is_catch_all:
            return name
        if not model.matches or any(fnmatchcase(_plain(name), alias) for alias in model.aliases):
            return model.name
        # Gemini CLI adds this ending by itself.
        own = undated(_plain(name).removesuffix("-customtools"))
        return model.name if own.replace(".", "-") == undated(model.name).replace(".", "-") else own

    @cached_property
    def _look_up(self) -> Callable[[str], Model]:
        by_name = {model.name: model for model in reversed(self.models)}

        @lru_cache(1024)
        def look_up(name: str) -> Model:
            plain = _plain(name)
            answering = (model for model in self.models if model.answers_to(plain))
            return by_name.get(name) or by_name.get(plain) or next(answering, OTHER)

        return look_up

    @property
    def messages_path(self) -> str:
        """What a client of Messages adds to the provider's root for its base URL."""
        return self.roots.get("messages", "").removesuffix("/v1")

    def steps_for(self, dialect: DialectName) -> frozenset[StepName]:
        """All that may be used, the optional ones included."""
        return (self.steps | self.optional_steps) - _NO_USE_IN[dialect]

    def wants_cache_key(self, model: Model) -> bool:
        return model.routed_by_key if self.routed_by_key is None else self.routed_by_key

    def favours_markers(self, name: str) -> bool:
        """By the name that was sent, so that it holds for a model that has no price."""
        plain = name[:_LONGEST_NAME].lower()
        return any(fnmatchcase(plain, pattern.lower()) for pattern in self.keeps_markers)

    def fees_for(self, model: Model) -> Fees:
        fitting = (fees for name, fees in self.fees.items() if fnmatchcase(model.name, name))
        return next(fitting, Fees())

    def minimum(self, model: Model) -> int:
        return self.min_cached if model.min_cached is None else model.min_cached

    def stored(self, model: Model, usage: Usage) -> int:
        """How many of a request's tokens the cache holds once it is answered."""
        if self.cache == "ephemeral":
            return usage.hit + usage.write
        return (
            usage.prompt - usage.prompt % self.grain if usage.prompt >= self.minimum(model) else 0
        )

    def rates(self, model: Model, at: float) -> Rates | None:
        return self._at_second(model, at)[0]

    def off_peak_rates(self, model: Model, at: float) -> Rates | None:
        return self._at_second(model, at)[1]

    @cached_property
    def _latest(self) -> dict[str, tuple[Model, float, tuple[Rates | None, Rates | None]]]:
        return {}

    def _at_second(self, model: Model, at: float) -> tuple[Rates | None, Rates | None]:
        """One request asks several times, and prices change only on a whole second."""
        second, latest = at // 1, self._latest.get(model.name)
        if not (latest and latest[0] is model and latest[1] == second):
            off_peak = self._rates(model, second, peak=False)
            now = self._rates(model, second, peak=True) if self.peak.include(second) else off_peak
            latest = self._latest[model.name] = model, second, (now, off_peak)
        return latest[2]

    def _rates(self, model: Model, at: float, peak: bool) -> Rates | None:
        price = in_force(model.prices, at)
        if price is None:
            return None
        fees = [fee for since, fee in self.searches if at >= since.timestamp()]
        return replace(
            price.peak if peak else price.off_peak,
            search=fees[-1] / 1000 if fees else Decimal(0),
            us_only=self.us_only,
        )


def _plain(name: str) -> str:
    return name[: -len(_LONG_CONTEXT)] if name.lower().endswith(_LONG_CONTEXT) else name
