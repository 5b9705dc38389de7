"""A webhook, or a collector, on the rig's reactor."""

import json

from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Site

from tests.support.rig import until

SECRET = "s3cret-of-the-hook"


class Receiver(Resource):
    """With a `status` of None it never answers."""

    isLeaf = True

    def __init__(self, rig, status=200):
        super().__init__()
        self.status, self.bodies, self.hanging = status, [], []
        site = Site(self)
        site.log = lambda request: None  # or its path would be among the service's lines
        self.host = f"127.0.0.1:{rig.listen(site)}"
        self.address = f"json://{self.host}/{SECRET}"

    def render(self, request):
        self.bodies.append(request.content.read())
        if self.status is None:
            self.hanging.append(request)
            return NOT_DONE_YET
        request.setResponseCode(self.status)
        return b"ok"

    @property
    def lines(self):
        return [line for body in self.bodies for line in json.loads(body)["message"].splitlines()]

    def hang_up(self):
        for request in self.hanging:
            if request.transport:
                request.transport.abortConnection()


async def tick(*rigs, seconds=5, busy=0):
    """Time passes, and all that is then due is sent. `busy` receivers may go on hanging."""
    for rig in rigs:
        await rig.quiet()
    rigs[0].clock.advance(seconds)
    for rig in rigs:
        boxes = rig.part("Notices").outboxes

        def is_done(rig=rig, boxes=boxes):
            is_quiet = not any(worker.pending for worker in rig.service.workers)
            return is_quiet and sum(len(box.sending) for box in boxes) <= busy

        await until(is_done)
