"""Who a key belongs to, and what applies to them: the config and the admin's records together.

Where both give a setting, the config wins. Names are matched without regard to case.
"""

import hmac
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from math import inf
from typing import Literal, get_args

import msgspec
from msgspec import Struct

from permafrost.dialects.refusal import KeyWanted, Lapsed, Refusal
from permafrost.providers.settings import Upstream
from permafrost.tenants import keys, periods
from permafrost.tenants.holders import Holders, by_name
from permafrost.tenants.periods import Period
from permafrost.tenants.records import BUDGETS, Hash, Key, Member, Registry, Scope, Unit
from permafrost.tenants.roles import Actor
from permafrost.tenants.rotation import end_of
from permafrost.tenants.settings import Developer, Group, KeySetting, Policy, Tenancy, merged
from permafrost.tenants.vendors import checks_keys

Payer = Literal["org", "own"]
Status = Literal["active", "expired", "revoked", "stopped", "suspended"]

_CALLERS_KEPT = 4096
_UNKNOWN = None, -inf
# The settings that hold a key back, and that its holder would be rid of with another key.
_LIMITS = (
    *(*BUDGETS, "session_usd", "concurrency", "requests_per_minute"),
    *("models", "model", "upstreams", "upstream"),
)


class Budget(Struct, frozen=True):
    scope: Scope
    name: str
    period: Period
    limit: Decimal
    unit: Unit = "usd"

    def __str__(self) -> str:
        whose = "the organisation" if self.scope == "organisation" else f"{self.scope} {self.name}"
        return f"{self.period} {'token ' * (self.unit == 'tokens')}budget of {whose}"


class Caller(Struct, frozen=True):
    """`policy` is complete: its mode and share are always set."""

    key: str
    developer: str
    team: str
    payer: Payer
    policy: Policy
    budgets: tuple[Budget, ...] = ()

    @property
    def is_capped(self) -> bool:
        return bool(self.budgets) or self.policy.session_usd is not None

    @property
    def is_capped_in_dollars(self) -> bool:
        return self.policy.session_usd is not None or any(b.unit == "usd" for b in self.budgets)

    @property
    def billed_to(self) -> Payer:
        """An own key has budgets only where the organisation may be the one who pays."""
        return "org" if self.budgets else self.payer


