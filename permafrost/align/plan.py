"""Modes, and the steps that each allows."""

from collections.abc import Collection, Mapping
from typing import Literal

import msgspec

from permafrost.providers.steps import PREFIX_STEPS, STEP_NAMES, StepName

Mode = Literal["off", "safe", "aggressive"]
ModeSetting = Literal["off", "forecast", "safe", "aggressive"]  # `forecast` sends as `off` does
Arm = Literal["aligned", "control"]
Share = Literal["org", "team", "developer"]
LateTools = Literal["auto", "system_turn", "inline", "text"]

_ALLOWED: Mapping[Mode, tuple[StepName, ...]] = {
    "off": (),
    "safe": STEP_NAMES[: STEP_NAMES.index("shared_head")],
    "aggressive": STEP_NAMES,
}
# These take markers out, or send other blocks than those that the client has marked.
_LOSE_MARKERS: tuple[StepName, ...] = (
    "cache_control",
    "shared_head",
    "todo_reminder",
    "pins",
    "late_tools",
)


class Draw(msgspec.Struct, frozen=True):
    """The arm of a holdout that a developer drew for a day, and the chance of `control`."""

    arm: Arm
    day: str
    fraction: float


class Plan(msgspec.Struct, frozen=True):
    """How a lineage is aligned. It keeps the plan that it was born with.

    A lineage that was stored with no `share` has no marker, and gets one when it is next rebased.
    """

    mode: Mode
    steps: frozenset[StepName]
    late_tools: LateTools = "auto"
    pin_instructions: bool = False
    share: Share | None = None
    draw: Draw | None = None
    keeps_markers: bool = False

    @property
    def is_control(self) -> bool:
        return self.draw is not None and self.draw.arm == "control"

    def keeping_markers(self) -> "Plan":
        """It gains `breakpoints`, which then only moves a marker off a tail."""
        steps = self.steps.difference(_LOSE_MARKERS)
        steps |= set() if self.mode == "off" else {"breakpoints"}
        return msgspec.structs.replace(self, steps=steps, keeps_markers=True)

    def without(self, steps: Collection[StepName]) -> "Plan":
        return msgspec.structs.replace(self, steps=self.steps.difference(steps))


def plan_for(
    mode: Mode,
    switched_off: Collection[StepName] = (),
    late_tools: LateTools = "auto",
    pin_instructions: bool = False,
    offered: frozenset[StepName] = PREFIX_STEPS,
    share: Share = "org",
) -> Plan:
    steps = offered.intersection(_ALLOWED[mode]).difference(switched_off)
    if share == "developer":  # the whole request is theirs alone
        steps -= {"private"}
    return Plan(mode, steps, late_tools, pin_instructions, share=share)
