"""The providers' files, and the same form in the config."""

import subprocess
import sys
from decimal import Decimal

import pytest

from permafrost.config.sources import load
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import target_of
from permafrost.providers import DEEPSEEK, PROFILES
from permafrost.providers.prices import in_force
from permafrost.providers.settings import Upstream
from permafrost.settings.reader import ConfigError
from permafrost.tenants.directory import Directory
from permafrost.tenants.records import Registry
from permafrost.tenants.routing import upstream_for
from permafrost.tenants.settings import Policy
from tests.support.processes import ROOT
from tests.support.rig import SATURDAY

PRICE = "hit: 1, miss: 2, output: 3"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "c.yaml").write_text(text)
        return load({"config": str(tmp_path / "c.yaml")}, {})

    return read


@pytest.mark.parametrize("name", PROFILES)
def test_every_file_is_sound_and_a_vendor_has_prices(name):
    profile = PROFILES[name]
    is_priced = any(profile.rates(model, SATURDAY) for model in profile.models)
    assert is_priced == (profile.kind == "vendor")


def test_a_file_that_is_not_used_is_not_checked_nor_the_catalogue_imported():
    check = (
        "import sys; from permafrost.config.sources import load; load({}, {}).upstream.load();"
        "from permafrost.providers.schema import shipped;"
        "print(shipped.cache_info().currsize, 'genai_prices' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", check], cwd=ROOT) == b"4 False\n"


def test_an_amendment_keeps_what_it_leaves_out(read):
    price = f"{{{PRICE}, peak_multiplier: 2, since: 2027-01-01T00:00Z}}"
    row = f"{{name: deepseek-flash, prices: [{price}]}}"
    text = f"providers: {{deepseek: {{grain: 64, roots: {{chat: /beta}}, models: [{row}]}}}}"
    upstream = read(text).upstream
    flash = upstream.profile.model("claude-haiku")
    assert (upstream.profile.grain, DEEPSEEK.grain, flash.concurrency) == (64, 128, 2500)
    assert upstream.url_of("chat", "/v1/x") == "https://api.deepseek.com/beta/x"
    assert upstream.url_of("messages", "/v1/x") == "https://api.deepseek.com/anthropic/v1/x"
    prices = [in_force(flash.prices, SATURDAY + days * 86_400) for days in (0, 9)]
    wanted = [(Decimal("0.15"), "built in"), (2, "config")]
    assert [(price.off_peak.miss, price.source) for price in prices] == wanted


def test_a_new_provider_has_its_own_keys_and_not_those_of_the_one_it_is_like(read):
    config = read(
        "providers:\n"
        "  acme: {like: OpenAI, url: 'https://acme.test', hosts: [acme.test], key_shape: acme-}\n"
        "  groq: {like: compatible, url: 'https://api.groq.com/openai/v1'}\n"
        "upstreams: {acme: {}, groq: {}, openai: {}}"
    )
    chat = target_of("/v1/chat/completions", lambda name: None)
    keys = b"acme-1", b"gsk_1", b"sk-proj-1"
    chosen = [upstream_for(chat, Policy(), config.upstreams, [key]) for key in keys]
    assert chosen == ["acme", "groq", "openai"]


def test_a_key_that_may_be_deepseeks_or_qwens_goes_to_neither_by_a_guess():
    chat, key = target_of("/v1/chat/completions", lambda name: None), b"sk-" + b"0" * 32
    upstreams = {name: Upstream(name) for name in ("kimi", "deepseek", "qwen")}
    assert upstream_for(chat, Policy(upstreams=("kimi", "qwen")), upstreams, [key]) == "qwen"
    with pytest.raises(Refusal, match="any of several vendors"):
        upstream_for(chat, Policy(), upstreams, [key])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("vllm:\n    grian: 32", "Did you mean 'grain'?"),
        ("vlm: {grain: 32}", "Did you mean 'vllm'?"),
        (
            "acme:\n    like: sglnag",
            "providers.acme.like cannot be 'sglnag'. Did you mean 'sglang'?",
        ),
        ("vllm:\n    like: sglang", "vllm is built in"),
        ("vllm:\n    grain: 0", "must be from 1"),
        ("vllm:\n    dialects: []", "must name at least one"),
        ("vllm:\n    cache_salt: [mesages]", "Did you mean 'messages'?"),
        ("vllm:\n    steps: {pin: false}", "Did you mean 'pins'?"),
        ("vllm:\n    roots: {chat: v1}", "a path that starts with /"),
        ("vllm:\n    affinity_header: Authorization", "needs for something else"),
        ("kimi:\n    key_shape: 'sk-('", "a regular expression"),
        ("kimi:\n    catalogue: moonshot", "Did you mean 'moonshotai'?"),
        ("kimi:\n    caches_like: {a: antropic}", "Did you mean 'anthropic'?"),
        ("qwen:\n    peak: {time_zone: UTC, hours: [], country: China}", "cannot be 'CHINA'"),
        ("qwen:\n    models:\n    - {name: a}\n    - {name: qwen4-mx}", "mean 'qwen4-max'?"),
        ("qwen:\n    models:\n    - {name: a, priced_as: qwen4-mx}", "mean 'qwen4-max'?"),
        (f"deepseek:\n    models: [{{name: a, prices: [{{{PRICE}}}]}}]", "lacks peak_multiplier"),
        ("a: {like: vllm}\nupstreams:\n  b:\n    provider: lamacpp", "Did you mean 'llamacpp'?"),
    ],
)
def test_a_bad_provider_is_refused_with_its_line(read, entry, cause):
    text = f"providers:\n  {entry}"
    with pytest.raises(ConfigError) as error:
        read(text)
    assert f"line {len(text.splitlines())}: " in str(error.value) and cause in str(error.value)


@pytest.mark.parametrize(
    ("provider", "pasted"),
    [
        ("llamacpp", "http://127.0.0.1:8080/v1"),
        ("openai", "https://api.openai.com/v1"),
        ("kimi", "https://api.moonshot.ai/anthropic"),
        ("zai", "https://api.z.ai/api/paas/v4"),
        ("qwen", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"),
        ("openrouter", "https://openrouter.ai/api"),
        ("openrouter", "https://openrouter.ai/api/v1"),
    ],
)
def test_a_pasted_base_url_gives_the_root(provider, pasted):
    assert Upstream(provider, pasted).root == Upstream(provider).root


def test_held_requests_wait_for_the_providers_own_write_delay(read):
    text = "providers: {sglang: {write_delay_s: 0.4}}\nupstreams: {vllm: , sglang: , deepseek: }\n"
    for more, waits in (("", [0, 400, 2500]), ("coalesce: {settle_ms: 7}", [7, 7, 7])):
        config = read(text + more)
        assert [config.coalesce.at(u.profile).settle_ms for u in config.upstreams.values()] == waits


@pytest.mark.parametrize(
    ("listen", "is_open"),
    [
        ("tcp:1:interface=127.0.0.1", True),
        (r"tcp6:1:interface=\:\:1", True),
        ("tcp:1", False),
        ("tcp:1:interface=0.0.0.0", False),
        (r"tcp6:1:interface=\:\:", False),
    ],
)
def test_a_made_up_key_reaches_an_engine_only_through_a_service_on_loopback(read, listen, is_open):
    config = read(f"listen: '{listen}'")
    try:
        Directory(config, Registry(), b"", b"").admit_unchecked("own-1", config.listens_on_loopback)
    except Refusal as refusal:
        assert (refusal.status, is_open) == (401, False)
    else:
        assert is_open
