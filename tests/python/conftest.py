import os
from contextlib import ExitStack
from functools import cache

import pytest

pytest.register_assert_rewrite("broker", "browsing", "deployment", "harness", "life", "origin", "stores")

from harness import BINARY, Certificate, Server  # noqa: E402
from team import Team  # noqa: E402

# Several readers can speak S3. None may look for a developer's credentials, or leave this machine.
os.environ |= {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# A test that uses Azure's storage or Google's gives all the settings itself.
for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
    del os.environ[name]


def pytest_sessionstart():
    if not BINARY.is_file():
        raise pytest.UsageError(f"There is no binary at {BINARY}. Run tests/run, or set ASOFDB_BINARY.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, a test that is skipped has failed."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true" and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr[-1]}"
    return report


@pytest.fixture
def data(tmp_path):
    """A data folder that does not exist yet."""
    return tmp_path / "data"


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return Certificate(tmp_path_factory.mktemp("certificate"), "127.0.0.1", "localhost")


@pytest.fixture
def server(data):
    with Server(data) as server:
        yield server.start()


@pytest.fixture
def db(server):
    return server.connect()


@pytest.fixture
def deployment(request, tmp_path):
    """With its warehouse in S3, unless the test names other stores."""
    # Here, since Superset's environment loads this file and has no PostgreSQL driver.
    from deployment import Deployment

    with Deployment(tmp_path, getattr(request, "param", "s3")) as deployment:
        yield deployment


@pytest.fixture(scope="session")
def clusters():
    """Gives the running PostgreSQL of a version, which tests of sources share."""
    from origin import Cluster

    with ExitStack() as stack:
        yield cache(lambda peer: stack.enter_context(Cluster(peer)))


@pytest.fixture
def origin(request, clusters):
    """A database to follow, on the newest PostgreSQL unless the test names others."""
    from origin import VERSIONS, Origin

    return Origin(clusters(getattr(request, "param", VERSIONS[-1])))


@pytest.fixture(scope="session")
def broker(certificate):
    from broker import Broker

    with Broker(certificate) as broker:
        yield broker


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    from browsing import start_chromium

    with start_chromium(tmp_path_factory.mktemp("chromium")) as chromium:
        yield chromium


@pytest.fixture
def browser(chromium, office):
    """On the pages of the module's `office`."""
    from browsing import Browser

    browser = Browser(chromium, office.server.http)
    browser.reset()
    yield browser
    chromium.get("about:blank")
    assert browser.complaints() == []


@pytest.fixture
def pg(server):
    """The admin's connection by PostgreSQL's protocol, with autocommit on."""
    from postgres_client import connect

    with connect(server) as connection:
        yield connection


@pytest.fixture
def team(server):
    return Team(server)
