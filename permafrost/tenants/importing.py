"""Brings the developers in line with a list of them, and says what that changes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Annotated, Literal

from permafrost.dialects.refusal import Refusal
from permafrost.providers import PROFILES
from permafrost.settings.spelling import counted
from permafrost.settings.values import MemberName, between
from permafrost.tenants import keys, people, periods
from permafrost.tenants.admin import Admin, Result
from permafrost.tenants.cells import Standing
from permafrost.tenants.key_admin import KeyAdmin, NewKey, describe
from permafrost.tenants.records import BUDGETS, Key, Member

_MISSING_SHARE = 10  # one in this many may be stopped for being missing, unless the caller says
_MAX_TEAMS = 500  # in one list, since each new one is compared with all the others
_NAMED = 5  # in a message
_NO_KEY = dict.fromkeys(("id", "kind", "source", "status", "created", "expires", "role", "sealed"))


@dataclass(frozen=True)
class Listed(NewKey):
    """Someone who is `away` keeps what they have, and gets no new key."""

    email: MemberName | None = None
    status: Standing = "active"
    blocked: bool = False  # of the key that the row brings in

    def _is_a_gateways(self, secret: bytes) -> bool:
        """A gateway's list may hold keys that people chose, which have only its prefix."""
        return secret.startswith(b"sk-") and not PROFILES.issuers_of(secret)


@dataclass(frozen=True)
class Terms:
    dry_run: bool = False
    missing: Literal["ignore", "list", "stop"] = "ignore"
    max_stops: Annotated[int, between(0, 50_000)] | None = None
    allow_moves: bool = False
    allow_raises: bool = False
    allow_close_teams: bool = False
    issue_keys: bool = False


