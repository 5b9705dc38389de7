"""Whose work is in hand, and how much of a common limit they may have."""

from collections import Counter
from contextvars import ContextVar
from typing import NamedTuple

# How many times as much as is left free. Alone, a key gets 7/8 of a limit, and strangers 15/16.
KEY_TO_FREE, PARTY_TO_FREE = 7, 15

STRANGERS = "strangers"


class Asker(NamedTuple):
    """A key is a party by itself. Those that may be made up are all one party, STRANGERS."""

    party: str
    key: str
    arrival: int = 0  # the number of the request


# Set for as long as a request's handler runs. Background work has none.
ASKER: ContextVar[Asker | None] = ContextVar("asker", default=None)


class Shares:
    """Whoever holds much of a limit is refused while there is still room for those with little."""

    def __init__(self) -> None:
        self.total = 0
        self._parties: Counter[str] = Counter()
        self._keys: Counter[str] = Counter()

    def of(self, asker: Asker) -> int:
        return self._keys[asker.key]

    def allows(self, asker: Asker, amount: int, limit: int, has: int = 0) -> bool:
        """`has` is what this request holds already. Someone's only request may take all."""
        free = limit - self.total - amount
        shares = (self._keys[asker.key], KEY_TO_FREE), (self._parties[asker.party], PARTY_TO_FREE)
        return free >= 0 and all(held == has or held + amount <= n * free for held, n in shares)

    def add(self, asker: Asker, amount: int) -> None:
        """A negative amount is given back."""
        self.total += amount
        for held, name in (self._parties, asker.party), (self._keys, asker.key):
            held[name] += amount
            if not held[name]:
                held.pop(name)
