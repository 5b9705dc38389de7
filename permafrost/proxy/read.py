"""Read: the body is decoded, held to the key's policy, and parsed as far as it is new."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace
from twisted.internet.defer import CancelledError

from permafrost.config.schema import MIB
from permafrost.dialects import bodies, client, rawjson, stored_files
from permafrost.dialects.bodies import Body
from permafrost.dialects.client import Client
from permafrost.dialects.fault import Fault
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import Target
from permafrost.lineage import bookmarks
from permafrost.lineage.bookmarks import Bookmark, ParseCache
from permafrost.lineage.request import ParsedRequest, parse
from permafrost.proxy.admit import Admitted
from permafrost.state.executors import Executor, Executors
from permafrost.state.ownership import Ownership
from permafrost.telemetry.faults import Faults
from permafrost.tenants.routing import check_model, model_for
from permafrost.transport import encodings
from permafrost.transport.listener import too_large
from permafrost.upstream import headers

T = TypeVar("T")

CROWDED_BYTES = 16 * MIB  # of other bodies in memory, beyond which a new one is kept small
MANY_TURNS = 400  # for which splitting the head again is quicker than planning over them all
_BYTES_PER_VALUE = 150  # a body of tiny values takes far more than its size once it is split
_SLACK = 5  # the values are counted only if they might take this many times its size


class Intake(Struct, frozen=True):
    """A body that has been held to its key's policy. This is all that even `off` does."""

    body: Body
    target: Target
    stores_reply: bool
    named: list[str]  # the ids of stored things that have to be the key's own, or granted
    code_is_free: bool = False


class Read(Struct, frozen=True):
    admitted: Admitted
    data: bytes  # as it came, decoded
    client: Client
    intake: Intake
    bound_to: str  # the upstream and credential that hold what it names, if it names anything
    executor: Executor  # where to do work that is as large as what is new in it
    request: ParsedRequest | None = None  # None if it cannot be aligned
    keep_bookmark: Callable[[], None] | None = None


class _Placed(Struct, frozen=True):
    intake: Intake
    client: Client
    request: ParsedRequest | None = None
    bookmark: Bookmark | None = None
    fault: Fault | None = None


@dataclass
class Reader:
    parse_cache: ParseCache
    executors: Executors
    ownership: Ownership
    faults: Faults

    async def read(self, admitted: Admitted) -> Read:
        caller, target = admitted.caller, admitted.incoming.target
        sender = client.identify(headers.as_text(admitted.incoming.http.requestHeaders))
        data = await self._decoded(admitted)
        if target.route == "models":
            intake = Intake(Body(target.dialect, data, data, "", False), target, False, [])
            return Read(admitted, data, sender, intake, "", Executor())

        # Bookmarked turns are not searched for stored ids again, so those that were not stay apart.
        cache_key = f"{caller.key} {target.dialect.name} {_shares_storage(admitted)}"
        placed, earlier, executor = await self._split(admitted, data, sender, cache_key)
        intake, keep = placed.intake, None
        bound_to = await self.ownership.check(caller, intake.named) if intake.named else ""
        if placed.fault:
            self.faults.in_step("lineage", placed.fault)
        if placed.bookmark and not intake.named:
            keep = partial(self.parse_cache.put, cache_key, placed.bookmark, earlier)
        return Read(admitted, data, placed.client, intake, bound_to, executor, placed.request, keep)

    async def _decoded(self, admitted: Admitted) -> bytes:
        http, limits = admitted.incoming.http, admitted.setup.config.limits
        pieces = http.take_pieces()
        data = await self.executors.for_copying(sum(map(len, pieces))).run(lambda: b"".join(pieces))
        pieces.clear()
        encoding = (http.getHeader(b"content-encoding") or b"").decode("latin-1").lower()
        if encoding in ("", "identity"):
            return data
        limit = limits.body_mib * MIB
        decoded = await self.executors.slow.run(
            partial(encodings.decode_request, data, encoding, limit)
        )
        if len(decoded) > limit:
            raise too_large(limits)
        http.hold(len(decoded))
        return decoded

    async def _split(
        self, admitted: Admitted, data: bytes, sender: Client, cache_key: str
    ) -> tuple[_Placed, Bookmark | None, Executor]:
        """From where a bookmark says that the last request ended, if that works, or else whole."""
        target, copier = admitted.incoming.target, self.executors.for_copying(len(data))

        def split(start: Bookmark | None) -> Intake | None:
            body = bodies.skim(data, target, start.indexed) if start else bodies.read(data, target)
            try:
                return _take_in(body, admitted) if body else None
            except rawjson.UNREADABLE:
                raise Refusal(400, "The request body is not valid UTF-8, or is too deep.") from None

        def take_apart(start: Bookmark | None) -> _Placed | None:
            """One job, so that no body waits in a queue with all of its turns parsed."""
            if not (intake := split(start)):
                return None
            placed = _place(intake, data, sender, start)
            if placed.bookmark and not start and _is_worth_folding(placed.bookmark, admitted, data):
                return _folded(placed, split(placed.bookmark))
            return placed

        bookmark = await copier.run(
            partial(bookmarks.fitting, self.parse_cache.of(cache_key), data)
        )
        while True:
            unread = await copier.run(partial(bookmarks.unread, data, bookmark))
            executor = self.executors.for_reading(len(data), unread)
            if _BYTES_PER_VALUE * unread.commas > _SLACK * len(data):
                values = await executor.run(partial(rawjson.separators, data))
                needed = _BYTES_PER_VALUE * min(values, unread.commas, bodies.MAX_COMMAS)
                admitted.incoming.http.hold(max(0, needed - len(data)))
            if placed := await executor.run(partial(take_apart, bookmark)):
                return placed, bookmark, executor
            bookmark = None


