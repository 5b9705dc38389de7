"""What the learner is shown of a head: all that neither its shape nor its wording explains."""

import re
from collections.abc import Sequence

from permafrost.align import by_shape, pieces
from permafrost.align.head import Head
from permafrost.align.pieces import Piece
from permafrost.align.rules import Rules
from permafrost.dialects.parts import parse_tools
from permafrost.learning.learned import Entries, File, Observed, Text
from permafrost.learning.values import EXPLAINED

_BLANK_LINES = re.compile(r"\n{2,}")


def observe(head: Head, rules: Rules, now: float) -> Observed:
    """The task, attachments and hook output are left out, and so is whatever is personal."""
    blocks = [block for block in pieces.cut(head, rules) if block.place != "tool"]
    tools = parse_tools(head.tools)
    folders = by_shape.folders_in([*(b.text for b in blocks), *(t.description for t in tools)])

    def blanked(line: str) -> str:
        for start, end, _ in by_shape.spans(line, folders, now):
            line = line[:start] + EXPLAINED * (end - start) + line[end:]
        return line

    def text_of(text: str, setting: tuple[str, ...] = (), tool: str = "") -> Text:
        return Text(text, "\n".join(map(blanked, text.split("\n"))), setting, tool)

    texts, system, files, lists = list[Text](), list[Text](), list[File](), list[Entries]()
    for block in blocks:
        own = _the_clients_own(block, rules)
        prose = _BLANK_LINES.sub("\n", "\n".join(p.text for p in own if _is_prose(p))).strip("\n")
        (system if block.place == "system" else texts).append(text_of(prose))
        for piece in own:
            if piece.kind == "list":
                lists.append(Entries(piece.heading, tuple(piece.members)))
            elif piece.kind == "file":
                files += [File(member, piece.personal) for member in piece.members]
                texts += [] if piece.personal else [text_of(piece.text.partition("\n")[2])]

    whole = "\n".join(text.blanked for text in system)
    texts += [Text(text.text, text.blanked, (whole,)) for text in system]
    for tool in tools:
        schema = bytes(tool.parameters).decode(errors="replace")
        texts.append(text_of(tool.description, (schema, whole), tool.name))
    place = next((folder.path for folder in folders if folder.kind == "directory"), "")
    return Observed(tuple(texts), tuple(files), tuple(lists), place)


def _the_clients_own(block: pieces.Text, rules: Rules) -> Sequence[Piece]:
    own, left = [], rules.passed_on_from(block.text) if block.place != "system" else len(block.text)
    for piece in block.pieces:
        if piece.rule and piece.kind != "quoted":
            own.append(piece)
        elif left > 0:
            own.append(piece._replace(text=piece.text[:left]))
        left -= len(piece.text)
    return own


def _is_prose(piece: Piece) -> bool:
    if piece.kind == "section" and piece.rule:
        return piece.rule.change in ("rules", "instruction") and not piece.personal
    return piece.kind in ("prose", "quoted")
