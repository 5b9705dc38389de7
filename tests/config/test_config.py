import re
from dataclasses import replace
from datetime import date
from pathlib import Path

import pytest

from permafrost.config.schema import Config
from permafrost.config.sources import load
from permafrost.providers.settings import Upstream
from permafrost.settings.reader import ConfigError
from permafrost.warmth.settings import Coalesce, Keepalive

SHIPPED = Path(__file__).parents[2] / "permafrost.yaml"


@pytest.fixture
def read(tmp_path):
    def read(text, flags=None, **environ):
        path = tmp_path / "c.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load({"config": str(path)} | (flags or {}), environ)

    return read


def test_the_shipped_file_gives_the_defaults(read):
    upstreams = {"deepseek": Upstream(url="https://api.deepseek.com")}
    assert read(SHIPPED.read_bytes()) == replace(load({}, {}), upstreams=upstreams)
    assert load({}, {}).upstream.base_url == "https://api.deepseek.com/anthropic"


@pytest.mark.parametrize("text", ["{}", "# mode: off\n"])
def test_a_file_that_sets_nothing_on_purpose_gives_the_defaults(read, text):
    assert read(text) == load({}, {})


def test_the_shipped_files_examples_are_valid(read, tmp_path):
    examples = r"(?m)^( *)# (?=  |(?:time_zone|organisation|teams|developers|keys):)|^(    )# "
    text = re.sub(examples, r"\1\2", SHIPPED.read_text())
    config = read(text, DEEPSEEK_API_KEY="sk-1", CI_KEY="pf-" + "x" * 20)
    assert (config.developers["ana"].daily_usd, config.keys["ci"].concurrency) == (25, 4)
    assert "sk-1" not in repr(config)
    upstream = config.upstream
    assert (upstream.ca_file, upstream.holidays) == (
        tmp_path / "corporate-ca.pem",
        (date(2027, 9, 3),),
    )
    assert upstream.steps == {"shared_head": False}


