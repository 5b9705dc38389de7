import json

import pytest
from msgspec.structs import replace
from pytest_twisted import ensureDeferred

from permafrost.align import lines, rule_settings
from permafrost.align.credit import CHANGED_VALUE, Credit, Source
from permafrost.align.rules import SHIPPED, restored
from permafrost.align.wording import has_a_home, reminder
from permafrost.config.schema import Config
from permafrost.doctor.credits import MAX_SOURCES, Credits
from permafrost.emulator.agent import text
from permafrost.lineage import redaction
from permafrost.settings.reader import ConfigError, read_file
from tests.support import released
from tests.support.offline import Bench, session
from tests.support.prompts import NUDGE

SKILLS = "The following skills are available for use with the Skill tool:\n\n- pdf: Reads."
REWORDED = "You can use these skills:\n\n- pdf: Reads.\n\nAnd writes.\n- xls: Sums."
OWN_NUDGE = "{tidy: {kind: nudge, starts: 'Remember to tidy up\\..*', words: to tidy up}}"


@pytest.fixture
def rules(tmp_path):
    def read(setting):
        (tmp_path / "config.yaml").write_text(f"rules: {setting}\n")
        return read_file(Config, tmp_path / "config.yaml", {}).rules_in_force

    return read


def known(rules, text):
    sections = list(rules.sections(text))
    assert "".join(section for _, section in sections) == text
    return [(rule.name, section) for rule, section in sections if rule]


def test_every_shipped_rule_would_be_accepted_from_an_operator(rules):
    names = [name for name, rule in rule_settings.SHIPPED.items() if rule.kind == "section"]
    assert rules(json.dumps({name: {} for name in [*names, "todo-nudge"]})) == SHIPPED


def test_a_rule_is_added_replaced_or_switched_off_by_name(rules):
    both = f"é\n{SKILLS}\n\nProse:\n\n{REWORDED}"
    assert known(SHIPPED, both) == [("skills", SKILLS)]
    added = rules("{new: {like: skills, starts: 'You can use these skills:'}}")
    assert known(added, both) == [("skills", SKILLS), ("new", REWORDED)]
    old, new = (rule for rule, _ in added.sections(both) if rule)
    assert (new.name, new.source, new.moves_from) == ("new", old.source, "opening")
    assert known(rules("{skills: {starts: 'You can use .*'}}"), both) == [("skills", REWORDED)]
    assert known(rules("{skills: OFF}"), both) == known(rules("none"), both) == []
    assert known(rules("{mine: {starts: 'The following .*'}}"), SKILLS)[0][0] == "mine"


def test_a_pattern_keeps_its_spaces_and_never_leaves_its_line(rules):
    own = rules("{ticket: {starts: '  Ticket: [^x]*', continues: '(?s)\\s*- .*'}}")
    found = known(own, "Ticket: 1\n  Ticket: 2\n - a\n\n - b")
    assert found == [("ticket", "  Ticket: 2\n - a")]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("nothing", "rules cannot be 'nothing'"),
        ("{skils: off}", "rules.skils is no shipped rule. Did you mean 'skills'"),
        ("{skils: {starts: a}}", "rules.skils: the name is nearly"),
        ("{mine: {like: skills}}", "rules.mine.* lacks starts"),
        ("{mine: {like: skill, starts: a}}", "rules.mine: no shipped rule is named 'skill'"),
        ("{mine: {starts: 'a('}}", "rules.mine: starts is not a valid pattern: missing \\)"),
        ("{mine: {starts: a, needs: '(?!b)'}}", "rules.mine: needs .* no look-ahead"),
        ("{mine: {starts: 'a\\nb'}}", "rules.mine: starts is matched against one line"),
        ("{mine: {starts: 'a\\C*'}}", "rules.mine: starts is matched against one line"),
        ("{mine: {starts: '.+', shared: true}}", "rules.mine: starts fits a blank line or any"),
        ("{mine: {starts: 'a\\pL{50}'}}", "rules.mine: starts is too large"),
        ("{mine: {starts: a, chnage: data}}", "rules.mine.chnage. Did you mean 'change'"),
        ("{mine: {starts: a, kind: nudge}}", "rules.mine: a nudge needs `words`"),
        ("{hook-output: off}", "rules.hook-output guards privacy"),
        ("{attachment: {starts: a}}", "rules.attachment guards privacy"),
        ("{git-status: {shared: true}}", "rules.git-status: this text is personal"),
    ],
)
def test_a_bad_rule_is_refused_by_name_and_cause(rules, setting, cause):
    with pytest.raises(ConfigError, match=f"line 1: .*{cause}"):
        rules(setting)


