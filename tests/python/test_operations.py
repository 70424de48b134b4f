"""Running a server: health, metrics, the log, limits, a lost token, and what each kind of user can do."""

import base64
import re
import stat

import pyarrow as pa
import pytest
from adbc_driver_manager import Error
from prometheus_client.parser import text_string_to_metric_families

from harness import ANY_PORTS, ROOT, Client, Server, asofdb, blocks, wait_until

SKIPPING = (
    "CREATE TABLE scans (sku VARCHAR, shelf VARCHAR)",
    """CREATE STATE TABLE shelf PRIMARY KEY (sku) WITH ('on-error' = 'skip')
       AS SELECT sku, CAST(shelf AS INT) AS shelf FROM scans""",
)


def metrics(server: Server, token: str | None = None) -> list:
    reply = server.get("/metrics", token or server.token)
    assert reply.status == 200, reply.text
    assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
    return [sample for family in text_string_to_metric_families(reply.text) for sample in family.samples]


def total(samples: list, name: str, **labels: str) -> float:
    return sum(one.value for one in samples if one.name == f"asofdb_{name}" and labels.items() <= one.labels.items())


def tables_in(samples: list) -> set[tuple[str, str]]:
    return {(one.labels["schema"], one.labels["table"]) for one in samples if "table" in one.labels}


def listed(db: Client) -> dict[str, set[str]]:
    """The tables of each schema but the server's own."""
    [catalog] = db.adbc.adbc_get_objects().read_all().to_pylist()
    return {
        schema["db_schema_name"]: {table["table_name"] for table in schema["db_schema_tables"]}
        for schema in catalog["catalog_db_schemas"]
        if schema["db_schema_name"] not in {"system", "information_schema"}
    }


def test_only_health_is_open_to_all(server, db):
    health = server.get("/healthz")
    assert (health.status, health.text) == (200, "ok\n")
    dropped = db.value("CREATE AGENT scraper")
    assert server.get("/metrics", dropped).status == 200
    db.run("DROP AGENT scraper")
    for token in None, "wrong", dropped:
        reply = server.get("/metrics", token)
        assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer")
        assert "asofdb_" not in reply.text


def test_counters_follow_the_work(server, db):
    db.run(*SKIPPING)
    before = metrics(server)
    db.run("INSERT INTO scans VALUES ('bolt', '1')", "INSERT INTO scans VALUES ('nut', 'top'), (NULL, '2')")
    assert db.value("SELECT count(*) FROM shelf") == 1
    with pytest.raises(Error, match="top"):
        db.rows("SELECT CAST(shelf AS INT) FROM scans")

    def grown(name: str, **labels: str) -> float:
        return total(metrics(server), name, **labels) - total(before, name, **labels)

    # A statement is counted when its stream is dropped, which may be after the client has its last row.
    wait_until(lambda: total(metrics(server), "statements_running") == 0, "every statement has ended")
    assert grown("commits_total") == 2
    assert grown("statements_total", kind="insert", outcome="ok") == 2
    assert grown("statements_total", kind="query", outcome="ok") == 1
    assert grown("statements_total", kind="query", outcome="error") == 1
    assert grown("statement_seconds_total", kind="insert") > 0
    assert grown("skipped_events_total", table="shelf") == 2
    assert total(before, "open", kind="connection") >= 1


def test_metrics_name_the_tables_that_the_token_can_read(server, db):
    odd = 'a "b" \\n {c},d=é'
    quoted = '"' + odd.replace('"', '""') + '"'
    token = db.value("CREATE AGENT scraper")
    db.run(f"CREATE TABLE {quoted} (id INT)", "CREATE TABLE payroll (id INT)")
    assert tables_in(metrics(server, token)) == set()
    db.run(f"GRANT SELECT ON {quoted} TO scraper")
    assert tables_in(metrics(server, token)) == {("public", odd)}
    assert "payroll" not in server.get("/metrics", token).text
    assert tables_in(metrics(server)) == {("public", odd), ("public", "payroll")}


def test_a_lost_token_can_be_reset_with_the_server_stopped(server, db):
    db.run("CREATE TABLE t AS SELECT 7 AS id")
    old, other, file = server.token, db.value("CREATE PERSON ann"), server.data / "admin.token"
    assert "Stop the server" in asofdb("reset-token", "--data", server.data, status=1).stderr
    assert (file.read_text().strip(), db.value("SELECT id FROM t")) == (old, 7)

    server.stop()
    file.unlink()
    done = asofdb("reset-token", "--data", server.data)
    assert str(file) in done.stdout
    assert stat.S_IMODE(file.stat().st_mode) == 0o600

    assert server.start().token not in old + done.stdout + done.stderr
    assert server.connect().value("SELECT id FROM t") == 7
    assert server.connect(server.bearer(other)).value("SELECT 1") == 1
    with pytest.raises(Error, match="token is not valid"):
        server.connect(server.bearer(old)).value("SELECT 1")


