"""Advice on a cause in the ledger, which depends on the client and on where the request went."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from permafrost.align.state import CAUSES, Cause
from permafrost.doctor.advice import EXPECTED, advice, repaired_by
from permafrost.doctor.clients import kind_of
from permafrost.providers.settings import Upstream


@dataclass(frozen=True)
class Adviser:
    mode: str | None
    upstreams: Mapping[str, Upstream]

    def about(self, name: str, client: str, upstream: str, model: str) -> dict[str, Any]:
        """Each of the last three is empty for a group that has several."""
        cause = next((known for known in CAUSES if known == name), None)
        return {
            "avoidable": cause is not None and cause not in EXPECTED,
            "advice": cause and self.advice(cause, client, upstream, model),
        }

    def advice(self, cause: Cause, client: str, upstream: str, model: str) -> str:
        """A repair is promised only if it holds wherever the requests may have gone."""
        one = self.upstreams.get(upstream)
        places = [one] if one else self.upstreams.values()
        repairs = [repaired_by(each.for_model(model).profile.steps) for each in places]
        # A block that is left in the history has no repair, and a row does not tell if it was.
        is_repaired = cause != "resent_text" and all(cause in each for each in repairs)
        return advice(cause, self.mode or "", kind_of(client), {cause} if is_repaired else set())
