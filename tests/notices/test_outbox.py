"""What is due, and who is sent it when, with no service."""

from datetime import UTC, date
from decimal import Decimal

import pytest

from permafrost.ledger.drift import Version
from permafrost.ledger.reconcile import Balance
from permafrost.notices import due, outbox
from permafrost.notices.due import Notice
from permafrost.notices.outbox import Round
from permafrost.notices.settings import Notifying
from permafrost.tenants.directory import Directory
from permafrost.tenants.records import Key, Registry
from permafrost.tenants.settings import Developer, Group, KeySetting, Tenancy
from permafrost.tenants.spending import Spending
from tests.support.rig import SATURDAY as NOW

DAY = 86_400
SETTINGS = Notifying(to=("a", None, "b", "a"), teams={"Research": ("c",), "unset": (None,)})


class Box:
    def __init__(self, dead=()):
        self.entries, self.dead = {}, dead

    def play(self, signs, now):
        """Every message that goes at this moment."""
        sent, outcomes, signs = [], {}, list(signs)
        while True:
            turn = Round(signs, outcomes, SETTINGS, SETTINGS.addresses, now)
            self.entries, messages = turn.play(self.entries)
            if not messages:
                return sent
            sent += messages
            outcomes = {message: message.place not in self.dead for message in messages}


def directory(expires=None, **budget):
    config = Tenancy(
        time_zone=UTC,
        developers={"ana": Developer(team="research", **budget)},
        teams={"banned": Group(daily_usd=Decimal(0))},
        keys={"k": KeySetting(developer="ana", sha256="0" * 64, expires=expires)},
    )
    return Directory(config, Registry(), b"", b"")


def test_a_team_has_its_own_addresses_or_else_the_organisations():
    assert SETTINGS.places_for("RESEARCH") == ["teams.Research[1]"]
    for team in ("", "other", "unset"):
        assert SETTINGS.places_for(team) == ["to[1]", "to[3]"]


@pytest.mark.parametrize(("setting", "kind"), [("daily_usd", Decimal), ("daily_tokens", int)])
def test_a_budget_is_told_once_at_each_level_for_each_limit_and_period(setting, kind):
    box, spending = Box(), Spending(UTC)

    def told(more, limit, now=NOW):
        spending.add("ana", "research", Decimal(more), now, more)
        sent = box.play(due.of_budgets(directory(**{setting: kind(limit)}), spending, now), now)
        assert {message.place for message in sent} <= {"teams.Research[1]"}
        return [message.kind for message in sent]

    assert [told(79, 100), told(1, 100), told(19, 100)] == [[], ["budget_near"], []]
    assert [told(1, 100), told(5, 100)] == [["budget_spent"], []]
    assert [told(0, 200), told(60, 200), told(40, 200)] == [[], ["budget_near"], ["budget_spent"]]
    assert [told(0, 200, NOW + DAY), told(200, 200, NOW + DAY)] == [[], ["budget_spent"]]


def test_a_key_is_told_of_in_its_last_days_only():
    found = {d: list(due.of_keys(directory(date(2026, 12, d)), 3, NOW)) for d in range(25, 31)}
    assert [day for day, notices in found.items() if notices] == [26, 27, 28]
    assert found[28][0].text == "The key k of ana stops working after 2026-12-28."
    assert found[28][0].team == "research"


def test_a_token_that_is_about_to_expire_is_told_of_too():
    token = Key("token-1", "finance", expires=date(2026, 12, 28), role="viewer")
    (notice,) = due.of_keys(Directory(Tenancy(), Registry({token.id: token}), b"", b""), 7, NOW)
    assert notice.text == "The token token-1 of finance stops working after 2026-12-28."


def test_a_fault_is_news_again_only_after_it_was_seen_to_end():
    box = Box()

    def told(amount, seen, now=None):
        balances = Balance("USD", Decimal(0)), Balance("CNY", Decimal(amount))
        signs = due.of_balances([("deepseek", NOW + seen, balances)], Decimal(5))
        return bool(box.play(signs, NOW + (now or seen)))

    assert [told(5, 0), told(4, 10), told(3, DAY)] == [False, True, False]
    # Another node's older readings neither end it nor bring it back.
    assert [told(5, 0, DAY), told(3, DAY + 1), told(50, 2 * DAY)] == [False] * 3
    assert [told(3, DAY, 2 * DAY), told(4, 2 * DAY + 1)] == [False, True]
    assert [told(9, 2 * DAY + 2), told(4, 2 * DAY + 3)] == [False, False]


def test_an_old_refusal_of_an_unused_credential_does_not_come_back():
    box, answers = Box(), {"deepseek/old": (401, NOW)}
    assert box.play(due.of_credentials(answers), NOW)
    assert (box.play(due.of_credentials(answers), NOW + 40 * DAY), box.entries) == ([], {})


def test_drift_is_told_once_for_a_version():
    box, versions = Box(), [Version("a/2", 9, 2, 5, "a/1", 9000), Version("a/1", 9, 2, 5)]
    first, _ = box.play(due.of_drift(versions, NOW), NOW)
    assert first.text.startswith("A first request of a/2 misses about 9,000 tokens more")
    assert box.play(due.of_drift(versions, NOW + DAY), NOW + DAY) == []


def test_of_a_failing_store_the_other_nodes_speak_only_much_later():
    def speaks(is_speaker):
        return [
            bool(due.of_store("a", "full", NOW, is_speaker, NOW + s)) for s in (59, 60, 899, 900)
        ]

    assert speaks(True) == [False, True, True, True]
    assert speaks(False) == [False, False, False, True]


def notice(number=0):
    return Notice("key_expiring", f"key {number}", "text", NOW, NOW + 2 * DAY)


def test_a_dead_receiver_is_tried_six_times_and_the_other_once():
    box = Box(dead=["to[1]"])
    places = [m.place for at in range(0, DAY, 30) for m in box.play([notice()], NOW + at)]
    assert (places.count("to[1]"), places.count("to[3]")) == (6, 1)
    ((_, entry),) = box.entries.items()
    assert [each.state for each in entry.deliveries.values()] == ["failed", "sent"]
    box.play([], NOW + outbox.KEPT_S + 1)
    assert box.entries == {}


def test_what_one_node_has_claimed_is_left_to_it_until_it_must_have_died():
    entries, sent = {}, []
    for at in (0, 1, outbox.CLAIM_S - 1, outbox.CLAIM_S):
        entries, messages = Round([notice()], {}, SETTINGS, ["to[1]"], NOW + at).play(entries)
        sent.append(len(messages))
    assert sent == [1, 0, 0, 1]


def test_many_notices_of_a_kind_share_messages():
    sent = Box().play(map(notice, range(25)), NOW)
    assert [len(m.text.splitlines()) for m in sent if m.place == "to[1]"] == [10, 10, 5]
