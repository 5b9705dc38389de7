"""Filler text that tokenises about as English and code do, and is the same for the same seed."""

from functools import lru_cache
from random import Random

_VERBS = "check read update explain test rename measure split review list compare keep".split()  # noqa: SIM905
_THINGS = (  # noqa: SIM905
    "file branch request module result schedule report function message folder setting "
    "summary change record ticket query"
).split()
_WHEN = (
    "before you go on",
    "when the user asks for it",
    "unless it is already done",
    "and say what you found",
    "one step at a time",
    "if the last attempt failed",
    "without changing anything else",
)


@lru_cache(256)
def sentences(seed: str, chars: int) -> str:
    random, parts, size = Random(seed), [], 0
    while size < chars:
        verb, first, second = random.choice(_VERBS), *random.sample(_THINGS, 2)
        parts.append(f"{verb.capitalize()} the {first} of each {second} {random.choice(_WHEN)}.")
        size += len(parts[-1]) + 1
    return " ".join(parts)


def paragraphs(seed: str, chars: int) -> str:
    return "\n\n".join(sentences(f"{seed} {n}", 400) for n in range(max(1, chars // 400)))


def source(seed: str, lines: int) -> str:
    random = Random(seed)
    calls = (
        f"{n}\t    {random.choice(_THINGS)} = {random.choice(_VERBS)}_{random.choice(_THINGS)}"
        f"({random.choice(_THINGS)}, {random.randrange(500)})"
        for n in range(1, lines + 1)
    )
    return "\n".join(calls)
