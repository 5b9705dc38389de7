"""Makes, renews, books and deletes Gemini's cache objects. Each belongs to one key.

The plan to make one is stored first, so that an object whose answer was lost can be found. The node
that last took an object up books its rent and deletes it.
"""

import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace
from twisted.internet import defer
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel
from xxhash import xxh3_128_hexdigest

from permafrost.dialects import rawjson
from permafrost.dialects.gemini import GEMINI
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.usage import Usage
from permafrost.jobs.cache_calls import AS_THE_SERVICE, CALL_S, CacheCalls, Declined, Made
from permafrost.ledger.pricing import upkeep_row
from permafrost.ledger.rows import dollars
from permafrost.ledger.totals import Entry
from permafrost.state.accounts import Accounts
from permafrost.state.executors import Executor
from permafrost.state.live_config import LiveConfig
from permafrost.telemetry.logs import log, log_failure
from permafrost.telemetry.metrics import Metrics
from permafrost.transport.client import UpstreamFailed
from permafrost.upstream.call import Call, Cleanup, Destination, Payload, Settlement
from permafrost.upstream.headers import Envelope
from permafrost.warmth.cache_objects import (
    LEASE,
    MAX_PER_KEY,
    CacheObject,
    CacheUse,
    Judge,
    idle_limit,
)

WAIT_S = 10  # the longest that a request waits for its object
MARGIN_S = 30  # an object this near its end is not used
MAX_OBJECTS = 10_000

_BYTES_PER_TOKEN = 4