class Directory:
    """`registry` is None until the store has been read, and `lapsed` if that was too long ago.

    Either way no key works, since any of them may have been revoked.
    """

    def __init__(
        self,
        config: Tenancy,
        registry: Registry | None,
        salt: bytes,
        admin_token: bytes,
        lapsed: bool = False,
    ) -> None:
        self.config = config
        self.registry = registry or Registry()
        self.salt = salt
        self.complete = registry is not None and not lapsed
        self._admin_token = admin_token
        self._groups: dict[tuple[Scope, str], tuple[str, Group]] = {
            ("organisation", ""): ("", config.organisation),
            **{("team", n.casefold()): (n, g) for n, g in config.teams.items()},
            **{("developer", n.casefold()): (n, d) for n, d in config.developers.items()},
        }
        stored = self.registry.keys.items()
        self.tokens = {name: key for name, key in stored if name.startswith(keys.TOKEN_PREFIX)}
        self.keys = {name: key for name, key in stored if name not in self.tokens}
        self._tokens_by_hash = {h.sha256: t for t in self.tokens.values() for h in t.hashes}
        self._key_policies: dict[str, Policy] = {}
        self._callers: dict[str, tuple[Caller, float]] = {}  # and when each key expires
        self._unchecked: dict[str, Caller] = {}  # own keys, as they spend where nobody checks them
        self._declare_keys()
        # Stored keys come last, so that declaring a secret again cannot undo its revocation.
        ordered = sorted(self.keys.values(), key=lambda key: key.id in self.registry.keys)
        self._by_hash = {h.sha256: (key, h) for key in ordered for h in key.hashes}
        self.holders = Holders(
            [*self.keys.values(), *self.tokens.values()],
            self.registry.members.values(),
            frozenset(config.sign_in.subjects.values() if config.sign_in else ()),
        )

    def is_admin(self, presented: Sequence[bytes]) -> bool:
        return any(hmac.compare_digest(key, self._admin_token) for key in presented)

    def actor(self, presented: Sequence[bytes], address: str, now: float) -> Actor:
        """Who a credential stands for. Raises Refusal for one that is unknown, or has stopped."""
        if self.is_admin(presented):
            return Actor("(admin token)", "admin", address=address)
        if key := self.token_in(presented):
            self._need_keys()
            if (status := self.status(key, now)) != "active":
                raise Refusal(401, f"Token {key.id} is {status}.")
        else:
            key = self.keys.get(self.caller(self.authenticate(presented, now), now).key)
        if key is None:
            raise Refusal(401, "The service does not know whose key that is.")
        person = self.member("developer", key.developer)
        if key.role != "lead":
            # The lead who issued a key may still have it, and must not learn of other teams by it.
            return Actor(person.name, key.role, (key.sealed and key.team) or "", address, key.id)
        team = self.member("team", key.team or person.team or "").name
        return Actor(person.name, "lead" if team else "developer", team, address, key.id)

    def token_in(self, presented: Sequence[bytes]) -> Key | None:
        digests = map(keys.token_hash, presented if self.tokens else ())
        return next(filter(None, map(self._tokens_by_hash.get, digests)), None)

    def is_sealed(self, key_id: str) -> bool:
        return key_id in self.keys and self.keys[key_id].sealed

    def holder(self, secret: bytes) -> Key | None:
        found = self._by_hash.get(keys.hashed(secret))
        return found[0] if found else None

    def person(self, name: str) -> Member | None:
        """The developer who has that address, or else that name."""
        found = self._people.get(name.casefold())
        return None if found is None else self.member("developer", found)

    def keys_of(self, developer: str) -> list[Key]:
        return self._keys_by_developer.get(developer.casefold(), [])

    @cached_property
    def _people(self) -> dict[str, str]:
        addresses = {m.email.casefold(): m.name for m in self.registry.members.values() if m.email}
        return {name.casefold(): name for name in self.names("developer")} | addresses

    @cached_property
    def _keys_by_developer(self) -> dict[str, list[Key]]:
        return by_name(self.keys.values(), lambda key: [key.developer])

    @property
    def aliases(self) -> set[str]:
        """Every name and address that means somebody, with its case folded."""
        return {*self._people, *self.holders.names}

    def idle_entries(self) -> list[str]:
        """Entries under `keys` in the config that do not do what they say."""
        idle = []
        for name, setting in self.config.keys.items():
            if setting.key and not keys.is_issued(setting.key.encode()):
                continue
            digest = _digest(setting)
            owner = self._by_hash[digest][0].id if digest in self._by_hash else None
            stored = name in self.registry.keys or keys.is_fingerprint(name)
            if owner != name if digest else not stored:
                idle.append(name)
        return idle

    def is_declared(self, key_id: str) -> bool:
        return key_id in self.keys and key_id not in self.registry.keys

    def authenticate(self, presented: Sequence[bytes], now: float) -> str:
        """The key's id. An issued key counts wherever it stands, and is never forwarded."""
        if not presented:
            raise KeyWanted("No API key was sent.")
        if self.is_admin(presented):
            raise Refusal(401, "The admin token is only for /permafrost/admin. Use your own key.")
        if self.token_in(presented):
            raise Refusal(401, "A named token is only for /permafrost/admin. Use your own key.")
        issued = [k for k in presented if k.startswith(keys.ISSUED_PREFIX) or self.holder(k)]
        if not issued:
            return keys.fingerprint(presented[0], self.salt)
        found = self._by_hash.get(keys.hashed(issued[0]))
        if issued[0].startswith(keys.SIGNED_IN_PREFIX) and not (
            found and (found[1].until is None or now < found[1].until)
        ):
            self._need_keys()
            if issued[0] == keys.SIGNED_OUT:
                raise Refusal(401, "Your sign-in has ended. Run `permafrost login` again.")
            raise Lapsed("That key has expired. If it is not renewed, run `permafrost login`.")
        if found is None:
            self._need_keys()
            raise Refusal(401, "This service did not issue that key.")
        key, secret = found
        if secret.until is not None and now >= secret.until and key.revoked_at is None:
            raise Refusal(401, f"Key {key.id} was rotated. Use its new secret.")
        return key.id

    def caller(self, key_id: str, now: float) -> Caller:
        """Raises Refusal for a key that no longer works."""
        # A directory never changes, so only time can end a key that it has admitted.
        caller, until = self._callers.get(key_id, _UNKNOWN)
        return caller if caller is not None and now < until else self._admit(key_id, now)

    def _admit(self, key_id: str, now: float) -> Caller:
        self._need_keys()
        own = keys.is_fingerprint(key_id)
        key = self.keys.get(key_id)
        if own and not self.config.own_keys:
            raise Refusal(401, "Only issued keys work here. Ask the operator for a pf- key.")
        if key is None and not own and key_id != keys.PROBE:
            raise Refusal(401, f"Key {key_id} was removed.")
        if key and (status := self.status(key, now)) != "active":
            raise Refusal(401, f"Key {key_id} is {status}. Ask the operator for another.")
        if len(self._callers) >= _CALLERS_KEPT:
            self._callers.clear()
            self._unchecked.clear()
        caller = self._describe(key_id)
        self._callers[key_id] = caller, self._expiry(key) if key else inf
        return caller

    def _need_keys(self) -> None:
        if not self.complete:
            message = "The store of keys cannot be read; the service's log says why."
            raise Refusal(503, message, retry_after=10)

    def takes_any_key(self, is_local: bool) -> bool:
        """For an engine that checks none. `is_local`: only this machine can connect.

        Otherwise a stranger could use the engine, and so could one whose key was revoked.
        """
        return is_local and self.config.own_keys and not (self.keys or self._has_personal_limits)

    def admit_unchecked(self, key_id: str, is_local: bool) -> None:
        """For an own key that nobody will check."""
        is_named = key_id in self.keys or key_id in self._key_policies
        if not (is_named or self.takes_any_key(is_local)):
            why = "has keys or limits of its own" if is_local else "can be reached from the network"
            raise Refusal(
                401,
                f"The engine checks no key and this service {why}, so only issued and named keys "
                "work there. Ask the operator for a pf- key.",
            )

    def spender(self, key_id: str, upstream: Upstream, now: float) -> Caller:
        """The caller, with the budgets that bind them at this upstream.

        Where keys are not checked, an own key may be made up, and then the organisation pays.
        """
        caller = self.caller(key_id, now)
        if caller.payer == "org" or checks_keys(upstream):
            return caller
        if known := self._unchecked.get(key_id):
            return known
        if self._has_personal_limits and not (key_id in self.keys or key_id in self._key_policies):
            raise Refusal(
                401,
                "The upstream is not known to check keys, and a team, developer or key has "
                "limits, so only issued and named keys work there. Ask the operator for a pf- "
                "key, or to set `checks_keys: true` if the upstream refuses made-up keys.",
            )
        caller = msgspec.structs.replace(caller, budgets=budgets_of(*self._members(key_id)))
        self._unchecked[key_id] = caller
        return caller

    @cached_property
    def _has_personal_limits(self) -> bool:
        config = self.config
        levels = [*config.teams.values(), *config.developers.values(), *config.keys.values()]
        stored = [m for m in self.registry.members.values() if m.scope != "organisation"]
        return any(getattr(at, n, None) is not None for at in (*levels, *stored) for n in _LIMITS)

    def _members(self, key_id: str) -> list[Member]:
        """The key's developer, their team if they have one, and the organisation."""
        key = self.keys.get(key_id)
        developer = self.member("developer", key.developer if key else key_id)
        team = [self.member("team", developer.team)] if developer.team else []
        return [developer, *team, self.member("organisation", "")]

    def _describe(self, key_id: str) -> Caller:
        developer, *teams, _ = members = self._members(key_id)
        defaults = Policy(
            mode=self.config.mode, holdout=self.config.holdout, share=self.config.share
        )
        stored = Policy(project=self.keys[key_id].project) if key_id in self.keys else None
        policy = merged(
            self._key_policies.get(key_id), stored, *map(self.declared, members), defaults
        )
        team_name = teams[0].name if teams else ""
        if keys.is_fingerprint(key_id):
            policy = replace(policy, credential=None, fallback=None)
            return Caller(key_id, developer.name, team_name, "own", policy)
        return Caller(key_id, developer.name, team_name, "org", policy, budgets_of(*members))

    def works(self, key_id: str, now: float) -> bool:
        try:
            self.caller(key_id, now)
        except Refusal:
            return False
        return True

    def status(self, key: Key, now: float) -> Status:
        if key.revoked_at is not None:
            return "revoked"
        if self.holders.stops(key):
            return "stopped"
        if key.sealed:  # or the lead who issued it could spend another team's budget
            team = self.member("developer", key.developer).team
            if (team or "").casefold() != (key.team or "").casefold():
                return "suspended"
        return "active" if now < self._expiry(key) else "expired"

    def _expiry(self, key: Key) -> float:
        """A sign-in also expires with the last of its secrets, until it is renewed."""
        renewed = max((h.until or 0 for h in key.hashes), default=-inf) if key.person else inf
        return min(renewed, end_of(key.expires, self.config.time_zone))

    def has_ended(self, key: Key, now: float) -> bool:
        """By an operator's doing, so that no sign-in brings it back."""
        is_over = now >= end_of(key.expires, self.config.time_zone)
        return key.revoked_at is not None or is_over or self.holders.stops(key)

    def member(self, scope: Scope, name: str) -> Member:
        """With the name as it was first spelt, and the settings that are in force."""
        folded = scope, name.casefold()
        member = self.registry.members.get(folded) or Member(
            scope, self._mentions.get(folded, name)
        )
        spelling, group = self._groups.get(folded, (member.name, Developer()))
        given = {f: getattr(group, f, None) for f in ("team", *BUDGETS)}
        in_config = {name: value for name, value in given.items() if value is not None}
        return msgspec.structs.replace(member, name=spelling, **in_config)

    def names(self, scope: Scope) -> list[str]:
        known = {**self._mentions, **self._groups, **self.registry.members}
        return [self.member(scope, name).name for kind, name in known if kind == scope]

    def knows(self, scope: Scope, name: str) -> bool:
        folded = scope, name.casefold()
        return folded in self.registry.members or folded in self._groups or folded in self._mentions

    def shows(self, actor: Actor, scope: Scope, name: str) -> bool:
        if scope == "developer":
            return actor.sees(name, self.member(scope, name).team)
        return actor.sees("", name)

    def has_settings(self, member: Member) -> bool:
        return bool(budgets_of(member)) or self.declared(member) not in (None, Group())

    def declared(self, member: Member) -> Group | None:
        return self._groups.get((member.scope, member.name.casefold()), ("", None))[1]

    def team_of(self, budget: Budget) -> str:
        """Empty for the organisation's, and for that of a developer in no team."""
        team = (
            self.member(budget.scope, budget.name).team if budget.scope != "team" else budget.name
        )
        return self.member("team", team).name if team else ""

    def budgets(self, now: float, idle_too: bool = True) -> Iterator[Budget]:
        """Without `idle_too`, a developer whose keys have all stopped working is left out."""
        active = {
            k.developer.casefold() for k in self.keys.values() if self.status(k, now) == "active"
        }
        for scope, name in {**self._groups, **self.registry.members}:
            if idle_too or scope != "developer" or name in active:
                yield from budgets_of(self.member(scope, name))

    @cached_property
    def _mentions(self) -> dict[tuple[Scope, str], str]:
        """Names that the config uses without giving them settings of their own."""
        teams = [d.team for d in self.config.developers.values() if d.team]
        developers = [k.developer for k in self.config.keys.values() if k.developer]
        named: list[tuple[Scope, list[str]]] = [("team", teams), ("developer", developers)]
        return {(scope, n.casefold()): n for scope, names in named for n in reversed(names)}

    def _declare_keys(self) -> None:
        for key_id, setting in self.config.keys.items():
            secret, digest = (setting.key or "").encode(), _digest(setting)
            if secret and not keys.is_issued(secret):
                key_id, digest = keys.fingerprint(secret, self.salt), ""
            self._key_policies[key_id] = setting
            key = self.keys.get(key_id)
            if key is None and setting.developer:
                key = Key(key_id, setting.developer, (Hash(digest),) if digest else ())
            if key:
                self.keys[key_id] = msgspec.structs.replace(
                    key,
                    developer=setting.developer or key.developer,
                    expires=setting.expires or key.expires,
                )


def _digest(setting: KeySetting) -> str:
    return keys.hashed(setting.key.encode()) if setting.key else (setting.sha256 or "").lower()


def budgets_of(*members: Member) -> tuple[Budget, ...]:
    return tuple(
        Budget(member.scope, member.name, period, Decimal(limit), unit)
        for member in members
        for period in periods.PERIODS
        for unit in get_args(Unit)
        if (limit := getattr(member, f"{period}_{unit}")) is not None
    )
