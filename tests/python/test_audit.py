"""AUDIT, the access log, and 'record-reads'."""

import json
from contextlib import suppress

import psycopg
import pyarrow as pa
import pytest
from adbc_driver_manager import Error
from pyarrow import flight

import postgres_client
from harness import wait_until
from team import HOLD, propose, refusal, status_after
from traces import traces


def test_an_auditor_reads_the_trail_and_changes_nothing(team):
    db = team.db
    db.run(HOLD, "CREATE VIEW v AS SELECT id FROM sales", "CREATE POLICY p ON latest USING (id < 3)")
    agent = team.add("AGENT scout", "SELECT ON latest", "PROPOSE ON PROPOSAL 'hold'")
    anna, auditor = team.add("PERSON anna", "APPROVE ON PROPOSAL 'hold'"), team.add("PERSON auditor", "AUDIT")
    first = propose(agent, "SELECT amount, id FROM latest", "SELECT region, count(*) FROM latest GROUP BY 1")
    second = propose(agent, "SELECT 1 FROM latest", amount=2)
    db.run("INSERT INTO sales VALUES (1, 'north', '', 11)")
    assert status_after(anna, f"approve({first}, accept_changed => true)") == "approved"
    early = db.head()
    db.run("CREATE OR REPLACE VIEW v AS SELECT region FROM sales", "REVOKE SELECT ON latest FROM scout")
    db.run("INSERT INTO sales VALUES (1, 'north', '', 12)")

    assert auditor.rows("SELECT proposal_id, position, reproduced, changed_at_decision, key FROM system.evidence") == [
        (first, 1, True, True, ["id"]),
        (first, 2, True, False, ["region"]),
        (second, 1, True, None, []),
    ]
    assert auditor.rows(f"SELECT sql FROM system.evidence WHERE proposal_id = {second}") == [("SELECT 1 FROM latest",)]
    assert auditor.rows(f"FROM evidence_rows({first}, 1) ORDER BY id") == [(10, 1), (20, 2)]
    assert auditor.rows(f"FROM evidence_rows_at_decision({first}, 1) ORDER BY id") == [(11, 1), (20, 2)]
    assert "No decision" in refusal(auditor, f"FROM evidence_rows_at_decision({second}, 1)")
    assert "while it is open" in refusal(auditor, f"FROM evidence_rows_now({first}, 1)")
    assert auditor.rows(f"SELECT data FROM carried_out_rows({first})") == [(None,)]
    for table in ("grants", "principals", "policies", "commits", "decision_log"):
        sql = f"AS OF VERSION {early} SELECT * FROM system.{table}"
        assert auditor.rows(sql) == db.rows(sql) != [], table
    assert "INSERT INTO holds" in auditor.value("SELECT carry_out FROM system.proposal_kinds")
    assert auditor.rows("CALL system.dump_schema()") == db.rows("CALL system.dump_schema()")
    then = team.server.connect(team.server.bearer(team.tokens["auditor"]), as_of=str(early))
    assert "SELECT id" in then.rows("SHOW CREATE VIEW v")[0][-1]
    assert [row[0] for row in then.rows("DESCRIBE v")] == ["id"]
    assert auditor.arrow("CALL system.verify()")["problems"].to_pylist() == [[]]
    for sql in (
        "FROM sales",
        "FROM v",
        f"CALL system.reject({second})",
        "CALL system.erase('sales', 'true', 'none')",
        "CALL system.create_tag('t')",
        "GRANT AUDIT TO anna",
    ):
        assert "UNAUTHORIZED" in refusal(auditor, sql)
    for table in ("kept_reads", "rejected"):
        assert "has a right to" in refusal(auditor, f"FROM system.{table}")
    assert "has a right to" in refusal(anna, "FROM system.access_log")
    assert "cannot be used" in refusal(
        agent, "CALL system.propose('hold', 's', holds_while => 'SELECT erased FROM system.evidence')"
    )