class Import:
    """Whoever has or had a key gets no other, so a list can be brought in again as it grows."""

    def __init__(self, admin: Admin, terms: Terms) -> None:
        self._admin, self._directory, self._terms = admin, admin.directory, terms
        self._keys = KeyAdmin(admin)
        self._today = periods.day_of(admin.now, admin.directory.config.time_zone)
        # A key that is issued by hand would outlive its holder's place at the identity provider.
        self._issues = terms.issue_keys or not admin.directory.config.sign_in

    def run(self, rows: Sequence[Listed]) -> list[Result]:
        rows = self._identified(rows)
        _check_agreement(rows)
        # The commonest spelling is made first, so that the rarer one is the slip.
        teams = Counter(row.team for row in rows if row.team and row.status == "active")
        if len(teams) > _MAX_TEAMS:
            raise Refusal(400, f"The list has over {_MAX_TEAMS} teams. Is that the right column?")
        for team, _ in teams.most_common():
            with _blaming(next(row for row in rows if row.team == team)):
                self._admin.make_team(team, self._terms.allow_close_teams)
        self._check_moves(rows)
        results = []
        for row in rows:
            with _blaming(row):
                results.append(self._apply(row))
        if self._terms.missing != "ignore":
            results += self._missing(rows)
        if self._terms.dry_run:
            self._admin.drop_change()
            results = [r | {"key": None, "id": None} if r["added"] else r for r in results]
        return results

    def _identified(self, rows: Sequence[Listed]) -> list[Listed]:
        """Each row under the name that its person has here. A namesake goes by their address."""
        sharing: dict[str, dict[str, Listed]] = defaultdict(dict)
        for row in rows:
            if self._is_hidden(row.email or row.developer):
                with _blaming(row):  # in the row's own words, which tell a lead no name
                    self._admin.developer(row.email or row.developer)
            if row.email and not self._directory.person(row.email):
                sharing[row.developer.casefold()][row.email.casefold()] = row
        claimed = {p.name for row in rows if row.email and (p := self._directory.person(row.email))}

        def name_of(row: Listed) -> str:
            if known := self._directory.person(row.email or row.developer):
                return known.name
            if not row.email:
                return row.developer
            holder = self._directory.person(row.developer)
            rivals = list(sharing[row.developer.casefold()].values())
            if holder and (holder.email or holder.name in claimed or self._is_hidden(holder.name)):
                return row.email
            if holder and rivals[1:]:
                rivals = [rival for rival in rivals if _same(rival.team, holder.team)]
                if len(rivals) != 1:
                    raise Refusal(
                        409,
                        f"The list has several people named {holder.name}, and one is known here "
                        "with no address. First import that one's row alone, with --allow-moves.",
                    )
            is_theirs = len(rivals) == 1 and _same(rivals[0].email, row.email)
            return row.developer if is_theirs else row.email

        return [replace(row, developer=name_of(row)) for row in rows]

    def _is_hidden(self, name: str) -> bool:
        person = self._directory.person(name)
        return person is not None and not self._admin.actor.sees(person.name, person.team)

    def _check_moves(self, rows: Sequence[Listed]) -> None:
        """Where only the name agrees, the row may be of somebody else."""
        doubtful = []
        for row in rows:
            known, by = (
                self._directory.member("developer", row.developer),
                row.email or row.developer,
            )
            if not (row.team and self._admin.actor.sees(known.name, known.team or row.team)):
                continue
            is_sure = "@" in by and self._directory.person(by)
            if known.team and not (is_sure or _same(known.team, row.team)):
                doubtful.append(f"{known.name} from {known.team} to {row.team}")
        if doubtful and not self._terms.allow_moves:
            raise Refusal(
                409,
                f"This would move {_some(doubtful)}, going by the name alone. If they are the same "
                "people, give --allow-moves. List a namesake under another name.",
            )

    def _apply(self, row: Listed) -> Result:
        admin, before = self._admin, self._admin.developer(row.developer)
        theirs, brings = self._keys_for(row), bool(row.key or row.sha256)
        key = max(reversed(theirs), key=lambda key: key.revoked_at is None, default=None)
        is_known = self._directory.person(row.developer) is not None
        is_over = row.expires and row.expires < self._today
        gets_none = row.status != "active" or before.stopped_at is not None or is_over
        names = filter(None, (row.developer, row.email))
        leaver = row.status == "left" and any(people.known_as(admin, name) for name in names)
        if gets_none and not (is_known or brings or leaver):
            return self._result(before, None) | {"action": "skipped"}
        kept = self._raises(row, before)
        unset: Result = dict.fromkeys(kept)
        given = replace(row, **unset)
        if row.status != "active":  # an old department must not become a team
            given = replace(given, team=None)
        result = self._result(before, key)
        # A key that is brought in is stored even if it cannot work, or it would be forwarded.
        if is_added := key is None and (brings or (self._issues and not gets_none)):
            result |= self._keys.take_in(given)
        else:
            admin.set_up(given)
        changes = self._change_key(row, key, result, is_added)
        self._remember(given, before)
        if row.status == "left":
            result |= self._stop(admin.developer(row.developer))
        after = admin.developer(row.developer)
        for name in ("team", "email", *BUDGETS):
            if not _same(old := getattr(before, name), new := getattr(after, name)):
                changes[name] = {"old": old, "new": new}
        if after.stopped_at is not None and result["status"] != "revoked":
            result["status"] = "stopped"
        is_stopped = before.stopped_at != after.stopped_at
        is_new = is_added or not is_known
        actions = {"stopped": is_stopped, "added": is_new, "changed": changes, "unchanged": True}
        action = next(name for name, applies in actions.items() if applies)
        told = {"added": is_added, "action": action, "changes": changes, "kept": kept}
        return result | {"team": after.team} | told

    def _keys_for(self, row: Listed) -> list[Key]:
        theirs = self._directory.keys_of(row.developer)
        if digest := row.digest:
            own = keys.fingerprint(row.key.encode(), self._directory.salt) if row.key else ""
            own = "" if row.is_issued else own
            return [k for k in theirs if k.id == own or any(h.sha256 == digest for h in k.hashes)]
        return [key for key in theirs if key.hashes]

    def _raises(self, row: Listed, known: Member) -> Result:
        """The row's budgets that are above one which was set by other means than a list."""
        newcomers, found = self._directory.config.newcomers, Result()
        for name in () if self._terms.allow_raises else BUDGETS:
            standing, listed = getattr(known, name), getattr(row, name)
            if standing is not None and listed is not None and listed > standing:
                is_ours = known.listed.get(name, getattr(newcomers, name)) == standing
                found |= {} if is_ours else {name: {"kept": standing, "listed": listed}}
        return found

    def _remember(self, row: Listed, before: Member) -> None:
        if listed := {n: Decimal(given) for n in BUDGETS if (given := getattr(row, n)) is not None}:
            self._admin.mark(row.developer, listed=before.listed | listed)
        # An address says who is who in every team, so it is not a lead's to give.
        if row.email and not before.email and self._admin.actor.role == "admin":
            self._admin.mark(row.developer, "developer_set", email=row.email)

    def _change_key(self, row: Listed, key: Key | None, result: Result, is_added: bool) -> Result:
        """Brings `result` up to date, and gives the changes."""
        changes: Result = {}
        if key and key.revoked_at is None:
            wanted = {"expires": row.expires, "project": row.project}
            for name, value in wanted.items():
                if value and value != getattr(key, name):
                    changes[name] = {"old": getattr(key, name), "new": value}
            if changes:
                result |= self._keys.amend(key.id, **{n: c["new"] for n, c in changes.items()})
        if row.blocked and row.digest and result["status"] != "revoked":
            changes |= {} if is_added else {"status": {"old": result["status"], "new": "revoked"}}
            result |= self._keys.amend(result["id"], revoked_at=self._admin.now)
        return changes

    def _missing(self, rows: Sequence[Listed]) -> Iterator[Result]:
        """Those with a working key who are not listed. The config's keys are not people's."""
        directory, actor, working = self._directory, self._admin.actor, dict[str, Key]()
        for key in directory.keys.values():
            person = directory.member("developer", key.developer)
            if (
                not directory.has_ended(key, self._admin.now)  # a sign-in may yet be renewed
                and actor.sees(person.name, person.team)
                and not directory.is_declared(key.id)
            ):
                working[person.name.casefold()] = key
        listed = {name.casefold() for row in rows for name in (row.developer, row.email) if name}
        missing = [key for name, key in working.items() if name not in listed]
        is_stopping = self._terms.missing == "stop"
        persons = {key.id: directory.member("developer", key.developer) for key in missing}
        stops = {
            key_id: person.name
            for key_id, person in persons.items()
            if is_stopping and not people.objection(self._admin, person)
        }
        if stops:
            self._check_stops([*stops.values()], len(working), len(missing))
        for key in missing:
            result = self._result(persons[key.id], key)
            if key.id in stops:
                result |= self._stop(persons[key.id]) | {"status": "stopped"}
            yield result | {"action": "missing"}

    def _stop(self, person: Member) -> Result:
        """Even if the importer's own token stops too, since nobody may be there to be asked."""
        stopped = people.stop(self._admin, person)
        return {name: stopped[name] for name in ("tokens", "issued")}

    def _check_stops(self, names: list[str], working: int, missing: int) -> None:
        if missing == working:
            raise Refusal(409, "The list has nobody who has a working key, so none was stopped.")
        most = self._terms.max_stops
        if len(names) > (max(1, working // _MISSING_SHARE) if most is None else most):
            raise Refusal(
                409,
                f"This would stop {len(names):,} of {counted(working, 'developer')}: "
                f"{_some(names)}. If the list is whole, give --max-stops {len(names)}.",
            )

    def _result(self, person: Member, key: Key | None) -> Result:
        blank = {"id": None, "developer": person.name, "team": person.team} | _NO_KEY
        shown = describe(self._directory, key, self._admin.now) if key else {}
        rest: Result = {"key": None, "added": False, "action": "", "changes": {}, "kept": {}}
        return blank | {"project": None} | shown | rest | {"tokens": [], "issued": []}


def _check_agreement(rows: Sequence[Listed]) -> None:
    """A developer has a row for each key, but only one team and one of each budget."""
    seen: dict[tuple[str, str], object] = {}
    for row in rows:
        for name in ("team", "status", *BUDGETS):
            if (value := getattr(row, name)) is not None:
                first = seen.setdefault((row.developer.casefold(), name), value)
                if not _same(first, value):
                    raise Refusal(
                        409, f"{row.developer} is listed with {name} {first} and {value}."
                    )


@contextmanager
def _blaming(row: Listed) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(refusal.status, f"{row.developer}: {refusal.message}") from None


def _same(one: object, other: object) -> bool:
    return one == other or str(one).casefold() == str(other).casefold()


def _some(names: Sequence[str]) -> str:
    more = f", and {len(names) - _NAMED:,} more" if names[_NAMED:] else ""
    return ", ".join(names[:_NAMED]) + more
