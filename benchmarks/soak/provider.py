"""The emulator, with a model that says back every key's mark that it finds in its prompt."""

import json
import re
import sys

from twisted.internet import reactor

from permafrost.emulator.cache import CacheRule
from permafrost.emulator.provider import Provider
from permafrost.emulator.server import Emulator


def say_marks(request):
    marks = sorted(set(re.findall(r"MARK\d+", json.dumps(request))))
    return [{"type": "text", "text": f"Seen: {' '.join(marks)}."}]


site = Emulator(Provider(CacheRule(interval=128), say_marks), reactor).site()
reactor.listenTCP(int(sys.argv[1]), site, backlog=1024, interface="127.0.0.1")
reactor.run()
