"""A list of developers, as spreadsheets save it."""

import pytest

from permafrost.tenants.roster import RosterError, read

ROWS = [
    {"developer": "Li, Zo\u00eb", "team": "web", "daily_usd": "1250.50", "expires": "2027-03-01"},
    {"developer": "bo"},
]


@pytest.mark.parametrize(
    "text",
    [
        'developer,team,daily_usd,expires\n"Li, Zo\u00eb",web,1250.50,2027-03-01\nbo,,,\n',
        "\ufeffName,Team,Daily USD,Expires\r\n"
        '"Li, Zo\u00eb",web,"$1,250.50",2027/3/1\r\nbo\r\n,,,\r\n',
        "sep=;\nNAME;TEAM;DAILY-USD;EXPIRES;\n"
        "Li, Zo\u00eb;web;1.250,50;2027-03-01 00:00:00;\nbo;;;;",
        "Our team, 2027\r\rname\tteam\tdaily (USD)\texpires\r"
        "Li, Zoe\u0308 \t web\t1\u00a0250,50\t2027-03-01\rbo",
        "expires, name, email, daily_usd, team\n"
        '2027-03-01, "Li, Zo\u00eb", x, 1250.50, web\n, bo, y',
    ],
)
def test_every_usual_form_gives_the_same_rows(text):
    assert read(text.encode()).rows == ROWS


@pytest.mark.parametrize("separator", ";\t|")
def test_a_comma_in_every_row_is_not_taken_for_the_separator(separator):
    text = "Name, first name;developer;team\r\nLi, Zoe;zoe;web\r\n".replace(";", separator)
    assert read(text.encode()).rows == [{"developer": "zoe", "team": "web"}]


@pytest.mark.parametrize(("cell", "amount"), [("0,125", "0.125"), ("5", "5"), ("2,5 USD", "2.5")])
def test_an_amount_that_can_mean_only_one_thing_is_taken(cell, amount):
    assert read(f"name;daily_usd\na;{cell}".encode()).rows[0]["daily_usd"] == amount


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"name;daily_usd\na;1.500", "line 2: daily_usd '1.500' could be thousands or a fraction"),
        (b"name,daily_usd\na,5 EUR", "line 2: daily_usd must be a number"),
        (b"name,daily_usd\na,2,5", "line 2 has more cells than the header"),
        (b"name,expires\na,01/02/2027", "could be 2027-01-02 or 2027-02-01"),
        (b"name,expires\na,30.06.27", "line 2: expires must be a date, such as 2027-01-01"),
        (b"name,status\na,Garden", "line 2: status 'Garden' is not known"),
        (b"name,status\na,", "line 2: 'a' has no status"),
        (b"name,Termination Date\na,2020-01-01", "the column 'Termination Date' is none of"),
        (b"name,budget\na,5", "the column 'budget' is none of"),
        (b"name,team,Team\na,b,c", "two columns for team"),
        (b"name,team\na,x\nA,y", "line 3: A is listed twice"),
        (b"name,team\n,x", "line 2 names no developer"),
        (b'name,team\n"a,x\nb,y\n', "Is a quote not closed?"),
        (b"name,daily_usd\na,5\nTotal,5", "line 3: 'Total' is no developer"),
        (b"ana,web\nbo,web", "no header row"),
        (b"name\n", "must list from 1"),
        ("name\nZo\u00eb".encode("cp1252"), "not UTF-8"),
        ("name\nbo".encode("utf-16"), "not UTF-8"),
    ],
)
def test_anything_doubtful_is_named(data, message):
    with pytest.raises(RosterError) as error:
        read(data)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "cell", ["30.06.2027", "6/30/2027", "30-Jun-2027", "June 30, 2027", "2027-06-30T14:00:01.5Z"]
)
def test_a_date_that_can_mean_only_one_thing_is_taken(cell):
    assert read(f"name;expires\na;{cell}".encode()).rows[0]["expires"] == "2027-06-30"


def test_an_hr_export_is_read_and_one_who_came_back_is_active():
    found = read(
        b"First Name,Last Name,Email,Work Email,Dept.,Employment Status,Termination Date\n"
        b"Ana,Silva,a@home.org,ana@x.org,Web,Active,\nAna,Silva,,ana@x.org,Ops,TERMINATED,2020"
    )
    row = {"developer": "Ana Silva", "email": "ana@x.org", "team": "Web", "status": "active"}
    assert (found.rows, found.ignored_columns) == ([row], ["Email", "Termination Date"])
