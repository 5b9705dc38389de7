"""A call to a provider, and what came of it."""

from collections.abc import Callable
from contextlib import ExitStack
from decimal import Decimal
from traceback import clear_frames
from typing import Literal

from msgspec import Struct
from twisted.internet.defer import CancelledError

from permafrost.dialects.client import Client
from permafrost.dialects.fault import Fault
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.reply import Scanner
from permafrost.dialects.targets import Target
from permafrost.dialects.usage import Usage
from permafrost.ledger.rows import Kind, Row, label
from permafrost.lineage.planned import PlannedRequest
from permafrost.lineage.planner import Outgoing
from permafrost.lineage.snapshot import Snapshot
from permafrost.lineage.trial import Trial
from permafrost.providers import Model
from permafrost.providers.settings import Upstream
from permafrost.state.live_config import Setup
from permafrost.telemetry.metrics import Outcome
from permafrost.tenants.directory import Caller
from permafrost.tenants.in_flight import Reservation
from permafrost.transport.client import UpstreamFailed
from permafrost.upstream.headers import Envelope
from permafrost.warmth.cache_objects import CacheUse

Purpose = Literal["first", "fallback", "whole", "unaligned"]


class Call(Struct, frozen=True, kw_only=True):
    """What is the same for all of a call's attempts. It holds no body."""

    caller: Caller
    target: Target
    client: Client
    envelope: Envelope
    setup: Setup
    started: float
    started_steady: float  # the same moment, for durations
    model: str
    size: int  # of the body, in bytes
    max_tokens: int
    streamed: bool
    lineage: str
    stores_reply: bool  # the provider will keep it under its id
    names_stored_ids: bool  # which only one account has
    code_is_free: bool = False
    affinity: str = ""  # an opaque name for its conversation, by which a router picks a replica
    asks_for_an_hour: bool = False  # of cache, in a field that the counts do not reflect
    kind: Kind = "request"
    held_s: float = 0.0  # for which it was coalesced
    kept_alive: bool = False  # replays have bridged the pause before it
    repeats: Usage | None = None  # for a replay: what the request came to the last time
    trial: Trial | None = None
    project: str = ""

    @property
    def session(self) -> str:
        """For a client that names none, the conversation."""
        return label(self.client.session) or self.lineage


class Destination(Struct, frozen=True):
    """`credential` is empty for a developer's own key, and for an engine that has none."""

    name: str
    upstream: Upstream
    credential: str
    model: Model

    @property
    def served_by(self) -> str:
        return f"{self.name}/{self.credential}".rstrip("/")

    def is_free(self, now: float) -> bool:
        """No price on one's own engine means no cost. Anywhere else, it means an unknown one."""
        profile = self.upstream.profile
        return profile.self_hosted and profile.rates(self.model, now) is None

    @property
    def secret(self) -> str:
        return self.upstream.credentials.get(self.credential, "")

    def key_for(self, caller: Caller) -> str | None:
        """What is sent in place of the caller's keys. None if they go as they came."""
        return None if caller.payer == "own" and not self.upstream.is_keyless else self.secret


class Attempt(Struct, frozen=True):
    purpose: Purpose
    to: Destination


class Payload(Struct, frozen=True):
    """An attempt's body, as it was planned for that attempt's upstream."""

    outgoing: Outgoing
    planned: PlannedRequest | None = None
    cache_use: CacheUse | None = None


class Result(Struct, frozen=True, kw_only=True):
    """What came of an attempt, as far as its reply's headers. `status` is 0 if none came."""

    call: Call
    attempt: Attempt
    planned: PlannedRequest | None
    cache_use: CacheUse | None
    row_id: str
    sent_at: float
    sent_steady: float = 0.0  # the same moment, for durations
    reservation: Reservation | None = None
    marked: bool = False  # as in `Usage`
    row_is_open: bool = False
    sent_twice: bool = False  # a reused connection dropped after all of it had gone
    reached: bool = False  # the provider may have got it, and may bill it
    status: int = 0
    first_byte_s: float | None = None


class Ending(Struct, frozen=True):
    """`refusal` is what to tell the client. `scanner` has read as much of the reply as came."""

    outcome: Outcome
    refusal: Refusal | None = None
    scanner: Scanner | None = None
    relayed: bool = False  # the client has had the provider's status
    fault: Fault | None = None
    first_token_s: float | None = None  # of a stream, since the request came
    bad_key: bool = False  # the error says so, whatever its status


class Settlement(Struct, frozen=True):
    """A call that has been booked. `snapshot` is what there is to remember of it."""

    ending: Ending
    results: list[Result]
    cost: Decimal = Decimal(0)
    snapshot: Snapshot | None = None
    row: Row | None = None

    @property
    def usage(self) -> Usage | None:
        """The counts, if the upstream that was asked first gave them."""
        scanner = self.ending.scanner
        fell_back = any(result.attempt.purpose == "fallback" for result in self.results)
        return scanner.usage if scanner and scanner.usage.prompt and not fell_back else None


class Cleanup(ExitStack):
    """All that a call has to give back, and those who are to hear how it was settled."""

    settlement = Settlement(Ending("internal_error"), [])  # which stands if booking fails

    def notify(self, listener: Callable[[Settlement], object]) -> None:
        """It is called once all that is taken after this has been given back."""
        self.callback(lambda: listener(self.settlement))


def ending_for(error: BaseException, shutting_down: bool) -> Ending:
    match error:
        case UpstreamFailed():
            ending = Ending("upstream_timeout" if error.status == 504 else "upstream_failed", error)
        case Refusal():
            ending = Ending("refused", error)
        case CancelledError() if shutting_down:
            ending = Ending("shutdown", Refusal(503, "The service is shutting down.", 1))
        case CancelledError():
            ending = Ending("client_left")
        case _:
            refusal = Refusal(500, "An internal error; the service's log says where.")
            ending = Ending("internal_error", refusal, fault=Fault.of(error))
    _let_go(error)
    return ending


def _let_go(error: BaseException | None) -> None:
    """A traceback's frames hold the body, in cycles that only a full collection would free."""
    while error:
        clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__
