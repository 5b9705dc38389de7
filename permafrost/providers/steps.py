"""The names of the alignment steps, by which a profile says which of them suit its provider."""

from typing import Literal, get_args

StepName = Literal[
    "tool_order",
    "lift_lifetime",
    "cache_control",
    "billing_block",
    "drop_billing",
    "stable_bytes",
    "sticky_beta",
    "cache_key",
    "breakpoints",
    "shared_head",
    "todo_reminder",
    "pins",
    "late_tools",
    "plain_references",
    "fold_system",
    "private",
]

STEP_NAMES: tuple[StepName, ...] = get_args(StepName)
TEMPLATE_STEPS: frozenset[StepName] = frozenset({"drop_billing", "plain_references", "fold_system"})
# For an automatic cache that has no routing hint, as DeepSeek's is.
PREFIX_STEPS = (
    frozenset(STEP_NAMES) - {"cache_key", "breakpoints", "lift_lifetime"} - TEMPLATE_STEPS
)
