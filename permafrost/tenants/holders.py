"""Who holds each key and token, who else has seen its secret, and so which of them are stopped."""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from permafrost.tenants.keys import TOKEN_PREFIX
from permafrost.tenants.records import Key, Member


class Holders:
    """A person is known by their name and by their address, in any case.

    `vouched` are the subjects of sign-ins that the operator has given to a developer.
    """

    def __init__(
        self, keys: Collection[Key], members: Iterable[Member], vouched: Collection[str]
    ) -> None:
        self._keys, self._vouched = keys, vouched
        self._stopped = {n for m in members if m.stopped_at is not None for n in _names(m)}

    @property
    def names(self) -> Collection[str]:
        """With their case folded."""
        return self._held.keys()

    def is_stopped(self, name: str) -> bool:
        return name.casefold() in self._stopped

    def stops(self, key: Key) -> bool:
        """A token also stops with whoever has seen it. A key does not, since work depends on it."""
        return bool(self._stopped) and (
            key.id in self._exposed or any(map(self.is_stopped, self._holders(key)))
        )

    def held_by(self, person: Member) -> list[Key]:
        return [*{k.id: k for name in _names(person) for k in self._held.get(name, ())}.values()]

    def seen_by(self, person: Member) -> list[Key]:
        """The keys and tokens of others whose latest secret they were shown, or could have been."""
        theirs = {key.id for key in self.held_by(person)}
        return [key for key in self._seen_by(_names(person)) if key.id not in theirs]

    def _seen_by(self, names: Collection[str]) -> list[Key]:
        """Whoever has seen a token may be the one who issued anything with it."""
        issued = (key for name in names for key in self._issued_by.get(name, ()))
        waiting = [*(key for name in names for key in self._held.get(name, ())), *issued]
        found: dict[str, Key] = {}
        for key in waiting:
            if key.id not in found:
                found[key.id] = key
                waiting += self._issued_with.get(key.id.casefold(), ())
        return [*found.values()]

    def _holders(self, key: Key) -> tuple[str, ...]:
        """The operator's word on who somebody is counts for more than their address."""
        if key.person and key.person.subject not in self._vouched:
            return key.developer, *key.person.addresses
        return (key.developer,)

    @cached_property
    def _exposed(self) -> set[str]:
        return {key.id for key in self._seen_by(self._stopped) if key.id.startswith(TOKEN_PREFIX)}

    @cached_property
    def _held(self) -> dict[str, list[Key]]:
        return by_name(self._keys, self._holders)

    @cached_property
    def _issued_by(self) -> dict[str, list[Key]]:
        return by_name(self._keys, lambda key: [key.issued_by])

    @cached_property
    def _issued_with(self) -> dict[str, list[Key]]:
        return by_name(self._keys, lambda key: [key.issued_with])


def by_name(found: Iterable[Key], names: Callable[[Key], Iterable[str]]) -> dict[str, list[Key]]:
    filed: dict[str, list[Key]] = {}
    for key in found:
        for name in names(key):
            filed.setdefault(name.casefold(), []).append(key)
    return filed


def _names(person: Member) -> list[str]:
    return [name.casefold() for name in (person.name, person.email) if name]