@pytest.mark.parametrize(
    "setting",
    [
        "none",
        "{git-status: off, memory: off, claude-md: {starts: Nothing}}",
        "{all: {starts: 'Rules.*', continues: '.*', shared: true, after_hooks: true}}",
    ],
)
@pytest.mark.parametrize(
    "personal",
    [
        "gitStatus: This is the git status at the start of the conversation.",
        "Contents of m.md (user's auto-memory):",
        "Contents of /srv/CLAUDE.md (project instructions):",
        "Contents of a.md (user's private project instructions):",
        "SessionStart hook success: a token",
        "See /home/ana/notes",
    ],
)
def test_no_config_makes_personal_text_shared(rules, setting, personal):
    assert rules(setting).personal_from(f"Rules é\n{personal}\nMore") == len("Rules é\n")


def test_the_text_of_a_new_rule_is_personal_unless_it_says_otherwise(rules):
    assert rules("{t: {starts: 'Ticket .*'}}").personal_from("A\nTicket 1") == 2
    assert rules("{t: {starts: 'Ticket .*', shared: true}}").personal_from("A\nTicket 1") == 10


def test_only_the_clients_own_examples_are_nobodys_home():
    assert not has_a_home("cd /Users/name/My Documents")
    assert has_a_home("cd /Users/name/My Documents /Users/ana") and has_a_home("C:\\Users\\ana")


