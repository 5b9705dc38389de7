"""A revoked key and a secret that was rotated out never come back, whatever the store goes back to.

A `kept` key is the last that was seen of one, with every secret that it was seen to have.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from permafrost.tenants.keys import TOKEN_PREFIX
from permafrost.tenants.records import Change, Hash, Key, Member, Registry
from permafrost.tenants.roles import the_service

MAX_SECRETS_KEPT = 1000  # for each key


def to_keep(keys: Iterable[Key], kept: Mapping[str, Key]) -> dict[str, Key]:
    """What has to be added to `kept`, now that these keys are in force."""
    found = {}
    for key in keys:
        is_rotated = not key.person and any(h.until is not None for h in key.hashes)
        if key.revoked_at is not None or is_rotated:
            held = {h.sha256 for h in key.hashes}
            earlier = kept[key.id].hashes if key.id in kept else ()
            dropped = [Hash(h.sha256, h.until or 0) for h in earlier if h.sha256 not in held]
            found[key.id] = replace(key, hashes=(*dropped, *key.hashes)[-MAX_SECRETS_KEPT:])
    return {name: key for name, key in found.items() if key != kept.get(name)}


def undone(registry: Registry, kept: Mapping[str, Key], now: float) -> Change:
    """The change that does again what the registry has lost. It is empty if nothing is lost."""
    change = Change()
    for name, known in kept.items():
        stored = registry.keys.get(name)
        if stored is None and known.revoked_at is None:
            continue
        key = _upheld(stored, known) if stored else known
        if key != stored:
            action = "key_rotated" if key.revoked_at is None else "key_revoked"
            change.keys.append(key)
            action = "token_revoked" if name.startswith(TOKEN_PREFIX) else action
            event = the_service("restore").did(now, action, name, {"developer": key.developer})
            change.events.append(event)
    return change


def stops_to_keep(members: Iterable[Member], kept: Mapping[str, Member]) -> dict[str, Member]:
    """The last that was seen of each developer who is or was stopped."""
    marked = (m for m in members if m.stopped_at is not None or m.resumed_at is not None)
    found = {m.name.casefold(): m for m in marked}
    return {name: member for name, member in found.items() if member != kept.get(name)}


def stops_undone(registry: Registry, kept: Mapping[str, Member], now: float) -> Change:
    """Stops again those whom the registry has as active, though nobody has resumed them since."""
    change = Change()
    for name, known in kept.items():
        stored = registry.members.get(("developer", name), replace(known, stopped_at=None))
        is_lost = stored.stopped_at is None and (stored.resumed_at or 0) <= (known.resumed_at or 0)
        if known.stopped_at is not None and is_lost:
            again = {"stopped_at": known.stopped_at, "resumed_at": known.resumed_at}
            change.members.append(replace(stored, email=stored.email or known.email, **again))
            change.events.append(the_service("restore").did(now, "developer_stopped", known.name))
    return change


def _upheld(stored: Key, known: Key) -> Key:
    ends = {h.sha256: h.until for h in known.hashes}
    hashes = [Hash(h.sha256, _earliest(h.until, ends.get(h.sha256))) for h in stored.hashes]
    if all(h.until is not None for h in hashes):  # so the developer holds a later secret
        held = {h.sha256 for h in hashes}
        hashes += [h for h in known.hashes if h.until is None and h.sha256 not in held]
    revoked_at = _earliest(stored.revoked_at, known.revoked_at)
    return replace(stored, hashes=tuple(hashes), revoked_at=revoked_at)


def _earliest(*times: float | None) -> float | None:
    return min((time for time in times if time is not None), default=None)
