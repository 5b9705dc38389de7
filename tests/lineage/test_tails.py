"""A block that the client takes off one turn and puts on the next is paid for once.

The reader in here knows nothing of how notes are made. It applies each in turn, as a model would.
"""

import json
import os
import re
from collections import Counter
from random import Random

import pytest

from permafrost.align import pins
from permafrost.align.plan import plan_for
from permafrost.config.schema import Config
from permafrost.dialects import bodies
from permafrost.dialects.client import identify
from permafrost.emulator.prose import sentences
from permafrost.emulator.replay import Place, Replay
from permafrost.lineage.loose import HELD_S
from permafrost.lineage.request import parse
from permafrost.providers import PROFILES
from permafrost.store.stores import stores_for
from tests.support.offline import Reloaded
from tests.support.rig import SATURDAY
from tests.support.scripted import DIALECTS, PLACES, place_for, record, reply, tool_run, user
from tests.support.tails import Attacher

FORMS = ("message", "system", "block", "appended", "ahead", "block ahead", "reminder", "stays")


class Line:
    """One key's requests, through the planner, the store and an emulated provider."""

    def __init__(self, folder, dialect, place=None, mode="aggressive", profile=None):
        self.dialect, self.place = dialect, place or place_for(dialect)
        self.provider = PLACES[self.place][0]()
        profile = profile or self.provider.profile
        plan = plan_for(mode, offered=profile.steps_for(dialect) & profile.steps)
        self.replay = Replay(plan, self.provider, SATURDAY)
        self.at = Place(plan, self.provider, profile)
        self.folder, self.now, self.usages = folder, 0, []
        folder.mkdir(exist_ok=True)
        self.store = stores_for(Config(state_dir=folder)).lineages

    def play(self, one):
        parsed = parse(
            body := bodies.read(one.body.encode(), one.target), identify({}, body.prompt)
        )
        self.replay.table.opening, self.replay.table.root = (
            parsed.head.opening,
            parsed.ancestry.root,
        )
        played = self.replay.play_at(self.at, one)
        self.answer, self.verdict = played.answer, played.verdict
        self.store.save(self.verdict.snapshot)
        self.usages.append(self.answer.usage)
        return self.answer

    def send(self, turns):
        self.now += 20
        return self.play(record(self.dialect, self.place, "Be good.", turns, self.now))

    def restart(self):
        self.store.close()
        self.replay.table = Reloaded(self.store, b"")

    @property
    def missed(self):
        return sum(usage.miss + usage.write for usage in self.usages) / len(self.usages)

    def stored(self):
        self.store.close()
        return b"".join(path.read_bytes() for path in self.folder.glob("lineages.db*"))


def strings(value):
    if isinstance(value, dict | list):
        for name, inner in sorted(value.items()) if isinstance(value, dict) else enumerate(value):
            yield from strings(inner) if name not in ("type", "role") else ()
    elif isinstance(value, str):
        yield value


def read(answer):
    turns = next(
        answer.request[n] for n in ("messages", "input", "contents") if n in answer.request
    )
    return "\n".join(strings(turns))


def believed(text):
    lines, holds = Counter(), True
    for line in text.split("\n"):
        if line.endswith("is replaced by what follows."):
            lines, holds = Counter(), True
        elif line.endswith("is withdrawn.") or " holds again" in line:
            holds = " holds again" in line
        elif line.startswith("= - fact"):
            (old,) = [
                one for one in +lines if re.sub(r"\d+", "", one) == re.sub(r"\d+", "", line[2:])
            ]
            lines.update({old: -1, line[2:]: 1})
        elif said := re.fullmatch("(?:([-+]) )?(- fact.*)", line):
            lines[said[2]] += -1 if said[1] == "-" else 1
    return {line: count for line, count in lines.items() if count and holds}


