"""Amounts, dates and statuses as people write them. One that could mean two things is refused."""

import re
from contextlib import suppress
from datetime import date
from time import strptime
from typing import Literal

Standing = Literal["active", "away", "left"]

_AMOUNT = re.compile(r"(\d{1,3}(?:([., '])\d{3})+|\d*)(?:([.,])(\d+))?")
_TIME = re.compile(r"(?i)[ T]+\d\d?:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[AP]M|Z|[+-]\d\d(?::?\d\d)?)?$")
_DAYS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_STANDINGS: dict[Standing, str] = {
    "active": "active employed current enabled employee contractor probation notice fulltime "
    "parttime yes y true",
    "away": "away leave onleave leaveofabsence parentalleave paidleave unpaidleave sabbatical "
    "furloughed prehire pending onboarding future revoked expired",
    "left": "left terminated inactive former leaver resigned retired deceased dismissed separated "
    "offboarded deactivated deprovisioned disabled suspended stopped no n false",
}
_STANDING_OF = {word: name for name, words in _STANDINGS.items() for word in words.split()}
_YES, _NO = ("t", "true", "yes", "y", "1"), ("f", "false", "no", "n", "0")


def word(text: str) -> str:
    """Without case, spaces or punctuation."""
    return "".join(filter(str.isalnum, text.casefold()))


def amount(cell: str) -> str:
    number = " ".join(re.sub(r"(?i)^(?:US)?\$|\$$|USD", "", cell).split())
    match = _AMOUNT.fullmatch(number)
    if not match or (match[2] and match[2] == match[3]):
        return cell
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", number):
        raise ValueError(f"{cell!r} could be thousands or a fraction. Write 1500 or 1.50")
    whole, fraction = (match[1], match[4]) if number[:2] not in ("0.", "0,") else ("0", number[2:])
    return re.sub(r"\D", "", whole) + (f".{fraction}" if fraction else "")


def count(cell: str) -> str:
    """A count has no fraction, so groups of three can only be thousands."""
    cell = re.sub(r"[.,]00?$", "", cell)
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}([.,'\s])\d{3}(?:\1\d{3})*", cell)
    return re.sub(r"\D", "", cell) if is_grouped else cell


def day(cell: str) -> str:
    """In ISO form, without any time of day. What is no date is given back as it came."""
    parts, readings = " ".join(re.split(r"[-/.,\s]+", _TIME.sub("", cell))).strip(), set[date]()
    for form in _DAYS:
        with suppress(ValueError):
            readings.add(date(*strptime(parts, form)[:3]))
    if len(readings) > 1:
        raise ValueError(f"{cell!r} could be {min(readings)} or {max(readings)}. Write one of them")
    return str(readings.pop()) if readings else cell


def standing(cell: str) -> Standing:
    if word(cell) not in _STANDING_OF:
        raise ValueError(f"{cell[:40]!r} is not known. Write active, away or left")
    return _STANDING_OF[word(cell)]


def yes_or_no(cell: str) -> str:
    if cell.lower() not in (*_YES, *_NO):
        raise ValueError("must be true or false")
    return str(cell.lower() in _YES).lower()
