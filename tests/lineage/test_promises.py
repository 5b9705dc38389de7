"""Three of the promises, over generated histories. See also test_private and test_booked_once.

The reader in here knows nothing of how notes are made. It does what a model would: it reads the
head, then applies each correction in turn, and must end up believing what the client last said.
"""

import json
import os
import re
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field
from os.path import commonprefix
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from permafrost.align.fold_system import CLOSE, OPEN
from permafrost.align.head import head_of
from permafrost.align.ordering import MORE_ENTRIES
from permafrost.align.rule_settings import OwnRule
from permafrost.align.rules import SHIPPED, configured
from permafrost.align.wording import NOT_STORED, reminder
from permafrost.config.schema import Config
from permafrost.dialects import bodies
from permafrost.dialects.client import identify
from permafrost.dialects.messages import BILLING
from permafrost.emulator.agent import server_tools, text, tool
from permafrost.emulator.render import render
from permafrost.learning.lessons import InMemory
from permafrost.lineage.request import parse
from permafrost.providers import PROFILES
from permafrost.store.stores import stores_for
from tests.support.loading import as_tools_allow, load_tools
from tests.support.offline import FLASH, PRO, Bench, Reloaded, fork, session
from tests.support.prompts import NUDGE

QUOTE = re.compile(
    r"^(No longer holds|Withdrawn|Now holds|Added)[^\n]*:\n<quoted-\w+>\n(.*?)\n</quoted-\w+>$",
    re.MULTILINE | re.DOTALL,
)
CUE = "<\uff5cAssistant\uff5c><think>"  # what the renderer ends every prompt with
NOTE = "added by the Permafrost proxy"
FENCE = re.compile(f"{OPEN}|{CLOSE}")
OURS = re.compile(
    r"</?system-reminder>|In full, as if .*|At the end of the instructions:|.*<\w+ \d>.*"
    r"|<!-- cache scope \w+ -->"
)
LATE_LIST = "Available agent types for the Agent tool:\n- scout: Looks around."


def texts(request):
    """Every piece of text that the model reads, in order, without the billing block."""
    blocks = [*request["system"], *(b for turn in request["messages"] for b in turn["content"])]
    for block in blocks:
        words = block.get("text") or block.get("content")
        if words and not words.startswith(BILLING):
            yield from FENCE.split(words)
        if block["type"] not in ("text", "tool_addition"):
            yield json.dumps(
                {k: block[k] for k in block if k not in ("cache_control", "content")},
                sort_keys=True,
            )


def believed_lines(request):
    lines = Counter()
    for piece in texts(request):
        if MORE_ENTRIES in piece:  # it repeats the list's heading
            piece = piece[piece.index("\n- ") :]
        if NOTE not in piece:
            lines.update(piece.split("\n"))
        for verb, quoted in QUOTE.findall(piece) if NOTE in piece else ():
            for line in quoted.split("\n"):
                lines[line] += 1 if verb in ("Now holds", "Added") else -1
    return {k: n for k, n in lines.items() if n and k and k != NUDGE and not OURS.fullmatch(k)}


def believed_tools(prompt):
    tools, gone = {}, set()
    for line in prompt.split("\n"):
        names = set(line.rpartition(": ")[2].split(", "))
        if line.startswith('{"name": '):
            definition, _ = json.JSONDecoder().raw_decode(line)
            tools[definition["name"]] = definition
        elif line.startswith("These tools are no longer available"):
            gone |= names
        elif line.startswith("These tools are available again"):
            gone -= names
    return {name: definition for name, definition in tools.items() if name not in gone}


@dataclass
class Branch:
    """`sent` has, for each request that this history still extends, its length and its prompt."""

    agent: object
    sent: list = field(default_factory=list)
    may_miss: bool = False


