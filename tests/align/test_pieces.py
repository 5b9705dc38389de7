"""How a head is cut into files and entries."""

import pytest

from permafrost.align.pieces import cut_texts, joined
from permafrost.align.rules import SHIPPED
from permafrost.align.wording import reminder

SKILLS = "The following skills are available for use with the Skill tool:\n\n"


def pieces(text):
    (found,) = cut_texts([text], "opening", SHIPPED, set())
    assert joined(found.pieces) == text
    return found.pieces


@pytest.mark.parametrize(
    "heading",
    [
        "Contents of %s (project instructions):",
        "## House rules, read from %s",
        '<guide path="%s">',
        "=== %s ===",
        "Loaded: %s",
        "**%s**",
    ],
)
@pytest.mark.parametrize(
    ("path", "personal"),
    [
        ("/home/ana/shop/AGENTS.md", False),
        ("/home/ana/shop/.claude/worktrees/tax/CLAUDE.md", False),
        (r"C:\Users\bo\src\AGENTS.md", False),
        ("/srv/shop/docs/how-we-work.md", False),
        ("/srv/private/.cursorrules", False),
        ("/home/ana/.config/agent/AGENTS.md", True),
        (r"C:\Users\bo\.agent\AGENTS.md", True),
        ("/srv/shop/AGENTS.local.md", True),
    ],
)
def test_a_file_is_known_by_the_path_in_its_heading(heading, path, personal):
    text = f"<system-reminder>\nObey.\n{heading % path}\nUse tabs.\n</system-reminder>"
    (file,) = [piece for piece in pieces(text) if piece.kind == "file"]
    assert (file.members, file.personal) == (("Use tabs.",), personal)


@pytest.mark.parametrize(
    "line", ["Read /srv/AGENTS.md first.", "- see /srv/AGENTS.md", "In /srv:", "Open: /srv/a.md"]
)
def test_a_sentence_with_a_path_begins_no_file(line):
    assert [piece.kind for piece in pieces(f"{line}\nUse tabs.")] == ["prose"]


def test_an_entry_holds_its_paragraphs_and_is_the_same_in_any_checkout():
    (found,) = pieces(f"{SKILLS}- a: One.\n\nMore.\n- b: In /home/ana/b\n- c: Three.")
    assert found.members == ("- a: One.\n\nMore.", "- b: In", "- c: Three.")


ENTRIES = "- brew: Makes tea.\nAlso coffee.\n- mop: Cleans up.\n- nap: Waits."


@pytest.mark.parametrize(
    "listed", [f"Playbooks on hand:\n\n{ENTRIES}", "More tools. Do not guess:\nBrew\nMop\nNap"]
)
@pytest.mark.parametrize("around", ["Hello.\n\n%s\n\nBye.", reminder("%s")])
def test_a_list_of_what_is_on_offer_is_known_in_any_words(listed, around):
    (found,) = [piece for piece in pieces(around % listed) if piece.kind == "list"]
    assert (found.text, len(found.members)) == (listed, 3)


@pytest.mark.parametrize(
    "text",
    [
        f"Never use these tools:\n{ENTRIES}",
        f"What I did today:\n{ENTRIES}",
        f"<example>\nSkills:\n{ENTRIES}\n\n</example>",
        f"```\nSkills:\n{ENTRIES}\n\n```",
        f"Skills:\n{ENTRIES}\n\nMore on naps.\n- zip: Packs.",
        f"Stop hook feedback: see below\n\nSkills:\n{ENTRIES}",
        reminder(f"Ana shares a page.\n\nSkills:\n{ENTRIES}"),
    ],
)
def test_an_order_an_example_or_a_quotation_is_no_such_list(text):
    assert "list" not in {piece.kind for piece in pieces(text)}
