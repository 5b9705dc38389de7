"""Makes the changing parts of Claude Code's billing block constant, or drops the block."""

import re

from msgspec.structs import replace

from permafrost.align.head import billing_blocks
from permafrost.align.state import Context, Draft
from permafrost.dialects.parts import text_of, with_text
from permafrost.dialects.prompt import Prompt
from permafrost.providers import Model

_NONCE = re.compile(r"(?<=\bcch=)\w+")
_SUFFIX = re.compile(r"(\bcc_version=\d+\.\d+\.\d+\.)\w+")


def pin(draft: Draft, context: Context) -> Draft:
    for block in billing_blocks(draft.prompt):
        was = text_of(block)
        text = _SUFFIX.sub(lambda match: match[1] + "000", _NONCE.sub("00000", was))
        if text != was:
            return draft.edited(system=[with_text(block, text), *draft.prompt.system[1:]])
    return draft


def drop(prompt: Prompt, model: Model) -> Prompt:
    """An engine would render it first of all, so that no two releases of the client could share."""
    return replace(prompt, system=prompt.system[1:]) if billing_blocks(prompt) else prompt
