"""What the learner is shown of a head: all that neither its shape nor its wording explains."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from permafrost.align import by_shape, pieces
from permafrost.align.head import Head
from permafrost.align.pieces import Piece
from permafrost.align.rules import SHIPPED, Rules
from permafrost.align.values import Finder, Value
from permafrost.dialects.memo import memoised
from permafrost.dialects.parts import parse_tools
from permafrost.learning.learned import NOTHING_LEARNED, Entries, File, Observed, Text
from permafrost.learning.values import EXPLAINED


def observe(head: Head, rules: Rules, now: float) -> Observed:
    """The task, attachments and hook output are left out, and so is whatever is personal."""
    blocks = _blocks(head, rules)
    folders = by_shape.folders_in([block.text for block in blocks])
    finder = Finder(rules, folders, now, NOTHING_LEARNED)

    texts, system, files, lists = list[Text](), list[Text](), list[File](), list[Entries]()
    for block in blocks:
        own = _the_clients_own(block, rules)
        prose = [_of_a_piece(piece, finder) for piece in own if _is_prose(piece)]
        said = [text for text in prose if text.text]
        (system if block.place == "system" else texts).append(
            Text("\n".join([t.text for t in said]), "\n".join([t.blanked for t in said]))
        )
        for piece in own:
            if piece.kind == "list":
                lists.append(Entries(piece.heading, piece.members))
            elif piece.kind == "file":
                files += [File(member, piece.personal) for member in piece.members]
                texts += [] if piece.personal else [_text([*finder.in_lines(piece)][1:])]

    whole = "\n".join(text.blanked for text in system)
    texts += [Text(text.text, text.blanked, (whole,)) for text in system]
    tools, described = parse_tools(head.tools), list(_described(head.tools))
    for number in finder.tools_to_read(tools):
        text = _of_a_piece(Piece("prose", tools[number].description), finder)
        described[number] = replace(described[number], text=text.text, blanked=text.blanked)
    texts += [Text(t.text, t.blanked, (*t.setting, whole), t.tool) for t in described]
    place = next((folder.path for folder in folders if folder.kind == "directory"), "")
    return Observed(tuple(texts), tuple(files), tuple(lists), place)


def _blocks(head: Head, rules: Rules) -> list[pieces.Text]:
    system, opening = head.system_texts(), head.opening_texts()
    doubted = rules.in_doubt([*system, *opening])
    cut = pieces.cut_texts(system, "system", rules, doubted)
    cut += pieces.cut_texts(opening, "opening", rules, doubted)
    return [block for block in cut if block.text]


@memoised(lambda tools: 3 * len(tools))
def _described(tools: bytes) -> tuple[Text, ...]:
    """Each description as if it had no values, with the tool's schema for its setting."""
    return tuple(
        replace(
            _with_no_values(tool.description),
            setting=(bytes(tool.parameters).decode(errors="replace"),),
            tool=tool.name,
        )
        for tool in parse_tools(tools)
    )


def _of_a_piece(piece: Piece, finder: Finder) -> Text:
    return _text(finder.in_lines(piece)) if finder.in_piece(piece) else _with_no_values(piece.text)


@memoised(lambda text: 2 * len(text))
def _with_no_values(text: str) -> Text:
    lines = "\n".join(filter(None, text.split("\n")))
    return Text(lines, lines)


def _text(lines: Iterable[tuple[str, list[Value]]]) -> Text:
    """Empty lines are dropped, since their number depends on the sections that were left out."""
    given, blanked = [], []
    for line, values in lines:
        if line:
            given.append(line)
            for start, end, _ in values:
                line = line[:start] + EXPLAINED * (end - start) + line[end:]
            blanked.append(line)
    return Text("\n".join(given), "\n".join(blanked))


def _the_clients_own(block: pieces.Text, rules: Rules) -> Sequence[Piece]:
    """Attachments and hook output stay out, even if the rules that know them are switched off."""
    own, left = [], len(block.text)
    if block.place != "system":
        left = min(rules.passed_on_from(block.text), SHIPPED.passed_on_from(block.text))
    for piece in block.pieces:
        if piece.rule and piece.kind != "quoted":
            own.append(piece)
        elif left > 0:
            own.append(piece.saying(piece.text[:left]))
        left -= len(piece.text)
    return own


def _is_prose(piece: Piece) -> bool:
    if piece.kind == "section" and piece.rule:
        return piece.rule.change in ("rules", "instruction") and not piece.personal
    return piece.kind in ("prose", "quoted")