def test_logins_refusals_and_rights_outlive_a_crash(team):
    agent = team.add("AGENT scout")
    head = team.db.head()
    for sql in (
        "GRANT ADMIN TO scout",
        "FROM sales",
        "FROM nothing",
        "CALL system.erase('sales', 'note = ''zz-name''', 'zz-reason')",
        "CREATE SOURCE s FROM POSTGRES 'postgresql://u:zz-password@127.0.0.1:1/d'",
    ):
        refusal(agent, sql)
    with pytest.raises(psycopg.OperationalError):
        postgres_client.connect(team.server, "scout", "zz-wrong")
    with pytest.raises(psycopg.OperationalError):
        postgres_client.connect(team.server, "zz-mistyped", "x")
    assert team.server.get("/metrics", "zz-wrong").status == 401
    assert team.db.head() == head
    team.restart()
    team.db.run("CREATE ROLE r", "GRANT r TO scout")
    log = "SELECT DISTINCT {} FROM system.access_log WHERE event = '{}' ORDER BY 1, 2".format
    assert team.db.rows(log("kind, sql", "refusal")) == [
        ("create_source", "CREATE SOURCE s FROM POSTGRES …"),
        ("erase", "CALL system.erase(…, …, …)"),
        ("grant", "GRANT ADMIN TO scout"),
        ("query", "FROM sales"),
    ]
    assert team.db.rows(log("kind, principal", "failed_login")) == [
        ("http", None),
        ("postgres", "scout"),
        ("postgres", None),
    ]
    assert team.db.rows(log("principal, kind", "login")) == [("admin", "flight_sql"), ("scout", "flight_sql")]
    team.restart()
    rights = team.db.rows("SELECT sql FROM system.access_log WHERE event = 'rights' ORDER BY changed_commit")
    assert rights == [("CREATE AGENT scout",), ("CREATE ROLE r",), ("GRANT r TO scout",)]
    assert traces(team.server.data, "zz-name", "zz-reason", "zz-password", "zz-wrong", "zz-mistyped") == []


def test_a_flood_of_refusals_is_counted_and_not_kept(team):
    agent = team.add("AGENT scout")
    with postgres_client.connect(team.server, "scout", team.tokens["scout"]) as connection:
        for number in range(600):
            postgres_client.refusal(connection, f"CREATE SCHEMA s{number % 300} -- {'x' * 3000}")
    refusal(agent, "GRANT ADMIN TO scout")
    sql = (
        "SELECT kind, count(*), sum(count), max(length(sql)) FROM system.access_log WHERE event = 'refusal' GROUP BY 1"
    )
    [flood, grant] = team.db.rows(f"{sql} ORDER BY 1")
    assert flood == ("create_schema", 101, 600, 2049)
    assert grant[:2] == ("grant", 1)


def test_a_subscription_and_an_erasure_reach_the_log(team):
    db, agent = team.db, team.add("AGENT scout")
    db.run("INSERT INTO holds VALUES ('zz-person', 1)")
    with team.server.connect().adbc.cursor() as cursor:
        cursor.execute("SUBSCRIBE SELECT sql FROM changes('system.access_log', 0) WHERE event = 'refusal'")
        refusal(agent, "SELECT * FROM holds WHERE customer = 'zz-person'")
        assert "zz-person" in next(own for batch in cursor.fetch_record_batch() for own in batch["sql"].to_pylist())
    refusal(agent, "SELECT amount FROM holds WHERE customer = 'zz-person'")
    db.run("CALL system.erase('holds', 'customer = ''zz-person''', 'asked')")
    assert traces(team.server.data, "zz-person") == []
    assert db.rows("SELECT DISTINCT principal, sql FROM system.access_log WHERE event = 'refusal'") == [("scout", None)]
    db.run("CALL system.retire_history('system.access_log', now())")
    assert db.rows("SELECT * FROM system.access_log WHERE event = 'rights'") == []


