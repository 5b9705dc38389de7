"""What an answered request came to: its cost, its miss and what Permafrost saved on it."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from permafrost.align.state import Break, Cause
from permafrost.dialects.usage import Usage
from permafrost.doctor.advice import repaired_by
from permafrost.doctor.cold_start import Start, explain
from permafrost.doctor.resending import Priced, density_of, priced
from permafrost.doctor.savings import Shadow, by_own_markers
from permafrost.doctor.stretches import bytes_behind_the_task, stretches
from permafrost.doctor.warm_heads import WarmHeads
from permafrost.lineage.expectation import SLACK, Expectation
from permafrost.lineage.planned import PlannedRequest, answered
from permafrost.lineage.snapshot import Snapshot
from permafrost.providers import Profile
from permafrost.providers.prices import Rates
from permafrost.settings.spelling import counted

# A miss on an unchanged prefix is put down to eviction only after a pause this long.
IDLE_S = 300
_TAIL_SLACK = 2048  # tokens ahead of a tail, which may lie past the last unit that was stored
# What it is taken for when a block leaves a turn; and the rest, when it leaves the opening.
_EDITS = ("history_edited", "instruction_changed", "fact_changed")


class Miss(Struct, frozen=True):
    """For a cold start, `of_head` of the tokens are the head's. `had_relative`: one was warm."""

    reason: Break
    tokens: int
    of_head: int = 0
    had_relative: bool = False


class Verdict(Struct, frozen=True):
    """`proxy_saved_usd` is an estimate, and below zero where added text cost more than it saved."""

    snapshot: Snapshot
    promised: int
    miss: Miss | None
    missed_usd: Decimal
    proxy_saved_usd: Decimal
    saved_tokens: int = 0  # that would have missed going direct, less those that did
    resent: Priced | None = None
    direct_hits: tuple[int, int, int] = (0, 0, 0)  # only in a holdout
    repairable: frozenset[Cause] = frozenset()  # by the steps that suit its provider


def judge(
    planned: PlannedRequest,
    usage: Usage,
    rates: Rates,
    profile: Profile,
    shadow: Shadow,
    heads: WarmHeads,
    now: float,
) -> Verdict:
    expectation = planned.expectation
    snapshot = answered(planned, usage, profile, now)
    promised = min(expectation.promise.tokens, usage.prompt) if expectation.promise else 0
    promised -= promised % profile.grain
    if usage.unknown:
        return Verdict(snapshot, promised, None, Decimal(0), Decimal(0))
    miss = _diagnose(expectation, promised, usage, planned.snapshot.at, profile)
    resent = priced(planned, usage, rates)
    miss = _with_turnover(miss, planned, usage, resent, profile)
    miss = _with_warm_heads(miss, planned, snapshot, usage, profile, heads)
    direct = shadow.direct_usage(planned, snapshot, usage, profile)
    if "breakpoints" in planned.applied:
        direct = by_own_markers(planned, usage, profile)
    saved = Decimal(0) if planned.mode == "off" else rates.cost(direct) - rates.cost(usage)
    tokens = (direct.prompt - direct.hit) - (usage.prompt - usage.hit)
    lost = rates.overpaid(usage, miss.tokens) if miss else Decimal(0)
    repairable = repaired_by(profile.steps) if miss else frozenset()
    if not (resent and resent.resent.taken_off):
        repairable -= {"resent_text"}
    return Verdict(snapshot, promised, miss, lost, saved, tokens, resent, repairable=repairable)