@pytest.mark.parametrize(
    "text",
    [
        "mode: off\npin_instructions: true\n",
        "\ufeffmode: off\r\npin_instructions: true\r\n",
        "mode: 'OFF'  \npin_instructions: Yes",
        "---\nmode: off\npin_instructions: on\ntimeouts:\n",
        "mode: off\npin_instructions: true\n".encode("utf-16"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_settings(read, text):
    config = read(text)
    assert (config.mode, config.pin_instructions, config.timeouts) == (
        "off",
        True,
        Config().timeouts,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mode: off\nlistn: x", "line 2: unknown setting listn. Did you mean 'listen'?"),
        ("Mode: off", "line 1: unknown setting Mode. Did you mean 'mode'?"),
        ("state-dir: x", "Did you mean 'state_dir'?"),
        ("\n\nmode: agressive", "line 3: mode cannot be 'agressive'. Did you mean 'aggressive'?"),
        ("mode: 7", "Choose from: off, forecast, safe, aggressive."),
        ("mode:", "line 1: mode cannot be ''"),
        ("recording: ture", "Did you mean 'true'?"),
        ("mode: off\nmode: safe", "line 2: mode is set twice"),
        (
            "upstreams:\n  a:\n    ulr: x",
            "line 3: unknown setting upstreams.a.ulr. Did you mean 'url'?",
        ),
        ("upstreams:\n  a:\n    steps: {shared-head: no}", "Did you mean 'shared_head'?"),
        ("upstreams:\n  a:\n    url: api.deepseek.com", "line 3: upstreams.a.url must be a URL"),
        ("upstreams:\n  a:\n    url: http://a:b", "line 3: upstreams.a.url"),
        ("upstreams:\n  a:\n    holidays: [1/2/2027]", "must be a date, such as 2027-01-01"),
        ("upstreams:\n  a:\n    holidays: 2027-01-01", "must be a list"),
        ("upstreams:", "at least one upstream"),
        ("timeouts:\n  drain_s: 1,5", "line 2: timeouts.drain_s must be a number, not '1,5'"),
        ("timeouts:\n  drain_s: nan", "must be from 0.001 to 86,400"),
        ("limits: 5", "line 1: limits must hold lines of `name: value`"),
        ("limits: {buffered_mib: 1}", "at least its body_mib"),
        ("listen: 8787", "listen must be a Twisted endpoint"),
        ("listen: 127.0.0.1:8787", "listen must be a Twisted endpoint"),
        ("state_dir: ${NOWHERE}", "needs the variable NOWHERE, which is not set"),
        ("mode: off\n\tshare: org", "line 2: not valid YAML: a tab"),
        ("mode:\xa0off\nshare: org", "a plain space follows the colon"),
        ("", "is empty"),
        ("\ufeff\r\n", "is empty"),
        ("# caf\xe9".encode("latin-1"), "not valid YAML in UTF-8"),
        ("listen: tcp:1:interfce=x", "has no option 'interfce'. Did you mean 'interface'?"),
        ("state_dir: ~nobody-here/x", "line 1: state_dir must be a path whose home folder exists"),
        ("time_zone: Tokyo", "must be the name of a time zone"),
        ("time_zone: ../x", "must be the name of a time zone"),
        ("teams:\n  a:\n    daily_usd: -1", "line 3: teams.a.daily_usd must be from 0"),
        ("teams:\n  a:\n    daily_usd: $5", "must be a number, such as 12.50"),
        ("teams:\n  a: {}\n  A: {}", "line 3: teams.A differs from another name only by its case"),
        ("teams:\n  a:\n    fallback: deepsek", "line 3: teams.a.fallback names 'deepsek'"),
        ("developers:\n  a: {credential: b}", "line 2: developers.a.credential names 'b'"),
        ("keys:\n  ci: {key: pf-short, developer: a}", "at least 20 characters"),
        ("keys:\n  ci: {key: sk-1}", "needs a developer"),
        ("keys:\n  a: {key: sk-1, developer: a}\n  b: {key: sk-1, developer: b}", "the same key"),
        ("keys:\n  ../x: {}", "line 2: a name under keys must be up to 64"),
        ("upstreams:\n  a: {prices: [{model: m, hit: 1}]}", "upstreams.a.prices lacks miss"),
        ("upstreams: {a: {}, b: {}}\nteams: {t: {credential: c}}", "needs an upstream beside it"),
        ("mode=off", "the file must hold lines of `name: value`"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_the_nearest_spelling(read, text, message):
    with pytest.raises(ConfigError) as error:
        read(text)
    assert message in str(error.value)
    assert "c.yaml" in str(error.value)


def test_a_flag_beats_a_variable_which_beats_the_file(read):
    text = "mode: off\nlisten: ssl:443:interface=0.0.0.0:privateKey=k.pem\nstate_dir: ${BASE}/s"
    assert read(text, BASE="/srv").state_dir == Path("/srv/s")
    environ = {
        "BASE": "/",
        "PERMAFROST_MODE": "safe",
        "PERMAFROST_PORT": "1",
        "PERMAFROST_HOME": "/h",
    }
    config = read(text, **environ, PERMAFROST_HOST="::1")
    assert (config.mode, config.state_dir) == ("safe", Path("/h"))
    assert config.listen == r"ssl:1:privateKey=k.pem:interface=\:\:1"
    config = read(text, {"mode": "aggressive", "port": "0"}, **environ)
    assert (config.mode, config.listen) == (
        "aggressive",
        "ssl:0:interface=0.0.0.0:privateKey=k.pem",
    )


def test_variables_switch_steps_off():
    steps = load({}, {"PERMAFROST_FREEZE_ENV": "0", "PERMAFROST_NORMALIZE_BETA": "0"}).plan().steps
    assert load({}, {}).plan().steps - steps == {"pins", "sticky_beta"}


@pytest.mark.parametrize(
    ("flags", "environ", "message"),
    [
        ({"mode": "saef"}, {}, "--mode cannot be 'saef'. Did you mean 'safe'?"),
        ({"port": "70000"}, {}, "--port must be from 0 to 65,535"),
        (
            {},
            {"PERMAFROST_UPSTREAM": "https://me:secret@host"},
            "PERMAFROST_UPSTREAM must be a plain",
        ),
        ({"config": "/no/such.yaml"}, {}, "cannot read /no/such.yaml"),
    ],
)
def test_a_bad_flag_or_variable_is_named(flags, environ, message):
    with pytest.raises(ConfigError, match=message) as error:
        load(flags, environ)
    assert "secret" not in str(error.value)


def test_variables_set_coalescing_and_keepalive():
    names = "COALESCE_RELEASE", "COALESCE_SETTLE_MS", "COALESCE_TIMEOUT_S", "KEEPALIVE_S"
    config = load(
        {},
        {f"PERMAFROST_{n}": v for n, v in zip(names, ("completion", "0", "5", "240"), strict=True)},
    )
    assert config.coalesce == Coalesce(release="completion", settle_ms=0, timeout_s=5)
    assert config.keepalive == Keepalive(enabled=True, interval_s=240)
    off = load({}, {"PERMAFROST_COALESCE": "0", "PERMAFROST_KEEPALIVE_S": "0"})
    assert (off.coalesce.enabled, off.keepalive.enabled) == (False, False)
