"""What has been told to whom, and what is to be sent next. Nodes take turns to run this."""

from collections.abc import Collection, Iterable, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from permafrost.notices.due import Kind, Notice, Over, Sign
from permafrost.notices.settings import Notifying

WAITS_S = (30, 120, 600, 3600, 4 * 3600)  # after each failure but the last
CLAIM_S = 600  # after which a node that said it would send is taken to have died
QUIET_S = 3600  # a fault that comes and goes is told no more often
STALE_S = 86_400  # after which a notice is no longer sent
KEPT_S = 14 * 86_400
MAX_PAST = 5000  # entries that are kept only to be listed
MAX_LINES = 10  # notices of one kind in one message

State = Literal["waiting", "sent", "failed"]


class Delivery(Struct, frozen=True):
    state: State = "waiting"
    attempts: int = 0
    next_at: float = 0


class Entry(Struct, frozen=True):
    """`deliveries` is by the place of each address in the config."""

    notice: Notice
    deliveries: dict[str, Delivery]


Entries = dict[str, Entry]


class Message(Struct, frozen=True):
    place: str
    kind: Kind
    ids: tuple[str, ...]
    text: str


class Round(Struct, frozen=True):
    """`outcomes` says whether each earlier message arrived. `free` are the places to send to."""

    signs: list[Sign]
    outcomes: Mapping[Message, bool]
    settings: Notifying
    free: Collection[str]
    now: float

    def play(self, before: Entries) -> tuple[Entries, list[Message]]:
        """The messages are claimed in the new entries, so that no other node sends them."""
        entries = _kept(before, self.now)
        for message, arrived in self.outcomes.items():
            _record(entries, message, arrived, self.now)
        _take_in(entries, (s for s in self.signs if self.now - s.at < STALE_S), self.settings)
        return entries, _claim(entries, self.free, self.now)


def _kept(entries: Entries, now: float) -> Entries:
    past = [name for name, entry in entries.items() if entry.notice.until <= now]
    past.sort(key=lambda name: -entries[name].notice.at)
    gone = {*past[MAX_PAST:], *(name for name in past if entries[name].notice.at < now - KEPT_S)}
    return {name: entry for name, entry in entries.items() if name not in gone}


def _record(entries: Entries, message: Message, arrived: bool, now: float) -> None:
    for name in filter(entries.__contains__, message.ids):
        was = entries[name].deliveries[message.place]
        if arrived or was.state == "sent":
            _set(entries, name, message.place, Delivery("sent", was.attempts))
        elif was.attempts > len(WAITS_S):
            _set(entries, name, message.place, Delivery("failed", was.attempts))
        else:
            _set(
                entries, name, message.place, replace(was, next_at=now + WAITS_S[was.attempts - 1])
            )


def _take_in(entries: Entries, signs: Iterable[Sign], settings: Notifying) -> None:
    """Signs go by when they were seen, so a node with an old reading undoes nothing."""
    in_order = sorted(entries, key=lambda name: entries[name].notice.at)
    latest = {entries[name].notice.topic: name for name in in_order}
    for sign in signs:
        name = latest.get(sign.topic, "")
        told = entries[name].notice if name else None
        if isinstance(sign, Over):
            if told and sign.at > told.at:
                until = min(told.until, max(sign.at, told.at + QUIET_S))
                entries[name] = replace(entries[name], notice=replace(told, until=until))
        elif not (told and sign.at < told.until) and (places := settings.places_for(sign.team)):
            latest[sign.topic] = name = f"{sign.at:.0f} {sign.topic}"
            entries[name] = Entry(sign, dict.fromkeys(places, Delivery()))


def _claim(entries: Entries, free: Collection[str], now: float) -> list[Message]:
    """One message for each free place, with its oldest notice and others of the same kind."""
    chosen: dict[str, list[str]] = {}
    for name, entry in sorted(entries.items(), key=lambda pair: (pair[1].notice.at, pair[0])):
        for place, was in entry.deliveries.items():
            if was.state != "waiting" or was.next_at > now:
                continue
            if was.attempts > len(WAITS_S) or now - entry.notice.at > STALE_S:
                _set(entries, name, place, Delivery("failed", was.attempts))
            elif place in free:
                names = chosen.setdefault(place, [])
                is_alike = not names or entries[names[0]].notice.kind == entry.notice.kind
                if is_alike and len(names) < MAX_LINES:
                    names.append(name)
                    _set(entries, name, place, Delivery("waiting", was.attempts + 1, now + CLAIM_S))
    messages = []
    for place, names in chosen.items():
        text = "\n".join(entries[name].notice.text for name in names)
        messages.append(Message(place, entries[names[0]].notice.kind, tuple(names), text))
    return messages


def _set(entries: Entries, name: str, place: str, delivery: Delivery) -> None:
    entries[name] = replace(entries[name], deliveries=entries[name].deliveries | {place: delivery})
