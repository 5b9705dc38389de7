"""The service's decisions about a request, with memory alone for a store."""

from collections.abc import Callable, Mapping
from functools import partial

from permafrost.dialects import bodies, client
from permafrost.dialects.bodies import Body
from permafrost.dialects.targets import TO_MESSAGES, Target
from permafrost.lineage import bookmarks, kin, passage
from permafrost.lineage.bookmarks import Shelf
from permafrost.lineage.passage import Outgoing, Passage, Terms
from permafrost.lineage.table import Table

MAX_BYTES = 1024**3


class Offline:
    """Whoever has the answer adds the visit to `table`."""

    def __init__(self) -> None:
        self.table = Table(MAX_BYTES, retention_s=float("inf"))
        self.shelf = Shelf()

    def align(
        self,
        data: bytes,
        headers: Mapping[str, str],
        key: str,
        terms_for: Callable[[str], Terms],
        now: float,
        target: Target = TO_MESSAGES,
    ) -> tuple[Body, Outgoing, Passage | None]:
        """`terms_for` is given the model's name. Raises Refusal."""
        earlier = bookmarks.fitting(self.shelf.of(key), data)
        body = bodies.skim(data, target, earlier.settled) if earlier else None
        if body is None:
            body, earlier = bodies.read(data, target), None
        prompt, caller = body.prompt, client.identify(headers, body.prompt)
        if prompt is None:
            return body, Outgoing(body.mended, caller.betas), None
        for trail in (earlier.trail if earlier else None, None):
            arrival = passage.arrive(body, prompt, caller, trail)
            line = arrival.ancestry
            family = kin.find(line, arrival.head, caller, partial(self.table.under, key))
            if kin.is_complete(line, family.parent):
                break
        if bookmark := bookmarks.make(data, body, line.trail, earlier):
            self.shelf.put(key, bookmark, earlier)
        return body, *passage.prepare(arrival, family, terms_for(body.model), now)