def test_a_reset_makes_no_database(data, tmp_path):
    for folder in data, tmp_path:
        assert "holds no database" in asofdb("reset-token", "--data", folder, status=1).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("limit", "hint"),
    [
        ("runtime=5s", "run-time"),
        ("run-time", "such as 30s"),
        ("run-time=soon", "such as 30s"),
        ("run-time=0s", "such as 30s"),
        ("queries=0", "from 1 to"),
        ("agent-queries=-1", "from 1 to"),
        ("handles=1.5", "whole number"),
        ("statement-depth=1000000", "from 1 to"),
        ("query-memory=lots", "such as 512MiB"),
        ("statement-bytes=0", "such as 512MiB"),
    ],
)
def test_a_bad_limit_is_refused_with_what_would_do(data, limit, hint):
    message = asofdb("serve", "--data", data, *ANY_PORTS, "--limit", limit, status=1).stderr
    assert limit.partition("=")[0] in message
    assert hint in message
    assert not data.exists()


def test_limits_can_be_set_and_are_all_in_the_manual(data):
    with Server(data) as server:
        server.start("serve", "--limit", "run-time=5min,agent-queries=8", "--limit", "agent-statement-bytes=1KiB")
        db = server.connect()
        limits = dict(db.rows("SELECT name, value FROM system.limits"))
        assert [limits[name] for name in ("run-time", "agent-queries", "agent-statement-bytes")] == [300, 8, 1024]
        long = f"SELECT length('{'x' * 2000}')"
        assert db.value(long) == 2000
        with pytest.raises(Error, match="ResourceExhausted"):
            server.connect(server.bearer(db.value("CREATE AGENT reader"))).value(long)

    page = (ROOT / "docs/operations.md").read_text(encoding="utf-8")
    assert "`agent-" in page
    assert {name.removeprefix("agent-") for name in limits} - set(re.findall(r"`([a-z-]+)`", page)) == set()


def test_the_fullest_log_holds_no_token_and_no_value(data):
    with Server(data) as server:
        db = server.start(env={"ASOFDB_LOG": "trace"}).connect(server.password())
        first = db.value("CREATE AGENT reader")
        tokens = [server.token, first, db.value("ALTER AGENT reader ROTATE TOKEN"), "secret-wrong-token"]
        statuses = [server.get("/metrics", token).status for token in tokens]
        assert statuses == [200, 401, 200, 401]
        for way in server.bearer, server.password:
            assert server.connect(way(tokens[2])).value("SELECT 'secret-literal'") == "secret-literal"
            with pytest.raises(Error, match="token is not valid"):
                server.connect(way(tokens[3])).value("SELECT 1")

        db.run(*SKIPPING, "INSERT INTO scans VALUES ('secret-key', '8675309'), ('secret-skipped', 'secret-shelf')")
        db.rows("INSERT INTO scans VALUES (?, ?)", ("secret-parameter", "secret-bound"))
        db.ingest("scans", pa.table({"sku": ["secret-ingested"], "shelf": ["secret-upload"]}))
        assert db.value("SELECT count(*) FROM system.skipped WHERE error LIKE '%secret-%'") == 3
        for failing in (
            "SELECT CAST(sku AS INT) FROM scans",
            "SELECT CAST('secret-cast' AS DATE)",
            "SELECT 1 FROM scans WHERE 'secret-left' 'secret-syntax'",
            "SET as_of = 'secret-point'",
        ):
            with pytest.raises(Error, match="secret-"):
                db.rows(failing)
        # Stopping publishes every table, which takes the rows through the file writers too.
        server.stop()

    log = server.log.read_text()
    assert "shelf skipped" in log
    assert "changed rights" in log
    basic = [base64.b64encode(f"anyone:{token}".encode()).decode().rstrip("=") for token in tokens]
    assert [secret for secret in ("secret-", "8675309", *tokens, *basic) if secret in log] == []


