"""Books a container at OpenAI once for each session, however many replies use it."""

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from permafrost.dialects.dialect import tool_counts
from permafrost.dialects.usage import Usage
from permafrost.memory import room
from permafrost.memory.cache import FairCache

SESSION_S = 20 * 60


class ContainerSessions:
    def __init__(self) -> None:
        self._paid: FairCache[tuple[str, str], tuple[float, str]] = FairCache(room.CONTAINERS)

    def billed(
        self, usage: Usage, used: Mapping[str, str], key: str, served_by: str, at: float
    ) -> Usage:
        """Without the sessions that are booked already. `used` has each one's kind, by its id."""
        tools = Counter(dict(usage.tools))
        for name, shown in used.items():
            tools[shown] -= 1
            # A request that names a container does not repeat its size.
            until, kind = self._paid.get((served_by, name)) or (at, shown)
            if at >= until:
                tools[kind] += 1
                # It expires after a session's length unused, so no session was missed.
                start = until if at < until + SESSION_S else at
                self._paid.put(key, (served_by, name), (start + SESSION_S, kind))
        return replace(usage, tools=tool_counts(tools))