class World:
    def __init__(self, folder, model, layout, plan):
        self.proxied = Bench(**plan)
        self.store = stores_for(Config(state_dir=Path(folder))).lineages
        self.can_add_tools = model == FLASH or plan["late_tools"] == "inline"
        self.can_add_tools &= not plan["profile"].confines_calls
        self.pins_instructions = plan["pin_instructions"]
        self.branches = [Branch(self.small(name, model, layout)) for name in ("dev1", "dev2")]
        self.serial = 0
        self.everything = []

    def small(self, developer, model, layout):
        """Both developers have the same system prompt, task and session id."""
        tools = [tool(name, 60) for name in ("Bash", "Read", "Edit")]
        agent = session(developer, model=model, layout=layout, tools=tools, instructions="Be good.")
        agent.workspace.skills = ["review"]
        agent._launch()
        return agent

    def request(self, branch, lines, more=None):
        agent = branch.agent
        if getattr(agent, "lists_come_late", False):
            agent._system_turn = "Begin."
        asked = agent.body()
        history, length = deepcopy(agent.history), len(agent.history)
        body, table = bodies.read(json.dumps(asked).encode()), self.proxied.replay.table
        parsed = parse(body, identify({}, body.prompt))
        table.opening, table.root = parsed.head.opening, parsed.ancestry.root
        record = agent.step(self.proxied.now, lines)
        if more:
            record.reply[-1]["input"] |= more
        answer = self.proxied.send(record.body, dict(record.headers), record.reply)
        self.store.save(self.proxied.verdict.snapshot)
        if not lines:
            agent.say("Next.")

        # True
        assert believed_lines(answer.request) == believed_lines(asked)
        assert believed_tools(answer.prompt) == believed_tools(
            render(json.dumps(asked).encode()).text
        )
        other = {"dev1": "dev2", "dev2": "dev1"}[agent.workspace.developer]
        assert other not in answer.prompt
        # Append-only
        miss = self.proxied.verdict.miss
        is_cheaper = miss and "cost more than the miss" in miss.reason.where and miss.tokens < 1024
        if branch.sent and not (branch.may_miss or is_cheaper) and length:
            # A fork may have been first to send this very history, and then it is the last turn.
            last_length, last = branch.sent[-1]
            twins = [
                p for h, p in self.everything if len(h) >= last_length and h == history[: len(h)]
            ]
            at = len(commonprefix([last, answer.prompt]))  # noqa: RUF071
            parting = last[at - 200 : at + 200], answer.prompt[at - 200 : at + 200]
            why = f"{miss} {parting}"
            assert any(map(answer.prompt.startswith, [last, *twins])), why
        prompt = answer.prompt.removesuffix(CUE)
        # A twin that repeats this very history has its note folded in ahead of the closing tag.
        self.everything.append((history, prompt.removesuffix("</tool_result>")))
        branch.sent.append((length, prompt))
        branch.may_miss = False

    def act(self, action, branch):
        self.serial += 1
        agent, place, n = branch.agent, branch.agent.workspace, self.serial
        match action:
            case "read" | "talk":
                self.request(branch, 4 if action == "read" else 0)
            case "dirty":
                place.status = [*place.status[n % 2 :], f" M file{n}.py"]
            case "commit":
                place.status, place.commits = [], [f"{n:07x} Commit {n}", *place.commits[:2]]
            case "tomorrow":
                place.date = f"2027-01-{n % 28 + 1:02}"
            case "move":
                place.directory = f"{place.home}/place {n}"
            case "skill":
                place.skills = [*place.skills[-1:], f"skill{n}"]
            case "add rule":
                place.rules.insert(n % 3, f"Rule {n}.")
            case "delete rule":
                del place.rules[1:2]
                branch.may_miss |= not self.pins_instructions
            case "add tools":
                extra = server_tools(f"server{n % 3}", 2)
                agent.tools += [tool for tool in extra if tool not in agent.tools]
                branch.may_miss |= not self.can_add_tools
            case "remove tools":
                agent.tools = [t for t in agent.tools if f"server{n % 3}" not in t["name"]]
            case "change tool":
                agent.tools[0]["input_schema"]["title"] = str(n)
                branch.may_miss = True
            case "nudge" if agent.history:
                agent.history.append({"role": "system", "content": [text(NUDGE)]})
            case "hook" if agent.history:
                agent.history.append({"role": "system", "content": [text(f"Hook {n}.")]})
            case "passing tool":
                lasting = [t for t in agent.tools if t["name"] != "WaitForMcpServers"]
                comes = lasting == agent.tools
                agent.tools = lasting + [tool("WaitForMcpServers")] * comes
                branch.may_miss |= comes and not self.can_add_tools
            case "reorder":
                self.request(branch, 4, more={"limit": n})
                call = agent.history[-2]["content"][-1]
                call["input"] = dict(reversed(call["input"].items()))
            case "compact":
                agent.compact()
                agent.task += f" {n}"
                agent.history = [{"role": "assistant", "content": [text(f"Kept {n}.")]}]
                agent.say("Carry on.")
                agent.history.append({"role": "system", "content": [text(LATE_LIST)]})
                agent.lists_come_late, branch.sent = True, []
            case "fork":
                twin = fork(agent, name=f"fork{n}", requests=1000 * n)
                # With no tool call in it, a history is recognised only by its opening or session.
                unsure = "tool_use" not in json.dumps(
                    agent.history[: branch.sent[-1][0]] if branch.sent else ""
                )
                self.branches.append(Branch(twin, list(branch.sent), branch.may_miss or unsure))
            case "rewind" | "edit" if len(branch.sent) > 1:
                self.go_back(branch, action, n)
            case "restart":
                self.restart()
        # A relaunch is what makes the client rewrite its head.
        agent._launch()

    def go_back(self, branch, action, n):
        del branch.sent[1 + n % (len(branch.sent) - 1) :]
        length, history = branch.sent[-1][0], branch.agent.history
        if action == "rewind":
            history[length:] = [{"role": "assistant", "content": [text(f"Instead {n}.")]}]
            branch.agent.say("Good.")
        else:
            history[length]["content"].insert(1, text(f"Edited {n}."))
        # The head is now set against an older one, and may differ from it in any way.
        branch.may_miss = True

    def restart(self):
        """Memory is lost, and each lookup is answered from a store that has been reopened."""
        self.store.close()
        if self.proxied.verdict:
            self.proxied.replay.table = Reloaded(self.store, self.proxied.verdict.snapshot.root)


