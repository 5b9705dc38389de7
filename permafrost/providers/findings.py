"""What the probe has found out about one model at one upstream, and the facts that follow."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from permafrost.providers.profile import Profile, ToolForm

FRESH_S = 30 * 86_400

Verdict = Literal["yes", "no", "unclear"]
LateSystem = Literal["kept", "hoisted", "dropped", "refused", "unclear"]
_Age = Annotated[float, Meta(ge=0, le=30 * 86_400)]

# These only ever take a liberty away, so they hold until a clear answer replaces them.
_WARNINGS = ("no", "hoisted", "dropped", "refused")
_SHORTEST_LIFE_S = 60  # replays could not keep up with a shorter one


class Answers(Struct, frozen=True, omit_defaults=True):
    """None is for what was not asked. An entry outlived `lifetime_s[0]`, and not the other."""

    inline_tools: Verdict | None = None
    system_turn_tools: Verdict | None = None
    late_system_turn: LateSystem | None = None
    write_delay_s: Annotated[float, Meta(ge=0, le=600)] | None = None
    lifetime_s: tuple[_Age, _Age | None] | None = None
    grain: Annotated[int, Meta(ge=1, le=100_000)] | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in structs.asdict(self).items() if value is not None}


class Finding(Struct, frozen=True):
    """`server` is the upstream's when it was asked. `dates` has the time of each answer."""

    upstream: str
    model: str
    server: str
    answers: Answers = Answers()
    dates: Mapping[str, float] = {}
    finished_at: float | None = None  # when a probe last ran to its end

    def over(self, earlier: "Finding | None") -> "Finding":
        """With those earlier answers of the same server that this one does not replace."""
        if earlier is None or earlier.server != self.server:
            return self
        old = earlier.answers.given
        new = {
            name: value
            for name, value in self.answers.given.items()
            if not (value == "unclear" and old.get(name) in _WARNINGS)
        }
        return structs.replace(
            self,
            answers=Answers(**old | new),
            dates={**earlier.dates, **{name: self.dates[name] for name in new}},
            finished_at=self.finished_at or earlier.finished_at,
        )

    def in_force(self, now: float) -> Answers:
        return Answers(
            **{
                name: value
                for name, value in self.answers.given.items()
                if value != "unclear" and (value in _WARNINGS or now - self.dates[name] < FRESH_S)
            }
        )

    def is_fresh(self, now: float) -> bool:
        return self.finished_at is not None and now - self.finished_at < FRESH_S


def tool_form(answers: Answers) -> ToolForm:
    inline, turn = answers.inline_tools, answers.system_turn_tools
    if inline == "yes":
        return "text" if turn == "no" else "inline"
    return "system_turn" if turn == "yes" else "rebase" if turn == "no" else "auto"


def amended(profile: Profile, answers: Answers) -> Profile:
    """A fact that the config states stays. No step stops suiting, so open conversations go on."""
    facts: dict[str, Any] = {"tool_form": tool_form(answers)}
    if answers.grain:
        facts["grain"] = answers.grain
    if answers.write_delay_s is not None and "write_delay_s" not in profile.stated:
        facts["write_delay_s"] = answers.write_delay_s
        facts["settle_ms"] = math.ceil(answers.write_delay_s * 10) * 100
    if answers.lifetime_s and not (profile.fixed_lifetime or "cache_life_s" in profile.stated):
        facts |= _lifetime(profile, *answers.lifetime_s)
    facts = {name: value for name, value in facts.items() if name not in profile.stated}
    facts |= _template(profile, answers)
    return replace(profile, list_models=lambda: profile.models, **facts)


def _lifetime(profile: Profile, alive: float, gone: float | None) -> dict[str, Any]:
    if alive < _SHORTEST_LIFE_S:
        return {}
    interval = 0.8 * alive
    if gone is None:  # the probe stopped looking, so this is only the least that it can be
        alive = max(alive, profile.cache_life_s)
        interval = max(interval, profile.keepalive_interval_s)
    return {"cache_life_s": alive, "keepalive_interval_s": interval, "lapsed_by_s": gone or alive}


def _template(profile: Profile, answers: Answers) -> dict[str, Any]:
    is_open = not profile.stated & {"has_chat_template", "fold_system", "only_steps"}
    if not (is_open and profile.kind != "vendor" and answers.late_system_turn):
        return {}
    if answers.late_system_turn == "kept":
        return {"keeps_system_turns": profile.self_hosted and "messages" in profile.dialects}
    if "fold_system" not in profile.steps | profile.optional_steps:
        return {}
    return {"steps": profile.steps | {"fold_system"}, "has_chat_template": True}
