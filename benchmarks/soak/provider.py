"""The emulator, with a model that says back every key's mark that it finds in its prompt.

It also says whether the prompt has an earlier turn's tail. Every four bytes count as a token, since
the real tokenizer would be most of the soak's work.
"""

import json
import re
import sys
from array import array
from collections import Counter

from twisted.internet import reactor

from permafrost.emulator import render
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.provider import Provider
from permafrost.emulator.server import Emulator


def say_marks(request):
    prompt = json.dumps(request)
    marks = sorted(set(re.findall(r"MARK\d+", prompt)))
    tails = " Tails." * (prompt.count("The clock says") > 1)
    return [{"type": "text", "text": f"Seen: {' '.join(marks)}.{tails}"}]


def tokens_of(piece):
    data = piece.encode()
    return array("I", data + bytes(-len(data) % 4))


class Counting(Emulator):
    """It also says how many requests of each session it dropped."""

    def __init__(self, *given):
        super().__init__(*given)
        self.drops = Counter()

    def render(self, request):
        if request.path == b"/drops":
            return json.dumps(self.drops).encode()
        if request.getHeader("x-emulator-fault") == "drop":
            self.drops[request.getHeader("x-claude-code-session-id")] += 1
        return super().render(request)


render.tokens_of = tokens_of
site = Counting(Provider(CacheRule(interval=128), say_marks), reactor).site()
reactor.listenTCP(int(sys.argv[1]), site, backlog=1024, interface="127.0.0.1")
reactor.run()