def _with_turnover(
    miss: Miss | None,
    planned: PlannedRequest,
    usage: Usage,
    resent: Priced | None,
    profile: Profile,
) -> Miss | None:
    """Tells a tail from any other edit, and counts the text that was sent again as new."""
    turnover, promise = planned.turnover, planned.expectation.promise
    behind = 0  # tokens of the history that missed because of the tail, and need not have
    edits = _EDITS if turnover.in_the_opening else _EDITS[:1]
    if miss and promise and turnover.taken and miss.reason.cause in edits:
        behind = max(0, miss.tokens - round(turnover.taken * density_of(planned, usage)))
        where = miss.reason.where if miss.reason.cause == "history_edited" else "the opening"
        was = f"(it had {counted(turnover.taken, 'more byte')}, which the client took off)"
        tail = Break("moving_tail", where, was, turnover.excerpt or miss.reason.now)
        # Without its tail, the last prompt may have been too short for the provider to cache.
        least = profile.minimum(profile.model(planned.snapshot.pins.model))
        is_small = behind <= _TAIL_SLACK or usage.hit + behind < least
        if turnover.at_the_end and (usage.hit > promise.hit or is_small):
            tail, behind = replace(tail, cause="changing_tail"), 0
        elif (idle := planned.snapshot.at - promise.at) >= IDLE_S and not usage.hit:
            return Miss(_lapse(idle), miss.tokens)
        miss = Miss(tail, behind or miss.tokens)
    elif miss and miss.reason.cause == "history_edited" and turnover.excerpt:
        return replace(miss, reason=replace(miss.reason, now=turnover.excerpt))
    elif miss and miss.reason.cause != "cold_start":
        return miss
    if not (resent and resent.lost):
        return miss
    block = resent.resent
    was = "taken off" if block.taken_off else "still in the history"
    reason = Break(
        "resent_text",
        f"a block of {counted(block.size, 'byte')}, in message {block.message}",
        f"({block.repeated:,} of those bytes, in an earlier copy that is {was})",
        block.excerpt,
    )
    return Miss(reason, min(resent.lost + behind, usage.prompt - usage.hit))


def _lapse(idle: float) -> Break:
    return Break("lapsed_while_idle", f"after a pause of {counted(round(idle / 60), 'minute')}")


def _with_warm_heads(
    miss: Miss | None,
    planned: PlannedRequest,
    snapshot: Snapshot,
    usage: Usage,
    profile: Profile,
    heads: WarmHeads,
) -> Miss | None:
    """Explains a cold start if it can. The head is then remembered, or on a later turn renewed."""
    key, cache, sent = snapshot.key, planned.cache, snapshot.pins.sent
    name, is_cold = hash((cache, sent)), miss and miss.reason.cause == "cold_start"
    is_known = heads.renew(key, name, snapshot.at) if not is_cold else False
    if is_known or not (cache and planned.new_head and snapshot.promise.tokens):
        return miss
    model = profile.model(snapshot.pins.model)
    head = stretches(sent, planned.new_head.marker, model, tools_first=profile.cache == "ephemeral")
    if miss and is_cold and model.shares_heads:
        density, is_subagent = snapshot.tokens_per_byte, bool(snapshot.agent)
        start = Start(head, snapshot.product, is_subagent, usage.hit, miss.tokens, density)
        warm = heads.near(key, cache, planned.snapshot.at, profile.cache_life_s)
        found = explain(start, warm, profile.unit_interval)
        if found and found.reason and found.tokens:
            miss = Miss(found.reason, found.tokens)
        else:
            reason = replace((found and found.reason) or miss.reason, cause="cold_start")
            counts = found or not is_subagent
            of_head = start.head_missed(bytes_behind_the_task(sent)) if counts else 0
            miss = Miss(reason, miss.tokens, of_head, found is not None)
    heads.add(key, name, cache, snapshot.product, head, snapshot.at)
    return miss


def _diagnose(
    expectation: Expectation, promised: int, usage: Usage, sent_at: float, profile: Profile
) -> Miss | None:
    """Names one cause, or None if the request hit all that it could be expected to."""
    promise, suspect = expectation.promise, expectation.suspect
    if promise is None:
        missed = usage.prompt - usage.hit
        return Miss(suspect or Break("cold_start", "the first request"), missed) if missed else None
    shortfall = promised - usage.hit
    if suspect:
        return Miss(suspect, shortfall) if shortfall > 0 else None
    if shortfall <= (profile.unit_interval if expectation.loose else SLACK):
        return None
    idle = sent_at - promise.at
    if idle >= IDLE_S:
        reason = _lapse(idle)
    elif idle < profile.write_delay_s:
        reason = Break("provider_miss", f"{idle:.1f} s after the last turn, maybe before its write")
    else:
        reason = Break("provider_miss", "nowhere: the prefix was unchanged")
    return Miss(reason, shortfall)