ACTIONS = [
    *["read"] * 6,
    *["talk"] * 2,
    *("dirty", "commit", "tomorrow", "move", "skill", "add rule", "delete rule"),
    *("add tools", "add tools", "remove tools", "change tool", "nudge", "hook"),
    *("fork", "rewind", "edit", "restart", "reorder", "compact", "passing tool"),
]


@settings(max_examples=settings().max_examples // 2)  # each has up to 50 requests
@given(
    st.sampled_from([FLASH, PRO]),
    st.sampled_from(["current", "legacy"]),
    st.fixed_dictionaries(
        {
            "late_tools": st.sampled_from(["auto", "inline"]),
            "pin_instructions": st.booleans(),
            "profile": st.sampled_from(["deepseek", "llamacpp"]).map(PROFILES.get),
        }
    ),
    st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 3)), min_size=25, max_size=50),
)
def test_prompts_are_append_only_and_true(model, layout, plan, acts):
    with TemporaryDirectory() as folder:
        world = World(folder, model, layout, plan)
        for action, which in acts:
            world.act(action, world.branches[-1 - which // 2 * (which % len(world.branches))])
        for branch in world.branches:
            world.request(branch, 0)
        world.store.close()


@given(
    st.sampled_from([FLASH, PRO]),
    st.sampled_from(["current", "legacy"]),
    st.sampled_from(["safe", "aggressive"]),
    st.sampled_from(["deepseek", "llamacpp"]),
    st.lists(st.integers(0, 40), min_size=1, max_size=5),
)
def test_an_ordinary_conversation_is_never_worse_than_direct_but_for_its_wrappers(
    model, layout, mode, provider, reads
):
    totals = []
    for bench in (Bench("off"), Bench(mode, profile=PROFILES[provider])):
        agent = session(model=model, layout=layout)
        for lines in reads:
            bench.step(agent, lines)
            if not lines:
                agent.say("Next.")
        totals.append(bench.provider.billed)
    # The last part-filled grain of each prompt misses, and its size shifts with the wrappers.
    assert totals[1].miss <= totals[0].miss + 200 + 127 * (len(reads) - 1)
    assert totals[1].prompt <= totals[0].prompt + (200 if mode == "aggressive" else 0) * len(reads)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 100)) // 14))
