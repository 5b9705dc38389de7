"""Which actions to offer. Each is tried as its route would make it, and then thrown away."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from functools import partial

from permafrost.dialects.refusal import Refusal
from permafrost.tenants import people, periods
from permafrost.tenants.admin import Admin
from permafrost.tenants.directory import Directory
from permafrost.tenants.key_admin import KeyAdmin, Rotation
from permafrost.tenants.records import BUDGETS, Key, Member
from permafrost.tenants.roles import ACCESS, Actor

Operation = Callable[[Admin], object]


@dataclass(frozen=True)
class Offers:
    directory: Directory
    actor: Actor
    now: float

    @property
    def today(self) -> date:
        return periods.day_of(self.now, self.directory.config.time_zone)

    def for_key(self, key: Key) -> dict[str, bool]:
        """A key that has expired can be rotated only together with a new last day."""
        if key.revoked_at is not None:
            return {}
        terms = Rotation(expires=self.today if key.expires and key.expires < self.today else None)
        operations: dict[str, Operation] = {
            "rotate": lambda admin: KeyAdmin(admin).rotate(key.id, terms),
            "end-overlap": lambda admin: KeyAdmin(admin).end_overlap(key.id),
            "expiry": lambda admin: KeyAdmin(admin).set_expiry(key.id, None),
            "revoke": lambda admin: KeyAdmin(admin).revoke(key.id),
        }
        return {n: bool(self._tried(f"keys/*/{n}", each)) for n, each in operations.items()}

    def for_person(self, member: Member) -> dict[str, object]:
        """Each action that is offered has the result that it would give."""
        name = member.name
        operations: dict[str, Operation] = {"move": lambda admin: people.move(admin, name, None)}
        if member.stopped_at is None:
            operations["stop"] = lambda admin: people.stop(admin, member)
        else:
            operations["resume"] = lambda admin: people.resume(admin, name)
        return {route: self._tried(route, each) for route, each in operations.items()}

    def for_budgets(self, member: Member) -> dict[str, list[str]]:
        """The budgets that can be set, and those that can be lifted."""

        def give(budget: str, amount: int | None, admin: Admin) -> Member:
            return admin.set(member.scope, member.name, {budget: amount})

        liftable = [name for name in BUDGETS if self._tried("budgets", partial(give, name, None))]
        declared = self.directory.declared(member)
        free = (name for name in BUDGETS if getattr(declared, name, None) is None)
        return {
            "set": [name for name in free if self._tried("budgets", partial(give, name, 0))],
            "lift": [name for name in liftable if getattr(member, name) is not None],
        }

    def _tried(self, route: str, operation: Operation) -> object:
        """Its result, or None if it would be refused."""
        if self.actor.role not in ACCESS[f"POST admin/{route}"]:
            return None
        admin = Admin(self.directory, self.now, self.actor)
        try:
            result = operation(admin)
            admin.finished()
        except Refusal:
            return None
        return result
