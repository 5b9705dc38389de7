"""Keeps one key from what another has stored at a provider through the same credential.

A request may name only ids that came in replies to its own key, or that the operator has
granted. Anything else is refused.
"""

from collections.abc import Collection
from contextlib import suppress

from twisted.internet import defer
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.dialect import is_id
from permafrost.dialects.refusal import Refusal
from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.state.accounts import Accounts
from permafrost.state.ledger_writer import WAIT_S
from permafrost.tenants.directory import Caller

KEPT_S = 30 * 86_400  # as long as OpenAI keeps a response
MAX_NAMED = 10_000


class Ownership:
    def __init__(self, accounts: Accounts, clock: IReactorTime) -> None:
        self._accounts = accounts
        self._store = accounts.stores.claims
        self._clock = clock
        self._recent: FairCache[tuple[str, str], str] = FairCache(room.STORED_IDS)

    async def check(self, caller: Caller, named: list[str]) -> str:
        """The upstream and credential that hold the first that is not granted. Raises Refusal."""
        key, granted = caller.key, set(caller.policy.granted_ids or ())
        ids = [name for name in named if name not in granted]
        if len(ids) > MAX_NAMED:
            raise Refusal(400, f"The request names more than {MAX_NAMED:,} stored items.")
        found = {name: where for name in ids if (where := self._recent.get((key, name)))}
        if others := {name for name in ids if name not in found and is_id(name)}:
            found |= await self._accounts.write(lambda: self._store.held(key, others))
            for name, where in found.items():
                self._recent.put(key, (key, name), where)
        if not found.keys() >= set(ids):
            raise Refusal(
                404,
                "The request names a stored file, vector store, response, thread or the like that "
                "was not made by this key through this service. Send its content instead, or ask "
                "the operator to list its id in `granted_ids`.",
            )
        return found[ids[0]] if ids else ""

    async def claim(self, key: str, ids: Collection[str], served_by: str) -> None:
        """If the store is failing, the claim lasts only as long as the process."""
        for name in ids:
            self._recent.put(key, (key, name), served_by)
        now = self._clock.seconds()
        if self._accounts.ledger_writer.healthy:
            writing = self._accounts.write(lambda: self._store.add(key, ids, served_by, now))
            with suppress(Refusal, defer.TimeoutError):
                await Deferred.fromCoroutine(writing).addTimeout(WAIT_S, self._clock)

    async def sweep(self) -> None:
        before = self._clock.seconds() - KEPT_S
        await self._accounts.write(lambda: self._store.expire(before))
