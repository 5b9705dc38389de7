"""`permafrost emulator`."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec
from twisted.internet.defer import Deferred
from twisted.internet.error import CannotListenError

from permafrost.cli.output import need_emulator
from permafrost.cli.reactor import run

if TYPE_CHECKING:
    from permafrost.emulator.base import Split


@click.command()
@click.option(
    "--provider",
    type=click.Choice(["deepseek", "anthropic", "openai", "gemini"], case_sensitive=False),
    default="deepseek",
    show_default=True,
    help="The options for intervals, delays, lifetimes and splits are DeepSeek's alone.",
)
@click.option("--no-implicit", is_flag=True, help="Switch Gemini's automatic cache off.")
@click.option("--port", type=click.IntRange(0, 65535), default=8788, help="0 takes a free one.")
@click.option(
    "--interval",
    type=click.IntRange(min=128),
    default=2048,
    help="Tokens between the prefixes that are always stored; a multiple of 128.",
)
@click.option("--write-delay", type=click.FloatRange(min=0), default=0, help="In seconds.")
@click.option(
    "--lifetime", type=click.FloatRange(min=0), help="Seconds that an unused prefix lasts."
)
@click.option("--pace", type=click.FloatRange(min=0), default=0, help="Seconds between events.")
@click.option(
    "--split-by",
    type=click.Choice(["user_id", "key", "headers"]),
    multiple=True,
    help="Let this split the cache.",
)
@click.option("--forget-unfinished", is_flag=True, help="Store nothing for a request closed early.")
@click.option(
    "--model-lacks",
    type=click.Choice(["notes", "system_turn", "inline", "first_system"]),
    multiple=True,
    help="Make the stand-in model fail this one of the probe's questions.",
)
@click.option(
    "--lacks-share",
    type=click.FloatRange(0, 1),
    default=1,
    help="Make it fail only this share of the times that it is asked.",
)
@click.option(
    "--script",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A JSON list of replies, each a list of content blocks. A request that has tools and N "
    "assistant turns gets reply N, counted from 0.",
)
def emulator(
    provider: str,
    no_implicit: bool,
    port: int,
    interval: int,
    write_delay: float,
    lifetime: float | None,
    pace: float,
    split_by: tuple["Split", ...],
    forget_unfinished: bool,
    model_lacks: tuple[str, ...],
    lacks_share: float,
    script: Path | None,
) -> None:
    """Serve an emulated provider on loopback, to try the service without a key."""
    need_emulator()
    from permafrost.emulator.anthropic import Anthropic
    from permafrost.emulator.base import Content, has_tools, replies_in
    from permafrost.emulator.cache import GRAIN, CacheRule
    from permafrost.emulator.gemini import Gemini
    from permafrost.emulator.openai import OpenAI
    from permafrost.emulator.provider import Provider
    from permafrost.emulator.server import Emulator
    from permafrost.emulator.stub_model import answer_probe

    if interval % GRAIN:
        raise click.BadParameter(f"must be a multiple of {GRAIN}", param_hint="--interval")
    try:
        replies = msgspec.convert(json.loads(script.read_bytes()) if script else [], list[Content])
    except (ValueError, msgspec.ValidationError) as error:
        raise click.BadParameter(str(error), param_hint="--script") from None

    def scripted(request: dict[str, Any]) -> Content:
        turn = replies_in(request)
        return (
            replies[turn]
            if has_tools(request) and turn < len(replies)
            else answer_probe(model_lacks, request, lacks_share)
        )

    async def serve(reactor: Any) -> None:
        rule = CacheRule(interval, write_delay, math.inf if lifetime is None else lifetime)
        pause = pace or 0.02 * forget_unfinished  # or no request could be closed in time
        emulated = {
            "deepseek": Provider(rule, scripted, split_by),
            "anthropic": Anthropic(scripted),
            "openai": OpenAI(scripted),
            "gemini": Gemini(scripted, not no_implicit),
        }[provider]
        site = Emulator(emulated, reactor, pause, not forget_unfinished).site()
        try:
            listening = reactor.listenTCP(port, site, backlog=1024, interface="127.0.0.1")
        except CannotListenError as error:
            raise click.ClickException(str(error)) from None
        url = f"http://127.0.0.1:{listening.getHost().port}"
        path = emulated.profile.messages_path
        base = f", and its Messages base URL is {url}{path}" if path else ""
        click.echo(f"The emulator of {provider} is at {url}{base}")
        await Deferred()

    with suppress(click.Abort):
        run(serve)
