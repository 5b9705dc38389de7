"""Budgets: what has been settled and what is reserved, for the current day and month.

A stream reserves its prompt, and any other request its worst case. That has to fit beside what is
spent and reserved, unless the request is alone. A stream is then metered as it flows, and once a
limit is reached only one goes on. So a budget is overspent by one request.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, tzinfo
from decimal import Decimal
from typing import Any

from msgspec import Struct

from permafrost.dialects.refusal import Refusal
from permafrost.dialects.usage import Usage
from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.providers.prices import Rates
from permafrost.tenants import periods
from permafrost.tenants.directory import Budget, Caller
from permafrost.tenants.in_flight import NOTHING, Amount, Holder, InFlight, Reservation
from permafrost.tenants.periods import Period
from permafrost.tenants.records import Unit
from permafrost.tenants.session_spend import SessionSpend

RETRY_S = 2

_SCOPES = "developer", "team", "organisation"
_BYTES_PER_TOKEN = 3  # on the low side, so that the reservation is on the high side


class _Limit(Struct, frozen=True):
    """`budget` is None for a session's ceiling."""

    holder: Holder
    spent: Decimal
    most: Decimal
    budget: Budget | None

    @property
    def unit(self) -> Unit:
        return self.budget.unit if self.budget else "usd"

    def __str__(self) -> str:
        return str(self.budget or "session's ceiling")


