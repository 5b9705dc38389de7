"""A view of the web page, read as HTML with no browser."""

import html
import re
from urllib.parse import parse_qsl, urlencode


class Shown:
    def __init__(self, rig, key, source):
        self.rig, self.key, self.source = rig, key, source
        self.text = words(source)
        self.links = {}
        for place, inner in re.findall(r'<a [^>]*href="#([^"]*)"[^>]*>(.*?)</a>', source, re.S):
            place = dict(parse_qsl(html.unescape(place), keep_blank_values=True))
            self.links[words(inner)] = place
        self.rows = [words(r) for r in re.findall(r"<tr[^>]*>\s*<td.*?</tr>", source, re.S)]
        self.tiles = {
            words(name): words(value)
            for name, value in re.findall(r"<dt>(.*?)</dt>\s*<dd[^>]*>(.*?)</dd>", source, re.S)
        }
        self.bars = [html.unescape(bar) for bar in re.findall(r'data-reading="([^"]*)"', source)]

    def follow(self, link):
        return show(self.rig, self.key, **self.links[link])


def words(source):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", source)).split())


async def show(rig, key=None, status=200, **place):
    reply = await rig.view(f"page/view?{urlencode({'place': urlencode(place)})}", key or rig.token)
    assert reply.status == status, reply.body
    source = reply.body.decode()
    assert not re.search(r"`|<img|<script|<style| style=|-\$0\.0000", source)
    return Shown(rig, key, source)
