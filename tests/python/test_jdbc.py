"""examples/Jdbc.java. It runs with the real Flight SQL JDBC driver."""

import re
import subprocess
from decimal import Decimal

import pyarrow as pa
import pytest

from harness import DEADLINE_SECONDS, ROOT, Server, asofdb, environment
from peers import need

EXAMPLE = ROOT / "examples/Jdbc.java"


def run(*command, env=None) -> str:
    done = subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tell_the_credit_story(server: Server) -> None:
    asofdb("sql", "--data", server.data, "-f", ROOT / "examples/credit.sql")


def test_the_example_compiles(tmp_path):
    _, javac = need("jdk")
    run(javac, "-Xlint:all", "-Werror", "-d", tmp_path, EXAMPLE)
    assert (tmp_path / "Jdbc.class").is_file()


def test_its_queries_take_the_types_that_it_binds(server, db):
    """JDBC binds strictly to the announced types. ADBC can check those without the jar."""
    tell_the_credit_story(server)
    owed, commit_of = re.findall(r'"([^"\n]*SELECT [^"\n]*)"', EXAMPLE.read_text())
    with db.adbc.cursor() as cursor:
        assert cursor.adbc_prepare(commit_of).types == [pa.string()]
        assert cursor.adbc_prepare(owed).types == [pa.int64(), pa.string()]
    assert db.value(owed, (db.value(commit_of, ("that_morning",)), "acme")) == Decimal(12_000)


@pytest.mark.parametrize("is_tls", [False, True], ids=["plain", "tls"])
def test_the_example_runs(data, certificate, is_tls):
    (java, _), [jar] = need("jdk"), need("flight-sql-jdbc")
    with Server(data, certificate if is_tls else None) as server:
        tell_the_credit_story(server.start())
        env = {"ASOFDB_URL": server.url, "ASOFDB_TOKEN": server.token}
        env |= {"ASOFDB_TLS_CA": str(certificate.ca)} if is_tls else {}
        printed = run(java, "--add-opens=java.base/java.nio=ALL-UNNAMED", "-cp", jar, EXAMPLE, env=env)
    assert {"TABLE balance", "That morning, acme owed 12000.00"} <= set(printed.splitlines())
