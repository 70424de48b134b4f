"""asofdb serve and asofdb demo."""

import re
import sqlite3
import stat
from contextlib import closing
from decimal import Decimal
from http.client import HTTPConnection

import pytest
from adbc_driver_manager import Error

from harness import ANY_PORTS, DEADLINE_SECONDS, Server, asofdb, wait_until
from readers import open_catalog


def test_healthz_needs_no_token(server):
    with closing(HTTPConnection(server.http.removeprefix("http://"), timeout=DEADLINE_SECONDS)) as http:
        http.request("GET", "/healthz")
        assert http.getresponse().status == 200


def test_sigterm_publishes_and_exits_cleanly(server, db):
    db.run("CREATE TABLE t (id INT) WITH ('freshness' = '1 day')", "INSERT INTO t VALUES (7)")
    assert (db.about("t", "published_commit") or 0) < 2
    server.stop()
    assert open_catalog(server.data).load_table("public.t").scan().to_arrow()["id"].to_pylist() == [7]
    assert not (server.data / "server.json").exists()


def test_the_admin_token_is_private_and_lasts(server):
    token = server.token
    assert stat.S_IMODE((server.data / "admin.token").stat().st_mode) == 0o600
    server.stop()
    assert server.start().connect(server.bearer(token)).value("SELECT 1") == 1
    assert token not in server.log.read_text()


def test_the_admin_token_may_be_chosen_at_the_first_start(data):
    with Server(data) as server:
        assert server.start(env={"ASOFDB_ADMIN_TOKEN": "chosen"}).connect().value("SELECT 1") == 1
        server.stop()
        server.start(env={"ASOFDB_ADMIN_TOKEN": "too-late"})
        assert server.connect(server.bearer("chosen")).value("SELECT 1") == 1
        with pytest.raises(Error, match="token"):
            server.connect(server.bearer("too-late")).value("SELECT 1")


def test_a_folder_in_use_is_refused(server):
    message = asofdb("serve", "--data", server.data, *ANY_PORTS, status=1).stderr
    assert "in use" in message
    assert str(server.data.resolve()) in message
    # The first server can still be found.
    assert asofdb("sql", "--data", server.data, "--format", "csv", "-c", "SELECT 1 AS id").stdout == "id\n1\n"


def test_a_port_in_use_is_refused(server, tmp_path):
    taken = server.url.removeprefix("grpc://")
    done = asofdb("serve", "--data", tmp_path / "other", "--listen", taken, "--http", "127.0.0.1:0", status=1)
    assert taken in done.stderr


def test_a_folder_of_a_newer_format_is_refused_and_left_alone(data):
    def dump():
        with closing(sqlite3.connect(data / "catalog.db")) as catalog:
            return list(catalog.iterdump())

    asofdb("sql", "--data", data, "-c", "CREATE TABLE t AS SELECT 1 AS id")
    with closing(sqlite3.connect(data / "catalog.db")) as catalog, catalog:
        catalog.execute("UPDATE head SET format_version = 999")
    before = dump()
    for command in ["serve", *ANY_PORTS], ["sql", "-c", "SELECT 1"]:
        message = asofdb(*command, "--data", data, status=1).stderr
        assert re.search(r"format.* 999", message), message
    assert dump() == before


def test_the_demo_runs_from_any_folder_and_leaves_nothing(tmp_path):
    output = asofdb("demo", cwd=tmp_path, env={"TMPDIR": str(tmp_path)}).stdout
    printed = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
    assert ["1042", "released", "acme", "2000.00"] in printed
    assert ["1042", "blocked", "acme", "12000.00"] in printed
    assert ["acme", "12000.00"] in printed
    assert ["bolt", "95", "60", "200"] in printed
    assert ["2", "bolt", "50", "100", "60", "false"] in printed
    assert "CREATE STATE TABLE" in output
    assert list(tmp_path.iterdir()) == []


def test_the_demo_ends_with_the_auditors_question():
    _, question, answer = asofdb("demo").stdout.partition("-- The auditor asks: who released order 1043")
    assert question
    printed = [[cell.strip() for cell in line.split("|")[1:-1]] for line in answer.splitlines() if line.startswith("|")]
    decision, read, seen = printed[1::2]
    assert decision[:4] == ["credit_agent", "approved", "controller", "The payment is in the bank."]
    assert int(read[1]) < int(decision[4])
    assert read[2:] == ["1", "true", "true"]
    assert seen == ["1043", "acme", "1800.00", "6500.00", "10000.00"]
    assert answer.rstrip().endswith("+\n1 row")


def test_the_demo_can_keep_serving(data):
    with Server(data) as server:
        server.start("demo", "--serve")
        wait_until(lambda: server.url in server.log.read_text(), "the demo says how to connect")
        owed = "SELECT owed FROM balance VERSION AS OF 'that_morning' WHERE customer = 'acme'"
        db = server.connect()
        assert db.value(owed) == Decimal(12_000)
        inbox = db.rows("SELECT proposal_id, proposer, subject, status FROM system.inbox ORDER BY 1")
        assert inbox == [
            (1, "credit_agent", "order 1043", "approved"),
            (2, "credit_agent", "acme", "approved"),
            (3, "credit_agent", "order 1044", "open"),
        ]
        assert db.rows("SELECT customer FROM holds") == [("acme",)]
        # Its evidence has changed, but not so that it matters.
        assert db.value("SELECT changed_since FROM evidence(3)")
        assert db.rows("CALL system.approve(proposal_id => 3)") == [(3, "approved", db.last_write())]
        server.stop()


def test_the_demo_keeps_out_of_a_real_database(data):
    asofdb("sql", "--data", data, "-c", "CREATE TABLE t (id INT)")
    assert "already holds a database" in asofdb("demo", "--data", data, status=1).stderr
    head = asofdb("sql", "--data", data, "--format", "csv", "-c", "SELECT current_commit() AS head")
    assert head.stdout == "head\n1\n"
