"""Recent snapshots in memory, bounded in bytes, with each distinct text held once."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import islice

from msgspec.structs import replace

from permafrost.align.tool_order import kit_of
from permafrost.lineage.loose import HELD_S
from permafrost.lineage.snapshot import Snapshot
from permafrost.memory.cache import FairCache

# Of the snapshots under one handle, or with one task, only the newest few are worth comparing.
PER_HANDLE = 8

_SNAPSHOT_BYTES = 4096
_NAME_BYTES = 400  # a place in the index
_TEXT_BYTES = 250
_ITEM_BYTES = 48


class Table:
    def __init__(self, max_bytes: int, retention_s: float) -> None:
        self._retention_s = retention_s
        self._room: FairCache[tuple[str, bytes], None] = FairCache(
            max_bytes, on_evict=lambda name: self._remove(*name)
        )
        self._snapshots: dict[tuple[str, bytes], Snapshot] = {}
        self._index: dict[tuple[str, bytes], dict[bytes, Snapshot]] = {}
        self._kits: dict[tuple[str, bytes], bytes] = {}  # of those that have a passing tool
        self._texts: dict[bytes, tuple[bytes, str]] = {}  # with the key that it counts against
        self._users: Counter[bytes] = Counter()

    @property
    def size(self) -> int:
        return self._room.size

    def add(self, snapshot: Snapshot) -> Snapshot:
        """Returns the snapshot as it is held, sharing its texts with the others."""
        hold = partial(self._hold, snapshot.key)
        loose = snapshot.loose and replace(snapshot.loose, held=hold(snapshot.loose.held))
        snapshot = replace(snapshot, pins=snapshot.pins.map_texts(hold), loose=loose)
        self._remove(snapshot.key, snapshot.id)
        self._snapshots[snapshot.key, snapshot.id] = snapshot
        kit, has_passing_tools = kit_of(snapshot.pins.told.tools)
        if has_passing_tools:
            self._kits[snapshot.key, snapshot.id] = kit
        names = self._names(snapshot)
        for name in names:
            self._index.setdefault((snapshot.key, name), {})[snapshot.id] = snapshot
        size = _own_size(snapshot) + _NAME_BYTES * len(names)
        self._room.put(snapshot.key, (snapshot.key, snapshot.id), None, size)
        return snapshot

    def sharing_texts(self, snapshot: Snapshot) -> Snapshot:
        """So that an open stream holds no copy of a head that is in memory anyway."""
        return replace(
            snapshot, pins=snapshot.pins.map_texts(lambda text: self._texts.get(text, (text,))[0])
        )

    def has(self, snapshot: Snapshot) -> bool:
        return (snapshot.key, snapshot.id) in self._snapshots

    def under(self, key: str, name: bytes) -> list[Snapshot]:
        """The newest snapshots under a handle, or with a root, a thread or a kit of tools."""
        found = self._index.get((key, name))
        return list(islice(reversed(found.values()), PER_HANDLE)) if found else []

    def of_key(self, key: str) -> Iterable[Snapshot]:
        return (snapshot for snapshot in self._snapshots.values() if snapshot.key == key)

    def forget(self, key: str) -> int:
        snapshots = list(self.of_key(key))
        for snapshot in snapshots:
            self._remove(key, snapshot.id)
        return len(snapshots)

    def expire(self, now: float) -> None:
        for snapshot in [v for v in self._snapshots.values() if v.at < now - self._retention_s]:
            self._remove(snapshot.key, snapshot.id)
        for snapshot in [v for v in self._snapshots.values() if v.at < now - HELD_S]:
            if snapshot.loose and snapshot.loose.held:
                self._let_go(snapshot.loose.held)
                nothing = self._hold(snapshot.key, b"")
                bare = replace(snapshot, loose=replace(snapshot.loose, held=nothing))
                self._snapshots[bare.key, bare.id] = bare
                for name in self._names(bare):
                    self._index[bare.key, name][bare.id] = bare

    def _names(self, snapshot: Snapshot) -> list[bytes]:
        kit = self._kits.get((snapshot.key, snapshot.id))
        stems = snapshot.loose.stems if snapshot.loose else ()
        return [snapshot.root, snapshot.thread, *snapshot.handles, *stems, *filter(None, [kit])]

    def _hold(self, key: str, text: bytes) -> bytes:
        if text not in self._texts:
            self._texts[text] = text, key
            self._room.charge(key, _TEXT_BYTES + len(text))
        text = self._texts[text][0]
        self._users[text] += 1
        return text

    def _remove(self, key: str, snapshot_id: bytes) -> None:
        snapshot = self._snapshots.pop((key, snapshot_id), None)
        if snapshot is None:
            return
        self._room.pop((key, snapshot_id))
        for name in self._names(snapshot):
            del self._index[key, name][snapshot_id]
            if not self._index[key, name]:
                del self._index[key, name]
        self._kits.pop((key, snapshot_id), None)
        for text in snapshot.pins.texts():
            self._let_go(text)
        if snapshot.loose:
            self._let_go(snapshot.loose.held)

    def _let_go(self, text: bytes) -> None:
        self._users[text] -= 1
        if not self._users[text]:
            del self._users[text]
            self._room.charge(self._texts.pop(text)[1], -_TEXT_BYTES - len(text))


def _own_size(snapshot: Snapshot) -> int:
    names = [*snapshot.pins.references, *snapshot.pins.betas]
    names += [name for load in snapshot.pins.loads or () for name in (load.text, *load.tools)]
    orders = [*snapshot.pins.wrote, *(call.order for call in snapshot.pins.reordered)]
    items = len(names) + sum(map(len, orders))
    hashes = 4 * len(snapshot.turns) + snapshot.newest.held_bytes
    return _SNAPSHOT_BYTES + hashes + _ITEM_BYTES * items + sum(map(len, names))
