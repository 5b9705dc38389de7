"""Counts a stream's cost against its budgets while it flows."""

from dataclasses import dataclass

from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.reply import Scanner
from permafrost.dialects.usage import Usage
from permafrost.ledger.rows import dollars, pico
from permafrost.providers.bill import bill_for
from permafrost.providers.prices import FREE
from permafrost.tenants.in_flight import Amount, Reservation
from permafrost.transport.clocks import steady
from permafrost.upstream import charges
from permafrost.upstream.booking import Bookkeeper
from permafrost.upstream.call import Result

MIN_STEP, MAX_STEP = 256, 16_384  # bytes of a stream between two readings
SHARE_S = 1  # between the readings that other nodes are told


@dataclass
class Meter:
    reservation: Reservation
    result: Result
    bookkeeper: Bookkeeper
    clock: IReactorTime
    _shared_at: float = 0.0

    def read(self, scanner: Scanner) -> int:
        """Gives the bytes until the next reading. It may stop any stream, this one included."""
        if usage := self._count(scanner):
            reservation, now = self.reservation, steady(self.clock).seconds()
            if self.bookkeeper.writer.store.shared and now - self._shared_at >= SHARE_S:
                self._shared_at = now
                row = charges.row_for(self.result, "open", usage, None)
                self.bookkeeper.keep_open(row, reservation)
            self.bookkeeper.limiter.stop_streams(reservation.caller, reservation.session)
            return self._step()
        return MAX_STEP

    def _step(self) -> int:
        """Too few to use up the stream's headroom, even if each two of them were a token."""
        to = self.result.attempt.to
        rates = to.upstream.profile.rates(to.model, self.result.sent_at) or FREE
        tokens = self.bookkeeper.limiter.headroom(self.reservation, rates.output)
        return MAX_STEP if tokens is None else max(MIN_STEP, min(MAX_STEP, 2 * tokens))

    def close(self, scanner: Scanner | None) -> None:
        """Counts the last of the text, so that what is left of the bill is what was hidden."""
        if scanner:
            self._count(scanner)

    def _count(self, scanner: Scanner) -> Usage | None:
        result, limiter = self.result, self.bookkeeper.limiter
        if not limiter.is_capped(self.reservation, result.attempt.to):
            return None
        usage = charges.estimate(result, scanner)
        if scanner.final:
            usage = replace(usage, output=scanner.output_seen())
        bill = bill_for(
            result.attempt.to.upstream.profile, result.call.model, usage, result.sent_at
        )
        used = Amount(dollars(pico(bill.cost)), usage.whole.tokens)
        limiter.meter(self.reservation, used, counted=scanner.usage.prompt > 0)
        return usage
