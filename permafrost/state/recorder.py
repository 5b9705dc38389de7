"""Records a key's requests and replies, when that key asks and the operator allows."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TypeVar

from cachetools import LRUCache, TTLCache
from twisted.internet import defer
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel
from twisted.python.failure import Failure

from permafrost.dialects import content
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import Target
from permafrost.dialects.trace import Record
from permafrost.providers.settings import Upstream
from permafrost.state.worker import Backlog, Worker
from permafrost.store.interface import StoreError
from permafrost.store.recordings import Dumps, Recordings, packed
from permafrost.telemetry.logs import log
from permafrost.telemetry.metrics import Metrics

T = TypeVar("T")

DURATION_S = 24 * 3600
MAX_KEYS = 1000
MAX_REPLY_BYTES = 16 * 1024 * 1024
MAX_WAITING_BYTES = 256 * 1024 * 1024  # that are still to be written
MAX_WAITING = 10_000
WAIT_S = 30

# Any other header could hold a secret.
_KEPT_HEADERS = (
    *("user-agent", "content-type", "anthropic-", "x-claude-", "x-app"),
    *("x-session-id", "session-id", "thread-id"),
)


@dataclass
class Capture:
    """One exchange, as it is being recorded."""

    at: float
    target: Target
    model: str
    headers: dict[str, str]
    body: bytes
    reply: bytearray = field(default_factory=bytearray)
    streamed: bool = False

    def add(self, data: bytes, streamed: bool) -> None:
        self.streamed = streamed
        self.reply += data[: MAX_REPLY_BYTES - len(self.reply)]

    def record(self, key: str, name: str, upstream: Upstream) -> Record:
        """The path has no query, where Gemini's key may be."""
        headers = [pair for pair in self.headers.items() if pair[0].startswith(_KEPT_HEADERS)]
        said: content.Said = "", []
        with suppress(*content.UNREADABLE):  # the prompt is what matters
            said = content.said_in(bytes(self.reply), self.streamed, self.target.dialect.name)
        return Record(
            self.at,
            "POST",
            self.target.path,
            [*headers, ("authorization", f"Bearer {key}")],
            self.body.decode(errors="replace"),
            said[1],
            provider=upstream.provider,
            upstream=name,
            cache=upstream.profile.cache,
            model=self.model,
            id=str(said[0] or ""),
        )


class Recorder:
    def __init__(
        self, files: Recordings, worker: Worker, clock: IReactorTime, metrics: Metrics
    ) -> None:
        self._files = files
        self._dumps = Dumps()
        self._worker = worker
        self._clock = clock
        self._metrics = metrics
        self._active: TTLCache[str, bool] = TTLCache(MAX_KEYS, DURATION_S, clock.seconds)
        self._lost: LRUCache[str, Counter[str]] = LRUCache(MAX_KEYS)
        self._waiting_bytes = 0

    def is_on(self, key: str) -> bool:
        return key in self._active

    def start(self, key: str) -> None:
        if key not in self._active and len(self._active) >= MAX_KEYS:
            raise Refusal(503, f"{MAX_KEYS:,} keys are recording already.", retry_after=60)
        self._active[key] = True

    def stop(self, key: str) -> None:
        self._active.pop(key, None)

    def keep(self, key: str, capture: Capture, name: str, upstream: Upstream) -> None:
        """`name` is that of the upstream that answered."""

        def write() -> None:
            self._files.append(key, capture.record(key, name, upstream))

        written = self._queue(write, len(capture.body) + len(capture.reply))
        written.addErrback(lambda failure: self.leave_out(key, self._failed(failure, key)))

    def leave_out(self, key: str, reason: str) -> None:
        self._lost.setdefault(key, Counter())[reason] += 1

    def lost(self, key: str) -> dict[str, int]:
        """How many of the key's requests were not recorded, for each reason."""
        return dict(self._lost.get(key) or {})

    def dump(self, folder: Path, key: str, anchor: str, body: bytes) -> None:
        saved = self._queue(lambda: self._dumps.save(folder.expanduser(), anchor, body), len(body))
        saved.addErrback(self._failed, key)

    def _queue(self, write: Callable[[], None], size: int) -> defer.Deferred[None]:
        def done(result: T) -> T:
            self._waiting_bytes -= size
            return result

        if self._waiting_bytes and self._waiting_bytes + size > MAX_WAITING_BYTES:
            return defer.fail(Backlog())
        self._waiting_bytes += size
        return self._worker.run(write).addBoth(done)

    def _failed(self, failure: Failure, key: str) -> str:
        """Returns the reason, which names no path."""
        error = failure.value
        if isinstance(error, Backlog):
            reason = "the disk could not keep up"
        elif isinstance(error, OSError):
            reason = f"the disk failed ({error.strerror})"
        else:
            reason = str(error) if isinstance(error, StoreError) else type(error).__name__
        self._metrics.store_errors.labels("record").inc()
        log("record_lost", LogLevel.warn, key=key, reason=reason)
        return reason

    async def size(self, key: str) -> int:
        return await self.run(lambda: self._files.size(key))

    def read(self, key: str) -> Iterator[bytes]:
        """To be drawn on by `run`. It ends with a count of what was lost, for an analysis."""
        lost = self.lost(key)
        note = [Record(self._clock.seconds(), "", "", [], "", None, lost=lost)] if lost else []
        return chain(self._files.read(key), map(packed, note))

    async def forget(self, key: str) -> None:
        self.stop(key)
        await self.run(lambda: self._files.delete(key))
        self._lost.pop(key, None)

    async def sweep(self) -> None:
        now = self._clock.seconds()
        await self.run(lambda: self._files.sweep(now))

    async def run(self, job: Callable[[], T]) -> T:
        try:
            return await self._worker.run(job).addTimeout(WAIT_S, self._clock)
        except (OSError, Backlog, defer.TimeoutError) as error:
            raise Refusal(
                503, f"The recordings cannot be reached: {type(error).__name__}."
            ) from None
