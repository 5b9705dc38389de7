"""Looks for what is due, has it entered in an outbox, and sends what this node has claimed."""

import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from twisted.internet.defer import CancelledError, Deferred, DeferredLock, gatherResults
from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.refusal import Refusal
from permafrost.jobs.balances import Balances
from permafrost.jobs.booked import Booked
from permafrost.jobs.courier import Courier
from permafrost.notices import due
from permafrost.notices.due import Notice, Sign
from permafrost.notices.outbox import Entry, Message, Round
from permafrost.state.accounts import Accounts
from permafrost.state.worker import Worker
from permafrost.store.notices import NoticeFile
from permafrost.telemetry.logs import log_failure
from permafrost.transport.clocks import steady

NOTICE_S = 5  # between looks, which cost the store nothing unless there is news
REVIEW_S = 30  # between rounds with no news, which find the retries that are due

NOTICES_FILE = "notices.json"


@dataclass(eq=False)
class _Outbox:
    """`play` takes a round to where the entries are kept. It may raise Refusal."""

    signs: Callable[[], list[Sign]]
    play: Callable[[Round], Awaitable[list[Message]]]
    courier: Courier
    accounts: Accounts
    clock: IReactorTime

    def __post_init__(self) -> None:
        self.sending: dict[str, Deferred[None]] = {}
        self._outcomes: dict[Message, bool] = {}
        self._topics: set[str] = set()
        self._review_at = 0.0
        self._turns = DeferredLock()
        self._rounds: set[Deferred[None]] = set()
        self._closed = False

    def look(self) -> Deferred[None]:
        turn: Deferred[None] = self._turns.run(self._look)
        self._rounds.add(turn)
        turn.addErrback(lambda failure: failure.trap(Refusal, CancelledError))
        turn.addErrback(log_failure, "background_error")
        return turn.addCallback(lambda _: self._rounds.discard(turn))

    def close(self) -> None:
        """It waits for no receiver. An outcome that is known is already on its way to the store."""
        self._closed = True
        for work in (*self.sending.values(), *self._rounds):
            work.cancel()

    async def _look(self) -> None:
        settings, now = self.accounts.config.notices, self.clock.seconds()
        if self._closed or not settings.addresses:
            return
        signs, outcomes = self.signs(), dict(self._outcomes)
        topics = {sign.topic for sign in signs if isinstance(sign, Notice)}
        if topics <= self._topics and not outcomes and now < self._review_at:
            return
        free = settings.addresses.keys() - self.sending.keys()
        messages = await self.play(Round(signs, outcomes, settings, free, now))
        self._topics, self._review_at = topics, now + REVIEW_S
        for message in outcomes:
            del self._outcomes[message]
        for message in messages:
            sending = Deferred.fromCoroutine(self._send(message, settings.addresses[message.place]))
            self.sending[message.place] = sending
            sending.addErrback(log_failure, "background_error")
            sending.addCallback(partial(self._ended, message.place))

    async def _send(self, message: Message, address: str) -> None:
        with suppress(CancelledError):
            self._outcomes[message] = await self.courier.send(message, address)

    def _ended(self, place: str, _: None) -> None:
        del self.sending[place]
        self.look()


@dataclass(eq=False)
class Notices:
    """`answers` is what each of the organisation's credentials last got. `worker` has the file."""

    accounts: Accounts
    answers: Mapping[str, tuple[int, float]]
    balances: Balances
    booked: Booked
    courier: Courier
    worker: Worker
    clock: IReactorTime

    def __post_init__(self) -> None:
        accounts = self.accounts
        self._host = socket.gethostname()
        self._file = NoticeFile(accounts.config.state_dir / NOTICES_FILE)
        self._is_speaker = not accounts.store.shared
        self._failing_since: float | None = None
        outbox = partial(_Outbox, courier=self.courier, accounts=accounts, clock=self.clock)
        # Each is looked at by itself, since a database that hangs must not silence the second.
        self.outboxes = (
            outbox(self._signs, self._play_in_store),
            outbox(self._signs_of_store, self._play_in_file),
        )

    def close(self) -> None:
        for outbox in self.outboxes:
            outbox.close()

    async def recent(self) -> list[Entry]:
        """The newest first."""
        stored = await self.accounts.readers.read(self.accounts.stores.notices.read)
        entries = stored | await self.worker.run(self._file.read)
        return sorted(entries.values(), key=lambda entry: -entry.notice.at)

    async def test(self, team: str) -> dict[str, bool]:
        """Whether it arrived at each of the addresses that the team's notices go to."""
        settings = self.accounts.config.notices
        if not (places := settings.places_for(team)):
            raise Refusal(409, "There is no address to send it to. Set `notices.to` in the config.")
        text = f"Notices {f'for the team {team} ' * bool(team)}from {self._host} will come here."
        sends = [
            self.courier.send(Message(place, "test", (), text), settings.addresses[place])
            for place in places
        ]
        arrived = await gatherResults(map(Deferred.fromCoroutine, sends), consumeErrors=True)
        return dict(zip(places, arrived, strict=True))

    def _signs(self) -> list[Sign]:
        accounts, now = self.accounts, self.clock.seconds()
        directory, settings = accounts.directory, accounts.config.notices
        return [
            *due.of_budgets(directory, accounts.spending, now),
            *due.of_keys(directory, settings.key_expiry_days, now),
            *due.of_credentials(self.answers),
            *due.of_balances(self.balances.readings(), settings.low_balance),
            *due.of_drift(self.booked.versions, now),
        ]

    def _signs_of_store(self) -> list[Sign]:
        now = self.clock.seconds()
        steady_now = steady(self.clock).seconds()
        self._failing_since = (
            None if self.accounts.health.is_up else self._failing_since or steady_now
        )
        since = self._failing_since and now - (steady_now - self._failing_since)
        fault = self.accounts.health.fault or ""
        return due.of_store(self._host, fault, since, self._is_speaker, now)

    async def _play_in_store(self, turn: Round) -> list[Message]:
        if not self.accounts.health.is_up:
            raise Refusal(503, "The store is failing.")
        node = f"{self._host}:{self.accounts.config.state_dir}"
        play = partial(self.accounts.stores.notices.play, turn, node)
        messages, self._is_speaker = await self.accounts.write(play, flushed=False)
        return messages

    async def _play_in_file(self, turn: Round) -> list[Message]:
        return await self.worker.run(partial(self._file.play, turn))
