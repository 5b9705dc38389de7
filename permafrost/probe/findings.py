"""What one run of the probe has found, and the settings that it can only advise."""

from dataclasses import dataclass, field

from permafrost.providers.findings import Answers, LateSystem, Verdict, tool_form

LONGEST_INTERVAL = 8192  # tokens; a longer one is not looked for


@dataclass
class LateTool:
    called: Verdict
    kept_cache: bool | None = None
    kept_system_prompt: Verdict | None = None

    @property
    def works(self) -> Verdict:
        """A form that is obeyed but misses gains nothing, and does no harm."""
        answers = self.called, self.kept_system_prompt
        if "no" in answers:
            return "no"
        return "unclear" if "unclear" in answers or self.kept_cache is False else "yes"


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
    obeys_notes: Verdict | None = None
    late_tools: dict[str, LateTool] = field(default_factory=dict)
    stopped: str | None = None

    @property
    def answers(self) -> Answers:
        """The part that the service acts on."""
        forms = {form: tool.works for form, tool in self.late_tools.items()}
        return Answers(
            inline_tools=forms.get("inline"),
            system_turn_tools=forms.get("system_turn"),
            late_system_turn=self.late_system_turn,
            write_delay_s=min(self.write_delay_s[1], 600) if self.write_delay_s else None,
            lifetime_s=self.lifetime_s,
            grain=self.grain,
        )


def config_lines(found: Findings, upstream: str, applied: bool = False) -> list[str]:
    """YAML, with the reason for each line as its comment. It leaves out what was `applied`."""
    if found.caches is False:
        return ["mode: off # there is no cache to align for"]
    lines, form = _keepalive(found, applied), "auto" if applied else tool_form(found.answers)
    steps = ["pins: false"] * (found.obeys_notes == "no")
    steps += ["late_tools: false"] * (form == "rebase")
    if form not in ("auto", "rebase"):
        lines.append(f"late_tools: {form} # for every model; --apply is for this one alone")
    if steps:
        lines += [
            "upstreams:",
            f"  {upstream}:",
            f"    steps: {{{', '.join(steps)}}} # did not work",
        ]
    return lines


def _keepalive(found: Findings, applied: bool) -> list[str]:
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
    times = f", interval_s: {0.8 * alive:g}, lifetime_s: {gone:g}, idle_stop_s: {stop:g}"
    return [f"keepalive: {{enabled: true{times * (not applied)}}} # this spends money"]
