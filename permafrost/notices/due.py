"""Which notices are due. Each function gives all that holds now, told already or not."""

from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Literal

from msgspec import Struct

from permafrost.ledger.drift import Version, advice
from permafrost.ledger.reconcile import Balance
from permafrost.notices.store_faults import STORE_FAULTS
from permafrost.tenants import periods
from permafrost.tenants.directory import Directory
from permafrost.tenants.spending import Spending, money

Kind = Literal[
    "budget_near",
    "budget_spent",
    "key_expiring",
    "credential_dead",
    "balance_low",
    "store_failing",
    "client_drift",
    "test",
]

# They hold no name, since some services read a title as markup.
TITLES: dict[Kind, str] = {
    "budget_near": "A budget is nearly spent",
    "budget_spent": "A budget is spent, and requests are refused",
    "key_expiring": "A key is about to expire",
    "credential_dead": "A provider refuses the organisation's key",
    "balance_low": "An account's balance is low",
    "store_failing": "The database is failing",
    "client_drift": "A new client version misses the cache",
    "test": "A test",
}

REMIND_S = 30 * 86_400  # of a fault that is never seen to end
STORE_FAILING_S = 60
# Nodes cannot agree on anything without their database. One was chosen to speak while it worked.
# The others wait this long, since that one may be down too, or may be the only one still served.
STORE_FAILING_OTHERS_S = 900


class Notice(Struct, frozen=True):
    """`at` is when it was seen to hold. Its `topic` is not raised again before `until`."""

    kind: Kind
    topic: str
    text: str
    at: float
    until: float
    team: str = ""


class Over(Struct, frozen=True):
    """The topic was seen not to hold, so it will be news if it comes back."""

    topic: str
    at: float


Sign = Notice | Over


def of_budgets(directory: Directory, spending: Spending, now: float) -> Iterator[Notice]:
    """The limit and the period are in the topic, so a change of either makes it news again."""
    zone = directory.config.time_zone
    today = periods.day_of(now, zone)
    for budget in directory.budgets(now, idle_too=False):
        # A limit of 0 is a ban, which nobody runs into by spending.
        if not (budget.limit and spending.is_near(budget, directory.config.budget_warning, now)):
            continue
        spent, last = spending.spent(budget, now), periods.last_day(budget.period, today)
        kind: Kind = "budget_spent" if spent >= budget.limit else "budget_near"
        limit, resets = f"{budget.limit.normalize():f}", periods.end_of(last, zone)
        topic = f"{kind} {budget.period} {last} {limit} {budget.unit} {budget.scope} {budget.name}"
        spelt = money if budget.unit == "usd" else "{:,.0f}".format
        amounts = f"{spelt(spent)} of {spelt(budget.limit)}"
        if kind == "budget_spent":
            text = f"The {budget} is used up: {amounts}. Requests are refused until"
        else:
            percent = int(100 * spent / budget.limit)
            text = f"The {budget} is {percent}% spent: {amounts}. It resets at"
        text += f" {periods.spelt(resets, zone)}. `permafrost budgets set` raises it."
        yield Notice(kind, topic.casefold(), text, now, resets, directory.team_of(budget))


def of_keys(directory: Directory, days: int, now: float) -> Iterator[Notice]:
    zone = directory.config.time_zone
    today = periods.day_of(now, zone)
    for key in (*directory.keys.values(), *directory.tokens.values()):
        is_close = key.expires and (key.expires - today).days < days
        if key.expires and is_close and directory.status(key, now) == "active":
            what, team = "key", directory.member("developer", key.developer).team or ""
            if key.id in directory.tokens:  # which only an admin can replace
                what, team = "token", ""
            text = f"The {what} {key.id} of {key.developer} stops working after {key.expires}."
            ends = periods.end_of(key.expires, zone)
            yield Notice("key_expiring", f"key {key.id} {key.expires}", text, now, ends, team)


def of_credentials(answers: Mapping[str, tuple[int, float]]) -> Iterator[Sign]:
    """`answers` has the last telling status that each credential got, and when."""
    for name, (status, at) in answers.items():
        topic = f"credential {name}"
        if status < 300:
            yield Over(topic, at)
        else:
            remedy = "Top its account up" if status == 402 else "Replace the key, and reload"
            text = f"The provider answers the credential {name} with status {status}. {remedy}."
            yield Notice("credential_dead", topic, text, at, at + REMIND_S)


def of_balances(
    readings: Iterable[tuple[str, float, tuple[Balance, ...]]], least: Decimal
) -> Iterator[Sign]:
    """An account may list a currency that it does not use, so its largest balance counts."""
    for name, at, balances in readings:
        best, topic = max(balances, key=lambda balance: balance.total_balance), f"balance {name}"
        if best.total_balance >= least:
            yield Over(topic, at)
        else:
            text = (
                f"The account of the upstream {name} has {best.total_balance:,.2f} "
                f"{best.currency} left. Top it up at the provider, or issued keys will get 402."
            )
            yield Notice("balance_low", topic, text, at, at + REMIND_S)


def of_drift(versions: Iterable[Version], now: float) -> Iterator[Notice]:
    for version in versions:
        if version.extra_tokens:
            topic = f"drift {version.client}"
            yield Notice("client_drift", topic, advice(version), now, now + REMIND_S)


def of_store(
    host: str, fault: str, failing_since: float | None, is_speaker: bool, now: float
) -> list[Sign]:
    if failing_since is None:
        return [Over("store", now)]
    if now - failing_since < (STORE_FAILING_S if is_speaker else STORE_FAILING_OTHERS_S):
        return []
    text = (
        f"The node {host} cannot write the ledger. {STORE_FAULTS[fault]} "
        "Keep every node's state_dir, since rows wait there."
    )
    return [Notice("store_failing", "store", text, now, now + REMIND_S)]
