"""The names of the alignment steps, by which a profile says which of them suit its provider."""

from typing import Literal, get_args

StepName = Literal[
    "tool_order",
    "lift_lifetime",
    "cache_control",
    "billing_block",
    "stable_bytes",
    "sticky_beta",
    "cache_key",
    "breakpoints",
    "shared_head",
    "todo_reminder",
    "pins",
    "late_tools",
    "private",
]

STEP_NAMES: tuple[StepName, ...] = get_args(StepName)
# For an automatic cache that has no routing hint, as DeepSeek's is.
PREFIX_STEPS = frozenset(STEP_NAMES) - {"cache_key", "breakpoints", "lift_lifetime"}
