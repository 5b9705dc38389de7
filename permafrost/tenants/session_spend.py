"""What each session has cost, in picodollars as the ledger has it.

All are counted, since a ceiling may be set while a session is under way.
"""

from collections import OrderedDict
from decimal import Decimal

from permafrost.memory import room
from permafrost.memory.records import Records

MAX_PER_KEY = 32_768

_AMOUNT_BYTES = 16
_KEY_BYTES = 200
_FEW = 64  # a key has no fewer left before idle keys lose all of theirs
_BATCH = 8  # room is made an eighth at a time


class SessionSpend:
    """When it is full, the keys that have most sessions lose those that were used least lately."""

    def __init__(self) -> None:
        self.size = 0
        self._keys: OrderedDict[str, Records] = OrderedDict()

    def of(self, key: str, session: str) -> Decimal:
        """It counts as a use, or a session that is being refused would be forgotten."""
        sessions = self._keys.get(key)
        if not (sessions and (amount := sessions.get(session))):
            return Decimal(0)
        self._put(key, session, amount)
        return Decimal(int.from_bytes(amount, signed=True)) / 10**12

    def add(self, key: str, session: str, cost: Decimal) -> None:
        sessions = self._keys.get(key)
        before = sessions.get(session) if sessions else None
        total = int.from_bytes(before or b"", signed=True) + round(cost.scaleb(12))
        self._put(key, session, total.to_bytes(_AMOUNT_BYTES, signed=True))
        if self.size > room.SESSION_SPEND:
            self._make_room(room.SESSION_SPEND - room.SESSION_SPEND // _BATCH)

    def _put(self, key: str, session: str, amount: bytes) -> None:
        sessions = self._pop(key) if key in self._keys else Records(_AMOUNT_BYTES)
        sessions.put(session, amount)
        if len(sessions) > MAX_PER_KEY:
            sessions.keep_latest(MAX_PER_KEY - MAX_PER_KEY // _BATCH)
        self._keys[key] = sessions
        self.size += _KEY_BYTES + sessions.size

    def _pop(self, key: str) -> Records:
        sessions = self._keys.pop(key)
        self.size -= _KEY_BYTES + sessions.size
        return sessions

    def _make_room(self, target: int) -> None:
        most = max(map(len, self._keys.values()))
        while self.size > target and most > _FEW:
            most = max(_FEW, most - most // _BATCH)
            for sessions in self._keys.values():
                self.size -= sessions.size
                sessions.keep_latest(most)
                self.size += sessions.size
        while self.size > target:
            self._pop(next(iter(self._keys)))
