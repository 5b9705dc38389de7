"""`permafrost findings`."""

from decimal import Decimal
from typing import Any

import click

from permafrost.cli.credentials import admin
from permafrost.cli.output import format_option, print_json, say, table
from permafrost.ledger.shown import money
from permafrost.settings.spelling import counted

_QUESTIONS = {
    "inline_tools": "Late tool as text",
    "system_turn_tools": "Late tool in a system turn",
    "late_system_turn": "A late system turn is",
    "write_delay_s": "Write delay",
    "lifetime_s": "Lifetime",
    "grain": "Grain",
}


@click.group(invoke_without_command=True)
@format_option
@click.pass_context
def findings(context: click.Context, form: str) -> None:
    """List what the probe has found out for the service, or drop it."""
    if context.invoked_subcommand:
        return
    report = admin("GET", "findings")
    if form == "json":
        print_json(report)
        return
    if report["findings"]:
        headings = ["Upstream", "Model", "Question", "Answer", "Age", "State"]
        table(headings, map(_row, report["findings"]), names=4)
    else:
        say("There are no findings. `permafrost probe --apply` stores one.")
    if report["probe"] == "auto":
        spent, cap = (money(Decimal(report[f"probe_{n}_usd"])) for n in ("spent", "monthly"))
        say(f"The service asks by itself. In the last 30 days it spent at most {spent} of {cap}.")


@findings.command()
@click.argument("upstream")
@click.argument("model", required=False)
def drop(upstream: str, model: str | None) -> None:
    """Drop the finding on one model, or on all of an upstream's."""
    for gone in admin("POST", "findings/drop", {"upstream": upstream, "model": model}):
        say(f"Dropped the finding on {gone['model']} at {gone['upstream']}.")


def _row(row: dict[str, Any]) -> list[str]:
    question, answer, hours = row["question"], row["answer"], row["age_s"] // 3600
    if question == "lifetime_s":
        low, high = answer
        answer = (
            f"over {float(low):g} s" if high is None else f"{float(low):g} to {float(high):g} s"
        )
    elif question == "write_delay_s":
        answer = f"{float(answer):g} s"
    elif question == "grain":
        answer = counted(answer, "token")
    age = counted(hours // 24, "day") if hours >= 48 else counted(hours, "hour")
    names = row["upstream"], row["model"], _QUESTIONS.get(question, question)
    return [*names, answer, age if hours else "new", row["state"]]
