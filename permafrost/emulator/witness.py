"""An emulator that takes any dialect and any model, and keeps what an agent sends it."""

from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.names import DIALECT_NAMES
from permafrost.dialects.targets import Target
from permafrost.dialects.trace import Record
from permafrost.emulator.accounts import ANY_SERVER, NO_URL
from permafrost.emulator.base import Answer, Call, Rejected, Script
from permafrost.emulator.plain import Plain
from permafrost.emulator.replay import KEY_HEADERS
from permafrost.emulator.server import Emulator
from permafrost.providers.settings import Upstream
from permafrost.upstream.headers import as_text

MAX_REQUESTS = 2000
MAX_BYTES = 512 * 1024 * 1024
MAX_REFUSALS = 20  # kinds
IDEAL = "ideal"

_APART_S = 0.001  # so that nothing lapses, however slow the machine


@cache
def ideal_upstream() -> Upstream:
    """Its cache hits on all that any earlier prompt began with, and needs no markers."""
    base = Upstream(ANY_SERVER, url=NO_URL)
    profile = replace(base.profile, name=IDEAL, dialects=DIALECT_NAMES, grain=1, unit_interval=1)
    return replace(base, found_profile=profile)


class Witness(Emulator):
    """It is also the agent's HTTP proxy, and lets nothing through. `full` fires at the bounds."""

    def __init__(self, script: Script, clock: IReactorTime) -> None:
        super().__init__(Plain(ideal_upstream().profile, script), clock)
        self.records: list[Record] = []
        self.refusals: Counter[str] = Counter()
        self.full: Deferred[None] = Deferred()
        self._bytes = 0

    def render(self, request: Any) -> Any:
        if request.method != b"CONNECT" and request.path.startswith(b"/"):
            return super().render(request)
        address = request.path.decode("latin-1")
        host = urlsplit(address if "//" in address else f"//{address}").netloc.rpartition("@")[2]
        self._note(f"To reach {host}, the command needs --allow-network.")
        request.setResponseCode(403, b"Blocked by permafrost test")
        return b""

    def on_refusal(self, request: Any, error: Rejected) -> None:
        asked = (request.method + b" " + request.path).decode("latin-1")
        self._note(f"{asked} got {error.status}: {error}")

    def on_answer(self, request: Any, target: Target, call: Call, answer: Answer) -> None:
        self._bytes += len(call.body)
        if len(self.records) < MAX_REQUESTS and self._bytes <= MAX_BYTES:
            sent = as_text(request.requestHeaders).items()
            headers = [pair for pair in sent if pair[0] not in KEY_HEADERS]
            at, body = len(self.records) * _APART_S, call.body.decode(errors="replace")
            self.records.append(
                Record(at, "POST", target.path, headers, body, answer.content, id=call.id)
            )
        elif not self.full.called:
            self.full.callback(None)

    def _note(self, refusal: str) -> None:
        if refusal[:200] in self.refusals or len(self.refusals) < MAX_REFUSALS:
            self.refusals[refusal[:200]] += 1
