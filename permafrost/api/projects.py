"""The route by which the plugin names a session's project, since a hook can set no header."""

from dataclasses import dataclass

from permafrost.dialects.client import MAX_LABEL
from permafrost.dialects.refusal import Refusal
from permafrost.tenants.projects import Projects
from permafrost.transport.listener import Handler, Request


@dataclass
class SessionProjects:
    projects: Projects

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {"project": {b"POST": self._tell}}

    async def _tell(self, request: Request) -> None:
        given = request.arguments
        if given.keys() != {"session", "name"} or not given["session"]:
            raise Refusal(400, "Give ?session=ID&name=PROJECT.")
        session, name = given["session"][:MAX_LABEL], given["name"]
        request.answer_json({"project": self.projects.tell(request.label.key, session, name)})
