"""What an exchange works with. `tap.py` makes them."""

from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from permafrost.ledger.books import Books
from permafrost.web.accounts import Accounts
from permafrost.web.gate import Gate
from permafrost.web.holding import Holding
from permafrost.web.keepalive import Keepalive
from permafrost.web.lineages import Lineages
from permafrost.web.live import Live
from permafrost.web.metrics import Metrics
from permafrost.web.recorder import Recorder
from permafrost.web.worker import Worker


@dataclass(frozen=True)
class Parts:
    clock: IReactorTime
    live: Live
    accounts: Accounts
    gate: Gate
    holding: Holding
    keepalive: Keepalive
    lineages: Lineages
    books: Books
    metrics: Metrics
    recorder: Recorder
    parser: Worker
    slow_parser: Worker
