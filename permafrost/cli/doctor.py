"""`permafrost doctor`."""

import os
import time
from pathlib import Path
from typing import Any

import click

from permafrost.cli import discovery, setup
from permafrost.cli.claude_settings import read_settings
from permafrost.cli.network import checked, fetch_json
from permafrost.cli.output import dollars, format_option, print_json, say, table, warn
from permafrost.settings.spelling import counted

MISSES_SHOWN = 10


@click.command()
@click.option(
    "--notes", is_flag=True, help="Show what Permafrost added to or moved in your prompts."
)
@format_option
def doctor(notes: bool, form: str) -> None:
    """Check your set-up, and say why your requests missed the cache and what that cost."""
    settings = read_settings(os.environ, Path.cwd())
    url = checked(discovery.service_url(os.environ))
    try:
        report = fetch_json("GET", "notes" if notes else "doctor")
        stats = fetch_json("GET", "stats")
    except click.ClickException:
        for finding in setup.examine(url, os.environ, settings, {}, []):
            warn(finding.message)
        raise
    seen = report.get("clients", [])
    findings = list(setup.examine(url, os.environ, settings, stats, seen))
    if form == "json":
        print_json(report if notes else report | {"setup": findings})
    elif notes:
        show_notes(report["lineages"])
    else:
        say("Your set-up", "bold")
        for finding in findings:
            say(finding.message, "red" if finding.serious else "yellow", 2)
        if not any(finding.serious for finding in findings):
            say(setup.all_is_well(url, os.environ, settings, seen), indent=2)
        say()
        show_findings(report)


def show_findings(report: dict[str, Any]) -> None:
    requests = counted(report["requests"], "request")
    say(f"Key {report['key']}, mode {report['mode']}: {requests}", "bold")
    show_causes(report)


def show_causes(report: dict[str, Any]) -> None:
    priced = any(cause["missed_usd"] for cause in report["causes"])
    if report["causes"]:
        table(
            ["Cause", "Requests", "Missed tokens", *["Cost"] * priced],
            (
                [
                    _words(c),
                    f"{c['requests']:,}",
                    f"{c['missed_tokens']:,}",
                    *[dollars(c["missed_usd"])] * priced,
                ]
                for c in report["causes"]
            ),
        )
    avoidable = {cause["cause"] for cause in report["causes"] if cause["avoidable"]}
    misses = [miss for miss in report["misses"] if miss["cause"] in avoidable]
    resent = [miss for miss in misses if miss["cause"] == "resent_text"]
    misses = [miss for miss in misses if miss not in resent[:-1]]  # the table below tells of all
    if len(misses) > MISSES_SHOWN:
        say(f"The latest {MISSES_SHOWN}; `--format json` has more.\n", "dim")
    for miss in misses[-MISSES_SHOWN:]:
        price = (
            counted(miss["missed_tokens"], "token") + f", {dollars(miss['missed_usd'])}" * priced
        )
        say(f"Request {miss['request']}: {_words(miss)} ({price})", "bold")
        say(f"session: {miss['session'] or '(none)'}, lineage {miss['lineage']}", "dim", 2)
        say(f"where: {miss['where']}", indent=2)
        for name, colour in (("was", "red"), ("now", "green")):
            if miss[name]:
                excerpt = miss[name].replace("\n", "\\n")
                say(f"{name}:   {excerpt}", colour, 2)
        say()
    for block in report.get("resent", ()):
        show_block(block, priced)
    for sentence in report["advice"]:
        say(sentence)


def show_block(block: dict[str, Any], priced: bool) -> None:
    size = f"{counted(block['bytes'], 'byte')}, about {counted(block['tokens'], 'token')}"
    say(f"Sent again as new in {counted(block['requests'], 'request')}: a block of {size}", "bold")
    say("excerpt: " + block["excerpt"].replace("\n", "\\n"), indent=2)
    say(f"earlier copies: {block['earlier_copies']}", indent=2)
    table(
        ["Section", "Changed", "Bytes", "Repeated tokens", *["Cost a request"] * priced],
        (
            [
                section["title"],
                "never" if section["never_changed"] else "yes",
                f"{section['bytes']:,}",
                f"{section['repeated_tokens']:,}",
                *[f"${section['missed_usd_per_request']:.6f}"] * priced,
            ]
            for section in block["sections"]
        ),
    )


def show_notes(lineages: list[dict[str, Any]]) -> None:
    if not lineages:
        say("Nothing is stored for this key.")
    for lineage in lineages:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(float(lineage["at"])))
        who = " ".join(filter(None, (lineage["session"], lineage["agent"]))) or "(none)"
        say(f"Lineage {lineage['lineage']}, session {who}, last used {when}", "bold")
        say(f"Mode {lineage['mode']}: {', '.join(lineage['steps']) or 'no steps'}", "dim", 2)
        sections = [(f"Moved from {m['from']} to {m['to']}", m["text"]) for m in lineage["moved"]]
        sections.append(
            ("In the head that is sent, and not in yours", "\n".join(lineage["only_in_sent_head"]))
        )
        for note in lineage["notes"]:
            sections.append((f"Note at message {note['message']}", note["text"]))
            tools = ", ".join(note["tools_introduced"])
            sections.append((f"Tools introduced after message {note['message']}", tools))
        sections.append(("Tools kept declared", ", ".join(lineage["tools_kept_declared"])))
        sections.append(("Tools given as text", ", ".join(lineage["tools_given_as_text"])))
        if "tool_order" in lineage["steps"]:
            sections.append(("Order of the tools", ", ".join(lineage["tool_order"])))
        for title, text in sections:
            if text:
                say(f"{title}:", "cyan", 2)
                say(text, indent=4)
        say()


def _words(finding: dict[str, Any]) -> str:
    return str(finding["cause"]).replace("_", " ")
