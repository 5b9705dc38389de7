import gc
import os
import signal
from contextlib import closing

import pytest
import pytest_twisted
from hypothesis import HealthCheck, Phase, settings

from permafrost.config.schema import Config
from permafrost.store.stores import stores_for
from tests.support.postgres import Server
from tests.support.rig import Rig

pytest.register_assert_rewrite("tests.support.released")

# A shell starts a background job with Ctrl-C ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Python's default looks for cycles so often that it takes a tenth of the time.
gc.set_threshold(20_000)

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


def pytest_collection_finish():
    """The modules and the tests live to the end, so no collection need walk them."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP"):
        report.outcome = "failed"
        report.longrepr = f"skipped, and FAIL_ON_SKIP is set: {report.longrepr}"
    return report


def pytest_generate_tests(metafunc):
    if (
        metafunc.definition.get_closest_marker("both_stores")
        and "database" in metafunc.fixturenames
    ):
        kinds = (
            ["sqlite"]
            if metafunc.definition.get_closest_marker("sqlite_only")
            else ["sqlite", "postgres"]
        )
        metafunc.parametrize("database", kinds, indirect=True)


@pytest.fixture(scope="session")
def postgres():
    with closing(Server()) as server:
        yield server


@pytest.fixture
def database(request):
    """A URL, or None for SQLite."""
    if getattr(request, "param", None) != "postgres":
        yield None
        return
    server = request.getfixturevalue("postgres")
    yield (url := server.new_database())
    server.recycle(url)


@pytest.fixture
def stores(tmp_path, database):
    with closing(stores_for(Config(state_dir=tmp_path, database=database))) as made:
        yield made


@pytest_twisted.async_yield_fixture()
async def rig(tmp_path, database):
    made = Rig(tmp_path, database)
    yield made
    await made.close()
