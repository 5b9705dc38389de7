"""`wrap` and `doctor` go by what the service says of its upstream, whatever that is called."""

import pytest
from pytest_twisted import ensureDeferred

from permafrost.cli import claude_code
from permafrost.cli.claude_settings import Settings
from permafrost.providers.for_clients import told_by
from tests.support.offline import FLASH, PRO
from tests.support.talks import serve

URL = "http://127.0.0.1:1"


async def told(rig, provider):
    serve(rig, "mine", text=f"providers: {{mine: {provider}}}\n", emulated=False)
    return (await rig.view("health")).json()


@ensureDeferred
async def test_a_provider_like_deepseek_gets_its_defaults_and_its_checks(rig):
    stats = await told(rig, "{like: deepseek, models: [{name: House, new_model: true}]}")
    for asked, model, search in [
        ("", FLASH, "true"),
        ("opus", PRO, "false"),
        ("deepseek-v4-flash[1M]", FLASH, "true"),
        ("House", "House", "false"),
    ]:
        values = claude_code.defaults(asked, stats)
        assert values["ANTHROPIC_DEFAULT_SONNET_MODEL"] == f"{model}[1m]"
        assert values["ENABLE_TOOL_SEARCH"] == search
    found = claude_code.examine(URL, {"ANTHROPIC_BASE_URL": URL}, Settings(), stats)
    (serious,) = (finding.message for finding in found if finding.serious)
    assert f"On {PRO} each tool search" in serious


@pytest.mark.parametrize(
    ("provider", "takes"),
    [("{like: kimi, key_shape: sk-ant-}", True), ("{like: kimi}", False)],
)
@ensureDeferred
async def test_claudes_login_is_left_in_place_where_the_service_would_send_it(rig, provider, takes):
    stats = await told(rig, provider)
    assert told_by(stats).takes_claude_keys == takes
    assert "ANTHROPIC_MODEL" not in claude_code.defaults("", stats)