class Agent:
    """It attaches its facts in one of the FORMS. `stays` leaves them on a prompt as it works."""

    def __init__(self, dialect, form, facts=40):
        self.dialect, self.form, self.steps, self.serial = dialect, form, [], 0
        self.facts = [self.fact() for _ in range(facts)]
        self.is_attached, self.kept = True, ""
        self.say()

    def fact(self):
        self.serial += 1
        return f"- fact {self.serial} é😀\\n: {sentences(f'fact {self.serial}', 30)}"

    def say(self):
        self.serial += 1
        self.steps.append(("say", f'Typed é😀\\n "secret {self.serial}".\n<context>\nSo?'))
        self.kept = None

    def work(self):
        self.serial += 1
        self.steps.append(("work", f"Output {self.serial}. {sentences('output', 1100)}"))

    @property
    def block(self):
        tag = "system-reminder" if self.form == "reminder" else "context"
        return "\n".join([f"<{tag}>", *self.facts, f"</{tag}>"]) * self.is_attached

    def turns(self):
        if self.kept is None or self.form != "stays":
            self.kept = self.block
        prompts = [n for n, (kind, _) in enumerate(self.steps) if kind == "say"]
        holder = prompts[-1] if self.form == "stays" else len(self.steps) - 1
        return [
            turn
            for n, step in enumerate(self.steps)
            for turn in self._step(n, *step, self.kept * (n == holder))
        ]

    def _step(self, number, kind, text, block):
        dialect, form, texts, more = self.dialect, self.form, [text], []
        if block and form in ("appended", "ahead") and (kind == "say" or dialect != "gemini"):
            texts = [f"{text}\n\n{block}" if form == "appended" else f"{block}\n\n{text}"]
        elif block and form == "system" and dialect != "gemini":
            more = [{"role": "system", "content": block}]
        elif block and (form in ("message", "system") or kind == "work"):
            more = user(dialect, block)
        elif block:
            texts = [block, text] if form == "block ahead" else [text, block]
        if kind == "work":
            return tool_run(dialect, number, texts[0]) + more
        return reply(dialect, f"Reply {number}.") * bool(number) + user(dialect, *texts) + more


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_the_agent_as_written_misses_no_more_than_the_one_split_by_hand(
    dialect, restarts, tmp_path
):
    direct, line = Line(tmp_path / "direct", dialect, mode="off"), Line(tmp_path, dialect)
    for one in Attacher(dialect, "split", own_message=restarts).records():
        direct.play(one)
    for number, one in enumerate(Attacher(dialect, own_message=restarts).records()):
        if restarts and number == 2:
            line.restart()
        line.play(one)
    assert line.missed <= 1.2 * direct.missed
    assert line.verdict.miss is None
    assert line.verdict.saved_tokens > 2500


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 100)) // 2))
def test_prompts_are_append_only_and_true_whatever_becomes_of_the_tail(seed, tmp_path):
    chance, dialect, form = Random(seed), DIALECTS[seed // 8 % 4], FORMS[seed % 8]
    engine = PROFILES["llamacpp"] if seed // 32 % 2 and dialect != "gemini" else None
    line, agent = Line(tmp_path, dialect, profile=engine), Agent(dialect, form)
    sent, prompts = [""], 0
    for _ in range(10):
        answer = line.send(turns := agent.turns())
        text = read(answer)
        assert believed(text) == Counter(re.findall("^- fact.*", agent.kept, re.MULTILINE))
        assert all(words in text for _, words in agent.steps)
        assert text.startswith(sent[-1]), line.verdict.miss
        if chance.random() < 0.2:
            assert read(line.send(turns)) == text
        sent.append(text)

        is_known = line.verdict.snapshot.pins.has_tail
        agent.facts[0] = re.sub(r"\d+", str(chance.randrange(1000, 1003)), agent.facts[0])
        match chance.choice(["change", "grow", "shrink", "move", "vanish", "restart", "rewind"]):
            case "change":
                agent.facts[chance.randrange(len(agent.facts))] = agent.fact()
            case "grow":
                agent.facts.insert(chance.randrange(len(agent.facts)), agent.fact())
            case "shrink" if is_known:
                del agent.facts[chance.randrange(1, len(agent.facts) + 1) :]
            case "move":
                agent.facts.append(agent.facts.pop(0))
            case "vanish" if is_known:
                agent.is_attached = not agent.is_attached
            case "restart" if is_known:
                line.restart()
            case "rewind" if prompts > 2 and agent.steps[-1][0] == "say":
                del agent.steps[-1], sent[-1]
                agent.say()
                continue
        agent.work() if chance.random() < 0.4 else agent.say()
        prompts += agent.steps[-1][0] == "say"
    assert b"secret" not in line.stored()


def second_turn(folder, first, second, dialect="chat"):
    line = Line(folder, dialect)
    line.send(first)
    return line, read(line.send(second))


PASTED = "\n".join(f"secret line {n}: {sentences(f'pasted {n}', 40)}" for n in range(40))
TASK, REPLY = user("chat", "Fix it."), reply("chat", "Done.")
NO_TAILS = {
    "withdrawn": (TASK + user("chat", PASTED), TASK + REPLY + user("chat", "So.", "And so.")),
    "edited": (user("chat", f"Fix it.\n{PASTED}"), TASK + REPLY + user("chat", "So.")),
    "said again": (TASK + user("chat", PASTED), TASK + REPLY + user("chat", PASTED)),
    "rewound": (TASK + REPLY + user("chat", "A", PASTED), TASK + REPLY + user("chat", "B", PASTED)),
    "left": (user("chat", "A", PASTED), user("chat", "A", PASTED) + REPLY + user("chat", PASTED)),
    "with more": (
        user("chat", "Fix it.", "Take this back.", PASTED),
        TASK + REPLY + user("chat", "So.", PASTED),
    ),
}


@pytest.mark.parametrize("case", NO_TAILS)
def test_what_a_user_withdraws_or_repeats_is_no_tail(case, tmp_path):
    first, second = NO_TAILS[case]
    line, text = second_turn(tmp_path, first, second)
    assert text.endswith("\n".join(strings(second)))
    assert text.count(PASTED) == json.dumps(second).count("secret line 0:")
    assert b"secret" not in line.stored()


@pytest.mark.parametrize("spelling", ["My secret.\n{}", "{}\nMy secret."])
def test_words_that_come_to_share_the_tails_block_are_not_stored(spelling, tmp_path):
    agent, line = Agent("chat", "message"), Line(tmp_path, "chat")
    for _ in range(2):
        line.send(agent.turns())
        agent.work()
    text = read(line.send([*agent.turns()[:-1], *user("chat", spelling.format(agent.block))]))
    assert "My secret." in text
    assert b"secret" not in line.stored()


@pytest.mark.parametrize(
    ("steps", "note"),
    [
        ("Build. Ship. Test. Tag.", '- Ship.\n@ just before "Test."\n+ Ship.'),
        ("Test. Ship. Tag. Build.", "- Build.\n@ at the end\n+ Build."),
        ("Lint. Build. Test. Tag.", '- Ship.\n@ just before "Build."\n+ Lint.'),
        ("Build. Test. Sign. Tag.", "- Ship.\n+ Sign."),
    ],
    ids=["swapped", "moved to the end", "added elsewhere", "replaced in place"],
)
def test_a_note_places_a_line_that_is_not_where_the_withdrawn_one_was(steps, note, tmp_path):
    line, notes = Line(tmp_path, "chat"), [sentences(f"note {n}", 60) for n in range(40)]
    was, now = ("\n".join([*notes, *said.split()]) for said in ("Build. Test. Ship. Tag.", steps))
    line.send(user("chat", "Go.", was))
    turns = user("chat", "Go.") + reply("chat", "Done.") + user("chat", "Again.", now)
    assert note in read(line.send(turns))


def test_a_tail_of_two_messages_is_pinned_part_by_part(tmp_path):
    agent, line, last = Agent("chat", "message"), Line(tmp_path, "chat"), ""
    for turn in range(4):
        clock = {"role": "system", "content": f"It is 10:0{turn // 2}."}
        text = read(line.send([*agent.turns(), clock]))
        assert (text.startswith(last), text.count(agent.block)) == (True, 1)
        last = text
        agent.say()
    notes = [turn for turn in line.answer.request["messages"] if "10:01" in str(turn)]
    assert [turn["role"] for turn in notes] == ["system"]


def test_a_short_tail_is_left_alone_unless_work_is_billed_again_behind_it(tmp_path):
    for form, copies in (("block", 1), ("stays", 1)):
        agent, line = Agent("messages", form, facts=2), Line(tmp_path / form, "messages")
        for step in (agent.work, agent.say, agent.work, agent.say, agent.work):
            text = read(line.send(agent.turns()))
            step()
        assert text.count(agent.block) == copies
        assert text.endswith(agent.block) == (form == "block")


@pytest.mark.parametrize("loss", ["restart", "pause"])
def test_if_the_first_copy_is_no_longer_held_the_second_is_pinned(loss, tmp_path):
    agent, line = Agent("chat", "appended"), Line(tmp_path, "chat")
    line.send(agent.turns())
    assert b"- fact" not in line.stored()
    line.restart() if loss == "restart" else line.replay.table.expire(line.now + HELD_S + 1)
    agent.work()
    second = read(line.send(agent.turns()))
    agent.work()
    assert second.index("Output") < second.index(agent.block)
    assert read(line.send(agent.turns())).startswith(second)


def test_notes_that_have_piled_up_are_dropped_and_the_tail_is_pinned_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(pins, "MAX_NOTES", 3)
    agent, line, last, extended = Agent("chat", "block"), Line(tmp_path, "chat"), "", []
    for _ in range(7):
        text = read(line.send(agent.turns()))
        assert believed(text) == Counter(agent.facts)
        extended.append(text.startswith(last))
        last, agent.facts[0] = text, agent.fact()
        agent.say()
    assert extended == [True, True, True, True, False, True, True]


@pytest.mark.parametrize("own", ["none", "on the tail", "automatic", "on the system prompt"])
def test_where_text_may_not_move_the_marker_goes_ahead_of_the_block(own, tmp_path):
    line, marker = Line(tmp_path, "messages", "anthropic"), {"type": "ephemeral", "ttl": "1h"}
    agent = Attacher("messages", model=PLACES["anthropic"][1], own_message=False)
    for turn in range(8):
        body = agent.request()
        body["system"] = [{"type": "text", "text": body["system"]}]
        holders = {"on the tail": body["messages"][-1]["content"][-1], "automatic": body}
        holders["on the system prompt"] = body["system"][0]
        holders.get(own, {})["cache_control"] = marker
        one = agent.records(1, 20 * turn)[0]
        answer = line.play(type(one)(one.t, "POST", one.path, [], json.dumps(body), one.reply))
        assert read(answer).replace("\n1h", "") == "\n".join(strings(body["messages"])).replace(
            "\n1h", ""
        )
    before, last = line.usages[-2:]
    assert last.hit == before.hit + before.write > 2000
    assert last.write < 500


def test_the_history_ahead_of_a_tail_that_stayed_during_long_work_is_still_found(tmp_path):
    line, agent = Line(tmp_path, "messages", "anthropic"), Agent("messages", "stays")
    for step in [*[agent.work] * 4, agent.say, *[agent.work] * 11, agent.say, agent.say]:
        line.send(agent.turns())
        step()
    assert line.usages[-1].hit > 1024


def test_a_rewind_to_a_turn_that_was_forgotten_keeps_its_pins(tmp_path):
    line, records = Line(tmp_path, "messages"), Attacher("messages").records(7)
    snapshots = []
    for one in records:
        line.play(one)
        snapshots.append(line.verdict.snapshot)
    line.replay.table.forget(snapshots[0].key)
    for kept in (snapshots[1], snapshots[6]):
        line.replay.table.add(kept)
    line.play(records[4])
    assert line.verdict.snapshot.pins.sent == snapshots[1].pins.sent
    assert line.usages[-1].hit > line.usages[0].prompt
