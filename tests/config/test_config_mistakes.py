"""Settings that are well formed, but would cost money or a key."""

from decimal import Decimal

import pytest
import trustme
from click.testing import CliRunner

from permafrost import tap
from permafrost.cli.main import main
from permafrost.config.sources import load
from permafrost.providers import ANTHROPIC, DEEPSEEK, GEMINI, OPENAI
from permafrost.settings.reader import ConfigError
from tests.support.processes import BIN, NOWHERE, run

PRICE = "hit: 0.1, miss: 1, output: 2, peak_multiplier: 2"
EVERY_PROVIDER = "upstreams: {deepseek: {}, anthropic: {}, openai: {}, gemini: {}}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **environ):
        (tmp_path / "c.yaml").write_text(text)
        return load({"config": str(tmp_path / "c.yaml")}, environ)

    return read


@pytest.fixture
def refusal(read):
    """The mistake has to be on the last line."""

    def refusal(text, **environ):
        with pytest.raises(ConfigError) as error:
            read(text, **environ)
        assert f"c.yaml, line {len(text.splitlines())}: " in str(error.value)
        return str(error.value)

    return refusal


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("organisation:\n  monthly_usd: 20.000", "Write 20000 or 20."),
        ("teams:\n  web:\n    daily_usd: '1.500'", "Write 1500 or 1.5."),
        ("keys:\n  ci:\n    session_usd: 1.234", "Write 1234 or 1.2340."),
        ("timeouts:\n  first_byte_s: 1.800", "Write 1800 or 1.8."),
        ("organisation:\n  monthly_usd: 20,000", "must be a number"),
        ("organisation: {monthly_usd: 20,000}", "a number with a comma"),
        ("developers:\n  ana: {}\n  '*': {daily_usd: 5}", "developers.* is a pattern"),
        ("developers:\n  *: {daily_usd: 5}", "starts with * needs quotes"),
        ("developers:\n  '*@example.com': {}", "is a pattern"),
        ("teams:\n  web-*: {daily_usd: 5}", "teams.web-* is a pattern"),
        ("developers:\n  ana:\n    team: '*'", "developers.ana.team is a pattern"),
        ("keys:\n  ci:\n    developer: '*'", "keys.ci.developer is a pattern"),
        (
            "upstreams:\n  openai:\n    prices:\n    - {model: m, hit: 1, miss: 0.1, output: 2}",
            "a hit (1) is priced above a miss (0.1)",
        ),
        (
            f"upstreams:\n  anthropic:\n    prices:\n    - {{model: m, {PRICE}, write: 0}}",
            "a hit (0.1) is priced above a write (0)",
        ),
    ],
)
def test_a_costly_mistake_is_refused_with_its_line_and_cause(refusal, text, cause):
    assert cause in refusal(text)


def test_the_variable_for_prices_is_checked_too():
    with pytest.raises(ConfigError, match=r"PERMAFROST_PRICES .* priced above a miss"):
        load({}, {"PERMAFROST_PRICES": "0.15,0.003,0.6"})


@pytest.mark.parametrize("amount", ["20000", "20.00", "0.125", "1.2340", "1234.567"])
def test_an_amount_with_one_reading_is_taken(read, amount):
    config = read(f"developers: {{'renovate[bot]': {{monthly_usd: {amount}}}}}")
    assert config.developers["renovate[bot]"].monthly_usd == Decimal(amount)


def test_a_price_may_have_three_decimals_and_no_discount(read):
    row = "{model: m, hit: 1.125, miss: 1.125, output: 2.500}"
    (price,) = read(f"upstreams: {{openai: {{prices: [{row}]}}}}").upstream.prices
    assert (price.hit, price.output) == (Decimal("1.125"), Decimal("2.5"))


SECRETS = [
    "upstreams:\n  deepseek:\n    api_key: ",
    "upstreams:\n  deepseek:\n    api_keys:\n      a: ",
    "keys:\n  ci:\n    developer: bot\n    key: ",
    "admin_token: ",
    "metrics:\n  token: ",
]