def test_they_hold_while_the_client_takes_references_out_and_puts_them_back(seed, tmp_path):
    chance, store = Random(seed), stores_for(Config(state_dir=tmp_path)).lineages
    bench, own = Bench(late_tools="inline"), [tool(name, 60) for name in ("Bash", "Skill")]
    agent = session(model=chance.choice([FLASH, PRO]), layout="legacy", tools=list(own))
    loaded, last = [], ""
    for turn in range(10):
        body = deepcopy(agent.body())
        as_tools_allow(body)
        answer = bench.step(agent, 4, as_tools_allow)
        store.save(bench.verdict.snapshot)
        assert believed_tools(answer.prompt) == believed_tools(
            render(json.dumps(body).encode()).text
        )
        assert answer.prompt.startswith(last)
        last = answer.prompt.removesuffix(CUE)

        if chance.random() < 0.4:
            load_tools(agent, server_tools(f"server{turn}", 2), seed % 2)
            loaded += agent.tools[-2:]
        else:
            agent.tools = own + [one for one in loaded if chance.random() < 0.4]
            agent.workspace.date = f"2027-01-{turn + 1:02}"
            agent.resume("Go on.")
            bench.replay.table = Reloaded(store, bench.verdict.snapshot.root)
    store.close()


REWORDINGS = {
    "You have a persistent file-based memory at": "Your notes are kept in",
    "Primary working directory": "cwd",
    "This is the git status at the start of the conversation": "The repository stood thus",
    "Recent commits": "History",
    "Codebase and user instructions are shown below": "The team asks this of you",
    "Contents of": "From",
    "The following skills are available": "You may call these skills",
    "Available agent types": "Helpers",
    "Today's date is": "The calendar says",
}
OWN_RULE = {"tickets": OwnRule(starts="Open tickets:", continues="- .*")}


class Stranger:
    """A client in other words and another order, whose head changes only in facts, unless told."""

    def __init__(self, chance, developer):
        self.chance = chance
        layout = chance.choice(["current", "legacy"])
        home = chance.choice(["/home/{}", "/Users/{} Lee", "C:\\Users\\{}", "/srv/ci/{}"])
        tools = [tool(name, 60) for name in ("Bash", "Read")]
        self.agent = session(
            developer, developer, home=home.format(developer), layout=layout, tools=tools
        )
        self.agent.workspace.skills = ["review"]
        self.words = chance.sample(sorted(REWORDINGS.items()), chance.randint(0, len(REWORDINGS)))
        self.places = [chance.choice(["system", "opening", "turn", "tool"]) for _ in range(3)]
        self.shuffle = chance.random()
        self.turn, self.files, self.order = 0, ["a.py", "b.py"], "Always"
        self.tickets = ["- the first"]
        self.said = set()

    def change(self):
        self.turn += 1
        place, n = self.agent.workspace, self.turn
        for what in self.chance.sample(["status", "commit", "date", "move", "files"], 2):
            if what == "status":
                place.status = [*place.status[n % 2 :], f" M file{n}.py"]
            elif what == "commit":
                place.status, place.commits = [], [f"{n:06x}a Commit {n}", *place.commits[:2]]
            elif what == "date":
                place.date = f"2027-01-{n:02}"
            elif what == "move":
                place.directory = f"{place.home}/shop{n}"
            else:
                self.files = [*self.files[n % 2 :], f"new{n}.py"]

    def edit(self, body):
        first, turn = (message["content"] for message in body["messages"][:2])
        tree = [f"|-- {name}" for name in self.files[:-1]] + [f"`-- {self.files[-1]}"]
        extras = [
            f"Wall clock 09:{self.turn:02}",
            f"{self.order} stop within {30 - self.turn} steps.",
            "\n".join(["Here lie:", *tree]),
        ]
        body["tools"] = deepcopy(body["tools"])
        for place, words in zip(self.places, extras, strict=True):
            if place == "system":
                body["system"].insert(1, text(words))
            elif place == "opening":
                first.insert(0, text(reminder(words)))
            elif place == "turn":
                turn.append(text(words))
            else:
                body["tools"][0]["description"] += f"\n\n{words}"
        first.insert(0, text(reminder("\n".join(["Open tickets:", *self.tickets]))))
        first[:-1] = Random(self.shuffle).sample(first[:-1], len(first) - 1)
        self.chance.shuffle(body["tools"])
        for block in [*body["system"], *first, *turn]:
            for old, new in self.words:
                block["text"] = block["text"].replace(old, new)
        self.asked = deepcopy(body)


