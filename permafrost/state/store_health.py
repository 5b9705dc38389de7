"""Whether the accounts' store can be relied on, and what a caller is told when it cannot."""

from dataclasses import dataclass
from typing import TypeVar

from twisted.internet import defer
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.refusal import Refusal
from permafrost.state.ledger_writer import LedgerWriter
from permafrost.state.worker import Backlog, OverShare
from permafrost.store.accounts import FEED_S
from permafrost.store.interface import Damaged, StoreError
from permafrost.store.stores import Stores
from permafrost.telemetry.metrics import Metrics
from permafrost.transport.clocks import steady

T = TypeVar("T")

PATIENT_S = 30
CLOSING_S = 3  # a database that hangs must not hold up a stop
GRACE_S = 60  # for which budgets are judged by what was last known

# Looks in a row with no answer. Time alone does not tell, since the clock may have jumped.
_MISSED_TO_LAPSE, _MISSED_TO_FAIL = 4, 10


@dataclass(eq=False)
class StoreHealth:
    stores: Stores
    ledger_writer: LedgerWriter
    clock: IReactorTime
    metrics: Metrics

    def __post_init__(self) -> None:
        self.faults: dict[str, BaseException] = {}  # by what found each
        self.was_opened = False
        self.heard()

    def opened(self) -> None:
        self.was_opened = True
        self.faults.pop("open", None)
        self.heard()

    def asked(self) -> None:
        """A look counts as missed until the store is heard from."""
        self._looks_missed += 1

    def heard(self) -> None:
        self._heard_at: float = steady(self.clock).seconds()
        self._looks_missed: int = 0

    @property
    def is_up(self) -> bool:
        return self.ledger_writer.healthy and not (self.is_cut_off or self.faults)

    @property
    def fault(self) -> str | None:
        """In a word, as `StoreError.fault` has it."""
        errors = *self.faults.values(), self.ledger_writer.error
        words = (getattr(error, "fault", StoreError.fault) for error in errors)
        telling = next((word for word in words if word != StoreError.fault), StoreError.fault)
        return None if self.is_up else telling

    @property
    def is_loaded(self) -> bool:
        """It is no longer once the store has been away for half the time that its feed is kept."""
        return self.was_opened and not self._is_deaf(FEED_S / 2)

    @property
    def is_cut_off(self) -> bool:
        return self._looks_missed >= _MISSED_TO_FAIL

    @property
    def is_stale(self) -> bool:
        """Whether other nodes may have spent much that this one does not know of."""
        ledger = self.ledger_writer
        # A database that takes no rows takes none of theirs either, however well it reads.
        unwritten = not ledger.healthy and self._since(ledger.failing_since) > GRACE_S
        return (self.stores.accounts.shared and unwritten) or self._is_deaf(GRACE_S)

    def has_lapsed(self, lease_s: float) -> bool:
        return self._looks_missed >= _MISSED_TO_LAPSE and self._since(self._heard_at) >= lease_s

    def need_store(self) -> None:
        if not self.was_opened:
            raise Refusal(503, "The store cannot be opened; the service's log says why.", 10)
        if self.stores.checks.installation.lost:
            raise Refusal(
                503, "The store was deleted or replaced; the service's log says more.", 10
            )

    async def bounded(self, job: Deferred[T], seconds: float = PATIENT_S) -> T:
        """Raises Refusal if the store fails, or takes longer than that."""
        try:
            return await job.addTimeout(seconds, self.clock)
        except OverShare:
            raise Refusal(429, "You have too many reports waiting.", retry_after=5) from None
        except (StoreError, Backlog, defer.TimeoutError) as error:
            self.metrics.store_errors.labels("accounts").inc()
            if isinstance(error, Damaged):  # until a scan finds it whole
                self.faults["scan"] = error
            reason = str(error) if isinstance(error, StoreError) else "it did not answer in time"
            raise Refusal(503, f"The store failed: {reason}.", retry_after=10) from None

    def _is_deaf(self, seconds: float) -> bool:
        return self.is_cut_off and self._since(self._heard_at) > seconds

    def _since(self, then: float) -> float:
        return steady(self.clock).seconds() - then
