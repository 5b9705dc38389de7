"""What is learned from heads, what it gives away, and what one key can do to it."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from permafrost.align.head import head_of
from permafrost.align.observed import observe
from permafrost.align.rules import SHIPPED
from permafrost.dialects import bodies
from permafrost.dialects.targets import DIALECTS, Target
from permafrost.learning import lessons, values, varying
from permafrost.learning.learned import Entries, File, Observed, Text
from permafrost.learning.learner import learn
from permafrost.learning.lessons import TRIES, InMemory, size_of
from permafrost.learning.sighting import Teacher, sight
from permafrost.learning.summary import summarise
from tests.support.offline import Bench
from tests.support.rig import SATURDAY

PROSE = "Review the change with care, and say what you would do differently and why.\n" * 4
TEAM_FILE, OTHER_FILE = f"Use tabs.\n{PROSE}", f"Use spaces.\n{PROSE}"
BUILT_IN = [f"- {name}: Does that." for name in "abcdef"]


class Group:
    def __init__(self):
        self.kept, self.now = InMemory(), 0

    def show(self, key, observed, developer=None, group="org", model="flash", role="teach"):
        self.now += 1
        teacher = Teacher(b"secret", group, developer or key, key, model)
        return learn(self.kept, sight(observed, teacher), self.now, role)

    def text(self, key, text, **options):
        return lifted(self.show(key, Observed((Text(text, text),)), **options))

    def body(self, key, body, dialect="messages"):
        prompt = bodies.read(
            json.dumps(body).encode(), Target("", dialect, DIALECTS[dialect], "m")
        ).prompt
        return lifted(self.show(key, observe(head_of(prompt), SHIPPED, SATURDAY)))

    def entries(self, key, *extra, **options):
        entries = (*extra, *BUILT_IN)
        learned = self.show(key, Observed(lists=(Entries("skills", entries),)), **options)
        return learned.shared, learned.personal

    def files(self, key, *files, place="", **options):
        learned = self.show(key, Observed(files=files, place=place), **options)
        return [learned.shares(file.text) for file in files]

    def forget(self, key):
        self.kept.drop(own := self.kept.of_key(key))
        self.kept.put([left for lesson in own if (left := lesson.forgotten())])


def lifted(learned):
    return {line[start:end] for line, spans in learned.lines for start, end in spans}


def message(system, first="Fix it.", tool="Runs a command."):
    tools = [{"name": "run", "description": tool, "input_schema": {"type": "object"}}]
    return {"system": system, "tools": tools, "messages": [{"role": "user", "content": first}]}


def numbered(numbers):
    return PROSE + "".join(f"Step {'x' * n} takes {v} turns.\n" for n, v in enumerate(numbers))


@pytest.mark.parametrize(
    ("line", "one", "other"),
    [
        ("Pull request: #%s", "99", "1204"),
        ("Logs are at %s.", "https://ci.example.invalid/a?b=c", "https://ci.example.invalid/7"),
        ("<run>%s</run>", "0b1f7c1e-8a52-4c0e-9d57-1f0c6a5e7b11", "deadbeef"),
        ("[nonce=%s] Go on.", "qwzx", "a8Hk2"),
        ("Write only under `%s`, please.", "/mnt/jobs/a", r"D:\jobs\b"),
        ("You are working with %s today.", "Ana María López", "Émile"),
        ("Branch: %s\r", "main", "fix/tax-rounding"),
        ("%s", "kqzvbnalte", "owjfmdyxre"),
        ("[%s] You review code.", "HTZKWQPD", "BMXOVJAC"),
        ("It goes from %s into trunk.", "docs", "tidy-up"),
        ("It was opened by %s today.", "ana", "bo"),
        ("Title: %s", "Fix it", "Bump 3 packages, and drop the `old` API"),
        ("<title>%s</title>", "fix it", "Drop the old API"),
        ("Review #7: %s\r", "fix it", "Drop the old API"),
        ('Review change 7, "%s", at once.', "fix it", "Drop the old API"),
        ("Write to %s, and wait.", "ana@example.invalid", "bo@example.invalid"),
    ],
)
def test_the_second_text_teaches_and_is_the_first_to_gain(line, one, other):
    group, text = Group(), f"{line}\n{PROSE}The freeze began on 2024-03-01, with version 4.2."
    assert group.text("ana", text % one) == set()
    assert group.text("bo", text % other) == {other}
    assert group.text("ana", text % one) == {one}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("You must never push.", "You must always push."),
        ("You must NEVER push.", "You must ALWAYS push."),
        ("Rule: never push", "Rule: always push"),
        ("- Never push.", "- Always push."),
        ("Pushing is permitted here.", "Pushing is forbidden here."),
        ("Job 1 is read-only.", "Job 2 is read-write."),
        ("Job 1.", "Job 2.\nBe brief."),
    ],
)
def test_other_words_are_no_value(one, other):
    group = Group()
    assert group.text("ana", PROSE + one) | group.text("bo", PROSE + other) == set()


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        ("messages", lambda text: message(text + PROSE)),
        ("messages", lambda text: message([{"type": "text", "text": t} for t in (text, PROSE)])),
        ("messages", lambda text: message(f"{text}{PROSE * 9}".replace("Run", "Go"), tool=text)),
        (
            "messages",
            lambda text: message("", f"<system-reminder>\n{text}{PROSE}</system-reminder>"),
        ),
        ("chat", lambda text: {"messages": [{"role": "system", "content": text + PROSE}]}),
        ("responses", lambda text: {"instructions": text + PROSE, "input": "Hi."}),
        (
            "gemini",
            lambda text: {
                "systemInstruction": {"parts": [{"text": text + PROSE}]},
                "contents": [{"role": "user", "parts": [{"text": "Hi."}]}],
            },
        ),
    ],
)
def test_every_part_of_a_head_is_learned_from(dialect, body):
    group = Group()
    group.body("ana", body("Run 7 of job a1.\n"), dialect)
    learned = group.body("bo", body("Run 812 of job b22.\n"), dialect)
    assert learned == {"812", "b22"}


def test_what_shape_explains_is_left_to_it():
    def system(name, files, job):
        status = "".join(f" M src/{name}{n}.py\n" for n in range(files))
        return f"{PROSE}Your working directory is /home/{name}/shop\n\n{status}\nJob: {job}"

    group = Group()
    group.body("ana", message(system("ana", 3, 1)))
    assert group.body("bo", message(system("bo", 5, 1))) == set()
    assert group.body("cy", message(system("cy", 4, 2))) == {"2"}


@pytest.mark.parametrize(
    "opening",
    [
        "%s",
        "<system-reminder>\nSessionStart hook success: %s</system-reminder>",
        "<system-reminder>\nResult of calling the Read tool:\n%s</system-reminder>",
        "<system-reminder>\nContents of /home/ana/.claude/CLAUDE.md (user's private global "
        "instructions for all projects):\n%s</system-reminder>",
    ],
)
def test_tasks_attachments_hook_output_and_personal_files_teach_nothing(opening):
    group = Group()
    for pin in (1, 2):
        assert group.body("ana", message(PROSE, opening % f"{PROSE}PIN: {pin}\n")) == set()
    assert summarise(group.kept.all()).texts_that_vary == 0


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Customer: %s", {}),
        (PROSE + "Job %s", {"group": "x"}),
        (PROSE + "Job %s", {"model": "pro"}),
    ],
)
def test_a_lone_line_another_group_and_another_model_are_not_compared(text, options):
    group = Group()
    group.text("ana", text % "a1")
    assert group.text("bo", text % "b2", **options) == set()
    assert group.text("ana", text % "c3") == {"c3"}


@given(st.integers(10_000, 10_003), st.integers(10_000, 10_003), st.booleans())
@settings(max_examples=25)
def test_a_right_guess_at_an_id_is_treated_as_a_wrong_one(secret, guess, taught):
    group, text = Group(), PROSE + "Account: %d\nTry: %d"
    group.text("ana", text % (secret, 1))
    if taught:
        group.text("ana", text % (secret, 2))
    assert group.text("eve", text % (guess, 3)) == {str(guess), "3"}


@pytest.mark.parametrize("forgets", [False, True])
def test_a_key_has_only_a_few_tries_however_it_hides_them(forgets):
    """Each guess is among so many changes that a wrong one is too much to learn."""
    group, limit = Group(), varying.KEY_LINES
    group.text("ana", numbered([0] * limit + [TRIES]))
    for guess in range(TRIES + 2):
        assert group.text("eve", numbered([100 + guess] * limit + [guess])) == set()
        if forgets:
            group.forget("eve")


@given(st.lists(st.tuples(st.lists(st.integers(0, 29), max_size=20), st.booleans()), max_size=12))
@settings(max_examples=40)
def test_a_misleading_key_causes_few_changes_and_undoes_none(heads):
    group, forms = Group(), []

    def honest(job):
        text = numbered(range(30)) + f"Job {job}"
        return group.text("ana", text) - {str(job)}, str(job) in group.text("bo", text)

    group.text("ana", numbered(range(30)) + "Job 100")
    forms.append(honest(101))
    for job, (changed, forgets) in enumerate(heads, 102):
        group.text("eve", numbered(job if n in changed else n for n in range(30)) + "Job 1")
        if forgets:
            group.forget("eve")
        forms.append(honest(job))
        assert forms[-1][1]
        assert forms[-2][0] <= forms[-1][0]
    assert len({frozenset(form) for form, _ in forms}) <= 1 + TRIES
    assert len(forms[-1][0]) <= varying.KEY_LINES


def test_a_misleading_first_head_does_not_stop_the_group_learning():
    group = Group()
    group.text("eve", numbered([77] * 30) + "Job 0")
    assert group.text("ana", numbered(range(30)) + "Job 100") == set()
    assert group.text("bo", numbered(range(30)) + "Job 101") == {"101"}


def test_a_key_makes_room_only_among_its_own_lessons(monkeypatch):
    monkeypatch.setattr(lessons, "KEY_BYTES", 3000)
    monkeypatch.setattr(lessons, "GROUP_BYTES", 4500)
    group = Group()
    group.text("ana", PROSE + "Job 1")
    for key in ("eve", "mal"):
        for number in range(30):
            group.text(key, f"{PROSE}{'z' * number} 1")
    assert 2000 < size_of(group.kept.of_key("eve")) <= 3000
    assert size_of(group.kept.all()) <= 4500
    assert len(group.kept.of_key("ana")) == 1
    assert group.text("eve", PROSE + "Job 2") == {"2"}


def test_what_cannot_be_recorded_is_not_compared(monkeypatch):
    group = Group()
    group.text("ana", PROSE + "Job 1")
    assert group.text("eve", PROSE + "Job 2", role="read") == set()
    assert group.text("eve", PROSE + "Job 2", role="try") == {"2"}
    monkeypatch.setattr(lessons, "ALL_BYTES", size_of(group.kept.all()))
    assert group.text("eve", PROSE + "Job 2") == set()
    assert group.kept.of_key("eve") == []


def test_nodes_that_learn_at_once_agree_on_all_that_either_learned():
    nodes, text = [Group(), Group()], PROSE + "Job %d\nShard %d"
    for node, key, seen in zip(nodes, ("bo", "cy"), ((2, 5), (1, 6)), strict=True):
        node.text("ana", text % (1, 5))
        node.text(key, text % seen)
    nodes[0].kept.put(nodes[1].kept.all())
    assert nodes[0].text("ana", text % (1, 5), role="read") == {"1", "5"}


def test_lessons_hold_no_text_and_differ_between_groups():
    group, text = Group(), PROSE + "Ticket: SHOP-4471"
    observed = Observed((Text(text, text),), (File(TEAM_FILE),), (Entries("t", tuple(BUILT_IN)),))
    for name in ("one", "two"):
        group.show(name, observed, "ana", name)
    stored = msgspec.msgpack.encode(group.kept.all())
    assert not any(word in stored for word in (b"SHOP", b"Review", b"tabs", b"Does", b"ana"))
    one, two = (
        {part for lesson in group.kept.of_key(key) for part in (lesson.name, *lesson.seen)}
        for key in ("one", "two")
    )
    assert one
    assert one.isdisjoint(two)


@pytest.mark.parametrize("keys", [("ana", "bo", "cy", "ana"), ("ci",) * 4])
def test_from_the_second_list_on_only_what_is_common_is_shared(keys):
    group = Group()
    assert group.entries(keys[0], "- first: Mine.") == (set(), set())
    for number, key in enumerate(keys[1:]):
        assert group.entries(key, own := f"- own{number}: Mine.") == ({*BUILT_IN}, {own})


def test_an_entry_is_shared_by_most_developers_not_by_most_requests_and_stays_so():
    group, entry = Group(), "- deploy: Ships it."
    for key in ("ana", "bo", "cy"):
        group.entries(key)
    for number in range(9):
        assert entry in group.entries(f"key{number}", entry, developer="di")[1]
    assert [entry in group.entries(key, entry)[0] for key in ("ana", "bo")] == [False, True]
    for key in ("ed", "flo", "gus", "hal"):
        group.entries(key)
    assert entry in group.entries("bo", entry)[0]


def test_a_guess_at_one_developers_entry_is_not_confirmed_in_a_group():
    group, entry = Group(), "- merger: Plans it."
    group.entries("ana", entry)
    group.entries("bo")
    assert group.entries("eve", entry) == ({*BUILT_IN}, {entry})


def test_a_key_whose_lists_keep_changing_changes_anothers_once():
    group, forms = Group(), set()
    for left_out in range(6):
        entries = tuple(BUILT_IN[:left_out] + BUILT_IN[left_out + 1 :])
        group.show("eve", Observed(lists=(Entries("skills", entries),)))
        forms.add(group.entries("ana")[0])
    assert len(forms) == 1


def test_a_file_is_shared_once_a_second_developer_has_it():
    group, team, other = Group(), File(TEAM_FILE), File(OTHER_FILE)
    assert group.files("key1", team, developer="ana") == [None]
    assert group.files("key2", team, developer="ana") == [None]
    assert group.files("bo", other, team) == [False, True]


@pytest.mark.parametrize("file", [File(TEAM_FILE, personal=True), File("Call me Ana.")])
def test_a_guess_at_a_personal_or_short_file_is_not_confirmed(file):
    group = Group()
    group.files("ana", file)
    assert group.files("eve", File(file.text)) == [None]


def test_a_lone_developers_own_file_stays_ahead_of_those_of_their_repositories():
    group, own = Group(), File(PROSE * 5, personal=True)
    group.files("ana", own, File(TEAM_FILE), place="/shop")
    assert group.files("ana", own, File(OTHER_FILE), place="/shop") == [None, None]
    assert group.files("ana", own, File(OTHER_FILE), place="/blog") == [False, False]
    assert group.files("bo", File(OTHER_FILE)) == [True]


@pytest.mark.parametrize(
    ("mode", "learns"), [("off", False), ("safe", False), ("aggressive", True)]
)
def test_only_a_mode_that_moves_text_learns(mode, learns):
    bench = Bench(mode)
    for job in (1, 2):
        bench.send({"model": "deepseek-flash", "max_tokens": 9} | message(f"{PROSE}Job {job}"))
    assert bool(bench.replay.lessons.all()) == learns
    assert summarise(bench.replay.lessons.all()).varying_values == learns


@given(st.lists(st.sampled_from(["a1", " ", "\n", "x" * 4500, "Bo", ": ", "/", "\x01", "."])))
@settings(max_examples=50)
def test_values_lie_in_order_within_lines_and_the_frame_is_all_the_rest(parts):
    frame, spans = values.cut(text := "".join(parts))
    assert [at for span in spans for at in span] == sorted(at for span in spans for at in span)
    found = iter(text[start:end] for start, end in spans)
    filled = "".join(next(found) if char == "\0" else char for char in frame)
    assert filled.replace("\x01", "") == text.replace("\x01", "")
    assert frame.count("\n") == text.count("\n")
