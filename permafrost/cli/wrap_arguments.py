"""Which of `wrap`'s arguments are its own, and which agent the others are for."""

import shutil
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import click

from permafrost.cli.agents import AGENTS
from permafrost.cli.agents.agent import flags_in

CLAUDE = "claude"
NAMES = (CLAUDE, *AGENTS)

# Claude Code's own commands, of which some are also the names of programs.
_CLAUDES = ("agents", "auth", "config", "doctor", "install", "mcp", "plugin", "update", "upgrade")
_UNSUPPORTED = ("aider", "amp", "cline", "copilot", "crush", "cursor-agent", "goose", "qwen")


class PassThrough(click.Command):
    """Every argument is the agent's, but for a lone --help, and our options if they come first."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args in (["--help"], ["-h"], ["--engine"], ["--agent"]):
            return super().parse_args(ctx, args)
        ours, theirs = split(args)
        return super().parse_args(ctx, [*(f"{n}={v}" for n, v in ours.items()), "--", *theirs])


def split(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Claude Code has an --agent of its own, which keeps every value but an agent's name."""
    ours: dict[str, str] = {}
    rest = list(arguments)
    while rest:
        name, joined, value = rest[0].partition("=")
        value = value if joined else "".join(rest[1:2])
        is_ours = name == "--engine" or (name == "--agent" and value in NAMES)
        if not is_ours or name in ours:
            break
        ours[name], rest = value, rest[1 if joined else 2 :]
    rest = rest[rest[:1] == ["--"] :]
    if rest and rest[0] in NAMES and ours.setdefault("--agent", rest[0]) == rest[0]:
        return ours, rest[1:]
    if "--agent" not in ours:
        _check_meant_for_claude(rest)
    return ours, rest


def _check_meant_for_claude(arguments: Sequence[str]) -> None:
    """Claude Code would take another program's command line for a prompt, and bill it."""
    first, others = "".join(arguments[:1]), (*NAMES, *_UNSUPPORTED)
    words = [part for word in flags_in(arguments) for part in word.split("=", 1)]
    late = [name for flag, name in pairwise(words) if flag == "--agent" and name in others]
    is_word = len(first.split()) == 1 and not first.startswith("-") and first not in _CLAUDES
    if late or (is_word and (Path(first).name in others or shutil.which(first))):
        raise click.UsageError(
            f"`{(late or [first])[0]}` names a program, so Claude Code was not started. Begin with "
            f"--agent and one of {', '.join(NAMES)}. For another client, see `permafrost env`."
        )