def standing(request):
    """The lines that a reader holds true at the end, however a tree's branches are drawn."""
    lines = Counter()
    for piece in texts(request):
        for verb, quoted in QUOTE.findall(piece) if NOTE in piece else [("Added", piece)]:
            for line in quoted.replace("`--", "|--").split("\n"):
                lines[line] += 1 if verb in ("Now holds", "Added") else -1
    return {line for line, count in lines.items() if count > 0 and not OURS.fullmatch(line)} - {""}


@pytest.mark.parametrize("seed", range(int(os.environ.get("EXAMPLES", 100)) // 7))
def test_they_hold_in_any_words_while_values_rules_and_lessons_change(seed, tmp_path):
    chance = Random(seed)
    bench, store = Bench(), stores_for(Config(state_dir=tmp_path)).lineages
    choices = [SHIPPED, configured("none"), configured(OWN_RULE)]
    born_with = bench.replay.rules = chance.choice(choices)
    client, last = Stranger(chance, "dev1"), ""
    for _ in range(8):
        client.agent._launch()
        body = client.agent.body()
        client.edit(body)
        opening = head_of(bodies.read(json.dumps(body).encode()).prompt).opening
        bench.replay.table.opening = opening
        answer = bench.step(client.agent, 30, lambda sent, body=body: sent.update(body))
        snapshot = bench.verdict.snapshot
        store.save(snapshot)

        # True
        now = standing(client.asked)
        client.said |= now
        assert standing(answer.request) & client.said == now
        assert believed_tools(answer.prompt) == believed_tools(
            render(json.dumps(client.asked).encode()).text
        )
        assert ("dev2" in answer.prompt, NOT_STORED in answer.prompt) == (False, False)
        # Append-only, but an instruction is never left standing beside its opposite
        assert answer.prompt.startswith(last), bench.verdict.miss
        assert ("Always stop" in answer.prompt) != ("Never stop" in answer.prompt)
        last = answer.prompt.removesuffix(CUE)

        client.change()
        match chance.choice(["restart", "restart", "rules", "colleague", "unlearn", "order"]):
            case "restart":
                store.close()
                bench.replay.table = Reloaded(store, snapshot.root)
            case "rules":
                bench.replay.rules = chance.choice(choices)
            case "colleague":
                colleague = Stranger(Random(seed if chance.random() < 0.5 else -seed), "dev2")
                bench.step(colleague.agent, 0, colleague.edit)
            case "unlearn":
                bench.replay.lessons = InMemory()
            case "order":
                client.order, last = {"Always": "Never", "Never": "Always"}[client.order], ""
                born_with = None
        if born_with == choices[-1]:
            client.tickets = [f"- about {chance.choice(['tax', 'rounding', 'fees'])}"]
    store.close()
