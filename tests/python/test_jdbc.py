"""The real Flight SQL JDBC driver: examples/Jdbc.java, and what becomes of parameters."""

import re
import subprocess
from decimal import Decimal

import pyarrow as pa
import pytest

from harness import DEADLINE_SECONDS, ROOT, Server, asofdb, environment
from peers import need

EXAMPLE = ROOT / "examples/Jdbc.java"


def run(*command, env=None, stdin="") -> str:
    done = subprocess.run(
        command, input=stdin, env=environment(env), capture_output=True, text=True, timeout=DEADLINE_SECONDS
    )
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


def test_the_driver_cuts_no_parameter_and_keeps_its_settings(server, db):
    (java, _), [jar] = need("jdk"), need("flight-sql-jdbc")
    db.run("CREATE TABLE t (qty INT, id BIGINT, opens TIME)", "INSERT INTO t (qty) VALUES (7)")
    script = {
        "SELECT qty * ? FROM t\tdouble\t0.5": "3.5",
        "SELECT qty * ? FROM t\tdecimal\t0.5": "3.5",
        "SELECT sum(qty) * ? FROM t\tdouble\t0.5": "3.5",
        "SELECT qty / ? FROM t\tint\t2": "3",
        "SELECT qty + ? FROM t\tlong\t9007199254740993": "refused",
        "SELECT qty FROM t WHERE qty = ?\tint\t7": "7",
        "SELECT qty FROM t WHERE qty = ?\tdouble\t7.5": "no row",
        "SELECT qty FROM t WHERE qty = ?\tlong\t4294967303": "no row",
        "INSERT INTO t (qty) VALUES (?)\tlong\t5000000000": "refused",
        "INSERT INTO t (qty) VALUES (?)\tdouble\t1.5": "refused",
        "INSERT INTO t (qty) VALUES (?)\tint\t8": "wrote 1",
        "INSERT INTO t (id) VALUES (?)\tlong\t9007199254740993": "wrote 1",
        "INSERT INTO t (opens) VALUES (?)\ttime\t12:34:56": "wrote 1",
        "SELECT concat_ws(' ', max(qty), max(id), max(opens)) FROM t": "8 9007199254740993 12:34:56",
        "SET as_of = 2": "wrote 0",
        "SELECT count(*) FROM t": "1",
    }
    client = [java, "--add-opens=java.base/java.nio=ALL-UNNAMED", "-cp", jar, ROOT / "tests/python/JdbcClient.java"]
    printed = run(*client, env={"ASOFDB_URL": server.url, "ASOFDB_TOKEN": server.token}, stdin="\n".join(script))
    assert dict(zip(script, printed.splitlines(), strict=True)) == script
