"""Bar charts of the ledger's rows. pygal draws them, and the page's own CSS colours them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import pygal
from markupsafe import Markup
from pygal.etree import etree

from permafrost.ledger import shown
from permafrost.page.listing import Row
from permafrost.page.places import in_order, to_turn, turn_name
from permafrost.page.views import Visit
from permafrost.settings.spelling import counted
from permafrost.tenants import periods

MAX_BARS = 100

_HEIGHT = 190
_LABEL_WIDTH = 90  # the room that a label on the axis gets, in pixels
_WIDEST_BAR = 44
_CARD_PADDING = 42


class Bar(NamedTuple):
    """`parts` are by series, and `reading` says the same in words."""

    label: str
    parts: Sequence[float]
    reading: str
    link: str


@dataclass(frozen=True)
class Chart:
    """`legend` has the CSS class and the name of each series that has a bar."""

    title: str
    svg: Markup
    legend: Sequence[tuple[str, str]]


def over_time(
    days: Sequence[Row], period: Row, today: date, visit: Visit, width: int
) -> Chart | None:
    """By day, or by month if the days are too many. There is none for a single day."""
    if not days:
        return None
    used = [date.fromisoformat(row["day"]) for row in days]
    first, last = period["since"] or used[0], period["until"] or max(today, used[-1])
    if (last - first).days >= MAX_BARS:
        first, last = used[0], used[-1]
    if period["since"] and period["since"] == period["until"]:
        return None
    length: periods.Period = "daily" if (last - first).days < MAX_BARS else "monthly"
    sums = defaultdict[date, Counter[str]](Counter)
    for day, row in zip(used, days, strict=True):
        amounts: dict[str, Any] = {n: v for n, v in row.items() if isinstance(v, int | Decimal)}
        sums[periods.first_day(length, day)].update(amounts)
    is_priced, bars = any(row["cost_usd"] for row in days), list[Bar]()
    while last >= first and len(bars) < MAX_BARS:
        start = periods.first_day(length, last)
        link = visit.link(period=None, since=max(start, first), until=last)
        label = f"{start:%b} {start.day if length == 'daily' else start.year}"
        bars.insert(0, _time_bar(label, sums[start], is_priced, link))
        last = start - timedelta(days=1)
    what, unit = "Spend" if is_priced else "Prompt tokens", "day" if length == "daily" else "month"
    series = [("hit", "Other " + what.lower()), ("lost", "Avoidable misses")]
    return _chart(f"{what} by {unit}", series, bars, _dollars if is_priced else _compact, width)


def _time_bar(label: str, sums: Counter[str], is_priced: bool, link: str) -> Bar:
    spell: Callable[[Any], str] = shown.money if is_priced else lambda n: counted(n, "token")
    whole = sums["cost_usd"] if is_priced else shown.prompt_tokens(sums)
    lost = sums["avoidable_usd" if is_priced else "avoidable_tokens"]
    reading = f"{label}: {spell(whole)}, of which {spell(lost)} avoidable"
    return Bar(label, [max(0.0, float(whole - lost)), float(lost)], reading, link)


def of_turns(turns: Sequence[Row], visit: Visit, width: int) -> Chart | None:
    """A replay or a call that failed is no turn, and has no bar."""
    bars = []
    for turn in in_order(t for t in turns if t["number"]):
        hit, lost = turn["cache_hit_tokens"], turn["avoidable_tokens"]
        missed = turn["cache_miss_tokens"] + turn["cache_write_tokens"]
        reading = (
            f"{turn_name(turn)}: {counted(shown.prompt_tokens(turn), 'token')}, "
            f"hit rate {shown.hit_rate(turn)}"
        ) + f", {turn['cause'].replace('_', ' ')}" * bool(turn["cause"])
        label = str(turn["number"]) if turn["conversation"] == "main" else ""
        parts = [hit, max(0, missed - lost), lost, turn["cache_unknown_tokens"]]
        bars.append(Bar(label, parts, reading, to_turn(visit, turn)))
    series = [
        ("hit", "Hit"),
        ("miss", "New"),
        ("lost", "Missed avoidably"),
        ("unknown", "No count"),
    ]
    return _chart("Prompt tokens by turn", series, bars, _compact, width) if bars else None


def _chart(
    title: str,
    series: Sequence[tuple[str, str]],
    bars: Sequence[Bar],
    spell: Callable[[float], str],
    width: int,
) -> Chart | None:
    if not any(any(bar.parts) for bar in bars):
        return None
    every = 1 + len(bars) * _LABEL_WIDTH // width
    chart = pygal.StackedBar(
        width=width - _CARD_PADDING,
        height=_HEIGHT,
        css=[],
        js=[],
        margin=6,
        show_legend=False,
        truncate_label=-1,
        min_scale=3,
        max_scale=5,
        value_formatter=spell,
        x_labels=[bar.label if n % every == 0 else "" for n, bar in enumerate(bars)],
    )
    for n, (_, name) in enumerate(series):
        chart.add(name, [bar.parts[n] for bar in bars])
    legend = [each for n, each in enumerate(series) if any(bar.parts[n] for bar in bars)]
    return Chart(title, _for_the_page(chart.render_tree(), series, bars), legend)


def _for_the_page(svg: Any, series: Sequence[tuple[str, str]], bars: Sequence[Bar]) -> Markup:
    """Keeps only the plot, since the page's policy forbids pygal's inline style and script."""
    plot = svg.find(".//g[@class='plot']")
    height, groups = plot.find("rect").get("height"), plot.findall("g/g[@class='bars']")
    for rect, bar in zip(groups[0].iter("rect"), bars, strict=True):
        slot = {"class": "slot", "x": rect.get("x"), "width": rect.get("width"), "height": height}
        etree.SubElement(plot, "rect", slot | {"data-reading": bar.reading, "data-link": bar.link})
    for (kind, _), group in zip(series, groups, strict=True):
        group.set("class", f"bars {kind}")
        group[:] = [rect for rect in group.iter("rect") if float(rect.get("height"))]
        for rect in group:
            spare = max(0.0, float(rect.get("width")) - _WIDEST_BAR)
            rect.set("x", str(float(rect.get("x")) + spare / 2))
            rect.set("width", str(float(rect.get("width")) - spare))
    for guide in plot.findall("g/g[@class='guides']"):
        guide[:] = [part for part in guide if part.tag != "title"]
    drawn = Markup(etree.tostring(plot, encoding="unicode"))
    return Markup('<svg viewBox="{}" aria-hidden="true">{}</svg>').format(svg.get("viewBox"), drawn)


def _dollars(amount: float) -> str:
    return f"${Decimal(f'{amount:.4g}'):,f}"


def _compact(count: float) -> str:
    size, unit = next(s for s in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (0, "")) if count >= s[0])
    return f"{count / (size or 1):.4g}{unit}"
