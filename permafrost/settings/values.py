"""The kinds of value that settings take. A check's error continues the setting's name."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from permafrost.settings.reader import KEY_LIKE, refuse_thousands, suggestion

N = TypeVar("N", int, float, Decimal)

MAX_NAME = 100

_ENDPOINT_OPTIONS = (
    "port",
    "interface",
    "backlog",
    "privateKey",
    "certKey",
    "sslmethod",
    "extraCertChain",
    "dhParameters",
)

# How other programs name a variable or a file, and what manuals print in place of a secret.
_STAND_IN = re.compile(
    r"""
    ^[$<{"'`] | \$[{(] | \$[A-Z][A-Z0-9_]{2,}$ | ^%\w+%$ | \.\.\.$ | <[\w-]+>$
    | ^(?i:os\.(environ|getenv) | process\.env | (env|file|secrets?|vault)[:./(\[] | \w+://)
    | ^(/run|/etc|/var|/home|~|\.)/
    | ^([A-Z][A-Z0-9]*_)+(KEY|TOKEN|SECRET|PASSWORD)(_[A-Z0-9]+)?(=|$)
    | (?i:\byour[_-][a-z_-]*(key|token|password))
    """,
    re.VERBOSE,
)
_STAND_IN_IN_URL = re.compile(r"\$[{(]|\$[A-Z][A-Z0-9_]+(?=[@:/?&]|$)|os\.environ|\{\{")
_TAKEN_HEADER = re.compile(
    r"authorization|.*api-key|host|connection|expect|keep-alive|te|trailer|upgrade"
    r"|(content|accept|transfer|anthropic|proxy)(-.*)?"
)
# Beside the format characters: the rest of Unicode's default ignorables, and two blank symbols.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0"
    r"\ufff0-\ufff8\U0001d159\U000e0000-\U000e0fff]"
)
_JOINERS = "\u200c\u200d"
_VIRAMA = 9  # a combining class
_USE_A_VARIABLE = "To take it from a variable, write ${NAME}."


def between(low: float, high: float) -> Callable[[N], N]:
    def check(number: N) -> N:
        if number != number or not low <= number <= high:
            raise ValueError(f"must be from {low:g} to {high:,}")
        return number

    return check


def _dollars(most: int) -> Callable[[Decimal], Decimal]:
    def check(amount: Decimal) -> Decimal:
        if not (amount.is_finite() and 0 <= amount <= most) or amount != round(amount, 6):
            raise ValueError(f"must be from 0 to {most:,}, with at most 6 decimal places")
        return amount

    return check


def _up_to_1000(number: Decimal) -> Decimal:
    if not (number.is_finite() and 0 <= number <= 1000):
        raise ValueError("must be from 0 to 1,000")
    return number


def _regex(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"must be a regular expression: {error}") from None
    return text


def _free_header(name: str) -> str:
    if _TAKEN_HEADER.fullmatch(name):
        raise ValueError(f"cannot be {name}, which a request needs for something else")
    return name


def _plain_amount(amount: Decimal) -> Decimal:
    refuse_thousands(str(amount))
    return amount


def _secret_itself(text: str) -> str:
    if _STAND_IN.search(text):
        raise ValueError(f"only stands for a secret, and is not one. {_USE_A_VARIABLE}")
    return text


def filled_in(url: str) -> str:
    if _STAND_IN_IN_URL.search(url):
        raise ValueError(f"has a part that only stands for a value. {_USE_A_VARIABLE}")
    return url


def _url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("must be a URL that starts with http:// or https://")
    if url.username or url.query or url.fragment or not text.isascii() or len(text.split()) > 1:
        raise ValueError("must be a plain ASCII URL, with no password, query or space")
    return url.geturl().rstrip("/")


def _endpoint(text: str) -> str:
    kind, _, rest = text.partition(":")
    if not (kind.isalnum() and kind[0].isalpha() and rest) or kind == "localhost":
        raise ValueError("must be a Twisted endpoint, such as tcp:8787:interface=127.0.0.1")
    for option in re.findall(r":(\w+)=", f":{rest}") if kind in ("tcp", "tcp6", "ssl") else ():
        if option not in _ENDPOINT_OPTIONS:
            raise ValueError(f"has no option {option!r}. {suggestion(option, _ENDPOINT_OPTIONS)}")
    return text


def _name(text: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", text).split())
    if len(name) > MAX_NAME or any(unicodedata.category(c) in ("Cc", "Cs") for c in name):
        raise ValueError(f"must be at most {MAX_NAME} characters, none of them a control character")
    return _not_a_key(name)


def invisible_in(name: str) -> str | None:
    """The first character that shows nothing, and that the name's script has no use for."""
    for before, char, after in zip(f" {name}", name, f"{name[1:]} ", strict=False):
        if char in _JOINERS:  # Persian and the scripts of India are spelt with them
            is_joined = unicodedata.bidirectional(before) == "AL" and after.isalpha()
            is_needed = is_joined or unicodedata.combining(before) == _VIRAMA
        else:
            has_variants = unicodedata.category(before) == "So" or _is_ideograph(before)
            is_needed = has_variants and unicodedata.name(char, "").startswith("VARIATION")
        if not is_needed and (unicodedata.category(char) == "Cf" or _BLANK.match(char)):
            return char
    return None


def _is_ideograph(char: str) -> bool:
    return unicodedata.name(char, "").startswith("CJK")


def member_name(name: str) -> str:
    if "*" in name or "?" in name:
        raise ValueError(
            "is a pattern, but a team or developer is matched only by its exact name. "
            "Name each one, or put what is for everyone under `organisation`"
        )
    return name


def _not_a_key(name: str) -> str:
    if KEY_LIKE.fullmatch(name):
        raise ValueError("looks like a key, and names are shown in reports")
    return name


def _matching(pattern: str, description: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"must be {description}")  # the text may be secret
        return text

    return check


Url = Annotated[str, filled_in, _url]
Endpoint = Annotated[str, _endpoint]
Name = Annotated[str, _name]
MemberName = Annotated[str, lambda text: member_name(_name(text))]
Id = Annotated[
    str, _matching(r"\w[\w.-]{0,63}", "up to 64 letters, digits, dots and dashes"), _not_a_key
]
Secret = Annotated[
    str, _secret_itself, _matching(r"[!-~]{1,512}", "a key, in ASCII with no spaces")
]
DatabaseUrl = Annotated[
    str, filled_in, _matching(r"postgres(ql)?://\S*", "a URL that starts with postgresql://")
]
Token = Annotated[
    str, _secret_itself, _matching(r"[\w-]{20,200}", "20 or more letters, digits and dashes")
]
StoredId = Annotated[str, _matching(r"[!-~]{1,512}", "an id, in ASCII with no spaces")]
Sha256 = Annotated[str, _matching(r"[0-9a-fA-F]{64}", "64 hex digits")]
Port = Annotated[int, between(0, 65535)]
Seconds = Annotated[float, between(0.001, 86_400)]
Count = Annotated[int, between(1, 1_000_000)]
Tokens = Annotated[int, between(0, 10**15)]
Dollars = Annotated[Decimal, _dollars(1_000_000), _plain_amount]
Rate = Annotated[Decimal, _dollars(1000)]
Fee = Annotated[Decimal, _up_to_1000]
Factor = Annotated[Decimal, _up_to_1000]
Regex = Annotated[str, _regex]
Header = Annotated[str, _matching(r"[\w-]{1,64}", "a header's name, such as x-api-key"), str.lower]
AddedHeader = Annotated[Header, _free_header]
Host = Annotated[
    str, _matching(r"\w[\w.-]{0,252}", "a host's name, such as api.example.com"), str.lower
]
UrlPath = Annotated[
    str, _matching(r"/[\w./~-]*", "a path that starts with /"), lambda path: path.rstrip("/")
]
