"""Where a reader is in the ledger, and where they can go from there."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import urlencode

from permafrost.ledger.usage import By
from permafrost.page.listing import Row
from permafrost.page.views import PERIOD, Visit

# From the widest to the narrowest, by their names in the URL.
LEVELS = ("team", "project", "developer", "key_id", "model", "cause", "session")

_OF_A_TABLE = ("by", "sort", "order", "search", "caused")
_TABS: tuple[By, ...] = ("team", "project", "developer", "session", "turn", "cause", "model", "day")


def name_of(level: str, value: str) -> str:
    if not value:
        return f"No {level}"
    return value.replace("_", " ").capitalize() if level == "cause" else value


def turn_name(turn: Row) -> str:
    """Only the main conversation's requests are the session's turns."""
    if turn["number"] is None:
        kinds = {"keepalive": "Keepalive replay", "cache": "Cache storage", "probe": "Probe"}
        return kinds.get(turn["kind"], "Failed call")
    if turn["conversation"] in ("main", ""):
        return f"Turn {turn['number']}"
    return f"{turn['conversation'].capitalize()}, request {turn['number']}"


def in_order(turns: Iterable[Row]) -> list[Row]:
    """Their times are in whole seconds, and as text they are out of order when clocks go back."""
    return sorted(turns, key=lambda turn: (datetime.fromisoformat(turn["at"]), turn["number"] or 0))


def to_turn(visit: Visit, turn: Row) -> str:
    """The table stays at its page."""
    return visit.link(turn=turn["id"], offset=visit.place.get("offset"))


@dataclass(frozen=True)
class Place:
    """`fixed` is what the reader is confined to. It is the top of all that they see."""

    visit: Visit
    fixed: Mapping[str, str]

    @property
    def chosen(self) -> dict[str, str]:
        return {level: self.visit.place[level] for level in LEVELS if level in self.visit.place}

    @property
    def is_personal(self) -> bool:
        return bool({"developer", "key"} & {*self.fixed})

    @property
    def tabs(self) -> list[By]:
        known = {*self.chosen, *self.fixed, *["developer"] * self.is_personal}
        if "session" in known:
            return [by for by in ("turn", "cause", "model", "day") if by not in known]
        known |= {"turn", *["team"] * ("developer" in known)}
        return [by for by in _TABS if by not in known]

    @property
    def usual_tab(self) -> By:
        """Below the organisation, a total is first opened by who spent it."""
        if not (self.chosen or self.fixed):
            return "team"
        return next(by for by in self.tabs if by in ("developer", "session", "turn"))

    @property
    def trail(self) -> list[tuple[str, str, str]]:
        """The level, name and link of each step down to here."""
        link = self.visit.link_to
        top = "Your usage" if self.is_personal else self.fixed.get("team", "Organisation")
        steps, so_far = [("team" if top == self.fixed.get("team") else "", top, link())], {}
        for level, value in self.chosen.items():
            so_far[level] = value
            if level not in self.fixed and not (level == "developer" and self.is_personal):
                steps.append((level.removesuffix("_id"), name_of(level, value), link(**so_far)))
        return steps

    def into(self, by: str, row: Row) -> str:
        """The link that opens a row of the table."""
        if by == "day":
            return self.visit.link(
                period=None, since=row["day"], until=row["day"], **dict.fromkeys(_OF_A_TABLE)
            )
        if by == "turn":
            return to_turn(self.visit, row)
        # Clients choose their sessions' names, so two developers' may be alike.
        owner = {"developer": row["developer"]} if by == "session" else {}
        return self.visit.link_to(**{**self.chosen, **owner, by: row[by]})

    def tab(self, by: str, sort: str | None = None, order: str | None = None) -> str:
        return self.visit.link_to(**self.chosen, by=by, sort=sort, order=order)

    def download(self, by: str) -> str:
        """The route that gives the table whole."""
        kept = (*LEVELS, *PERIOD, *_OF_A_TABLE)
        arguments = {name: value for name, value in self.visit.place.items() if name in kept}
        return "usage?" + urlencode(arguments | {"by": by, "format": "csv"})
