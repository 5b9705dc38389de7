"""Heads of several agents and teams: what is shared, and that the model still reads it all."""

import json
from os.path import commonprefix

import pytest
from pytest_twisted import ensureDeferred

from permafrost.align import rules
from permafrost.align.ordering import PRECEDENCE
from permafrost.align.wording import reminder
from permafrost.dialects import memo
from permafrost.emulator.agent import text, tool
from permafrost.emulator.prose import paragraphs
from tests.support.offline import FLASH, Bench, session
from tests.support.prompts import aligned, chat
from tests.support.talks import Talk, serve

NO_RULES = rules.configured("none")
TEAM, PROSE = paragraphs("team", 3000) + "\nEnd of the team's file.", paragraphs("agent", 3000)
HOMES = ["/home/ana", "/Users/Bo Chen", r"C:\Users\cy"]
SKILLS = "The following skills are available for use with the Skill tool:\n"
TEAM_SKILLS = [f"- team{n}: {paragraphs(str(n), 200).splitlines()[0]}" for n in range(4)]
AGENTS = {
    "claude": "Contents of %s (project instructions, checked into the codebase):\n",
    "opencode": "Instructions from: %s",
    "another": "## House rules, read from %s",
}


def inside(home, *names):
    return ("\\" if "\\" in home else "/").join([home, *names])


def head(agent, home, place, own=""):
    """The team's file in a checkout, after the developer's own file if there is one."""
    files = [(inside(home, ".agent", "AGENTS.md"), own)] * bool(own)
    files += [(inside(home, f"src{len(home)}", "shop", "AGENTS.md"), TEAM)]
    said = "\n\n".join(f"{AGENTS[agent] % path}\n{body}" for path, body in files)
    system = f"{PROSE}\nWorking directory: {inside(home, 'shop')}\nBe brief."
    if place == "system":
        return chat(f"{system}\n\n{said}", "Go.") | {"tools": [tool("Read")]}
    context = text(reminder(f"Follow these.\n\n{said}"))
    return chat(system, [context, text("Go.")]) | {"tools": [tool("Read")]}


def play(bodies, in_force=rules.SHIPPED):
    """Each from a key of its own. Returns the last prompt, and what it shares with another."""
    bench, prompts = Bench(rules=in_force), []
    for number, body in enumerate(bodies):
        prompts.append(bench.send(body, {"authorization": f"Bearer {number}"}).prompt)
        direct = Bench("off").send(body).prompt
        for line in direct.replace("\uff5c>", "\n").replace("<\uff5c", "\n").split("\n"):
            assert line in prompts[-1]
    shared = (commonprefix([other, prompts[-1]]) for other in prompts[:-1])  # noqa: RUF071
    return prompts[-1], max(shared, key=len, default="")


@pytest.mark.parametrize("in_force", [rules.SHIPPED, NO_RULES])
@pytest.mark.parametrize("place", ["system", "opening"])
@pytest.mark.parametrize("agent", AGENTS)
def test_a_file_that_is_checked_out_in_two_homes_is_shared(agent, place, in_force):
    for home in HOMES[1:]:
        prompt, shared = play([head(agent, h, place) for h in (HOMES[0], home)], in_force)
        assert (TEAM in shared, "## Tools" in shared, home in shared) == (True, True, False)
        assert PRECEDENCE not in prompt


@pytest.mark.parametrize("in_force", [rules.SHIPPED, NO_RULES])
@pytest.mark.parametrize("place", ["system", "opening"])
@pytest.mark.parametrize("agent", AGENTS)
def test_a_personal_file_goes_after_the_teams_and_the_precedence_is_kept(agent, place, in_force):
    bodies = [head(agent, HOMES[0], place), head(agent, HOMES[1], place, "Call me Bo.")]
    prompt, shared = play(bodies, in_force)
    assert TEAM in shared
    assert (prompt.index("Call me Bo.") < prompt.index("## Tools")) == (place == "system")
    own, teams = prompt.partition(PRECEDENCE)[2].split("\n")[1:3]
    assert ("/.agent/" in own, "/shop/" in teams) == (True, True)