def _place(intake: Intake, data: bytes, sender: Client, earlier: Bookmark | None) -> _Placed:
    """Alignment only saves money, so a request that this fails on goes as it came."""
    body, sender = intake.body, client.with_prompt(sender, intake.body.prompt)
    if not intake.target.spends:
        return _Placed(intake, sender)
    try:
        request = parse(body, sender, earlier.trail if earlier else None)
        trail = request.ancestry.trail if request else None
        return _Placed(intake, sender, request, bookmarks.make(data, body, trail, earlier))
    except Refusal:
        raise
    except rawjson.UNREADABLE:
        return _Placed(intake, sender)
    except Exception as error:
        return _Placed(intake, sender, fault=Fault.of(error))


def _is_worth_folding(bookmark: Bookmark, admitted: Admitted, data: bytes) -> bool:
    is_crowded = admitted.incoming.http.site.buffered - len(data) > CROWDED_BYTES
    return is_crowded or len(bookmark.indexed.roles) > MANY_TURNS


def _folded(placed: _Placed, skimmed: Intake | None) -> _Placed:
    """With its earlier turns left in the body, since parsed they take nearly twice its size."""
    if not (placed.request and skimmed and (prompt := skimmed.body.prompt)):
        return placed
    request = replace(placed.request, body=skimmed.body, prompt=prompt)
    return replace(placed, intake=replace(placed.intake, body=skimmed.body), request=request)


def _take_in(body: Body, admitted: Admitted) -> Intake:
    caller, target = admitted.caller, admitted.incoming.target
    profile = admitted.setup.config.upstreams[admitted.upstream].profile
    model = model_for(body.model, caller.policy, profile)
    if caller.payer == "org" or caller.policy.models is not None or model != body.model:
        body, target = bodies.for_model(body, model), target.for_model(model)
    if caller.policy.models is not None:
        for other in body.dialect.other_models(body.fields or {}):
            check_model(other, caller.policy, profile, " The advisor or a fallback is another.")
    in_background = (body.fields or {}).get("background") == rawjson.TRUE
    if target.route == "responses" and in_background and not body.streamed:
        raise Refusal(400, "A background response cannot be fetched here. Ask for a stream.")
    named = body.dialect.references(body.unindexed) if _shares_storage(admitted) else []
    if caller.payer == "org":  # even a provider that keeps no conversation may keep files
        named += stored_files.in_request(body.unindexed)
    dialect, fields = body.dialect, body.fields or {}
    return Intake(body, target, dialect.stores(fields), named, dialect.code_is_free(fields))


def _shares_storage(admitted: Admitted) -> bool:
    """Whether the provider keeps things for this key under a credential that others use too."""
    caller, upstreams = admitted.caller, admitted.setup.config.upstreams
    names = filter(None, (admitted.upstream, caller.policy.fallback))
    return caller.payer == "org" and any(upstreams[name].profile.keeps_state for name in names)


async def unless_it_fails(work: Awaitable[T], faults: Faults) -> T | None:
    """Alignment only saves money, so a request that it fails on goes as it came."""
    try:
        return await work
    except (CancelledError, Refusal):
        raise
    except rawjson.UNREADABLE:
        return None  # the client's mistake, which is for the provider to word
    except Exception as error:
        faults.in_step("lineage", Fault.of(error))
        return None
