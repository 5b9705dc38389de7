"""What the open requests hold of each budget, and what they have run up so far."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

from msgspec import Struct

from permafrost.dialects.refusal import Refusal
from permafrost.tenants.directory import Caller
from permafrost.tenants.records import Unit

Holder = tuple[str, str]  # a scope and a name, or a key's id and a session


class Amount(Struct, frozen=True):
    """In each unit that a budget can have."""

    usd: Decimal = Decimal(0)
    tokens: int = 0

    def __getitem__(self, unit: Unit) -> Decimal:
        return self.usd if unit == "usd" else Decimal(self.tokens)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.usd + other.usd, self.tokens + other.tokens)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.usd - other.usd, self.tokens - other.tokens)

    def at_least(self, other: "Amount") -> "Amount":
        return Amount(max(self.usd, other.usd), max(self.tokens, other.tokens))


NOTHING = Amount()


@dataclass(eq=False)
class Reservation:
    """`held` keeps new requests out. `owed` is the part that counts against open streams.

    A stream owes what it has cost so far. A request that cannot be stopped owes all that it holds.
    """

    caller: Caller
    session: str
    holders: tuple[Holder, ...]
    stoppable: bool
    is_free: bool = False  # so no limit in dollars applies
    held: Amount = NOTHING
    owed: Amount = NOTHING
    refusal: Refusal | None = None  # why the stream has to end
    on_refusal: Callable[[], None] | None = None

    def is_limited_in(self, unit: Unit) -> bool:
        return unit == "tokens" or not self.is_free


class Share(Struct):
    held: Amount
    owed: Amount
    requests: dict[Reservation, None]  # the oldest first


class InFlight:
    def __init__(self) -> None:
        self.shares: dict[Holder, Share] = {}

    def of(self, holder: Holder) -> Share:
        return self.shares.get(holder) or Share(NOTHING, NOTHING, {})

    def add(self, reservation: Reservation) -> None:
        for holder in reservation.holders:
            if share := self.shares.get(holder):
                share.requests[reservation] = None
                share.held += reservation.held
                share.owed += reservation.owed
            else:
                self.shares[holder] = Share(reservation.held, reservation.owed, {reservation: None})

    def change(self, reservation: Reservation, held: Amount, owed: Amount) -> None:
        more_held, more_owed = held - reservation.held, owed - reservation.owed
        reservation.held, reservation.owed = held, owed
        for holder in reservation.holders:
            share = self.shares[holder]
            share.held += more_held
            share.owed += more_owed

    def remove(self, reservation: Reservation) -> None:
        for holder in reservation.holders:
            share = self.shares[holder]
            del share.requests[reservation]
            if share.requests:
                share.held -= reservation.held
                share.owed -= reservation.owed
            else:
                del self.shares[holder]
        reservation.held = reservation.owed = NOTHING
        reservation.holders, reservation.on_refusal = (), None
