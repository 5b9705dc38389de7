"""The steps that fit a prompt to a chat template. They need nothing from its lineage."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from permafrost.align import billing_block, fold_system, plain_references
from permafrost.dialects import rawjson
from permafrost.dialects.prompt import Prompt
from permafrost.providers import Model, Profile
from permafrost.providers.steps import StepName

STEPS: Mapping[StepName, Callable[[Prompt, Model], Prompt]] = {
    "drop_billing": billing_block.drop,
    "plain_references": plain_references.spell_out,
    "fold_system": fold_system.fold,
}


def kept_when_unaligned(profile: Profile, accepted: bool) -> frozenset[StepName]:
    """The client's own form might lose text, or fail for a reason that hides the real one.

    `accepted`: the back end has answered this conversation before.
    """
    return frozenset(STEPS if profile.has_chat_template or accepted else ())


def fitted(prompt: Prompt, steps: frozenset[StepName], model: Model) -> Prompt:
    """For a request that is otherwise sent as the client wrote it."""
    for name, step in STEPS.items():
        if name in steps:
            with suppress(*rawjson.UNREADABLE):
                prompt = step(prompt, model)
    return prompt
