"""What a team lead may change. Every change of theirs is judged whole, whichever route made it."""

import unicodedata
from decimal import Decimal
from functools import cached_property

from msgspec.structs import replace

from permafrost.dialects.refusal import Refusal
from permafrost.tenants import keys
from permafrost.tenants.directory import Directory
from permafrost.tenants.records import BUDGETS, Change, Key, Member, Scope
from permafrost.tenants.wording import FIELDS

_LONGEST_MONTH = 31
# Cyrillic and Greek letters and digits that pass for Latin letters, and letters that show nothing.
_ALIKE = str.maketrans(
    "\u0430\u0432\u0441\u0501\u0435\u04bb\u043d\u0456\u0458\u043a\u04cf\u043c\u043e\u0440\u051b"
    "\u0455\u0442\u051d\u0445\u0443\u03b1\u03b2\u03b5\u03b7\u03b9\u03ba\u03bc\u03bd\u03bf\u03c1"
    "\u03c4\u03c5\u03c7\u03b6\u0131\u0261\u0251i1|0",
    "abcdehhljklmopqstwxyabehlkmvoptyxzlgalllo",
    "\u115f\u1160",
)


def outline(name: str) -> str:
    """Names that a reader could take for one another have the same outline."""
    letters = unicodedata.normalize("NFKD", name).casefold().translate(_ALIKE)
    return "".join(filter(str.isalnum, letters)).replace("rn", "m")


class Lead:
    def __init__(self, team: str, directory: Directory) -> None:
        self.team = team
        self._directory = directory

    def has(self, developer: str) -> bool:
        return self._is_mine(self._directory.member("developer", developer).team)

    def reach(self, scope: Scope, name: str) -> None:
        """Refuses all but their team, its developers, and a name that is clearly nobody's."""
        if scope != "developer":
            if not (scope == "team" and self._is_mine(name)):
                raise self._refusal("can change no other team, nor the organisation")
        elif not self.has(name):
            is_reserved = name.startswith("(") or name.casefold().startswith(keys.OWN_PREFIX)
            if is_reserved or not outline(name) or outline(name) in self._outlines:
                raise self._refusal(
                    f"cannot act for {name!r}: the name is taken outside the team, or looks "
                    "like one that is in use"
                )

    def allowed(self, change: Change) -> Change:
        """The change as it is stored, with its new keys sealed. Raises Refusal."""
        for member in change.members:
            self._check_member(member)
        joined = {m.name.casefold() for m in change.members if m.scope == "developer"}
        return replace(change, keys=[self._allowed_key(key, joined) for key in change.keys])

    def _check_member(self, new: Member) -> None:
        self.reach(new.scope, new.name)
        stored = self._directory.registry.members.get((new.scope, new.name.casefold()))
        old, team = stored or Member(new.scope, new.name), self._directory.member("team", self.team)
        declared = getattr(self._directory.declared(new), "team", None)
        if new.scope == "developer" and not self._is_mine(declared or new.team):
            raise self._refusal("cannot move a developer out of it")
        newcomers = self._directory.config.newcomers
        for name in BUDGETS:
            if (amount := getattr(new, name)) == getattr(old, name):
                continue
            if new.scope == "developer" and not stored and amount == getattr(newcomers, name):
                continue  # which the operator chose, and the team's budget binds them too
            if new.scope == "team":
                limit = getattr(team, name)
                if limit is not None and (amount is None or amount > limit):
                    raise self._refusal(
                        f"cannot raise or lift its {FIELDS[name]}, which is {limit}"
                    )
            elif amount is not None and (most := _most(team, name)) is not None and amount > most:
                raise self._refusal(f"cannot give a {FIELDS[name]} above the team's budget, {most}")

    def _allowed_key(self, new: Key, joined: set[str]) -> Key:
        old = self._directory.keys.get(new.id)
        if not (self.has(new.developer) or (not old and new.developer.casefold() in joined)):
            raise self._refusal("can change only the keys of its developers")
        if new.role != "developer":
            raise self._refusal(f"cannot issue or change a key with the role {new.role}")
        if old is None:
            self._check_new_key(new)
            return replace(new, sealed=True, team=self.team)
        allowed = replace(old, revoked_at=old.revoked_at or new.revoked_at, expires=new.expires)
        if old.sealed and self._is_mine(old.team):
            allowed = replace(allowed, hashes=new.hashes)
        elif new.revoked_at is None:
            raise self._refusal(
                "can only revoke a key that no lead of it issued, since its secret opens its "
                "owner's prompts"
            )
        if allowed != new:
            raise self._refusal("cannot give a key to another developer, or bring one back")
        return new

    def _check_new_key(self, new: Key) -> None:
        if not new.hashes or any(h.sha256 in self._digests for h in new.hashes):
            raise self._refusal("cannot take in or stop a key that is not the team's")
        declared = self._directory.declared(Member("developer", new.developer))
        if declared and declared.granted_ids:
            raise self._refusal(f"cannot issue a key that opens the files of {new.developer}")

    @cached_property
    def _outlines(self) -> frozenset[str]:
        return frozenset(map(outline, self._directory.aliases))

    @cached_property
    def _digests(self) -> frozenset[str]:
        return frozenset(h.sha256 for key in self._directory.keys.values() for h in key.hashes)

    def _is_mine(self, team: str | None) -> bool:
        return (team or "").casefold() == self.team.casefold()

    def _refusal(self, what: str) -> Refusal:
        return Refusal(403, f"A lead of team {self.team} {what}. Ask an admin.")


def _most(team: Member, budget: str) -> Decimal | int | None:
    """The most that the team can spend in that budget's period."""
    period, unit = budget.split("_")
    daily, monthly = getattr(team, f"daily_{unit}"), getattr(team, f"monthly_{unit}")
    if daily is not None and period == "monthly":
        daily *= _LONGEST_MONTH
    return min((limit for limit in (daily, monthly) if limit is not None), default=None)