@dataclass
class CacheObjects:
    live: LiveConfig
    accounts: Accounts
    clock: IReactorTime
    metrics: Metrics

    def __post_init__(self) -> None:
        self._judge = Judge()
        self._calls = CacheCalls(self.live, self.clock)
        self._objects: dict[str, CacheObject] = {}
        self._own_keys: dict[str, Envelope] = {}  # only in memory, for each own key's object
        self._deleted: deque[str] = deque(maxlen=MAX_OBJECTS)  # the store may lag behind
        self._busy: dict[str, Deferred[None]] = {}
        self.metrics.watch("cache_objects", "Gemini's cache objects.", lambda: len(self._objects))

    async def _adopt(self) -> None:
        """Takes over from this node's last run and from dead nodes, and yields to living ones."""
        with suppress(Refusal):
            stored, elsewhere = await self.accounts.write(self.accounts.stores.cache_objects.adopt)
            for head, cached in list(self._objects.items()):
                if cached.name in elsewhere and head not in self._busy:
                    del self._objects[head]
                    self._own_keys.pop(head, None)
            known = {*self._deleted, *(cached.name for cached in self._objects.values())}
            for cached in (cached for cached in stored if cached.name not in known):
                if cached.head in self._objects:  # it has a successor, so it is only to be deleted
                    cached.head, cached.used_at = cached.name, 0
                self._objects[cached.head] = cached

    async def apply(
        self, call: Call, to: Destination, payload: Payload, executor: Executor, cleanup: Cleanup
    ) -> Payload:
        """The payload with its head left out, if a cache object holds that."""
        if call.target.route != "gemini" or not payload.planned or payload.planned.mode == "off":
            return payload
        body = payload.outgoing.body
        upstream, now = self.live.config.upstreams.get(to.name), self.clock.seconds()
        rates = upstream and upstream.profile.rates(to.model, now)
        if not (upstream and rates) or rates.storage is None or upstream.cache_objects == "off":
            return payload
        head, rest = await executor.run(lambda: GEMINI.head_and_rest(rawjson.split_object(body)))
        text = rawjson.encode({"model": f"models/{call.model}", **head})
        tokens = len(text) // _BYTES_PER_TOKEN
        if tokens < upstream.profile.minimum(to.model):
            return payload
        account, idle_s = f"{to.served_by} {upstream.root} {call.model}", idle_limit(rates)
        digest = xxh3_128_hexdigest(f"{call.caller.key} {account}".encode() + text)
        share = min(1, len(text) / len(body))
        seen = self._judge.see(call.caller.key, digest, account, share, idle_s, now)

        def learn(settlement: Settlement) -> None:
            if usage := settlement.usage:
                use = settlement.results[-1].cache_use
                self._judge.answered(
                    seen, usage, use.cache_object if use else None, self.clock.seconds()
                )

        cleanup.notify(learn)
        wanted = self._judge.should_make(seen, tokens, upstream.cache_objects)

        async def obtain() -> None:
            if digest not in self._objects and self.accounts.store.shared:
                await self._take(digest)
            if (known := self._objects.get(digest)) is None:
                if wanted:
                    await self._make(call, to, digest, text, idle_s)
            elif known.is_plan:
                await self._find(known, call.envelope)

        if cached := self._objects.get(digest):
            is_missing = cached.is_plan and seen.at >= self._judge.of(digest).barred_until
        else:
            is_missing = wanted or (self.accounts.store.shared and not seen.is_repeat)
        if is_missing:
            await self._wait_for(digest, obtain)
        cached = self._objects.get(digest)
        usable = cached and cached.used_at and not cached.is_plan
        usable = usable and cached and cached.expires_at - now > MARGIN_S
        if not (cached and usable and self._judge.should_use(seen, upstream.cache_objects)):
            return payload
        cached.used_at = now
        if call.caller.payer == "own":
            self._own_keys[digest] = call.envelope
        if cached.expires_at - now < idle_s:
            self._start(digest, lambda: self._renew(cached, idle_s))
        gained = int(cached.tokens * (1 - self._judge.of(digest).hit_share))
        body = rawjson.encode({**rest, "cachedContent": cached.name})
        return Payload(
            replace(payload.outgoing, body=body), payload.planned, CacheUse(cached, gained)
        )

    def lost(self, cached: CacheObject, vanished: bool) -> None:
        """The provider would not take a request that named it."""
        self.metrics.cache_object_events.labels("lost").inc()
        if vanished:
            cached.expires_at = min(cached.expires_at, self.clock.seconds())
        else:
            self._judge.bar(cached.head, self.clock.seconds())
        self._retire(cached)

    def forget(self, key: str) -> None:
        for cached in [cached for cached in self._objects.values() if cached.key == key]:
            self._retire(cached)

    async def review(self) -> None:
        """Books the rent so far, and deletes what is idle or belongs to a dead key."""
        config = self.live.config
        if any(u.profile.cache == "gemini-context" for u in config.upstreams.values()):
            await self._adopt()
        now = self.clock.seconds()
        for cached in list(self._objects.values()):
            upstream = config.upstreams.get(cached.upstream)
            rates = upstream and upstream.profile.rates(upstream.profile.model(cached.model), now)
            wanted = rates and now - cached.used_at < idle_limit(rates) and now < cached.expires_at
            if cached.is_plan:
                self._start(cached.head, partial(self._settle_plan, cached))
            elif wanted and self.accounts.directory.works(cached.key, now):
                self._book_rent(cached)
            else:
                self._retire(cached)

    async def close(self) -> None:
        for work in list(self._busy.values()):
            work.cancel()
        if not self.accounts.store.shared:  # or else the node that takes them up does this
            for cached in self._objects.values():
                self._book_rent(cached)

    def _retire(self, cached: CacheObject) -> None:
        cached.used_at = 0
        if self._objects.get(cached.head) is cached and not cached.is_plan:
            self._start(cached.head, lambda: self._delete(cached))

    async def _wait_for(self, head: str, work: Callable[[], Awaitable[None]]) -> None:
        """Requests that come together share one making, which outlasts their patience."""
        done: Deferred[None] = Deferred()
        self._start(head, work).addCallback(done.callback)  # which is ignored after a time-out
        with suppress(defer.TimeoutError):
            await done.addTimeout(WAIT_S, self.clock)

    def _start(self, head: str, work: Callable[[], Awaitable[None]]) -> Deferred[None]:
        """One call at a time for each head. Gives the one that is under way."""

        async def run() -> None:
            try:
                await work()
            except (Refusal, defer.TimeoutError, msgspec.DecodeError) as error:
                self.metrics.cache_object_events.labels("failed").inc()
                reason = error.message if isinstance(error, Refusal) else type(error).__name__
                log("cache_object_failed", LogLevel.warn, reason=reason)
            except defer.CancelledError:
                pass

        def finish(_: object) -> None:
            del self._busy[head]

        if (running := self._busy.get(head)) is None:
            running = self._busy[head] = Deferred.fromCoroutine(run())
            running.addErrback(log_failure, "background_error")
            running.addCallback(finish)
        return running

    async def _make(
        self, call: Call, to: Destination, head: str, text: bytes, idle_s: float
    ) -> None:
        caller, began = call.caller, self.clock.seconds()
        theirs = sum(cached.key == caller.key for cached in self._objects.values())
        if theirs >= MAX_PER_KEY or len(self._objects) >= MAX_OBJECTS:
            return
        cached = CacheObject(
            name=f"permafrost-{secrets.token_hex(12)}",
            head=head,
            key=caller.key,
            developer=caller.developer,
            team=caller.team,
            payer=caller.payer,
            upstream=to.name,
            credential=to.credential,
            model=call.model,
            tokens=len(text) // _BYTES_PER_TOKEN,
            used_at=began,
            expires_at=began + int(LEASE * idle_s),
            booked_until=began,
            is_plan=True,
            project=call.project,
        )
        await self.accounts.write(partial(self.accounts.stores.cache_objects.keep, cached))
        self._objects[head] = cached
        if caller.payer == "own":
            self._own_keys[head] = call.envelope
        try:
            made = await self._calls.make(cached, text, int(LEASE * idle_s), call.envelope)
        except Exception as error:
            if not isinstance(error, UpstreamFailed):  # which says nothing about this head
                self._judge.bar(head, began)
            if isinstance(error, Declined):
                await self._drop(cached)
            raise
        await self._keep(cached, made)

    async def _take(self, head: str) -> None:
        """From whichever node has it, so that it is not made twice."""
        cached = await self.accounts.write(partial(self.accounts.stores.cache_objects.take, head))
        if cached and cached.name not in self._deleted:
            cached.used_at = cached.used_at and self.clock.seconds()
            self._objects.setdefault(head, cached)

    async def _find(self, plan: CacheObject, access: Envelope) -> None:
        asked = self.clock.seconds()
        try:
            made = await self._calls.find(plan, access)
        except Exception:
            self._judge.bar(plan.head, asked)  # so that no more requests wait for this
            raise
        if made:
            await self._keep(plan, made)
        elif asked - plan.booked_until >= CALL_S:  # until then it may be on its way
            await self._drop(plan)

    async def _settle_plan(self, plan: CacheObject) -> None:
        """One that could not be looked for in all its lifetime is taken to have been made."""
        if self.clock.seconds() >= plan.expires_at:
            self._book(plan, Usage(write=plan.tokens), plan.expires_at - plan.booked_until)
            await self._drop(plan)
        elif plan.payer == "org" or plan.head in self._own_keys:
            await self._find(plan, self._access(plan))

    async def _keep(self, plan: CacheObject, made: Made) -> None:
        counted = made.usageMetadata.totalTokenCount
        tokens = counted if 0 < counted < 10**8 else plan.tokens
        cached = replace(plan, name=made.name, tokens=tokens, is_plan=False)
        self._objects[plan.head] = cached
        self._deleted.append(plan.name)
        self.metrics.cache_object_events.labels("created").inc()
        self._book(cached, Usage(write=cached.tokens), 0)
        await self.accounts.write(
            partial(self.accounts.stores.cache_objects.keep, cached, plan.name)
        )

    async def _renew(self, cached: CacheObject, idle_s: float) -> None:
        asked = self.clock.seconds()
        await self._calls.renew(cached, int(LEASE * idle_s), self._access(cached))
        cached.expires_at = asked + int(LEASE * idle_s)
        self.metrics.cache_object_events.labels("renewed").inc()
        await self._save(cached)

    async def _delete(self, cached: CacheObject) -> None:
        """One that cannot be deleted is tried again, and pays rent until it expires."""
        if cached.expires_at > self.clock.seconds():
            self._book_rent(cached)
            if cached.payer == "own" and cached.head not in self._own_keys:
                return
            await self._calls.delete(cached, self._access(cached))
            self.metrics.cache_object_events.labels("deleted").inc()
        self._book_rent(cached)
        await self._drop(cached)

    async def _drop(self, cached: CacheObject) -> None:
        del self._objects[cached.head]
        self._deleted.append(cached.name)
        self._own_keys.pop(cached.head, None)
        await self.accounts.write(lambda: self.accounts.stores.cache_objects.drop(cached.name))

    def _access(self, cached: CacheObject) -> Envelope:
        return self._own_keys.get(cached.head, AS_THE_SERVICE)

    def _book_rent(self, cached: CacheObject) -> None:
        seconds = min(self.clock.seconds(), cached.expires_at) - cached.booked_until
        if seconds > 0 and not cached.is_plan:
            self._book(cached, Usage(), seconds)
            cached.booked_until += seconds
            Deferred.fromCoroutine(self._save(cached)).addErrback(log_failure, "background_error")

    def _book(self, cached: CacheObject, usage: Usage, seconds: float) -> None:
        upstream = self.live.config.upstreams.get(cached.upstream)
        if upstream is None:
            return
        row = upkeep_row(cached, usage, seconds, upstream.profile)
        self.accounts.ledger_writer.put(row.id, row)
        if cached.payer == "org":
            self.accounts.spending.add(
                cached.developer, cached.team, dollars(row.cost), row.at, row.tokens
            )
        entry = Entry(usage, dollars(row.cost), proxy_saved=dollars(row.proxy_saved))
        self.metrics.book(cached.upstream, upstream.profile.model(cached.model).name, entry, None)

    async def _save(self, cached: CacheObject) -> None:
        """After its rows, so that a crash can only have the same row written again."""

        def save() -> None:
            if self._objects.get(cached.head) is cached:
                self.accounts.stores.cache_objects.keep(cached)

        with suppress(Refusal):  # which has been counted
            await self.accounts.write(save)
