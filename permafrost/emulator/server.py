"""The emulated provider over HTTP, with the faults that a test can ask for.

A fault is taken from the request's `x-emulator-fault` header, or else from the `faults` queue.
"""

import gzip
from collections import deque
from dataclasses import replace
from decimal import Decimal
from itertools import count
from typing import Any, Literal, get_args
from urllib.parse import unquote

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from twisted.python.failure import Failure
from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Site

from permafrost.dialects.targets import Target, target_of
from permafrost.emulator import wire, wire_chat, wire_gemini, wire_messages, wire_responses
from permafrost.emulator.base import Answer, BaseProvider, Call, Json, Rejected, Split
from permafrost.emulator.gemini import Gemini
from permafrost.providers.prices import FREE

Fault = Literal["drop", "hang", "cut", "eof", "stall", "queue-timeout", "gzip"]

MAX_BOOKED = 200_000

_BOOKED = ("hit", "miss", "write", "output", "searches")
_WIRE_FORMATS = {
    "messages": wire_messages,
    "chat": wire_chat,
    "responses": wire_responses,
    "gemini": wire_gemini,
}
_QUEUE_TIMEOUT = b'{"error":{"message":"We were unable to start processing your request."}}'


class Emulator(Resource):
    isLeaf = True

    def __init__(
        self,
        provider: BaseProvider,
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
            found = self._route(request, request.path.decode("latin-1"))
        except Rejected as error:
            self.on_refusal(request, error)
            request.setResponseCode(error.status)
            if error.status in (429, 503):
                request.setHeader("retry-after", "1")
            found = self.provider.error_body(error)
        return wire.encoded(found) if isinstance(found, dict | list) else found

    def on_refusal(self, request: Any, error: Rejected) -> None:
        """For a subclass, as is `on_answer`."""

    def on_answer(self, request: Any, target: Target, call: Call, answer: Answer) -> None:
        pass

    def _route(self, request: Any, path: str) -> Any:
        provider, call = self.provider, self._call(request)
        path = provider.route(path)
        if path.endswith("/emulator/books"):
            return list(self.books)
        if path == "/v1/user/balance":
            left = f"{self.balance:.2f}"
            info = {"currency": "USD", "total_balance": left, "topped_up_balance": left}
            return {"is_available": self.balance > 0, "balance_infos": [info]}
        if isinstance(provider, Gemini) and path.startswith("/v1beta/cachedContents"):
            return provider.manage(request.method.decode(), path.removeprefix("/v1beta/"), call)
        target = target_of(path, request.getHeader)
        if target and target.route == "models":
            return _models(provider.models(), unquote(path.partition("/models/")[2]))
        if target is None or target.dialect.name not in provider.profile.dialects:
            raise Rejected(404, "Not Found")
        call = replace(call, dialect=target.dialect.name, model=target.model or "")
        if target.route == "count_tokens":
            return {"totalTokens" if target.model else "input_tokens": provider.count(call)}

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
        return self._reply(request, target, call, fault)

    def _call(self, request: Any) -> Call:
        """Each provider takes its key only where it says that it does."""
        places = [self.provider.profile.key_header, *self.provider.other_key_headers]
        keys = [*map(request.getHeader, places), *request.args.get(b"key", [])]
        if not any(keys):
            raise Rejected(401, "Authentication Fails")
        caller: dict[Split, object] = {
            "key": next(filter(None, keys)),
            "headers": [request.getHeader(name) for name in ("user-agent", "anthropic-beta")],
        }
        name = f"emulated_{next(self._ids)}"
        return Call(request.content.read(), self._clock.seconds(), caller=caller, id=name)

    def _reply(self, request: Any, target: Target, call: Call, fault: str) -> Any:
        if fault == "queue-timeout":
            if not call.parsed().get("stream"):
                return b"\n\n" + _QUEUE_TIMEOUT
            request.setHeader("content-type", "text/event-stream")
            return b": keep-alive\n\ndata: " + _QUEUE_TIMEOUT + b"\n\n"

        now, profile, answer = call.now, self.provider.profile, self.provider.begin(call)
        if self._stores_unfinished:
            answer.store(now)
        else:
            request.notifyFinish().addCallbacks(lambda _: answer.store(now), lambda _: None)
        self.answers.append(answer)
        self.on_answer(request, target, call, answer)
        session = request.getHeader("x-claude-code-session-id")
        counts = {name: getattr(answer.usage, name) for name in _BOOKED}
        self.books.append({"session": session, "model": answer.model, **counts})
        self.balance -= (profile.rates(profile.model(answer.model), now) or FREE).cost(answer.usage)
        reply = wire.Reply(answer, call.id, self.provider.extends_chat)
        wire_format = _WIRE_FORMATS[call.dialect]
        if answer.request.get("stream") or (target.streamed and b"alt" in request.args):
            request.setHeader("content-type", "text/event-stream")
            chunks = wire_format.stream(reply)
        else:
            whole: Json | list[Json] = (
                wire_gemini.chunks(reply) if target.streamed else wire_format.whole(reply)
            )
            data = wire.encoded(whole)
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


def _models(listed: Json, name: str) -> Json:
    """The list, or the one that is named."""
    if not name:
        return listed
    found: list[Json] = listed.get("data") or listed["models"]
    for model in found:
        if model.get("id") == name or model.get("name") == f"models/{name}":
            return model
    raise Rejected(404, "The model was not found.")


class _QuietSite(Site):
    def log(self, request: Any) -> None:
        pass