@pytest.mark.parametrize("setting", SECRETS)
@pytest.mark.parametrize(
    "value",
    [
        *("os.environ/DS_KEY", 'os.environ["DS_KEY"]', "os.getenv('DS_KEY')", "process.env.DS_KEY"),
        *(
            "$DS_KEY",
            "$ds_key",
            "sk-$DS_KEY",
            "${DS_KEY",
            "${DS_KEY:?}",
            "$(cat key)",
            "'%DS_KEY%'",
        ),
        *("env:DS_KEY", "env.DS_KEY", "'{{ ds_key }}'", "!env DS_KEY", "!secret ds", "${UNFILLED}"),
        *("file:key.txt", "/run/secrets/ds", "op://vault/ds/key", "PERMAFROST_ADMIN_TOKEN"),
        *("DS_KEY=sk-1", "<key>", "sk-...", "sk-your-deepseek-api-key"),
    ],
)
def test_what_only_stands_for_a_secret_is_not_used_as_one(refusal, setting, value):
    assert "write ${NAME}." in refusal(setting + value, DS_KEY="sk-1", UNFILLED="$DS_KEY")


@pytest.mark.parametrize(
    "text",
    [
        "database: postgresql://pf:$DB_PASSWORD@db/pf",
        "database: os.environ/DATABASE_URL",
        "upstreams:\n  deepseek:\n    url: https://gateway.example/$TOKEN",
    ],
)
def test_nor_is_it_used_in_a_url(refusal, text):
    assert "write ${NAME}." in refusal(text)


@pytest.mark.parametrize(
    "key",
    ["sk-0123abcd", "EMPTY", "AB12_CD34", "/9j+a/b==", "eyJh.eyJz.c2ln", "a1:b2$c3", "envoy-1"],
)
def test_keys_of_many_shapes_are_taken(read, key):
    assert read(SECRETS[0] + "${KEY}", KEY=key).upstream.api_key == key


MODEL_SETTINGS = [
    "organisation:\n  model: NAME",
    "teams:\n  web:\n    models:\n    - deepseek-v4-pro\n    - NAME",
    "developers:\n  ana:\n    aliases:\n      a: deepseek-flash\n      'claude-*': NAME",
]


@pytest.mark.parametrize(
    ("provider", "typed", "meant"),
    [
        ("deepseek", "deepseek-flsh", "deepseek-flash"),
        ("deepseek", "deepseek-falsh", "deepseek-flash"),
        ("deepseek", "deepseeek-flask", "deepseek-flash"),
        ("deepseek", "DeepSeek_Flash", "deepseek-flash"),
        ("deepseek", "deepseek-v4pro", "deepseek-v4-pro"),
        ("anthropic", "claude-sonet-5-5", "claude-sonnet-5-5"),
        ("anthropic", "claude-opus-4.8", "claude-opus-4-8"),
        ("openai", "gtp-5.5", "gpt-5.5"),
    ],
)
def test_a_near_miss_of_a_model_is_refused_wherever_it_stands(
    read, refusal, provider, typed, meant
):
    priced = f"upstreams:\n  {provider}:\n    prices:\n    - {{model: a, {PRICE}}}\n"
    priced += f"    - {{model: NAME, {PRICE}}}"
    for text in (priced, *(EVERY_PROVIDER + setting for setting in MODEL_SETTINGS)):
        assert f"Did you mean {meant!r}?" in refusal(text.replace("NAME", typed))
    insisted = priced.replace("NAME", "NAME, new_model: true") + "\n" + MODEL_SETTINGS[0]
    assert read(insisted.replace("NAME", typed)).upstream.profile.model(typed).name == typed


@pytest.mark.parametrize(
    "name",
    [
        *("deepseek-v5-pro", "deepseek-v4.1-pro", "deepseek-r4-pro", "deepseek-flash-lite"),
        *("deepseek-v4-flash", "deepseek-flash[1m]", "deepseek-chat", "deepseek-flash*"),
        *("claude-opus-5-7", "claude-opus-6", "claude-haiku-4-5-20251001", "gpt-5.6", "gpt-5.5o"),
        *("gpt-6.3-sol", "gemini-4-argon", "gemini-4-xenon", "gemini-3.9-flash", "qwen3"),
        *(model.name for each in (DEEPSEEK, ANTHROPIC, OPENAI, GEMINI) for model in each.models),
    ],
)
def test_a_known_or_new_model_is_taken(read, name):
    upstreams = "".join(
        f"  {provider}: {{prices: [{{model: '{name}', {PRICE}}}]}}\n"
        for provider in ("deepseek", "anthropic", "openai", "gemini")
    )
    for text in (EVERY_PROVIDER, f"upstreams:\n{upstreams}"):
        assert read(f"{text}organisation: {{model: '{name}'}}").organisation.model == name


