"""What an exchange works with. `tap.py` makes them."""

from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from permafrost.ledger.books import Books
from permafrost.lineage.bookmarks import Shelf
from permafrost.warmth.habits import Habits
from permafrost.web.accounts import Accounts
from permafrost.web.cache_objects import CacheObjects
from permafrost.web.gate import Gate
from permafrost.web.holding import Holding
from permafrost.web.keepalive import Keepalive
from permafrost.web.lineages import Lineages
from permafrost.web.live import Live
from permafrost.web.metrics import Metrics
from permafrost.web.ownership import Ownership
from permafrost.web.parsers import Parsers
from permafrost.web.recorder import Recorder


@dataclass(frozen=True)
class Parts:
    clock: IReactorTime
    live: Live
    accounts: Accounts
    gate: Gate
    holding: Holding
    keepalive: Keepalive
    habits: Habits
    cache_objects: CacheObjects
    ownership: Ownership
    lineages: Lineages
    books: Books
    metrics: Metrics
    recorder: Recorder
    parsers: Parsers
    shelf: Shelf
