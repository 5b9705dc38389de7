"""What must hold of the readers of files: rules, configs and providers, rosters, and traces."""

import csv
import dataclasses
import json
import lzma
import re
from contextlib import contextmanager, suppress
from decimal import Decimal
from io import StringIO
from pathlib import Path
from tempfile import NamedTemporaryFile
from textwrap import indent

import re2
import yaml

from permafrost.align import lines, rule_settings, rules
from permafrost.api.arguments import parse
from permafrost.config.schema import Config
from permafrost.config.sources import load
from permafrost.dialects import trace
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.usage import Usage
from permafrost.emulator.accounts import Upstreams
from permafrost.emulator.agent import Workspace, text, tool
from permafrost.emulator.analysis import Analysis
from permafrost.settings.reader import ConfigError
from permafrost.tenants import roster
from permafrost.tenants.importing import Listed
from tests.support.processes import NOWHERE, ROOT
from tests.support.prompts import NUDGE
from tests.support.rig import SATURDAY
from tests.support.talks import Talk

SECRET = "sk-a-dummy-that-no-error-quotes"
_ENVIRON = {"A": "1", "OPS_SLACK": "json://127.0.0.1:1", "CI_KEY": "pf-a-key-for-the-fuzzing"}
_ENVIRON |= dict.fromkeys(("DEEPSEEK_API_KEY", "ACME_API_KEY", "OIDC_SECRET"), SECRET)
_ENVIRON |= {"DATABASE_PASSWORD": "dummy"}
WORDS = [
    *(b"\n  ", b"\n    ", b": ", b"- ", b"&a ", b"*a", b"<<: ", b"!x ", b"${A}", b"${B:-}", b"~"),
    *(b"nan", b"inf", b"1e999", b"1e-999", b"9" * 30, b"0", b"1.500", b"9999-12-31", b"0001-01-01"),
    *(b".*", b"(?i)", b"\\Q", b"\\b", b"{999}", b"|", b"(", b")", b"^", b"$", b"```\n", b"\\0"),
    *(b"like: skills", b"off", b"<system-reminder>\n", b"\n</system-reminder>", b"\xc3\xa9"),
]


@contextmanager
def _file(data, suffix=""):
    with NamedTemporaryFile(suffix=suffix, buffering=0) as file:
        file.write(data)
        yield Path(file.name)


def _loaded(data):
    """None if it is refused, with an error that names the file and quotes no key."""
    with _file(data) as path:
        try:
            return load({"config": str(path)}, _ENVIRON)
        except ConfigError as error:
            message = str(error)
    assert str(path) in message
    assert not re.search(rf"\b{SECRET}", message)
    return None


def ruling(data):
    """Rules are refused, or cut any text at whole lines, and only where their patterns fit."""
    written, _, rest = data.partition(b"\0")
    config = _loaded(b"rules:\n" + written) if written else None
    prose = rest.decode(errors="replace")
    in_force = config.rules_in_force if config else rules.SHIPPED
    assert rules.restored(in_force.stored).definitions == in_force.definitions
    at = 0
    for rule, section in in_force.sections(prose):
        assert prose.startswith(section, at)
        start, at = at, at + len(section)
        if rule and rule.name:
            assert prose[:start][-1:] in ("", "\n")
            assert prose[at:][:1] in ("", "\n")
            firsts = (lines.each_line(f.starts)[0] for f in in_force.definitions[rule.name].forms)
            assert any(re2.fullmatch(first, section.partition("\n")[0]) for first in firsts)
            assert not rule.personal or in_force.personal_from(prose) <= start
    assert at == len(prose)
    assert in_force.personal_from(prose) <= in_force.passed_on_from(prose) <= len(prose)
    left = iter(prose.split("\n"))
    assert all(line in left for line in in_force.without_nudges(prose).split("\n") if line)


def configuring(data):
    """A config is refused, or has the numbers that are written in it, and can price a request."""
    if not (config := _loaded(data)):
        return
    _compare(yaml.load(data, yaml.BaseLoader), config)
    for upstream in config.upstreams.values():
        profile = upstream.profile
        for dialect in profile.dialects:
            config.plan(upstream=upstream, dialect=dialect)
        for model in profile.models[:8]:
            if rates := profile.rates(model, SATURDAY):
                assert 0 <= rates.cost(Usage(hit=9, miss=9, write=9, output=9)) < 10**9


def _compare(written, value):
    if dataclasses.is_dataclass(value) and isinstance(written, dict):
        for name, inner in written.items():
            _compare(inner, getattr(value, name))
    elif isinstance(value, dict) and isinstance(written, dict):
        assert len(written) == len(value)
        _compare([*written.values()], tuple(value.values()))
    elif isinstance(value, tuple) and isinstance(written, list):
        for pair in zip(written, value, strict=True):
            _compare(*pair)
    elif type(value) in (int, float, Decimal) and "$" not in written:
        assert Decimal(value).is_finite()
        assert float(value) == float(Decimal(written))


def listing(data):
    """A roster is refused, or its rows mean the same when they are written out and read again."""
    try:
        rows = roster.read(data).rows
    except roster.RosterError:
        return
    assert len(rows) <= len(data.splitlines())
    columns = sorted({name for row in rows for name in row})
    writer = csv.DictWriter(again := StringIO(), columns, quoting=csv.QUOTE_ALL)
    writer.writeheader()
    writer.writerows(rows)
    with suppress(roster.RosterError):  # a fraction of three digits is refused as ambiguous
        assert roster.read(again.getvalue().encode()).rows == rows
    for row in rows:
        with suppress(Refusal):  # the service checks a row's fields against each other
            assert parse(Listed, row).developer == row["developer"]


