"""Keeps attachments, hook output and all other unknown text of an opening out of the store.

A pin sends such text again only while the client still sends it, so its hash is enough: the
request at hand has the text.
"""

import re
from collections.abc import Callable, Iterator
from hashlib import blake2b

from permafrost.align import scope, wording
from permafrost.align.wording import NOT_STORED
from permafrost.dialects import rawjson
from permafrost.dialects.parts import Block, is_text, parse_turns, text_of, with_text

_OPENING_BEGINS = b'[{"role"'  # which tells it from the other texts of a pin

_HASH = re.compile(re.escape(NOT_STORED) + r"[0-9a-f]{32}\]")
_OURS = {wording.OPEN, wording.CLOSE, *(rule.label for rule in wording.RULES)}


def redacted(text: bytes, key: str) -> bytes:
    """`text` is any of a pin's. `key` is the id of the API key, which salts the hashes."""
    return _edited(text, lambda block: _hashed(block, key))


def restored(text: bytes, key: str, opening: bytes) -> bytes:
    """With whatever `opening` has of the text that was left out. The rest stay hashes."""
    if NOT_STORED.encode() not in text:
        return text
    own = [block for turn in parse_turns(opening) for block in turn.blocks if is_text(block)]
    whole = {text_of(_hashed(block, key)): block["text"] for block in own}
    lines = {_hash(line, key): line for block in own for line in text_of(block).split("\n")}

    def restore(block: Block) -> Block:
        stored = text_of(block)
        if not _HASH.search(stored):
            return block
        if stored in whole:  # in the client's own spelling
            return {**block, "text": whole[stored]}
        return with_text(block, "\n".join(lines.get(line, line) for line in stored.split("\n")))

    return _edited(text, restore)


def _edited(text: bytes, edit: Callable[[Block], Block]) -> bytes:
    if not (text.startswith(_OPENING_BEGINS) and b'"text"' in text):
        return text
    turns = [
        {
            "role": turn.role,
            "content": [edit(b) if is_text(b) else b for b in turn.blocks],
            **turn.extras,
        }
        for turn in parse_turns(text)
    ]
    return rawjson.encode(turns)


def _hashed(block: Block, key: str) -> Block:
    def pieces() -> Iterator[str]:
        for rule, section in wording.SHIPPED.sections(text_of(block)):
            lines = section.split("\n")
            yield section if rule else "\n".join(n if _is_safe(n) else _hash(n, key) for n in lines)

    text = "".join(pieces())
    return block if text == text_of(block) else with_text(block, text)


def _is_safe(line: str) -> bool:
    return (
        not line.strip()
        or line in _OURS
        or bool(_HASH.fullmatch(line) or scope.LINE.fullmatch(line))
    )


def _hash(line: str, key: str) -> str:
    salted = f"{key}\n{line}".encode()
    return f"{NOT_STORED}{blake2b(salted, digest_size=16).hexdigest()}]"
