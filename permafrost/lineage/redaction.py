"""Keeps attachments, hook output and all other unknown text of an opening out of the store.

A pin sends such text again only while the client still sends it, so its hash is enough: the
request at hand has the text. A value or a listing in it may change, though, and the pin then needs
the old line. That is encrypted under the words of its block, which the client does still send.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from permafrost.align import listings, scope, volatile, wording
from permafrost.align.head import Head
from permafrost.align.pieces import files_in
from permafrost.align.rules import SHIPPED, Rule, Rules
from permafrost.align.wording import NOT_STORED
from permafrost.dialects import memo, rawjson
from permafrost.dialects.memo import memoised
from permafrost.dialects.parts import Block, is_text, parse_turns, text_of, with_text

_OPENING_BEGINS = b'[{"role"'  # which tells it from the other texts of a pin
_LINES_OF_A_FILE = 16

# A line's hash, and for some the name of a cipher and what that made of the line.
_HIDDEN = re.compile(re.escape(NOT_STORED) + r"([0-9a-f]{32})(?: (\w{16}) ([\w+/]+={0,2}))?\]")
_OURS = re.compile(
    rf"\s*|{wording.OPEN}|{wording.CLOSE}|The [\w ]{{1,100}}, from the system prompt:"
    rf"|{scope.LINE.pattern}"
)

_skeleton = memoised(lambda line: 2 * len(line))(volatile.skeleton)


class _Cipher(NamedTuple):
    name: str
    aes: AESSIV


def redacted(text: bytes, key: str, told: bytes | None = None, rules: Rules = SHIPPED) -> bytes:
    """`text` is any of a pin's. `key` is the id of the API key, which salts the hashes.

    `told` is the client's own opening, if that is at hand. Only lines of that are hidden, since all
    others came from the system prompt, from the tools or from Permafrost.
    `rules` are the lineage's.
    """
    if not _is_an_opening(text):
        return text
    own = told or text  # the client's opening and the one that was sent are stored together
    forms = memo.recall_sized(
        (_forms, own, key, rules),
        lambda found: len(own) + sum([150 + len(a) + len(b) for a, b in found.items()]),
        lambda: _forms(own, key, rules),
    )
    return _edited(text, lambda block: _by_line(block, forms) if forms else block)


def _forms(opening: bytes, key: str, rules: Rules) -> dict[str, str]:
    """What is stored in place of each line that is hidden."""
    forms: dict[str, str] = {}
    for block in _texts(opening):
        lines, own = _lines(block, rules)
        worded = {rule for rule, _ in rules.sections(block) if _is_worded(rule)}
        ciphers: list[_Cipher] = []
        for number, (rule, line) in enumerate(lines):
            if rule in worded or _OURS.fullmatch(line) or _HIDDEN.fullmatch(line):
                continue
            if number < own and (rule or _skeleton(line) != line):
                ciphers = ciphers or _ciphers(lines[:own], key)
                cipher = ciphers[number]
                hidden = b64encode(cipher.aes.encrypt(line.encode(), None)).decode()
                forms.setdefault(line, f"{NOT_STORED}{_hash(line, key)} {cipher.name} {hidden}]")
            else:
                forms[line] = f"{NOT_STORED}{_hash(line, key)}]"
    return forms


def restored(text: bytes, key: str, opening: bytes, rules: Rules = SHIPPED) -> bytes:
    """With whatever `opening` has, or can decrypt, of the text that those rules left out."""
    if NOT_STORED.encode() not in text:
        return text
    own = [block for turn in parse_turns(opening) for block in turn.blocks if is_text(block)]
    spelling = {text_of(block): block["text"] for block in own}
    hashed = {_hash(line, key): line for block in spelling for line in block.split("\n")}
    ruled = [_lines(block, rules) for block in spelling]
    ciphers = {c.name: c.aes for lines, count in ruled for c in _ciphers(lines[:count], key)}

    def whole(line: str) -> str:
        if not (hidden := _HIDDEN.fullmatch(line)):
            return line
        if hidden[1] in hashed or hidden[2] not in ciphers:
            return hashed.get(hidden[1], line)
        try:
            return ciphers[hidden[2]].decrypt(b64decode(hidden[3]), None).decode()
        except (InvalidTag, ValueError):
            return line

    def restore(stored: Block) -> Block:
        lines = text_of(stored).split("\n")
        block = _by_line(stored, {line: whole(line) for line in lines if NOT_STORED in line})
        as_spelt = block is not stored and spelling.get(text_of(block))
        return {**block, "text": as_spelt} if as_spelt else block

    return _edited(text, restore)


def _is_an_opening(text: bytes) -> bool:
    return text.startswith(_OPENING_BEGINS) and b'"text"' in text


def _texts(opening: bytes) -> list[str]:
    return [*filter(None, Head(b"", b"", opening).opening_texts())]


def _is_worded(rule: Rule | None) -> bool:
    """Text that is known by its shape alone could be anybody's."""
    return rule is not None and rule.source not in listings.KINDS


def _lines(block: str, rules: Rules) -> tuple[list[tuple[Rule | None, str]], int]:
    """Each line with the rule that knows the whole of it, and how many may have a cipher.

    Those of an attachment or a hook's output may not.
    """
    sections, lines = iter(rules.sections(block)), []
    rule, at, end = None, 0, 0
    for line in block.split("\n"):
        while end <= at < len(block):
            rule, section = next(sections)
            end += len(section)
        at += len(line) + 1
        lines.append((rule if at - 1 <= end else None, line))
    passed_on = rules.passed_on_from(block)
    return lines, block.count("\n", 0, passed_on) if passed_on < len(block) else len(lines)


def _ciphers(own: list[tuple[Rule | None, str]], key: str) -> list[_Cipher]:
    """One for each line.

    An instruction file may gain lines, so only its first ones count, and only for its own cipher.
    """
    unknown = "\n".join(["" if rule else line for rule, line in own])
    pieces = list(files_in(unknown, len(unknown)))
    prose = "".join(piece.text for piece in pieces if piece.kind != "file")
    files = [n for p in pieces if p.kind == "file" for n in p.text.split("\n")[:_LINES_OF_A_FILE]]
    outside = set(prose.split("\n"))
    for_prose = _cipher(prose, key)
    for_files = _cipher("\n".join([prose, *files]), key) if files else for_prose
    return [for_prose if rule or line in outside else for_files for rule, line in own]


def _cipher(text: str, key: str) -> _Cipher:
    """It is the same for as long as no word of the text changes."""
    words = (_skeleton(line.strip()) for line in text.split("\n") if line.strip())
    secret = blake2b("\n".join([key, *words]).encode(), person=b"permafrost lines").digest()
    return _Cipher(secret[32:40].hex(), AESSIV(secret[:32]))


def _edited(text: bytes, edit: Callable[[Block], Block]) -> bytes:
    if not _is_an_opening(text):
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


def _by_line(block: Block, edits: Mapping[str, str]) -> Block:
    lines = text_of(block).split("\n")
    edited = [*map(edits.get, lines, lines)]
    return block if edited == lines else with_text(block, "\n".join(edited))


def _hash(line: str, key: str) -> str:
    salted = f"{key}\n{line}".encode()
    return blake2b(salted, digest_size=16).hexdigest()
