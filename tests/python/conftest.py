import os

import pytest

pytest.register_assert_rewrite("deployment", "harness")

from harness import BINARY, Certificate, Server  # noqa: E402

# Several readers can speak S3. None may look for a developer's credentials, or leave this machine.
os.environ |= {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_EC2_METADATA_DISABLED": "true",
}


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
def deployment(tmp_path):
    # Here, since Superset's environment loads this file and has no PostgreSQL driver.
    from deployment import Deployment

    with Deployment(tmp_path) as deployment:
        yield deployment
