"""The emulated provider over HTTP, with the faults that a test can ask for.

A fault is taken from the request's `x-emulator-fault` header, or else from the `faults` queue.
"""

import gzip
import json
from collections import deque
from dataclasses import asdict
from decimal import Decimal
from itertools import count
from typing import Any, Literal, get_args

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from twisted.python.failure import Failure
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Site

from permafrost.emulator import wire
from permafrost.emulator.provider import Answer, Provider, Split
from permafrost.emulator.render import Rejected
from permafrost.ledger.prices import FREE
from permafrost.profiles import DEEPSEEK

Fault = Literal["drop", "hang", "cut", "eof", "stall", "queue-timeout", "gzip"]

MAX_BOOKED = 200_000

_QUEUE_TIMEOUT = b'{"error":{"message":"We were unable to start processing your request."}}'


class Emulator(Resource):
    isLeaf = True

    def __init__(
        self,
        provider: Provider,
        clock: IReactorTime,
        pace_s: float = 0,
        stores_unfinished: bool = True,
    ) -> None:
        """Without `stores_unfinished`, a request closed early leaves the cache as it was."""
        super().__init__()
        self._stores_unfinished = stores_unfinished
        self.balance = Decimal(100)
        self.books: deque[dict[str, Any]] = deque(maxlen=MAX_BOOKED)
        self._clock = clock
        self._pace_s = pace_s
        self.provider = provider
        self.faults: deque[str] = deque(maxlen=1000)
        self.answers: deque[Answer] = deque(maxlen=50)
        self._ids = count(1)

    def site(self) -> Site:
        site = _QuietSite(self, parsePOSTFormSubmission=False)
        site.noisy = False
        return site

    def render(self, request: Any) -> Any:
        request.setHeader("content-type", "application/json")
        try:
            if not (request.getHeader("authorization") or request.getHeader("x-api-key")):
                raise Rejected(401, "Authentication Fails")
            return self._route(
                request, request.path.removeprefix(b"/anthropic").removeprefix(b"/v1")
            )
        except Rejected as error:
            request.setResponseCode(error.status)
            if error.status in (429, 503):
                request.setHeader("retry-after", "1")
            return error.body

    def _route(self, request: Any, path: bytes) -> Any:
        if path == b"/emulator/books":
            return json.dumps(list(self.books)).encode()
        if path == b"/user/balance":
            left = f"{self.balance:.2f}"
            info = {"currency": "USD", "total_balance": left, "topped_up_balance": left}
            return json.dumps({"is_available": self.balance > 0, "balance_infos": [info]}).encode()
        if path == b"/models":
            models = [
                {"id": m.name, "object": "model", "owned_by": "deepseek"} for m in DEEPSEEK.models
            ]
            return json.dumps({"object": "list", "data": models}).encode()
        if path == b"/messages/count_tokens":
            return json.dumps(
                {"input_tokens": self.provider.count(request.content.read())}
            ).encode()
        if path != b"/messages":
            raise Rejected(404, "Not Found")

        fault = (
            request.getHeader("x-emulator-fault") or (self.faults and self.faults.popleft()) or ""
        )
        if fault.isdigit():
            raise Rejected(int(fault), "The emulator was asked to fail.")
        if fault and fault not in get_args(Fault):
            raise Rejected(400, f"x-emulator-fault takes a status, or one of {get_args(Fault)}.")
        if fault == "drop":
            request.loseConnection()
        if fault in ("drop", "hang"):
            return NOT_DONE_YET
        return self._reply(request, request.content.read(), fault)

    def _reply(self, request: Any, body: bytes, fault: str) -> Any:
        if fault == "queue-timeout":
            if not json.loads(body).get("stream"):
                return b"\n\n" + _QUEUE_TIMEOUT
            request.setHeader("content-type", "text/event-stream")
            return b": keep-alive\n\ndata: " + _QUEUE_TIMEOUT + b"\n\n"

        now, names = self._clock.seconds(), ("user-agent", "anthropic-beta")
        caller: dict[Split, object] = {
            "key": request.getHeader("authorization") or request.getHeader("x-api-key"),
            "headers": [request.getHeader(name) for name in names],
        }
        answer = self.provider.begin(body, now, caller)
        if self._stores_unfinished:
            answer.store(now)
        else:
            request.notifyFinish().addCallbacks(lambda _: answer.store(now), lambda _: None)
        self.answers.append(answer)
        session = request.getHeader("x-claude-code-session-id")
        self.books.append({"session": session, "model": answer.model, **asdict(answer.usage)})
        self.balance -= (DEEPSEEK.rates(DEEPSEEK.model(answer.model), now) or FREE).cost(
            answer.usage
        )
        message_id = f"msg_emulated_{next(self._ids)}"
        if answer.request.get("stream"):
            request.setHeader("content-type", "text/event-stream")
            chunks = wire.stream(answer, message_id)
        else:
            data = wire.whole(answer, message_id)
            chunks = [data[: len(data) // 2], data[len(data) // 2 :]]
        if fault == "gzip":
            request.setHeader("content-encoding", "gzip")
            return gzip.compress(b"".join(chunks))

        chunks = chunks[: (len(chunks) + 1) // 2] if fault else chunks
        playing = Deferred.fromCoroutine(self._play(request, chunks, fault))
        playing.addErrback(Failure.trap, CancelledError)
        if not playing.called:
            request.notifyFinish().addErrback(lambda _: playing.cancel())
        return NOT_DONE_YET

    async def _play(self, request: Any, chunks: list[bytes], fault: str) -> None:
        for chunk in chunks:
            request.write(chunk)
            if self._pace_s:
                await deferLater(self._clock, self._pace_s)
        if fault == "cut":
            request.loseConnection()
        elif fault != "stall":
            request.finish()


class _QuietSite(Site):
    def log(self, request: Any) -> None:
        pass