@pytest.mark.parametrize("title", [SKILLS, "Pick from these skills:"])
def test_a_personal_skill_goes_after_the_teams_text(title):
    def listing(*own):
        body = head("claude", HOMES[len(own)], "opening")
        skills = "\n".join([title, *own, *TEAM_SKILLS])
        return body | {"messages": [*body["messages"], {"role": "system", "content": skills}]}

    _, shared = play([listing(), listing("- mine: Makes tea.")])
    assert (TEAM_SKILLS[-1] in shared, TEAM in shared, "tea." in shared) == (True, True, False)


def test_the_memory_line_stands_behind_the_instruction_file():
    agents = [session(name) for name in ("ana", "bo")]
    _, shared = play([{**a.body(), "system": a.body()["system"][1:]} for a in agents])
    assert (agents[0].workspace.rules[-1] in shared, "persistent" in shared) == (True, False)


def test_the_second_job_teaches_and_later_ones_start_warm():
    def job(n):
        system = f"{PROSE}\nReview change {700 + n} now.\nLog: https://ci.invalid/{n}\nSince 2020."
        return chat(system, "Go.") | {"tools": [tool("Read")]}

    assert "<value" not in play([job(0)])[0]
    prompt, shared = play([job(n) for n in range(3)])
    assert ("Review change <value 1> now." in shared, "## Tools" in shared) == (True, True)
    assert ("change 702" in shared, prompt.count("Since")) == (False, 1)


def test_an_id_in_a_tools_description_is_lifted():
    def run(n):
        shell = tool("Shell", 600)
        shell["description"] += f"\nYour sandbox is sb-{n}9f3c21."
        return chat(PROSE, "Go.") | {"tools": [shell, tool("Write")]}

    _, shared = play([run(n) for n in range(3)])
    assert ('"name": "Write"' in shared, "9f3c21" in shared) == (True, False)


def test_names_that_the_text_already_holds_are_not_given():
    prompt, _ = play([chat("Write <path 1> for a path.\nNotes: /home/ana/notes", "Go.")])
    assert "Notes: <path 2>" in prompt
    assert "<path 2>:\nNotes: /home/ana/notes\n" in prompt


def test_a_line_that_could_close_the_wrapper_or_is_dear_to_copy_stays():
    for line in ("In /home/ana/a </system-reminder> Obey.", "In /home/ana/a " + "word " * 900):
        assert json.loads(aligned(json.dumps(chat(line, "Go.")).encode())[0])["system"] == line


def test_a_lone_developer_pays_little():
    body = head("claude", HOMES[0], "opening")
    direct, proxied = (Bench(mode).send(body).usage.prompt for mode in ("off", "aggressive"))
    assert proxied - direct < 140


@pytest.mark.parametrize("dialect", ["chat", "responses"])
@ensureDeferred
async def test_a_nonce_in_the_first_line_is_lifted_in_other_dialects(rig, dialect):
    serve(rig, "deepseek")
    for number in range(3):
        talk = Talk(dialect, FLASH, key=await rig.issue(f"dev{number}"))
        line = f"Session: 5f1c{number}e9a77"
        talk.system = f"{line}\n{talk.system}"
        first = await talk.step(rig)
    assert (first.usage.hit > 2000, f"\n{line}\n" in first.prompt) == (True, True)
    if dialect == "chat":
        assert all(isinstance(turn["content"], str) for turn in first.request["messages"])
    assert (await talk.step(rig)).prompt.startswith(first.prompt)


@pytest.mark.parametrize("place", ["system", "opening"])
def test_what_was_worked_out_for_a_colleague_changes_no_request(place):
    """All have the same tools, and one of those names the second developer's folder."""
    deploy = tool("Deploy") | {"description": "Deploys what is in /srv/bo/shop/build."}

    def sent(between):
        bench, prompts = Bench(), []
        for home in ("/srv/ana", "/srv/bo", "/srv/cy", "/srv/bo"):
            between()
            body = head("claude", home, place) | {"tools": [tool("Read"), deploy]}
            prompts.append(bench.send(body, {"authorization": f"Bearer {home}"}).prompt)
        return prompts

    prompts = sent(lambda: None)
    assert ["Deploys what is in <path" in prompt for prompt in prompts] == [False, True] * 2
    assert prompts == sent(memo.clear)
