"""Knows what is wrong with the accounts' store, whether or not any request is using it."""

from dataclasses import dataclass
from functools import partial

from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel
from twisted.python.failure import Failure

from permafrost.state.accounts import Accounts
from permafrost.state.worker import Backlog, Worker
from permafrost.store.cache_file import expire_aside
from permafrost.store.interface import Damaged, StoreError
from permafrost.store.stores import LINEAGES_FILE
from permafrost.telemetry.logs import log, log_failure
from permafrost.transport.clocks import steady

PULSE_S = 5
SCAN_S, RESCAN_S = 3600, 60  # between readings of the whole file, when it is well and when not

_MISSED_TO_FAIL = 4  # pulses in a row. Time alone does not tell, since the clock may have jumped.


@dataclass(eq=False)
class StoreWatch:
    """It keeps `StoreHealth.faults`. `worker` is for the long work, which must hold up no row."""

    accounts: Accounts
    worker: Worker
    clock: IReactorTime

    def __post_init__(self) -> None:
        self._waited = 0
        self._scanned_at: float | None = None

    def look(self) -> None:
        """It does not wait, since the database may hang."""
        accounts, now = self.accounts, steady(self.clock).seconds()
        if not self.worker.pending:
            tidying = self.worker.run(partial(self._tidy, self.clock.seconds()))
            tidying.addErrback(log_failure, "tidying_failed")
            rest_s = RESCAN_S if "scan" in accounts.health.faults else SCAN_S
            if accounts.health.is_loaded and (
                not self._scanned_at or now - self._scanned_at >= rest_s
            ):
                self._scanned_at = now
                scan = self.worker.run(accounts.stores.checks.scan)
                scan.addBoth(self._scanned).addErrback(log_failure, "background_error")
        if self._waited:
            self._waited += 1
            if self._waited > _MISSED_TO_FAIL:
                self._note("pulse", StoreError("it does not answer"))
        elif accounts.health.is_loaded:
            self._waited = 1
            pulse = accounts.writer.run(partial(accounts.stores.checks.pulse, accounts.store.node))
            pulse.addBoth(self._pulsed).addErrback(log_failure, "background_error")

    def _tidy(self, now: float) -> None:
        self.accounts.stores.spool.reserve.prepare()
        expire_aside(self.accounts.config.state_dir / LINEAGES_FILE, now)

    def _pulsed(self, failure: Failure | None) -> None:
        self._waited = 0
        if failure is None:
            self._note("pulse", None)
        elif failure.trap(StoreError, Backlog):
            self._note("pulse", failure.value)

    def _scanned(self, failure: Failure | None) -> None:
        """Any other fault is the pulse's to find."""
        if failure is None:
            self._note("scan", None)
        elif failure.trap(Damaged, StoreError) is Damaged:
            self._note("scan", failure.value)

    def _note(self, source: str, error: BaseException | None) -> None:
        faults = self.accounts.health.faults
        if error is None:
            if faults.pop(source, None) and not faults:
                log("accounts_recovered")
            return
        if type(faults.get(source)) is not type(error):
            self.accounts.metrics.store_errors.labels("accounts").inc()
            log("accounts_failing", LogLevel.error, reason=str(error))
        faults[source] = error
