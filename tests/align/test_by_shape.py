"""What is recognised with no rule of wording: listings, a request's own folders, and the clock."""

import pytest

from permafrost.align import by_shape, listings

STATUS, LOG, FILES = "output of git status", "output of git log", "listing of files"
LONG_STATUS = """On branch fix/rounding
Your branch is ahead of 'origin/main' by 1 commit.
  (use "git push" to publish your local commits)

Changes not staged for commit:
  (use "git add <file>..." to update what will be committed)
\tmodified:   src/my cart.py

Untracked files:
\tNOTES

no changes added to commit (use "git add" and/or "git commit -a")"""
LONG_LOG = f"""commit {"3f9c" * 10} (HEAD -> main)
Author: A Dev <a@example.com>
Date:   Mon Mar 1 10:00:00 2027 +0100

    Round half up

 src/cart.py | 2 +-
 1 file changed, 1 insertion(+), 1 deletion(-)"""
NOW = 1803945600.0  # 2 March 2027, 00:00 UTC


def drawn(text):
    return text.translate(str.maketrans("T_L!", "\u251c\u2500\u2514\u2502"))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("kind", "listing"),
    [
        (STATUS, 'M a.py\n M Makefile\nR  b.py -> c.py\n?? "my notes.md"'),
        (STATUS, "## main...origin/main [ahead 1]\nA  src/a.py"),
        (STATUS, "(clean)"),
        (STATUS, LONG_STATUS),
        (STATUS, "On branch main\nnothing to commit, working tree clean"),
        (LOG, "1234567 Never round down\n3f9c2ab (tag: v1) Start"),
        (LOG, "*   3f9c2ab Merge\n|\\\n| * 77aa001 Fix\n|/\n* 0b1c2d3 Start"),
        (LOG, "- 3f9c2ab - A Dev, 2 days ago: Fix"),
        (LOG, LONG_LOG),
        (FILES, drawn(".\nT__ src\n!   T__ my cart.py\n!   L__ b.py\nL__ Makefile")),
        (FILES, "shop/\n|-- src\n|   `-- a.py\n`-- README"),
        (FILES, "C:\\shop\n|   a.txt\n|\n+---src\n\\---docs"),
        (FILES, "src/\n  cart/\n    a.py\n  Makefile"),
        (FILES, "- /srv/shop/\n  - a.py\n  - docs/"),
        (FILES, "./a.py\nsrc/app/[id]/b.tsx\n.gitignore"),
        (FILES, "src\\a.cs (2 KB)\nsrc\\b.cs (14 KB)"),
    ],
)
def test_a_listing_is_found_whole_and_no_more(kind, listing, line_end):
    text = f"Be brief.\nWhat the tool printed:\n{listing}\n\nBe kind.".replace("\n", line_end)
    found = [(name, text[start:end].rstrip("\r")) for name, start, end in listings.find(text)]
    assert found == [(kind, listing.replace("\n", line_end))]


@pytest.mark.parametrize(
    "text",
    [
        "A good commit is small.\nM is for modified.\nA tip\n## Heading",
        "1000000 tokens is the limit\ndefaced pages are restored",
        "- Read a.py\n- Update b.py\n- Delete c.py",
        "Steps:\n- Check a.py\n- Update b.py\n- Test c.py",
        "- concise\n- direct\n- kind",
        "Never edit these:\n- vendor/\n- poetry.lock",
        "Protected files:\n```\n.env\nkeys/prod.pem\n```",
        "For example:\n```\n M a.py\n?? b.py\n```",
        "<example>\nuser: what changed?\n3f9c2ab Fix the rounding\n</example>",
        drawn("If a test fails\nT__ Ask the user first\nL__ Never skip it"),
        drawn("T__ src/  # do not touch\nL__ a.py  # keep it short"),
        "| a.py | keep |\n|---|---|\n| b.py | drop |",
        "---\nname.md\n---",
    ],
)
def test_prose_examples_and_orders_are_no_listings(text):
    assert not list(listings.find(text))


def values(line, *others):
    spans = by_shape.spans(line, by_shape.folders_in([line, *others]), NOW)
    return [(span.kind, line[span.start : span.end]) for span in spans]


@pytest.mark.parametrize(
    "directory",
    [
        "/home/ann/shop",
        "/root/shop",
        "/srv/ci/builds/81/shop",
        "/workspaces/shop",
        "/app",
        "/Users/Ann Lee/My Code/shop",
        "C:\\Users\\Ann Lee\\shop",
        "D:/work/shop",
    ],
)
@pytest.mark.parametrize(
    "said", ["cwd: {}", "<cwd>{}</cwd>", "You are working in {}.", "The project root is `{}` now."]
)
def test_the_working_directory_is_found_wherever_it_is_used(directory, said):
    line = f"See {directory}/a.py, and not /other{directory}x."
    assert values(line, said.format(directory)) == [("directory", directory)]


@pytest.mark.parametrize(
    "home", ["/home/ann", "/root", "/Users/Ann Lee", "C:\\Users\\Ann Lee", "/var/lib/jenkins"]
)
def test_a_home_is_found_with_no_label(home):
    assert values(f"Keep notes in `{home}/.agent/notes/`.") == [("home", home)]


@pytest.mark.parametrize(
    "line",
    [
        "Give a whole path, e.g. /home/ann/a.py",
        'Quote it: cd "/Users/name/My Documents"',
        "The project is at https://example.com/home/ann and/or in /tmp",
        "It was released on 2026-03-02, and backups run at 03:00.",
    ],
)
def test_what_is_not_the_requests_own_is_left_alone(line):
    assert not values(line)


@pytest.mark.parametrize(
    "today",
    [
        "2027-03-02",
        "2027-03-01T16:00:00.123-08:00",
        "2027/3/2 09:00 JST",
        "02.03.2027",
        "3/1/27, 7:00 PM",
        "Tuesday, March 2nd, 2027 at 1:00 am",
        "Tue, 02 Mar 2027 00:00:00 GMT",
        "Tue Mar  2 00:00:00 UTC 2027",
        "2 March 2027",
    ],
)
def test_today_is_found_in_any_spelling_and_zone(today):
    assert values(f"We have {today} here.") == [("date", today)]


def test_a_time_of_day_is_found_if_it_is_said_to_be_the_clock():
    assert values("Local time: 14:05:09 CET") == [("time", "14:05:09 CET")]
