"""Plays each cache-buster through each mode, and says who saved what."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, get_args

from permafrost.align.plan import Mode, plan_for
from permafrost.dialects.usage import Usage
from permafrost.emulator.busters import BUSTERS, conversation
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.provider import Provider
from permafrost.emulator.replay import Replay
from permafrost.providers import ANTHROPIC, DEEPSEEK
from permafrost.providers.prices import FREE

MODEL, CLAUDE = "deepseek-flash", "claude-sonnet-5-6"
PLAIN, ALL = "none", "all together"

# The last part-filled block of each prompt misses, and its size shifts with any added text.
_NOISE_TOKENS = 64


def measure(
    turns: int, now: float, progress: Callable[[list[str]], Iterable[str]]
) -> dict[str, Any]:
    cases = {PLAIN: [], **{name: [name] for name in BUSTERS}, ALL: list(BUSTERS)}
    played = {name: _play(cases[name], turns, now) for name in progress(list(cases))}
    plain = played[PLAIN]["off"].totals.usage.miss
    busters = [
        {
            "buster": name,
            "makes_a_difference": modes["off"].totals.usage.miss - plain > _NOISE_TOKENS * turns,
            "modes": {mode: _figures(replay) for mode, replay in modes.items()},
        }
        for name, modes in played.items()
    ]
    direct, proxied = (played[ALL][mode].totals.usage for mode in ("off", "aggressive"))
    return {
        "emulated": True,
        "model": MODEL,
        "turns": turns,
        "busters": busters,
        "prices": _prices(direct, proxied, now),
    }


def _play(names: list[str], turns: int, now: float) -> dict[Mode, Replay]:
    replays = {mode: Replay(plan_for(mode), Provider(CacheRule()), now) for mode in get_args(Mode)}
    for record in conversation(names, turns):
        for replay in replays.values():
            if replay.play(record) is None:
                raise RuntimeError("the emulator refused a synthetic request")
    return replays


def _figures(replay: Replay) -> dict[str, float]:
    resets = sum(replay.by_key.of(key).diagnoses.prefix_changes for key in replay.keys)
    return replay.totals.report() | {"head_resets": resets}


def _prices(direct: Usage, proxied: Usage, now: float) -> dict[str, Decimal]:
    """Each step changes one thing, so the three savings add up to the whole."""
    claude = ANTHROPIC.rates(ANTHROPIC.model(CLAUDE), now) or FREE
    deepseek = DEEPSEEK.off_peak_rates(DEEPSEEK.model(MODEL), now) or FREE
    steps = (
        claude.cost_if_all_miss(direct),
        deepseek.cost_if_all_miss(direct),
        deepseek.cost(direct),
        deepseek.cost(proxied),
    )
    return {
        "claude_uncached_usd": steps[0],
        "claude_cached_usd": claude.cost(
            Usage(hit=proxied.hit, write=proxied.miss, output=proxied.output)
        ),
        "deepseek_uncached_usd": steps[1],
        "deepseek_direct_usd": steps[2],
        "deepseek_proxied_usd": steps[3],
        "saved_by_prices_usd": steps[0] - steps[1],
        "saved_by_cache_usd": steps[1] - steps[2],
        "saved_by_permafrost_usd": steps[2] - steps[3],
    }
