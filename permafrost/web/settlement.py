"""The one place that books a request, counts it and writes its log line."""

from dataclasses import dataclass, field, replace

from permafrost.config.settings import Config
from permafrost.dialects.client import Client
from permafrost.dialects.reply import Scanner
from permafrost.ledger.books import Books, Charge
from permafrost.ledger.tally import usd
from permafrost.ledger.usage import Usage
from permafrost.lineage.passage import Passage
from permafrost.lineage.visit import Visit
from permafrost.profiles import OTHER, Model, Route
from permafrost.web.logs import log
from permafrost.web.metrics import Metrics, Outcome

_BYTES_PER_TOKEN = 4


@dataclass
class Slip:
    """All that is known of one exchange. `reached`: the provider may have got the request."""

    key: str
    route: Route
    started: float
    outcome: Outcome = "internal_error"
    status: int = 0
    reason: str = ""
    client: Client = field(default_factory=Client)
    model: Model = OTHER
    request_bytes: int = 0
    passage: Passage | None = None
    may_store: bool = False
    sent_at: float | None = None
    first_byte_s: float | None = None
    reached: bool = False
    retried: bool = False
    scanner: Scanner | None = None


def settle(slip: Slip, config: Config, books: Books, metrics: Metrics, now: float) -> Visit | None:
    """Returns the visit to remember, if there is one."""
    metrics.requests.labels(slip.route, slip.outcome).inc()
    line: dict[str, object] = {
        "route": slip.route,
        "status": slip.status or None,
        "outcome": slip.outcome,
        "key": slip.key,
    }
    passage, visit = slip.passage, None
    if slip.route == "messages" and slip.sent_at is not None:
        accepted = slip.first_byte_s is not None and 0 < slip.status < 300
        if accepted:
            books.accept(slip.key)
        charge = _charge(slip, slip.sent_at, books.accepted(slip.key), config)
        entry, verdict = books.book(charge, now)
        metrics.book(config.upstream_name, slip.model.name, entry, verdict)
        if passage and (accepted or slip.may_store):
            visit = verdict.visit if verdict else passage.visit
        line |= {
            "session": slip.client.session,
            "lineage": passage and passage.visit.lineage,
            "model": slip.model.name,
            "mode": passage and passage.mode,
            "hit": entry.usage.hit,
            "miss": entry.usage.miss,
            "write": entry.usage.write,
            "output": entry.usage.output,
            "cost_usd": usd(entry.cost),
            "cause": verdict and verdict.miss and verdict.miss.reason.cause,
            "estimated": entry.estimated or None,
            "unpriced": entry.unpriced or None,
            "retried_unaligned": slip.retried or None,
        }
    first_byte = slip.first_byte_s
    line["first_byte_ms"] = None if first_byte is None else round(first_byte * 1000)
    log("request", **line, ms=round((now - slip.started) * 1000), reason=slip.reason)
    return visit


def _charge(slip: Slip, sent_at: float, key_is_good: bool, config: Config) -> Charge:
    scanner, passage, upstream = slip.scanner, slip.passage, config.upstream
    usage = scanner.usage if scanner else Usage()
    counted = usage.prompt > 0
    failed = scanner is not None and scanner.failed
    # An error is not billed. Anything else that reached the provider may be, counts or no counts.
    billable = counted or (
        slip.reached
        and key_is_good
        and not failed
        and (slip.first_byte_s is None or slip.status < 300)
    )
    estimated = billable and not (counted and scanner and scanner.final)
    if estimated:
        usage = usage if counted else _guess(slip)
        usage = replace(usage, output=max(usage.output, scanner.output_seen() if scanner else 0))
    return Charge(
        slip.key,
        slip.client.session,
        usage,
        estimated,
        upstream.profile.rates(slip.model, sent_at, upstream.holidays),
        upstream.profile,
        passage if counted and not failed else None,
    )


def _guess(slip: Slip) -> Usage:
    """The prompt's counts from its size, taking what its parent promised to have been hit."""
    if slip.passage is None:
        return Usage(miss=slip.request_bytes // _BYTES_PER_TOKEN)
    tokens = slip.passage.shapes.sent_bytes // _BYTES_PER_TOKEN
    expectation = slip.passage.expectation
    hit = expectation.promise.tokens if expectation.promise and not expectation.suspect else 0
    return Usage(hit=hit, miss=max(0, tokens - hit))
