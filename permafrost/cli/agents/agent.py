"""What an agent is told of the service, and how it is then started."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

import click

from permafrost.providers.for_clients import Offer


@dataclass(frozen=True)
class Access:
    """`offers` are by dialect. `key_command` prints a fresh key, and is given for a sign-in."""

    url: str
    key: str
    offers: Mapping[str, Offer]
    headers: Mapping[str, str] = field(default_factory=dict)
    key_command: Sequence[str] = ()
    context_tokens: int | None = None


@dataclass(frozen=True)
class Start:
    """A variable that is None is unset. `spent_file` is deleted once the agent has exited."""

    arguments: Sequence[str]
    variables: Mapping[str, str | None]
    key: str = ""
    spent_file: str = ""


@dataclass(frozen=True)
class Agent:
    name: str
    program: str
    package: str
    dialects: tuple[str, ...]
    set_up: Callable[[Access, Sequence[str], Mapping[str, str]], Start]


def flags_in(arguments: Sequence[str]) -> list[str]:
    return list(takewhile(lambda word: word != "--", arguments))


def named_model(arguments: Sequence[str]) -> str:
    words = [
        part
        for word in flags_in(arguments)
        for part in (word.split("=", 1) if word.startswith(("--model=", "-m=")) else [word])
    ]
    names = [name for flag, name in pairwise(words) if flag in ("--model", "-m")]
    return names[-1] if names else ""


def no_model(names: Iterable[str], prefix: str = "") -> click.ClickException:
    known = ", ".join(prefix + name for name in names)
    such = f" The service knows {known}." * bool(known)
    return click.ClickException(f"Name a model, with --model {prefix}NAME.{such}")
