"""The routes by which the operator lists, stores and drops the probe's findings."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec

from permafrost.dialects.refusal import Refusal
from permafrost.ledger.rows import label
from permafrost.providers import probe_runs
from permafrost.providers.findings import Answers, Finding
from permafrost.state.findings import StoredFindings
from permafrost.tenants import periods
from permafrost.transport.listener import Handler, Request

T = TypeVar("T")

_MAX_BODY_BYTES = 16 * 1024
_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=128)]


class _New(msgspec.Struct, forbid_unknown_fields=True):
    upstream: _Name
    model: _Name
    server: _Name
    answers: Answers
    finished: bool = False


class _Which(msgspec.Struct, forbid_unknown_fields=True):
    upstream: _Name | None = None
    model: _Name | None = None


@dataclass
class FindingViews:
    findings: StoredFindings

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {
            "findings": {b"GET": self._list, b"POST": self._keep},
            "findings/drop": {b"POST": self._drop},
        }

    async def _list(self, request: Request) -> None:
        await self.findings.read()
        config, now = self.findings.accounts.config, self.findings.clock.seconds()
        runs = probe_runs.recent(self.findings.runs, now)
        request.answer_json(
            {
                "probe": config.probe,
                "probe_monthly_usd": config.probe_monthly_usd,
                "probe_spent_usd": sum(run.usd for run in runs),
                "servers": {name: upstream.server for name, upstream in config.upstreams.items()},
                "findings": [row for found in self.findings.all for row in self._rows(found)],
            }
        )

    async def _keep(self, request: Request) -> None:
        new = _read(request, _New)
        upstream = self.findings.accounts.config.upstreams.get(new.upstream)
        if upstream is None or upstream.server != new.server:
            raise Refusal(409, "The service has no upstream of that name at that server.")
        model = label(upstream.profile.proper_name(new.model))
        actor = request.actor
        await self.findings.keep(new.upstream, model, new.server, new.answers, new.finished, actor)
        request.answer_json({"upstream": new.upstream, "model": model})

    async def _drop(self, request: Request) -> None:
        which = _read(request, _Which)
        gone = await self.findings.drop(which.upstream, which.model, request.actor)
        if not gone:
            raise Refusal(404, "There is no such finding. `permafrost findings` lists them.")
        request.answer_json([{"upstream": f.upstream, "model": f.model} for f in gone])

    def _rows(self, found: Finding) -> list[dict[str, Any]]:
        config, now = self.findings.accounts.config, self.findings.clock.seconds()
        upstream, in_force = config.upstreams.get(found.upstream), found.in_force(now).given

        def state(question: str, answer: object) -> str:
            if upstream is None or upstream.server != found.server:
                return "another server"
            if answer == "unclear":
                return "unclear"
            return "current" if question in in_force else "too old"

        return [
            {
                "upstream": found.upstream,
                "model": found.model,
                "question": question,
                "answer": answer,
                "at": periods.spelt(found.dates[question], config.time_zone),
                "age_s": round(now - found.dates[question]),
                "state": state(question, answer),
            }
            for question, answer in found.answers.given.items()
        ]


def _read(request: Request, kind: type[T]) -> T:
    body = b"".join(request.take_pieces())
    if len(body) > _MAX_BODY_BYTES:
        raise Refusal(413, f"The body is larger than {_MAX_BODY_BYTES:,} bytes.")
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(400, f"The body cannot be read: {str(error)[:200]}.") from None
