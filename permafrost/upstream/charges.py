"""What a call is charged, and its row in the ledger. Nothing here does I/O."""

from collections.abc import Sequence

from msgspec.structs import replace

from permafrost.dialects.reply import Scanner
from permafrost.dialects.usage import Usage
from permafrost.doctor.advice import EXPECTED
from permafrost.doctor.carry_over import NO_HITS
from permafrost.doctor.verdict import Verdict
from permafrost.ledger.conversations import SIDE, SUBAGENT
from permafrost.ledger.pricing import billed
from permafrost.ledger.rows import Row, State, label, labelled, pico
from permafrost.ledger.totals import Charge
from permafrost.ledger.trial_rows import in_trial
from permafrost.lineage.planned import PlannedRequest, refused
from permafrost.providers.bill import bill_for
from permafrost.upstream.attempts import REWRITE_REFUSED
from permafrost.upstream.call import Call, Result

_BYTES_PER_TOKEN = 4
_MAX_GUESS = 2**20  # a context window


def final_plan(results: Sequence[Result]) -> PlannedRequest | None:
    """A lineage goes on from an unaligned attempt only if the provider accepted that."""
    last = results[-1]
    if last.attempt.purpose == "unaligned" and not 0 < last.status < 300:
        last = results[-2]
    return last.planned and (
        refused(last.planned) if last.status in REWRITE_REFUSED else last.planned
    )


def charge_for(
    result: Result, planned: PlannedRequest | None, scanner: Scanner | None, key_is_good: bool
) -> Charge:
    call, to = result.call, result.attempt.to
    usage = scanner.usage if scanner else Usage()
    counted = usage.whole.prompt > 0  # a call that only compacts has all its counts in a part
    failed = scanner is not None and scanner.failed
    # An error is not billed. Anything else that reached the provider may be, counts or no counts.
    billable = counted or (result.reached and key_is_good and result.status < 300 and not failed)
    estimated = billable and not (counted and scanner and scanner.final)
    if estimated:
        usage = estimate(result, scanner)
    elif not billable:
        usage = Usage()
    if call.asks_for_an_hour:
        usage = replace(usage, long_write=usage.write)
    if result.marked:
        usage = replace(usage, marked=True)
    return Charge(
        call.caller.key,
        call.client.session,
        usage,
        estimated,
        bill_for(to.upstream.profile, call.model, usage, result.sent_at),
        to.upstream.profile,
        planned if scanner and scanner.usage.prompt and not failed else None,
        call.kind == "keepalive",
        call.kept_alive,
        result.cache_use.gained if result.cache_use else 0,
        result.row_id,
        gave_no_count=bool(scanner and scanner.complete and usage.unknown),
    )


def estimate(result: Result, scanner: Scanner | None) -> Usage:
    """What an attempt has used so far, short of the provider's closing counts."""
    seen = scanner.usage if scanner else Usage()
    usage = seen if seen.prompt else _guess(result)
    # Gemini says what hit only at the end, but a cache object always does.
    held = result.cache_use.cache_object.tokens if result.cache_use else 0
    more = max(0, min(held - usage.hit, usage.miss))
    output = max(seen.output, scanner.output_seen() if scanner else 0)
    usage = replace(
        seen,
        hit=usage.hit + more,
        miss=usage.miss - more,
        output=output,
        reported=None,
        marked=result.marked,
    )
    # The guess at what hit is for the price. With no price, it would only pass for a count.
    to = result.attempt.to
    is_priced = to.upstream.profile.rates(to.model, result.sent_at) is not None
    return usage if seen.prompt or is_priced else usage.with_hit_unknown()


def unanswered(results: Sequence[Result]) -> list[Result]:
    """One for each time that the request went whole, got no answer, and was sent again."""
    given_up = [result for result in results[:-1] if result.reached and not result.status]
    return given_up + [result for result in results if result.sent_twice]


def guessed_row(result: Result, state: State) -> Row:
    """For an attempt that has had no answer."""
    return row_for(result, state, estimate(result, None), None)


def is_failure(outcome: str) -> bool:
    return outcome not in ("ok", "client_left")


def with_outcome(
    row: Row | None, results: Sequence[Result], outcome: str, status: int
) -> Row | None:
    """A failure that cost nothing gets a row only if one is open, so strangers add none."""
    failed = is_failure(outcome)
    if row is None and failed and any(result.row_is_open for result in results):
        row = replace(row_for(results[-1], "failed", Usage(), None), unpriced=0)
    if row and row.kind == "request" and results[-1].call.trial:
        row = replace(row, refused=int(any(one.status in REWRITE_REFUSED for one in results)))
    if row is None or outcome == "ok":
        return row
    labels = labelled(row.labels, outcome=outcome, status=str(status) if status >= 400 else "")
    return replace(row, failed=int(failed), labels=labels)


def _guess(result: Result) -> Usage:
    """The prompt's counts from its size, taking what its parent promised to have been hit."""
    call, planned = result.call, result.planned
    if call.repeats:
        return Usage(hit=call.repeats.prompt)
    if planned is None:
        return Usage(miss=min(call.size // _BYTES_PER_TOKEN, _MAX_GUESS))
    tokens = min(planned.shapes.sent_bytes // _BYTES_PER_TOKEN, _MAX_GUESS)
    expectation = planned.expectation
    hit = expectation.promise.tokens if expectation.promise and not expectation.suspect else 0
    return Usage(hit=hit, miss=max(0, tokens - hit))


def _labels(call: Call) -> str:
    aside = SIDE if call.client.side_request else SUBAGENT if call.client.agent else ""
    return labelled(project=call.project, conversation=aside) if call.project or aside else "{}"


def row_for(result: Result, state: State, usage: Usage, verdict: Verdict | None) -> Row:
    call, to, miss = result.call, result.attempt.to, verdict.miss if verdict else None
    avoidable = verdict if miss and miss.reason.cause not in EXPECTED else None
    row = Row(
        id=result.row_id,
        at=result.sent_at,
        state=state,
        key=call.caller.key,
        developer=call.caller.developer,
        team=call.caller.team,
        payer=call.caller.billed_to,
        upstream=to.name,
        model=call.model,
        kind=call.kind,
        cause=miss.reason.cause if miss else "",
        client=call.client.product,
        session=label(call.client.session),
        labels=_labels(call),
        lineage=call.lineage,
        avoidable_tokens=miss.tokens if miss and avoidable else 0,
        avoidable_cost=pico(avoidable.missed_usd) if avoidable else 0,
        expected_tokens=miss.tokens if miss and not avoidable else 0,
        expected_cost=pico(verdict.missed_usd) if verdict and miss and not avoidable else 0,
        proxy_saved=pico(verdict.proxy_saved_usd) if verdict else 0,
    )
    if call.trial is None:
        return billed(row, usage, to.upstream.profile)
    answered = verdict.snapshot if verdict else None
    hits = verdict.direct_hits if verdict else NO_HITS
    row, own = in_trial(row, call.trial, usage, answered, hits)
    return billed(row, usage, to.upstream.profile, own=own)
