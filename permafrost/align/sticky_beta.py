"""Keeps a lineage's beta flags in their first-seen order, and never withholds a new one."""

from msgspec.structs import replace

from permafrost.align.state import Context, Draft

MAX_STICKY_BYTES = 2048

# These grant a permission, which has to end when the client stops asking for it.
_PERMISSIONS = ("afk-mode", "dangerous-tool-use")


def stick(draft: Draft, context: Context) -> Draft:
    return replace(draft, betas=tuple(dict.fromkeys(context.earlier_betas + draft.betas)))


def worth_keeping(betas: tuple[str, ...]) -> tuple[str, ...]:
    kept = tuple(flag for flag in betas if not flag.lower().startswith(_PERMISSIONS))
    return kept if len(",".join(kept)) <= MAX_STICKY_BYTES else ()