@pytest.mark.parametrize(
    "piece",
    ["a", "\n", "```a\n", "<available_skills>\n", "Open\n", f"{SKILLS}\n\n", "Stop hook said:\n"],
)
def test_the_work_on_any_text_is_bounded(rules, piece, monkeypatch):
    """A pattern that would backtrack for ever, and sections that never close."""
    own = rules("{a: {starts: '(a+)+b'}, b: {starts: Open, continues: '.*', ends_with: Shut}}")
    own.compile()
    kind, spans = type(lines.compiled("a")), []
    match = kind._match

    def counting(self, anchor, data, *span):
        spans.append(span)
        return match(self, anchor, data, *span)

    monkeypatch.setattr(kind, "_match", counting)
    known(own, piece * (100_000 // len(piece)))
    assert 0 < len(spans) < 3 * lines.MAX_STEPS


def test_what_lies_beyond_the_bound_is_personal():
    text = "```\n```\n" * 100 + SKILLS
    assert (known(SHIPPED, text), SHIPPED.personal_from(text)) == ([], 0)


def test_the_nudge_that_stored_hashes_skip_never_changes():
    rule = SHIPPED.definitions["todo-nudge"]
    assert (rule.starts, rule.continues, rule.also, rule.words) == (
        r"The (?:task tools haven't|TodoWrite tool hasn't) been used recently\. .{0,600}"
        r"ignore if not applicable\.?"
        r"(?: Make sure that you NEVER mention this reminder to the user\.?)? *",
        "",
        (),
        "been used recently",
    )
    assert restored(b"") is SHIPPED


def test_stored_text_is_restored_whatever_rules_it_was_stored_under(rules):
    block = text(reminder(f"Unknown é\n\n{SKILLS}"))
    opening = json.dumps([{"role": "user", "content": [block]}], separators=(",", ":")).encode()
    for born_with in (SHIPPED, rules("none")):
        stored = redaction.redacted(opening, "key", rules=born_with)
        assert (b"pdf" in stored) == (born_with is SHIPPED)
        assert redaction.restored(stored, "key", opening, restored(born_with.stored)) == opening


def nudged(agent):
    for words in (NUDGE, "Remember to tidy up."):
        agent.history.append({"role": "system", "content": [text(words)]})


@pytest.mark.parametrize(("first", "later"), [("{}", "none"), ("none", "{}"), ("{}", OWN_NUDGE)])
def test_a_change_of_rules_applies_only_to_new_conversations(rules, first, later):
    def talk(change):
        bench, agent = Bench(), session(layout="legacy")
        bench.replay.rules = rules(first)
        bench.work(agent)
        nudged(agent)
        bench.step(agent, 0)
        bench.replay.rules = rules(later if change else first)
        agent.workspace.date = "2026-12-23"
        agent.resume("And on.")
        nudged(agent)
        going_on, other = bench.step(agent).prompt, session(name="new", task="Another.")
        bench.work(other)
        nudged(other)
        return going_on, bench.step(other).prompt

    (going_on, new), (unchanged, old) = talk(True), talk(False)
    assert going_on == unchanged and new != old


@ensureDeferred
async def test_a_conversation_keeps_its_rules_through_a_restart_with_others(rig):
    rig.emulate()
    rig.write_config(f"rules: {OWN_NUDGE}\n")
    rig.start_from_file()
    agent = session(layout="legacy")
    await rig.play(agent.step(0))
    nudged(agent)
    for _ in range(4):  # so that a bookmark passes over the nudges
        before = await rig.play(agent.step(0))
        assert "tidy up" not in before.prompt and NUDGE not in before.prompt
    await rig.stop()
    rig.write_config("rules: none\n")
    rig.start_from_file()
    agent.workspace.date = "2026-12-23"
    agent.resume("And on.")
    after = await rig.play(agent.step(0))
    assert after.prompt.startswith(before.prompt)
    assert "2026-12-23" in after.prompt.removeprefix(before.prompt)


@ensureDeferred
async def test_a_reload_applies_a_rule_and_the_list_gives_each_its_saving(rig):
    async def listed():
        report = await rig.admin("rules")
        assert "dev1" not in json.dumps(report)
        return {row.pop("name"): row for row in report["recognised"]}

    def with_ticket(record, number):
        body = json.loads(record.body)
        body["system"].append(text(f"Ticket: {number}"))
        return replace(record, body=json.dumps(body))

    rig.emulate()
    rig.write_config()
    rig.start_from_file()
    assert "ticket" not in await listed()
    rig.write_config("rules: {ticket: {starts: 'Ticket: .*'}, skills: off}\n")
    await rig.admin("reload", {})
    agent = session()
    first = await rig.play(with_ticket(agent.step(0), "open"))
    second = await rig.play(with_ticket(agent.step(0), "closed by Ana"))
    await rig.settled(2)
    assert second.prompt.startswith(first.prompt)
    rows = await listed()
    ticket = rows["ticket"]
    assert (ticket["state"], ticket["heads"], ticket["requests"]) == ("added", 1, 2)
    assert first.usage.prompt / 2 < ticket["saved_tokens"] <= first.usage.prompt
    assert (rows["skills"]["state"], rows["skills"]["heads"]) == ("off", 0)


def test_the_figures_are_bounded_and_add_up():
    credits = Credits()
    for number in range(2 * MAX_SOURCES):
        credits.add(Credit(acted=frozenset({Source("wording", f"r{number}")})), 0)
    credits.add(Credit(acted=frozenset({Source("wording", "date"), CHANGED_VALUE})), 100)
    rows = list(credits.report(SHIPPED))
    assert sum(row["requests"] for row in rows) == MAX_SOURCES
    assert [row["saved_tokens"] for row in rows if row["saved_tokens"]] == [50, 50]


@ensureDeferred
async def test_conversations_stored_before_there_were_rules_keep_the_shipped_ones(rig):
    expected = released.unpack(rig)
    rig.start_for_org("rules: none\n")
    await released.check_conversations_go_on(rig, expected)
