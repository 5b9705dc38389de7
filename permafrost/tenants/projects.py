"""Which project a request's spend is booked to. Its name is the client's text."""

import re
import unicodedata
from urllib.parse import unquote

from permafrost.memory import room
from permafrost.memory.cache import FairCache
from permafrost.settings.reader import KEY_LIKE
from permafrost.settings.values import MAX_NAME

HEADER = "x-permafrost-project"
MAX_PER_KEY = 100  # names in a day
TOO_MANY = "(too many)"

_MAX_TEXT = 2000
_DAY_S = 86_400
_SCHEME = re.compile(r"(?i)[a-z][a-z0-9+.-]*://")
# What Azure DevOps and Bitbucket put in only one of a repository's two addresses.
_ONE_FORM_ONLY = re.compile(r"^(?:v3|scm)/(?=.+/)|(?<=/)_git/")


def name_of(text: str) -> str:
    """One spelling for each name, which no spreadsheet takes for a formula. It may be empty."""
    text = text.strip()
    if len(text) > _MAX_TEXT or KEY_LIKE.fullmatch(text):
        return ""
    return from_remote(text) if _SCHEME.match(text) or re.search("@.*:", text) else _plain(text)


def from_remote(url: str) -> str:
    """The repository's path, such as `acme/shop`. The host is left out, as ssh has aliases."""
    scheme = _SCHEME.match(url)
    login, _, place = url[scheme.end() if scheme else 0 :].rpartition("@")
    if re.search("[?#]", login):  # there is no telling where the secret ends
        return ""
    place = re.split("[?#]", place)[0].replace("\\", "/").rstrip("/")
    if scheme and scheme[0].lower() != "file://":
        path = place.partition("/")[2]
    elif remote := re.fullmatch(r"[^/]{2,}:(.*)", place):
        path = remote[1]
    else:  # a folder, whose parents differ from one machine to the next
        path = place.removesuffix("/.git").rpartition("/")[2]
    return _plain(_ONE_FORM_ONLY.sub("", path.strip("/")).removesuffix(".git"))


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", unquote(text)).lower()
    kept = (c if c in "._/ " or unicodedata.category(c)[0] in "LMN" else "-" for c in text)
    return " ".join("".join(kept).split()).strip("-/ ")[:MAX_NAME].rstrip()


class Projects:
    """Each name costs rows of totals that are kept for good, so a key can make only so many."""

    def __init__(self) -> None:
        self._today: FairCache[tuple[str, int], set[str]] = FairCache(room.PROJECT_NAMES)
        self._sessions: FairCache[tuple[str, str], str] = FairCache(room.PROJECT_SESSIONS)

    def tell(self, key: str, session: str, text: str) -> str:
        """For a session whose own requests cannot carry the header."""
        name = name_of(text)
        self._sessions.put(key, (key, session), name)
        return name

    def of(self, key: str, session: str, header: bytes, default: str | None, now: float) -> str:
        name = name_of(header.decode(errors="replace")) if header else ""
        if not (name := name or self._sessions.get((key, session)) or ""):
            return name_of(default) if default else ""
        day = key, int(now // _DAY_S)
        names = self._today.get(day) or set()
        if len(names) < MAX_PER_KEY and name not in names:
            names.add(name)
            self._today.put(key, day, names)
        return name if name in names else TOO_MANY
