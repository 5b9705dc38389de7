"""A request as it was read, before anything is known of its lineage."""

from msgspec import Struct
from msgspec.structs import astuple

from permafrost.align.head import Head, head_of
from permafrost.dialects.bodies import Body
from permafrost.dialects.client import Client
from permafrost.dialects.prompt import Prompt
from permafrost.lineage import ancestry, bookmarks
from permafrost.lineage.ancestry import Ancestry, Trail

MAX_HEAD_BYTES = 4 * 1024 * 1024  # a larger one fits no context window


class ParsedRequest(Struct, frozen=True):
    body: Body
    prompt: Prompt
    client: Client
    head: Head
    ancestry: Ancestry
    resumed: Trail | None = None  # from which the ancestry was traced


def parse(body: Body, client: Client, trail: Trail | None = None) -> ParsedRequest | None:
    """None if it cannot be aligned. `trail` is what a bookmark knows of its earlier turns."""
    prompt = body.prompt
    if prompt is None or (head := head_of(prompt)).size > MAX_HEAD_BYTES:
        return None
    if not all(map(_is_utf8, astuple(head))):  # later turns could not be compared with it
        return None
    line = ancestry.trace(prompt, head, client, trail, bookmarks.place_in(prompt.history))
    return ParsedRequest(body, prompt, client, head, line, trail)


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True
