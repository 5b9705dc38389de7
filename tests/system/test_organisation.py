"""One person's time at an organisation, on one node with SQLite and on two with PostgreSQL."""

from tests.support.processes import in_a_namespace, need_client
from tests.support.signing_in import need_provider

ANA, LEE = "ana@example.com", "lee@example.com"


def test_from_sign_in_through_a_task_and_a_budget_to_removal(tmp_path, postgres):
    need_client("claude")
    need_provider()
    database = postgres.new_database()
    found = in_a_namespace("tests.support.organisation", tmp_path, database, HOME=str(tmp_path))
    for nodes, seen in ((1, found["sqlite"]), (2, found["postgres"])):
        assert f"as {ANA} (developer, Platform)" in seen["login"]
        assert seen["lapsed"] == [401] * nodes
        assert seen["task"] == ["Rounded.", "total = round(cents)\n"]
        (row,) = seen["report"]
        assert (row["developer"], row["team"]) == (ANA, "Platform")
        assert row["project"].endswith("acme/shop")
        assert row["requests"] >= 5 and row["cost_usd"] > 0

        assert seen["over"] == [402] * nodes
        (notice,) = seen["notices"]
        assert ANA in notice["message"] and "budget" in notice["message"]
        assert seen["raised"] == [200] * nodes

        assert seen["removed"] == [401] * nodes
        complaint, statuses = seen["helper"]
        assert "sign-in has ended" in complaint and statuses == [401] * nodes

        audit = [line for line in seen["audit"] if line["actor"] != "(service)"]
        assert [(line["actor"], line["role"], line["action"]) for line in audit] == [
            ("(sign-in)", "admin", "developer_set"),
            (ANA, "developer", "signed_in"),
            ("(sign-in)", "admin", "developer_set"),
            (LEE, "lead", "signed_in"),
            ("(admin token)", "admin", "developer_set"),
            (LEE, "lead", "developer_set"),
            (ANA, "developer", "sign_in_ended"),
        ]
        assert audit[1]["subject"] == audit[-1]["subject"] == row["key"]
        amounts = [float(audit[5][side]["daily_usd"]) for side in ("was", "details")]
        assert amounts == [0.000001, 20]