@pytest.mark.parametrize("way", ["bearer", "password"])
def test_an_agent_reads_and_cannot_write(server, db, way):
    db.run("CREATE TABLE t AS SELECT 7 AS id")
    agent = server.connect(getattr(server, way)(db.value("CREATE AGENT reader")))
    db.run("GRANT SELECT ON t TO reader")
    before = db.last_write()
    assert agent.value("SELECT id FROM t WHERE id = ?", (7,)) == 7
    with agent.adbc.cursor() as cursor:
        for write in (
            lambda: cursor.execute("INSERT INTO t VALUES (8)"),
            lambda: cursor.execute("BEGIN; INSERT INTO t VALUES (8); COMMIT"),
            lambda: cursor.execute("CREATE AGENT accomplice"),
            lambda: cursor.executemany("INSERT INTO t VALUES (?)", [(8,), (9,)]),
            lambda: agent.ingest("t", pa.table({"id": [8]}), mode="append"),
            lambda: agent.ingest("fresh", pa.table({"id": [8]}), mode="create"),
        ):
            with pytest.raises(Error, match="can only read"):
                write()
    assert db.last_write() == before


def test_insert_alone_is_enough_to_load_a_register(server, db, tmp_path):
    db.run("CREATE TABLE till_sales (sku VARCHAR, price DECIMAL(9,2))")
    token = db.value("CREATE MODULE till")
    db.run("GRANT INSERT ON till_sales TO till")
    file, login = tmp_path / "sales.csv", ("--url", server.url, "--token", token)
    # In a new register this code would be a number.
    file.write_text("sku,price\n12.50,2.5\n")
    asofdb("load", "till_sales", file, *login)
    assert db.rows("SELECT sku, price FROM till_sales") == [("12.50", 2.5)]

    head = db.head()
    assert "no table another" in asofdb("load", "another", file, *login, status=1).stderr
    assert "till_sales" in asofdb("sql", *login, "-c", "SELECT * FROM till_sales", status=1).stderr
    assert db.head() == head


def test_listings_show_what_was_granted_at_the_point_asked_for(server, db):
    db.run("CREATE SCHEMA hr", "CREATE TABLE hr.pay (id INT)", "CREATE TABLE hidden (id INT)")
    db.run("CREATE TABLE early AS SELECT 1 AS id", "CALL system.create_tag(name => 'then')")
    db.run("INSERT INTO early VALUES (2)", "CREATE TABLE late (id INT)")
    login = server.bearer(db.value("CREATE AGENT reader"))
    now, past = server.connect(login), server.connect(login, as_of="then")
    assert listed(now) == {"public": set()}

    db.run("GRANT SELECT ON early, late TO reader")
    assert listed(db) == {"hr": {"pay"}, "public": {"early", "hidden", "late"}}
    for client, tables, count in (now, {"early", "late"}, 2), (past, {"early"}, 1):
        assert listed(client) == {"public": tables}
        names = client.rows("SELECT table_name FROM information_schema.tables WHERE table_schema IN ('public', 'hr')")
        assert {name for (name,) in names} == tables
        assert client.value("SELECT count(*) FROM early") == count
        with pytest.raises(Error, match="NOT_FOUND"):
            client.adbc.adbc_get_table_schema("hidden")

    # Rights are today's, whatever the point.
    db.run("REVOKE SELECT ON early FROM reader")
    assert listed(past) == {"public": set()}


@pytest.mark.parametrize("is_tls", [False, True], ids=["plain", "tls"])
def test_the_python_in_the_manual(data, certificate, monkeypatch, is_tls):
    connect, tls, read, read_the_past = blocks("docs/connecting.md", "python")
    [setup] = blocks("docs/connecting.md", "sql")
    with Server(data, certificate if is_tls else None) as server:
        admin = server.start().connect()
        asofdb("sql", "--data", data, stdin=setup)
        monkeypatch.setenv("ASOFDB_URL", server.url)
        monkeypatch.setenv("ASOFDB_TOKEN", admin.value("ALTER PERSON dashboards ROTATE TOKEN"))
        monkeypatch.chdir(certificate.ca.parent)
        names = {}
        exec(connect + (tls if is_tls else "") + read + read_the_past, names)
    assert names["table"].to_pydict() == {"sku": ["bolt", "hinge"], "qty": [100, 12]}
    assert names["in_pandas"].to_dict("list") == {"sku": ["bolt"], "qty": [100]}
    assert names["in_polars"].to_dict(as_series=False) == {"sku": ["bolt", "hinge"], "qty": [100, 12]}
    assert names["then"].to_dict(as_series=False) == {"sku": ["bolt"], "qty": [100]}
