import os

import pytest
import pytest_twisted
from hypothesis import HealthCheck, Phase, settings

from tests.rig import Rig

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 100)),
    # Shrinking takes minutes, so it is done only when asked for.
    phases=list(Phase) if "SHRINK" in os.environ else [Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP"):
        report.outcome = "failed"
        report.longrepr = f"skipped, and FAIL_ON_SKIP is set: {report.longrepr}"
    return report


@pytest_twisted.async_yield_fixture()
async def rig(tmp_path):
    made = Rig(tmp_path)
    yield made
    await made.close()
