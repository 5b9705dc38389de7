"""A webhook, or a collector, on the rig's reactor."""

import json

from twisted.web.resource import Resource
from twisted.web.server import NOT_DONE_YET, Site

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