@pytest.mark.parametrize(
    ("entry", "provider", "root"),
    [
        ("anthropic: {api_key: sk-1}", "anthropic", "https://api.anthropic.com"),
        ("OpenAI: {api_key: sk-proj-1}", "openai", "https://api.openai.com"),
        ("gemini:", "gemini", "https://generativelanguage.googleapis.com"),
        ("deepseek-eu: {api_key: sk-1}", "deepseek", "https://api.deepseek.com"),
        ("compatible: {url: 'http://a/v1'}", "compatible", "http://a/v1"),
        ("main: {url: 'https://api.openai.com'}", "openai", "https://api.openai.com"),
        ("gateway: {url: 'http://a', api_key: sk-ant-1}", "deepseek", "http://a"),
        ("anthropic: {provider: deepseek}", "deepseek", "https://api.deepseek.com"),
    ],
)
def test_an_upstreams_name_or_host_gives_its_provider(read, entry, provider, root):
    upstream = read(f"upstreams:\n  {entry}").upstream
    assert (upstream.provider, upstream.root) == (provider, root)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("groq: {api_key: gsk_1}", "lacks provider"),
        ("antropic: {url: 'http://a'}", "give its provider"),
        ("main:", "lacks provider"),
        ("claude: {api_key: sk-1}", "give its provider"),
        ("anthropic-eu: {url: 'http://a'}", "give its provider"),
        ("openai: {url: 'https://api.deepseek.com'}", "name says openai, but its URL deepseek"),
        ("deepseek: {api_key: sk-ant-1}", "key for anthropic, but would be sent to api.deepseek"),
        ("openai: {api_keys: {a: sk-1, b: sk-or-1}}", "api_keys.b is a key for openrouter"),
    ],
)
def test_no_key_goes_to_a_provider_by_a_guess(refusal, entry, cause):
    assert cause in refusal(f"upstreams:\n  deepseek-1: {{}}\n  {entry}")


@pytest.fixture
def pems(tmp_path):
    authority = trustme.CA()
    ours, another = authority.issue_cert("localhost"), authority.issue_cert("localhost")
    ours.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    ours.private_key_pem.write_to_path(tmp_path / "key.pem")
    another.private_key_pem.write_to_path(tmp_path / "other.pem")
    return tmp_path


TLS = "ssl:0:interface=127.0.0.1"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"listen: {TLS}:privateKey=key.pem:certKey=no.pem", "no.pem, which cannot be read"),
        (f"metrics_listen: {TLS}:privateKey=no.pem:certKey=cert.pem", "no.pem, which cannot be"),
        (f"listen: {TLS}:privateKey=key.pem:certKey=cert.pem:extraCertChain=no.pem", "no.pem"),
        (f"listen: {TLS}:privateKey=other.pem:certKey=cert.pem", "its own key as privateKey"),
        (f"listen: {TLS}:privateKey=key.pem", "needs a certificate as certKey"),
        ("upstreams: {deepseek: {ca_file: no.pem}}", "no.pem, which cannot be read"),
        ("upstreams: {deepseek: {ca_file: key.pem}}", "holds no certificate"),
        ("organisation: {monthly_usd: 20.000}", "two ways"),
    ],
)
def test_the_start_and_check_stop_alike(pems, line, cause, monkeypatch):
    (pems / "c.yaml").write_text(f"mode: safe\n{line}\n")
    monkeypatch.chdir(pems)
    monkeypatch.setenv("PERMAFROST_UPSTREAM", NOWHERE)
    checked, options = CliRunner().invoke(main, ["check", "c.yaml"]), tap.Options()
    with pytest.raises(tap.StartError) as started:
        options.parseOptions(["--config", "c.yaml", "--state-dir", "state"])
        tap.makeService(options)
    assert checked.exit_code == 1
    for said in (checked.output, str(started.value)):
        assert "c.yaml, line 2: " in said and cause in said


def test_check_takes_sound_certificates(pems):
    listen = f"listen: {TLS}:privateKey=key.pem:certKey=cert.pem"
    (pems / "c.yaml").write_text(f"{listen}\nupstreams: {{deepseek: {{ca_file: cert.pem}}}}")
    result = run([BIN / "permafrost", "check", "c.yaml"], pems, PERMAFROST_UPSTREAM=NOWHERE)
    assert (result.returncode, result.stdout) == (0, "c.yaml is valid.\n")
