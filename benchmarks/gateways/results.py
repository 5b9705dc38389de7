"""Turns a run's figures into the tables and the plot of docs/measurements.md."""

from contextlib import suppress
from itertools import pairwise

from tabulate import tabulate

GATEWAYS = ("nginx", "Permafrost", "LiteLLM")
SIZES = ("100 KB", "1 MB", "10 MB")
AT_ONCE, PACED = ([f"{size} {pace}" for size in SIZES] for pace in ("at once", "paced"))
PLAIN = (*AT_ONCE, *PACED)
TLS = ("100 KB paced TLS", "1 MB paced TLS")
STREAM_S = 2

_COLOURS = ("#8a8f98", "#1f6feb", "#d9822b")


def _added(found, trial, name, figure):
    return found[trial, name][figure] - found[trial, "direct"][figure]


def _ratio(trial, other, figure="cpu_ms"):
    return lambda found: found[trial, "Permafrost"][figure] / found[trial, other][figure]


def _growth(figure):
    def growth(found):
        ours = [found[trial, "Permafrost"][figure] for trial in AT_ONCE]
        return max(large / small for small, large in pairwise(ours))

    return growth


def _added_p99(found):
    ours, theirs = (_added(found, PACED[0], name, "p99_ms") for name in ("Permafrost", "LiteLLM"))
    return ours / theirs


def _peak(found):
    return found["2,000 open", "Permafrost"]["peak_mb"]


def _stall(found):
    return max(figure for name, figure in found["32 MB", "Permafrost"].items() if "stall" in name)


_TARGETS = [
    ("CPU against nginx, 100 KB paced", _ratio("100 KB paced", "nginx"), 3),
    ("CPU against nginx, 1 MB paced", _ratio("1 MB paced", "nginx"), 3),
    ("CPU against nginx, recorded paced", _ratio("recorded paced", "nginx"), 3.5),
    ("CPU against LiteLLM, 100 KB at once", _ratio("100 KB at once", "LiteLLM"), 0.07),
    ("CPU against LiteLLM, 1 MB at once", _ratio("1 MB at once", "LiteLLM"), 0.1),
    ("First sight against LiteLLM, 1 MB", _ratio("1 MB at once", "LiteLLM", "first_cpu_ms"), 0.2),
    ("First sight against LiteLLM, 10 MB", _ratio("10 MB at once", "LiteLLM", "first_cpu_ms"), 0.2),
    ("Added p99 against LiteLLM's, 50 streams of 100 KB", _added_p99, 0.1),
    ("MB with 2,000 open streams of 1 MB", _peak, 300),
    ("CPU for ten times the size", _growth("cpu_ms"), 10),
    ("Memory for ten times the size", _growth("memory_mb"), 10),
    ("Longest stall by a 32 MB request, ms", _stall, 100),
]


def targets(found):
    """Each is a measure, what was found, the most that is allowed, and whether that holds.

    A target is left out unless its trials were run.
    """
    for name, measure, most in _TARGETS:
        with suppress(KeyError):
            yield name, (figure := measure(found)), most, figure <= most


def tables(found):
    names = [name for name in GATEWAYS if any(name == run for _, run in found)]
    paced = (*PACED, "recorded paced", *TLS)

    def table(heads, rows):
        return tabulate(rows, heads, "github", disable_numparse=True) if rows else ""

    def cell(figure, trial, name):
        with suppress(KeyError):
            return figure(trial, name)
        return ""

    def rows(label, figure, trials):
        for trial in trials:
            if any(cells := [cell(figure, trial, name) for name in names]):
                yield f"{label}, {trial}", *cells

    def short(figure):
        return f"{figure:.1f}" if figure < 100 else f"{figure:,.0f}"

    def plain(figure):
        return lambda trial, name: short(found[trial, name][figure])

    def waits(trial, name):
        return " / ".join(short(_added(found, trial, name, at)) for at in ("p50_ms", "p99_ms"))

    def per_core(trial, name):
        return f"{1000 * STREAM_S / found[trial, name]['cpu_ms']:.0f}"

    def memory(trial, name):
        return f"{found[trial, name]['memory_mb']:.0f}"

    figures = [
        *rows("CPU ms", plain("cpu_ms"), (*AT_ONCE, *paced)),
        *rows("CPU ms at first sight", plain("first_cpu_ms"), AT_ONCE),
        *rows("Added ms, p50 / p99", waits, (*AT_ONCE, *paced)),
        *rows("Memory MB", memory, PACED),
        *rows("Streams per core", per_core, (*PACED[:2], *TLS)),
    ]
    met = [
        (name, f"{figure:.3g}", most, "met" if holds else "**missed**")
        for name, figure, most, holds in targets(found)
    ]
    both = table(["", *names], figures), table(["Permafrost", "Found", "At most", ""], met)
    return "\n\n".join(filter(None, both))


def plot(found, path):
    from matplotlib import pyplot, ticker

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "permafrost"})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    titles = {"at once": "The reply comes at once", "paced": "200 events, 10 ms apart"}
    for panel, (pace, title) in zip(panels, titles.items(), strict=True):
        for place, (name, colour) in enumerate(zip(GATEWAYS, _COLOURS, strict=True)):
            costs = [found[f"{size} {pace}", name]["cpu_ms"] for size in SIZES]
            places = [n + 0.28 * (place - 1) for n in range(len(SIZES))]
            bars = panel.bar(places, costs, 0.27, label=name, color=colour)
            panel.bar_label(
                bars, fmt=lambda ms: f"{ms:.1f}" if ms < 10 else f"{ms:.0f}", fontsize=8
            )
        panel.set(title=title, yscale="log", xticks=range(len(SIZES)), xticklabels=SIZES)
        panel.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("CPU per request, ms (log scale)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
