"""The admin route that lists what is recognised and learned. It gives no text of any prompt."""

from dataclasses import dataclass

from msgspec.structs import asdict

from permafrost.doctor.credits import Credits
from permafrost.state.learning import Learning
from permafrost.state.live_config import LiveConfig
from permafrost.transport.listener import Handler, Request


@dataclass
class RulesView:
    live: LiveConfig
    credits: Credits
    learning: Learning

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {"rules": {b"GET": self.rules}}

    async def rules(self, request: Request) -> None:
        learned = asdict(await self.learning.summary())
        recognised = list(self.credits.report(self.live.config.rules_in_force))
        request.answer_json({"recognised": recognised, "learned": learned})