def test_record_reads(team):
    db, anna = team.db, team.add("PERSON anna", "ALL ON SCHEMA public")
    anna.rows("FROM sales")
    db.run("ALTER TABLE sales SET ('record-reads' = 'all')", "CREATE VIEW v AS SELECT id FROM latest")
    assert "'all' or 'agents'" in refusal(db, "ALTER TABLE latest SET ('record-reads' = 'some')")
    assert (db.about("latest", "record_reads"), db.about("holds", "record_reads")) == ("all", "agents")
    reads = ["SELECT id FROM latest WHERE id = 1", "FROM v", "FROM changes('sales')"]
    for sql in [*reads, "FROM holds"]:
        anna.rows(sql)
    anna.run("INSERT INTO holds SELECT note, amount FROM sales")
    db.run("CALL system.publish()")
    assert team.server.get("/iceberg/v1/namespaces/public/tables/sales", team.tokens["anna"]).status == 404
    with pytest.raises(Error, match="not recorded"):
        anna.rows("CALL system.propose('fix', 'it')")
    team.restart()
    recorded = "SELECT sql FROM system.reads WHERE actor = 'anna' ORDER BY read_id"
    wait_until(lambda: team.db.rows(recorded) == [(sql,) for sql in reads], "her reads are there")
    copiers = team.db.rows("SELECT principal FROM system.access_log WHERE event = 'copy' ORDER BY 1")
    assert copiers == [("admin",), ("anna",)]
    team.db.run("ALTER TABLE sales SET ('record-reads' = 'agents')")
    assert team.db.about("latest", "record_reads") == "agents"


def test_record_reads_follows_rows_into_a_persons_own_tables(team):
    db, anna = team.db, team.add("PERSON anna", "SELECT, CREATE ON SCHEMA public")
    db.run("ALTER TABLE sales SET ('record-reads' = 'all')")
    anna.run("CREATE MATERIALIZED VIEW m AS SELECT amount FROM sales")
    anna.run("CREATE OR REPLACE MATERIALIZED VIEW m AS SELECT amount FROM holds")
    assert len(anna.rows("FROM m FOR SYSTEM_TIME ALL")) == 3
    assert "zz-" in refusal(anna, "CREATE MATERIALIZED VIEW fails AS SELECT note::INT AS n FROM sales")
    anna.rows("CALL system.propose('fix', 'it', evidence => [], holds_while => 'SELECT sum(amount) > 1 FROM sales')")
    wait_until(lambda: db.rows("SELECT sql FROM system.reads") == [("FROM m FOR SYSTEM_TIME ALL",)], "it is recorded")
    copies = db.rows("SELECT kind FROM system.access_log WHERE event = 'copy' ORDER BY 1")
    assert copies == [("create_state",), ("create_state",), ("propose",)]


def test_a_tool_that_only_queries_logs_what_an_agent_tried(team):
    team.add("AGENT scout")
    options = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {team.tokens['scout']}".encode())])
    call = json.dumps({"name": "query", "arguments": {"sql": "GRANT ADMIN TO scout"}}).encode()
    with flight.connect(team.server.url) as client, suppress(pa.ArrowException):
        list(client.do_action(flight.Action("CallTool", call), options))
    assert team.db.rows("SELECT sql FROM system.access_log WHERE event = 'refusal'") == [("GRANT ADMIN TO scout",)]


def test_evidence_keeps_the_order_that_was_sent(team):
    agent = team.add("AGENT scout", "SELECT ON sales")
    number = propose(
        agent, "SELECT value, now() AS at FROM range(40000), sales WHERE id = 1 ORDER BY 1 DESC", kind="fix"
    )
    for columns in ("*", "value + 0"):
        kept = team.db.arrow(f"SELECT {columns} FROM evidence_rows({number}, 1)")
        assert kept.column(0).to_pylist() == list(reversed(range(40000)))
        assert "#place" not in kept.column_names