def tracing(data):
    """A trace is refused, or each of its requests is played or is counted as skipped."""
    with _file(data, ".xz" if data.startswith(b"\xfd") else "") as path:
        try:
            records = list(trace.read(path))
        except trace.TraceError:
            return
    written = b"".join(record.line() for record in records)
    with _file(written) as path:
        assert b"".join(record.line() for record in trace.read(path)) == written
    config = Config()
    analysis = Analysis(config, Upstreams(config, "").of, SATURDAY, "aggressive", ["off"])
    for record in records:
        analysis.add(record)
    report = json.loads(json.dumps(analysis.report(), allow_nan=False))
    counts = [report["modes"]["aggressive"], *report["skipped"]]
    assert sum(each["requests"] for each in counts) == sum(not record.lost for record in records)


_READERS = configuring, listing, tracing


def reading(data):
    """The first byte says what kind of file the rest is."""
    _READERS[data[0] % 3 if data else 0](data[1:])


def _rules():
    place = Workspace("ana", "/home/ana", "/home/ana/shop", ["Obey."], skills=["ship"])
    lists = re.sub(r"(?m)^(- .{30}).*", r"\1", place.lists())
    texts = [
        f"# Memory\n\n{place.memory()}\n\n{place.environment()}\n\ngitStatus: {place.git()}",
        f"<system-reminder>\n{place.instructions()}\n</system-reminder>\n\n{NUDGE}",
        f"{lists}\n\nToday's date is 2026-12-21.\nStop hook success: ok\n\n```\nx\n```",
    ]
    yield from (b"\0" + each.encode() for each in texts)
    own = (
        "  ticket:\n    starts: 'Ticket: .*'\n    continues: |\n      Priority: \\w+\n      - .*\n"
        "    entries: '- .*'\n    ends_with: End\n    also: [{starts: 'Bug \\d+', needs: End}]\n",
        "  mine: {like: skills, starts: 'Ticket: .*', then: [{starts: End}]}\n  skills: off\n",
        "  poke: {kind: nudge, starts: 'Priority is high.*', words: Priority is}\n",
        "  note: {starts: 'Bug 7', after: 'End\\n', until: 'x+', after_hooks: true, once: true}\n",
    )
    prose = "A.\nTicket: 1\nPriority: low\n- a\nEnd\n\nBug 7\nEnd\nPriority is high.\nB."
    yield from (f"{each}\0{prose}".encode() for each in own)
    shipped = yaml.safe_load(rule_settings.SHIPPED_FILE.read_bytes())
    for number, name in enumerate(list(shipped)[::4]):
        written = indent(yaml.safe_dump({"own": shipped[name]}), "  ")
        yield f"{written}\0{texts[number % 3]}".encode()


def _configs():
    yield (
        f"upstreams:\n  deepseek:\n    url: {NOWHERE}\n    api_key: {SECRET}\n"
        "    prices: [{model: m, hit: 0.1, miss: 1, output: 2, peak_multiplier: 1}]\nholdout: 0.1\n"
        "time_zone: Asia/Tokyo\nteams: {web: {daily_usd: 5}}\ntimeouts: {body_s: 9}\n"
        "keys: {k: {developer: ana, key: pf-a-key-for-the-fuzzing, expires: 2027-01-01}}\n"
    )
    for page in sorted((ROOT / "docs").glob("*.md")):
        yield from re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text())
    for file in sorted((ROOT / "permafrost/providers/data").glob("*.yaml")):
        facts = indent(re.sub(r"(?m)^ *#.*\n", "", file.read_text()), "    ")
        yield f"upstreams: {{a: {{provider: own, url: '{NOWHERE}'}}}}\nproviders:\n  own:\n{facts}"


_ROSTERS = (
    'name,team,daily_usd,expires\n"Li, Zoe",web,"$1,200.50",3 Feb 2027\nBo,,5,2027-01-01\n',
    "sep=;\nFirst name;Last name;Email;Status;Monthly tokens\nA;B;a@example.com;left;1.000.000\n"
    "A;B;a@example.com;active;7\n",
    f"developer\ttoken\tblocked\tproject\nana\t{'ab' * 32}\tno\tshop\nbo\t{SECRET}\tt\t\n",
)


def _traces():
    for dialect in ("messages", "chat", "responses", "gemini"):
        talk, records = Talk(dialect, "deepseek-flash", "Be good.", "Go.", [tool("a", 9)]), []
        call = {"type": "tool_use", "id": "c", "name": "a", "input": {}}
        for at in (0.0, 9.0):
            headers, body = [("authorization", "Bearer k")], talk.body().decode()
            records.append(trace.Record(at, "POST", talk.path, headers, body, [text("Y"), call]))
            talk.say("More.")
        yield b"".join(record.line() for record in records)
    yield lzma.compress(records[0].line())
    yield trace.Record(0, "", "", [], "", None, lost={"it was full": 2}).line()


RULES = list(_rules())
FILES = [
    *(b"\0" + config.encode() for config in _configs()),
    *(b"\1" + rows.encode() for rows in _ROSTERS),
    *(b"\2" + records for records in _traces()),
]
