"""Puts the files and list entries that many developers have ahead of those that one has."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from permafrost.align.pieces import Piece, joined

PRECEDENCE = "Where instruction files conflict, the later in this list takes precedence:"
MORE_ENTRIES = "A list above also has these entries."

# Whether the group shares this file or entry. None if there is nothing to go by yet.
IsCommon = Callable[[str], bool | None]
# A file with all that belongs to it, or any other piece.
Unit = list[Piece]
_OWN = 2  # the rank of a personal file


class Parted(NamedTuple):
    shared: list[Piece]
    rest: list[Piece]


def files_in_order(pieces: Sequence[Piece], is_common: IsCommon) -> list[Piece]:
    """The files change places among themselves. All other text keeps its place."""
    units = _units(pieces)
    files = iter(sorted(filter(_is_file, units), key=lambda unit: _rank(unit, is_common)))
    done: list[Piece] = []
    for unit in units:
        placed = next(files) if _is_file(unit) else unit
        done += unit if placed is unit else [*_trimmed(placed), Piece("prose", _gap(unit))]
    return [piece for piece in done if piece.text]


def files_apart(
    pieces: Sequence[Piece], is_common: IsCommon, can_share: Callable[[Unit], bool]
) -> Parted:
    """The shared files take along the paragraph that introduces the first file."""
    units = _units(pieces)
    chosen = [
        _is_file(unit) and _rank(unit, is_common) < _OWN and can_share(unit) for unit in units
    ]
    if not any(chosen):
        return Parted([], list(pieces))
    first = next(number for number, unit in enumerate(units) if _is_file(unit))
    before, lead_in = _last_paragraph([piece for unit in units[:first] for piece in unit])
    if not can_share(lead_in):
        before, lead_in = before + lead_in, []
    files = [unit for unit, shared in zip(units, chosen, strict=True) if shared]
    shared = list(lead_in)
    for unit in sorted(files, key=lambda unit: _rank(unit, is_common)):
        shared += [*_trimmed(unit), Piece("prose", "\n\n")]
    left = [p for n in range(first, len(units)) if not chosen[n] for p in units[n]]
    return Parted(shared[:-1], before + left)


def entries_apart(
    piece: Piece, is_common: IsCommon, is_own: Callable[[str], bool]
) -> tuple[Piece, str]:
    """The list with its common entries, and a list of the others, if there are any."""
    has_own = is_own(piece.text)
    common = [
        is_common(member) is not False and not (has_own and is_own(piece.text[start:end]))
        for member, (start, end) in zip(piece.members, piece.entries, strict=True)
    ]
    if all(common):
        return piece, ""
    text, kept, others, done = piece.text, [], [], 0
    for (start, end), is_kept in zip(piece.entries, common, strict=True):
        if not is_kept:  # with the line end before it
            kept.append(text[done : start - 1])
            others.append(text[start:end])
            done = end
    closing = text[piece.entries[-1][1] :] if piece.rule and piece.rule.entry else ""
    own = text[: piece.entries[0][0]] + "\n".join(others) + closing
    return Piece("list", "".join(kept) + text[done:], piece.rule), own


def headings(pieces: Sequence[Piece]) -> list[str]:
    return [piece.heading for piece in pieces if piece.kind == "file"]


def about_precedence(given: list[str], sent: list[str]) -> list[str]:
    """Clients put the file that prevails last, so a change of order has to be owned up to."""
    return [] if given == sent else [PRECEDENCE, *(f"- {heading}" for heading in given)]


def _units(pieces: Sequence[Piece]) -> list[Unit]:
    """Where no rule says where a file ends, all up to the next file belongs to it."""
    last = max((n for n, piece in enumerate(pieces) if piece.kind == "file"), default=-1)
    units: list[Unit] = []
    for number, piece in enumerate(pieces):
        follows = units and _is_file(units[-1]) and piece.kind != "file" and number < last
        if follows and not (units[-1][0].rule and piece.text.strip()):
            units[-1].append(piece)
        else:
            units.append([piece])
    return units


def _is_file(unit: Unit) -> bool:
    return unit[0].kind == "file"


def _rank(unit: Unit, is_common: IsCommon) -> int:
    common = not unit[0].personal and is_common(unit[0].members[0])
    return _OWN if common is False else int(common is None)


def _trimmed(unit: Unit) -> Unit:
    *first, last = unit if unit[-1].text.strip() else unit[:-1]
    return [*first, last.saying(last.text.rstrip("\n"))]


def _gap(unit: Unit) -> str:
    text = joined(unit)
    return text[len(text.rstrip("\n")) :]


def _last_paragraph(pieces: list[Piece]) -> tuple[list[Piece], list[Piece]]:
    """The pieces before it, and its own. It begins after any piece that is personal."""
    begins = joined(pieces).rstrip().rfind("\n\n")
    at = 0
    for piece in pieces:
        at += len(piece.text)
        begins = max(begins, at) if piece.personal or piece.kind == "list" else begins
    before: list[Piece] = []
    paragraph: list[Piece] = []
    for piece in pieces:
        cut = min(max(begins, 0), len(piece.text))
        begins -= len(piece.text)
        before += [piece.saying(piece.text[:cut])] if cut else []
        rest = piece.text[cut:] if paragraph else piece.text[cut:].lstrip("\n")
        paragraph += [piece.saying(rest)] if rest else []
    return before, paragraph
