"""What the probe has found, and the settings that follow from it."""

from dataclasses import dataclass, field
from typing import Literal

LateSystem = Literal["kept", "hoisted", "dropped", "refused"]

LONGEST_INTERVAL = 8192  # tokens; a longer one is not looked for


@dataclass
class LateTool:
    called: bool
    kept_cache: bool | None = None
    kept_system_prompt: bool | None = None

    @property
    def works(self) -> bool:
        return self.called and self.kept_cache is not False and self.kept_system_prompt is not False


@dataclass
class Findings:
    """None is for what was not found out. A pair gives the bounds that a time lies between."""

    caches: bool | None = None
    gives_counts: bool | None = None
    grain: int | None = None
    late_system_turn: LateSystem | None = None
    write_delay_s: tuple[float, float] | None = None
    unit_interval: int | None = None  # 0: there is none
    split_by: dict[str, bool] = field(default_factory=dict)
    closed_early_stores: bool | None = None
    closed_early_renews: bool | None = None
    lifetime_s: tuple[float, float | None] | None = None
    obeys_notes: bool | None = None
    late_tools: dict[str, LateTool] = field(default_factory=dict)
    stopped: str | None = None


def config_lines(found: Findings, upstream: str) -> list[str]:
    """YAML, with the reason for each line as its comment."""
    if found.caches is False:
        return ["mode: off # there is no cache to align for", "coalesce: {enabled: false}"]
    lines = _keepalive(found)
    steps = ["pins: false"] * (found.obeys_notes is False)
    turn, inline = (found.late_tools.get(form) for form in ("system_turn", "inline"))
    if turn and not turn.works and inline and inline.works:
        lines.append("late_tools: text # a tool that a system turn introduced did not work")
    elif turn and not turn.works:
        steps.append("late_tools: false")
    elif inline and inline.works:
        lines.append("late_tools: inline # the model calls a tool that is given as text")
    elif turn:
        lines.append("late_tools: system_turn # the model keeps its first system prompt")
    if steps:
        lines += [
            "upstreams:",
            f"  {upstream}:",
            f"    steps: {{{', '.join(steps)}}} # did not work",
        ]
    return lines


def _keepalive(found: Findings) -> list[str]:
    if False in (found.closed_early_stores, found.closed_early_renews):
        return ["keepalive: {enabled: false} # a replay that is closed early keeps nothing"]
    if found.lifetime_s is None:
        return []
    alive, gone = found.lifetime_s
    if gone is None:
        return [f"keepalive: {{enabled: false}} # an entry outlasted {alive:g} s by itself"]
    if not alive:
        return [f"# An entry lasted under {gone:g} s. Run again with --lifetime {gone:g}."]
    stop = min(4 * gone, 30 * 86_400)
    times = f"interval_s: {0.8 * alive:g}, lifetime_s: {gone:g}, idle_stop_s: {stop:g}"
    return [f"keepalive: {{enabled: true, {times}}} # this spends money"]
