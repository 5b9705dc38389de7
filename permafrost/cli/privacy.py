"""`permafrost forget` and `permafrost record`: what the service keeps of the caller's prompts."""

from pathlib import Path
from typing import Any

import click

from permafrost.cli.credentials import fetch, fetch_json
from permafrost.cli.output import format_option, save, say, show
from permafrost.dialects.trace import losses
from permafrost.settings.spelling import counted


@click.command()
@format_option
def forget(form: str) -> None:
    """Erase the prompt text that the service holds for your key.

    That is its pinned heads, notes, the doctor's excerpts and any recording. A conversation that
    had notes is billed once more, in full, on its next turn.
    """
    result = fetch_json("POST", "forget")
    forgotten = counted(result["requests_forgotten"], "request")
    show(form, result, f"Forgot {forgotten} of key {result['key']}.")


@click.group()
def record() -> None:
    """Record your key's traffic for `permafrost analyze`, if the operator allows it."""


@record.command()
@format_option
def start(form: str) -> None:
    """Record whole prompts and replies, for a day at most."""
    _show(fetch_json("POST", "record"), form)


@record.command()
@format_option
def stop(form: str) -> None:
    """Stop recording. What was recorded stays until `permafrost forget`."""
    _show(fetch_json("DELETE", "record"), form)


@record.command("save")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def download(file: Path) -> None:
    """Download the recording to FILE, such as today.jsonl.xz."""
    if file.suffix.lower() != ".xz":
        raise click.BadParameter("the recording is compressed, so end its name in .xz")
    data = fetch("GET", "recording")
    save(file, data)
    say(f"Saved {counted(len(data), 'byte')} to {file}.")
    for line in losses(fetch_json("GET", "record")["lost"]):
        say(line)


def _show(state: dict[str, Any], form: str) -> None:
    word, size = "on" if state["recording"] else "off", counted(state["bytes"], "byte")
    text = f"Recording is {word} for key {state['key']}, with {size} kept."
    show(form, state, "\n".join([text, *losses(state["lost"])]))