class Spending:
    def __init__(self, zone: tzinfo | None) -> None:
        self._zone = zone
        self._spent: dict[tuple[Period, date], dict[tuple[Holder, Unit], Decimal]] = {}
        self._sessions = SessionSpend()
        self._in_flight = InFlight()
        self._elsewhere: dict[Holder, Amount] = {}  # reserved on other nodes
        # By key: what its streams lately cost beyond what they showed, such as hidden thinking.
        self._unseen: FairCache[str, Decimal] = FairCache(room.HIDDEN_COSTS)

    def check(self, caller: Caller, now: float, is_free: bool = False) -> None:
        """Raises the 402 that stops an agent, which only settled spend may cause."""
        budgets = (budget for budget in caller.budgets if budget.unit == "tokens" or not is_free)
        reached = [budget for budget in budgets if self.spent(budget, now) >= budget.limit]
        if reached:
            budget = max(reached, key=lambda budget: self._resets(budget, now))
            spent = self.spent(budget, now)
            raise self._used_up(_Limit(_holder(budget), spent, budget.limit, budget), spent, now)

    def reserve(
        self,
        caller: Caller,
        session: str,
        amount: Amount,
        stoppable: bool,
        now: float,
        is_free: bool = False,
    ) -> Reservation:
        """`amount` is a stream's prompt, or the worst case of a request that cannot be stopped."""
        # Every level, so that a budget that is set a moment later sees what is in flight.
        shared = _holders(caller.developer, caller.team) if caller.billed_to == "org" else ()
        holders = (*shared, (caller.key, session))
        reservation = Reservation(caller, session, holders, stoppable, is_free)
        reservation.held = amount + self._hidden(reservation)
        reservation.owed = NOTHING if stoppable else amount
        self._in_flight.add(reservation)
        try:
            self.confirm(reservation, now)
        except Refusal:
            self._in_flight.remove(reservation)
            raise
        return reservation

    def confirm(self, reservation: Reservation, now: float) -> None:
        """Raises unless there is room for it beside the other requests in flight."""
        self.check(reservation.caller, now, reservation.is_free)
        for limit in self._limits(reservation.caller, reservation.session, now):
            if not reservation.is_limited_in(unit := limit.unit):
                continue
            if limit.spent >= limit.most:
                raise self._used_up(limit, limit.spent, now)
            held = self._in_flight.of(limit.holder).held[unit] + self._held_elsewhere(limit)
            if held > reservation.held[unit] and limit.spent + held > limit.most:
                raise _crowded(limit)

    def meter(self, reservation: Reservation, used: Amount, counted: bool) -> None:
        """`used` is the stream's so far. `counted`: the provider has said what its prompt cost."""
        held = used + self._hidden(reservation)
        held = held if counted else held.at_least(reservation.held)
        self._in_flight.change(reservation, held, used)

    def streams_to_stop(self, caller: Caller, session: str, now: float) -> list[Reservation]:
        """Under each limit that is reached, all but the oldest. Each is given its refusal."""
        stopped: list[Reservation] = []
        for limit in self._limits(caller, session, now):
            share, unit = self._in_flight.of(limit.holder), limit.unit
            if limit.spent + share.owed[unit] + self._held_elsewhere(limit) < limit.most:
                continue
            streams = [r for r in share.requests if r.stoppable and r.is_limited_in(unit)]
            spent = limit.spent + sum(stream.owed[unit] for stream in streams)
            for stream in [stream for stream in streams if not stream.refusal][1:]:
                is_spent = spent >= limit.most
                stream.refusal = self._used_up(limit, spent, now) if is_spent else _crowded(limit)
                stopped.append(stream)
        return stopped

    def headroom(self, reservation: Reservation, output_usd: Decimal, now: float) -> int | None:
        """A request's even part of what is left under the nearest limit that it shares.

        It is in tokens of output, a million of which cost `output_usd`.
        """
        parts, each = [], Amount(output_usd / 1_000_000, 1)
        for limit in self._limits(reservation.caller, reservation.session, now):
            share, elsewhere = self._in_flight.of(limit.holder), self._held_elsewhere(limit)
            if each[limit.unit] and (len(share.requests) > 1 or elsewhere):
                left = limit.most - limit.spent - share.owed[limit.unit] - elsewhere
                parts.append(int(left / max(1, len(share.requests)) / each[limit.unit]))
        return min(parts, default=None)

    def can_spare(
        self, caller: Caller, session: str, cost: Decimal, tokens: int, reserve: float, now: float
    ) -> bool:
        """Whether this much more would leave that last part of each of the caller's limits."""
        usable, more = 1 - Decimal(str(reserve)), Amount(cost, tokens)
        for limit in self._limits(caller, session, now):
            held = (self._in_flight.of(limit.holder).held + more)[limit.unit]
            if limit.spent + held + self._held_elsewhere(limit) > limit.most * usable:
                return False
        return True

    def add_replay(self, developer: str, cost: Decimal, at: float) -> None:
        """Whoever paid for it."""
        totals = self._spent.setdefault(("daily", periods.day_of(at, self._zone)), {})
        totals[_replays_of(developer), "usd"] = self.replayed(developer, at) + cost
        self._drop_past(periods.day_of(at, self._zone))

    def replayed(self, developer: str, now: float) -> Decimal:
        """What the developer's replays have cost that day."""
        totals = self._spent.get(("daily", periods.day_of(now, self._zone)), {})
        return totals.get((_replays_of(developer), "usd"), Decimal(0))

    def _hidden(self, reservation: Reservation) -> Amount:
        may_hide = reservation.stoppable and not reservation.is_free
        return (
            Amount(self._unseen.get(reservation.caller.key) or Decimal(0)) if may_hide else NOTHING
        )

    def _held_elsewhere(self, limit: _Limit) -> Decimal:
        return self._elsewhere.get(limit.holder, NOTHING)[limit.unit]

    def _limits(self, caller: Caller, session: str, now: float) -> Iterator[_Limit]:
        """The narrowest first, so that a stream that a wide one spares is not stopped after all."""
        if (ceiling := caller.policy.session_usd) is not None and session:
            holder = caller.key, session
            yield _Limit(holder, self._sessions.of(*holder), ceiling, None)
        for budget in sorted(caller.budgets, key=lambda budget: _SCOPES.index(budget.scope)):
            yield _Limit(_holder(budget), self.spent(budget, now), budget.limit, budget)

    def _used_up(self, limit: _Limit, spent: Decimal, now: float) -> Refusal:
        amounts = f"{money(spent)} of {money(limit.most)}"
        if limit.budget is None:
            advice = "It does not reset; start a new session."
            return Refusal(402, f"This session has reached its ceiling: {amounts}. {advice}")
        if limit.budget.unit == "tokens":
            amounts = f"{spent:,} of {limit.most:,}"
        resets = periods.spelt(self._resets(limit.budget, now), self._zone)
        return Refusal(402, f"The {limit} is used up: {amounts}. It resets at {resets}.")

    def reserved_elsewhere(self, amounts: Iterable[tuple[str, str, Amount]]) -> None:
        self._elsewhere = defaultdict(Amount)
        for developer, team, amount in amounts:
            for holder in _holders(developer, team):
                self._elsewhere[holder] += amount

    def forget_settled(self) -> None:
        self._spent.clear()
        self._sessions = SessionSpend()

    def release(self, reservation: Reservation, cost: Decimal) -> None:
        """`cost` is what the request came to."""
        if reservation.stoppable and reservation.caller.is_capped and not reservation.is_free:
            # It fades, so one dear request does not inflate the key's reservations for ever.
            key = reservation.caller.key
            earlier = (self._unseen.get(key) or 0) * Decimal("0.8")
            hidden = cost - reservation.owed.usd
            self._unseen.put(key, key, max(hidden, round(earlier, 12)))
        self._in_flight.remove(reservation)

    def charge(
        self, caller: Caller, session: str, cost: Decimal, at: float, tokens: int = 0
    ) -> None:
        self.add_to_session(caller.key, session, cost)
        if caller.billed_to == "org":
            self.add(caller.developer, caller.team, cost, at, tokens)

    def ceiling_reached(self, caller: Caller, session: str) -> bool:
        ceiling, spent = caller.policy.session_usd, self._sessions.of(caller.key, session)
        return ceiling is not None and bool(session) and spent >= ceiling

    def add_to_session(self, key: str, session: str, cost: Decimal) -> None:
        if cost:
            self._sessions.add(key, session, cost)

    def add(self, developer: str, team: str, cost: Decimal, at: float, tokens: int = 0) -> None:
        day = periods.day_of(at, self._zone)
        for period in periods.PERIODS:
            totals = self._spent.setdefault((period, periods.first_day(period, day)), {})
            for holder in _holders(developer, team):
                totals[holder, "usd"] = totals.get((holder, "usd"), 0) + cost
                totals[holder, "tokens"] = totals.get((holder, "tokens"), Decimal(0)) + tokens
        self._drop_past(day)

    def _drop_past(self, day: date) -> None:
        if len(self._spent) > 8:
            for over in [p for p in self._spent if (day - periods.last_day(*p)).days > 1]:
                del self._spent[over]

    def spent(self, budget: Budget, now: float) -> Decimal:
        first = periods.first_day(budget.period, periods.day_of(now, self._zone))
        totals = self._spent.get((budget.period, first), {})
        return totals.get((_holder(budget), budget.unit), Decimal(0))

    def report(self, budgets: Iterable[Budget], warning: float, now: float) -> list[dict[str, Any]]:
        return [
            {
                "scope": budget.scope,
                "name": budget.name,
                "period": budget.period,
                **self.figures(budget, now),
                "warning": self.is_near(budget, warning, now),
                "resets": periods.spelt(self._resets(budget, now), self._zone),
            }
            for budget in budgets
        ]

    def figures(self, budget: Budget, now: float) -> dict[str, Decimal | int]:
        kind = int if budget.unit == "tokens" else Decimal
        amounts = {"limit": budget.limit, "spent": self.spent(budget, now)}
        return {f"{name}_{budget.unit}": kind(amount) for name, amount in amounts.items()}

    def is_near(self, budget: Budget, warning: float, now: float) -> bool:
        return self.spent(budget, now) >= budget.limit * Decimal(str(warning))

    def _resets(self, budget: Budget, now: float) -> float:
        last = periods.last_day(budget.period, periods.day_of(now, self._zone))
        return periods.end_of(last, self._zone)


def worst_case(body_bytes: int, output: int, rates: Rates) -> Amount:
    """A prompt of which nothing hits, and this many tokens of output."""
    tokens = body_bytes // _BYTES_PER_TOKEN
    missed, written = Usage(miss=tokens, output=output), Usage(write=tokens, output=output)
    return Amount(max(rates.cost(missed), rates.cost(written)), missed.tokens)


def _crowded(limit: _Limit) -> Refusal:
    message = f"Requests in flight may use up the {limit}. Try again when they end."
    return Refusal(429, message, RETRY_S)


def _holder(budget: Budget) -> Holder:
    return f" {budget.scope}", budget.name.casefold()  # no key's id starts with a space


def _replays_of(developer: str) -> Holder:
    return " replays", developer.casefold()


def _holders(developer: str, team: str) -> tuple[Holder, ...]:
    return (" developer", developer.casefold()), (" team", team.casefold()), (" organisation", "")


def money(amount: Decimal) -> str:
    return f"${amount:,.2f}" if amount >= 1 or not amount else f"${amount:.4g}"
