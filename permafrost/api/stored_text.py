"""The routes that show, record and erase what the service has of a key's text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from permafrost.api.arguments import key_id_in
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.trace import losses
from permafrost.doctor.edits import edits
from permafrost.state.accounts import Accounts
from permafrost.state.executors import Executor
from permafrost.state.lineages import Lineages
from permafrost.state.recorder import Recorder
from permafrost.tenants.key_admin import KeyAdmin
from permafrost.transport.listener import Handler, Request
from permafrost.transport.pieces import answer_in_pieces

MAX_LINEAGES_SHOWN = 20


@dataclass
class StoredText:
    """Each of the `erasers` drops what one part of the service holds in memory of a key's text."""

    accounts: Accounts
    lineages: Lineages
    recorder: Recorder
    erasers: Sequence[Callable[[str], object]]
    executor: Executor
    clock: IReactorTime

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {
            "notes": {b"GET": self.notes},
            "forget": {b"POST": self.forget},
            "record": {
                b"GET": self.recording_state,
                b"POST": self.start_recording,
                b"DELETE": self.stop_recording,
            },
            "recording": {b"GET": self.recording},
        }

    async def notes(self, request: Request) -> None:
        snapshots = await self.lineages.latest(request.label.key, MAX_LINEAGES_SHOWN)
        lineages = await self.executor.run(lambda: [*map(edits, snapshots)])
        request.answer_json({"key": request.label.key, "lineages": lineages})

    async def forget(self, request: Request) -> None:
        await self._forget(request, request.label.key)

    async def forget_for_admin(self, request: Request) -> None:
        key = key_id_in(request)
        await self.accounts.administer(request.actor, lambda admin: KeyAdmin(admin).forget(key))
        await self._forget(request, key)

    async def _forget(self, request: Request, key: str) -> None:
        store = self.accounts.store
        count = await self.forget_here(key)
        if store.shared and count:
            now = self.clock.seconds()
            await self.accounts.write(lambda: store.announce_forgetting(key, now))
        request.answer_json({"key": key, "requests_forgotten": count})

    async def forget_here(self, key: str) -> int:
        """All that this node holds of a key's text, and all that it has stored by now."""
        for erase in self.erasers:
            erase(key)
        count = self.lineages.forget_in_memory(key)
        with self.lineages.erasing(key):
            await self.recorder.forget(key)
            return max(count, await self.lineages.forget(key))

    async def start_recording(self, request: Request) -> None:
        if not self.accounts.config.recording:
            raise Refusal(403, "Recording is off. The operator can set `recording: true`.")
        self.recorder.start(request.label.key)
        await self.recording_state(request)

    async def stop_recording(self, request: Request) -> None:
        self.recorder.stop(request.label.key)
        await self.recording_state(request)

    async def recording(self, request: Request) -> None:
        if not await self.recorder.size(request.label.key):
            lost = "".join(f" {line}" for line in losses(self.recorder.lost(request.label.key)))
            raise Refusal(409, f"Nothing has been recorded for this key.{lost}")
        parts = self.recorder.read(request.label.key)
        await answer_in_pieces(request, parts, self.recorder.run, "application/x-xz")

    async def recording_state(self, request: Request) -> None:
        key, recorder = request.label.key, self.recorder
        size = await recorder.size(key)
        state = {"key": key, "recording": recorder.is_on(key), "bytes": size}
        request.answer_json(state | {"lost": recorder.lost(key)})
