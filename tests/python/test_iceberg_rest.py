"""/iceberg, the read-only REST catalog, as pyiceberg, DuckDB and plain HTTP see it."""

import json
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pytest
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.exceptions import ForbiddenError, NoSuchNamespaceError, NoSuchTableError, UnauthorizedError

from harness import DEADLINE_SECONDS, Client, Reply, Server, rows
from readers import open_duckdb

PAY = "/namespaces/public/tables/pay"
READS = ["/config", "/namespaces", "/namespaces/public", "/namespaces/public/tables", PAY]
SET_UP = [
    "CREATE SCHEMA sales",
    "CREATE SCHEMA hr",
    "COMMENT ON SCHEMA sales IS 'What was sold'",
    "CREATE TABLE pay (id INT, customer VARCHAR) WITH ('freshness' = '1 day')",
    "CREATE TABLE secret AS SELECT 1 AS id",
    "CREATE TABLE sales.orders AS SELECT 7 AS id",
    "CREATE TABLE hr.wages AS SELECT 9 AS id",
    "CREATE STATE TABLE latest PRIMARY KEY (id) AS SELECT * FROM pay",
    "CREATE VIEW shown AS SELECT id FROM secret",
    "INSERT INTO pay VALUES (1, 'anna')",
    "CALL system.create_tag('first')",
    "INSERT INTO pay VALUES (2, 'ben')",
    "CALL system.publish()",
    "INSERT INTO pay VALUES (3, 'cleo')",
    "CALL system.publish()",
    "GRANT SELECT ON pay, latest, shown TO analyst, clerk",
    "GRANT SELECT ON SCHEMA sales TO analyst",
    "GRANT INSERT ON pay TO billing",
]


class Site(NamedTuple):
    server: Server
    db: Client
    tokens: dict[str, str]

    def catalog(self, who="admin") -> RestCatalog:
        return RestCatalog("asofdb", uri=f"{self.server.http}/iceberg", token=self.tokens[who])

    def duckdb(self, who="admin") -> duckdb.DuckDBPyConnection:
        duck = open_duckdb("avro", "httpfs", "iceberg")
        duck.execute(
            f"ATTACH 'asofdb' AS lake (TYPE iceberg, ENDPOINT '{self.server.http}/iceberg', TOKEN '{self.tokens[who]}')"
        )
        return duck

    def ask(self, path: str, who: str | None = "admin", method="GET", headers=None) -> Reply:
        login = {"Authorization": f"Bearer {self.tokens[who]}"} if who else {}
        with closing(HTTPConnection(self.server.http.partition("://")[2], timeout=DEADLINE_SECONDS)) as connection:
            connection.request(
                method, f"/iceberg/v1{path}", "{}" if method == "POST" else None, login | (headers or {})
            )
            reply = connection.getresponse()
            return Reply(reply.status, dict(reply.getheaders()), reply.read().decode())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A test that changes anything does so in a schema of its own, which only the admin sees."""
    with Server(tmp_path_factory.mktemp("rest") / "data") as server:
        db = server.start().connect()
        kinds = {"analyst": "PERSON", "billing": "MODULE", "clerk": "AGENT"}
        tokens = {name: db.value(f"CREATE {kind} {name}") for name, kind in kinds.items()}
        db.run(*SET_UP)
        yield Site(server, db, tokens | {"admin": server.token, "stranger": "no-such-token"})


def error_of(reply: Reply, status: int, kind: str) -> str:
    """The message of the specification's IcebergErrorResponse."""
    assert (reply.status, reply.headers["content-type"]) == (status, "application/json"), reply
    error = json.loads(reply.text)["error"]
    assert (error["code"], error["type"]) == (status, kind)
    return error["message"]


def listing(catalog: RestCatalog) -> dict[str, list[str]]:
    return {name: sorted(table for _, table in catalog.list_tables(name)) for (name,) in catalog.list_namespaces()}


def test_pyiceberg_lists_and_reads(site):
    catalog = site.catalog()
    assert listing(catalog).items() >= {"public": ["pay", "secret"], "sales": ["orders"], "hr": ["wages"]}.items()
    assert catalog.list_namespaces("sales") == []
    assert catalog.load_namespace_properties("sales") == {"comment": "What was sold"}
    assert (catalog.namespace_exists("sales"), catalog.namespace_exists("nowhere")) == (True, False)
    assert (catalog.table_exists("public.pay"), catalog.table_exists("public.nothing")) == (True, False)

    pay = catalog.load_table("public.pay")
    assert pay.metadata_location == f"file://{site.db.about('pay', 'location')}"
    assert sorted(rows(pay.scan().to_arrow())) == sorted(site.db.rows("SELECT * FROM pay"))
    assert rows(pay.scan().use_ref("first").to_arrow()) == site.db.rows("SELECT * FROM pay VERSION AS OF 'first'")


def test_duckdb_lists_and_reads_what_the_token_may(site):
    with site.duckdb("analyst") as duck:
        listed = duck.execute("SELECT schema, name FROM (SHOW ALL TABLES) WHERE database = 'lake' ORDER BY 1")
        assert listed.fetchall() == [("public", "pay"), ("sales", "orders")]
        found = duck.execute("SELECT * FROM lake.public.pay ORDER BY id").to_arrow_table()
        assert rows(found) == site.db.rows("SELECT * FROM pay ORDER BY id")
        for hidden in ("public.secret", "hr.wages"):
            with pytest.raises(duckdb.CatalogException, match="does not exist"):
                duck.execute(f"SELECT * FROM lake.{hidden}")
    with pytest.raises(duckdb.Error, match="403"):
        site.duckdb("clerk")


def test_a_token_sees_only_the_registers_that_it_may_read(site):
    site.db.run("CALL system.propose(kind => 'remind', subject => 'anna', evidence => [])")
    assert "proposals" in listing(site.catalog())["system"]
    # The trail's files hold everyone's rows.
    assert listing(site.catalog("analyst")) == {"public": ["pay"], "sales": ["orders"], "system": []}
    assert listing(site.catalog("billing")) == {"public": [], "system": []}
    for who, name in [("analyst", "public.secret"), ("analyst", "system.proposals"), ("billing", "public.pay")]:
        assert not site.catalog(who).table_exists(name)
        with pytest.raises(NoSuchTableError):
            site.catalog(who).load_table(name)
    with pytest.raises(NoSuchNamespaceError):
        site.catalog("analyst").list_tables("hr")


@pytest.mark.parametrize(
    ("path", "hidden", "kind"),
    [
        ("/namespaces/{}", "hr", "NoSuchNamespaceException"),
        ("/namespaces?parent={}", "hr", "NoSuchNamespaceException"),
        ("/namespaces/{}/tables", "hr", "NoSuchNamespaceException"),
        ("/namespaces/{}/tables/wages", "hr", "NoSuchTableException"),
        ("/namespaces/public/tables/{}", "secret", "NoSuchTableException"),
    ],
)
def test_what_is_hidden_answers_like_what_is_missing(site, path, hidden, kind):
    assert site.ask(path.format(hidden)).status == 200
    told = [error_of(site.ask(path.format(name), "analyst"), 404, kind) for name in (hidden, "absent")]
    assert told[0].replace(hidden, "absent") == told[1]


@pytest.mark.parametrize("name", ["latest", "shown", "pay$snapshots"])
def test_state_tables_and_views_are_not_there(site, name):
    assert name in error_of(site.ask(f"/namespaces/public/tables/{name}"), 404, "NoSuchTableException")


def test_agents_and_replays_are_refused(site):
    site.tokens["replay"] = site.db.value("CALL system.begin_replay('clerk', ?)", (site.db.head(),))
    for who in ("clerk", "replay"):
        for path in READS:
            assert "agent" in error_of(site.ask(path, who), 403, "ForbiddenException")
        assert site.ask(PAY, who, "HEAD").status == 403
        with pytest.raises(ForbiddenError):
            site.catalog(who)


def test_a_missing_or_unknown_token_is_refused(site):
    for who in (None, "stranger"):
        for path in [*READS, "/nothing"]:
            reply = site.ask(path, who)
            error_of(reply, 401, "NotAuthorizedException")
            assert reply.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("revoked", "REVOKE SELECT ON pay FROM {}", NoSuchTableError),
        ("rotated", "ALTER PERSON {} ROTATE TOKEN", UnauthorizedError),
        ("expired", "ALTER PERSON {} VALID UNTIL now()", UnauthorizedError),
        ("dropped", "DROP PERSON {}", UnauthorizedError),
    ],
)
def test_a_change_of_rights_holds_at_once(site, name, change, error):
    site.tokens[name] = site.db.value(f"CREATE PERSON {name}")
    site.db.run(f"GRANT SELECT ON pay TO {name}")
    table, tag = site.catalog(name).load_table("public.pay"), site.ask(PAY, name).headers["etag"]
    site.db.arrow(change.format(name))
    with pytest.raises(error):
        table.refresh()
    assert site.ask(PAY, name, headers={"If-None-Match": tag}).status in (401, 404)


def test_nothing_can_be_written(site):
    before = site.db.last_write(), site.db.about("pay", "location")
    writes = {
        "POST": ["/namespaces", "/namespaces/public/properties", "/namespaces/public/tables", PAY],
        "DELETE": ["/namespaces/hr", PAY, f"{PAY}?purgeRequested=true"],
    }
    writes["POST"] += ["/namespaces/public/register", "/namespaces/public/views", "/tables/rename"]
    for method, paths in writes.items():
        for path in [*paths, "/transactions/commit"]:
            assert "read-only" in error_of(site.ask(path, method=method), 403, "ForbiddenException")
    # A client that heeds the list of endpoints does not even ask.
    with pytest.raises(NotImplementedError):
        site.catalog().create_table("public.new", pa.schema({"id": pa.int32()}))
    with pytest.raises(NotImplementedError):
        site.catalog().load_table("public.pay").manage_snapshots().remove_tag("first").commit()
    assert (site.db.last_write(), site.db.about("pay", "location")) == before


def test_each_endpoint_that_the_configuration_lists_answers(site):
    config = json.loads(site.ask("/config?warehouse=any").text)
    assert (config["defaults"], config["overrides"]) == ({}, {})
    assert config["endpoints"]
    for method, path in map(str.split, config["endpoints"]):
        reply = site.ask(path.removeprefix("/v1/{prefix}").format(namespace="public", table="pay"), method=method)
        assert reply.status == (200 if method == "GET" else 204), (method, path)


@pytest.mark.parametrize("name", ["Mixed Case", "a.b", "a/b", "a+b", "50%?#", "Zürich 東京"])
def test_odd_names(site, name):
    site.db.run(f'CREATE SCHEMA "{name}"', f'CREATE TABLE "{name}"."{name}" AS SELECT 5 AS id')
    catalog = site.catalog()
    assert (name,) in catalog.list_namespaces()
    assert catalog.list_tables((name,)) == [(name, name)]
    assert catalog.load_table((name, name)).scan().to_arrow()["id"].to_pylist() == [5]


def test_a_name_means_todays_register_as_it_was_last_published(site):
    def ids() -> list[int]:
        return sorted(site.catalog().load_table("life.t").scan().to_arrow()["id"].to_pylist())

    site.db.run("CREATE SCHEMA life", "CREATE TABLE life.t (id INT) WITH ('freshness' = '1 day')")
    assert ids() == []
    site.db.run("INSERT INTO life.t VALUES (1)")
    assert ids() == []
    site.db.run("CALL system.publish('life.t')")
    assert ids() == [1]
    site.db.run("DROP TABLE life.t")
    assert site.catalog().list_tables("life") == []
    error_of(site.ask("/namespaces/life/tables/t"), 404, "NoSuchTableException")
    site.db.run("CREATE TABLE life.t AS SELECT 2 AS id")
    assert ids() == [2]


def test_the_etag_changes_with_the_answer(site):
    path = "/namespaces/tagged/tables/t"
    site.db.run("CREATE SCHEMA tagged", "CREATE TABLE tagged.t AS SELECT 1 AS id")
    known = {"If-None-Match": site.ask(path).headers["etag"]}
    unchanged = site.ask(path, headers=known)
    assert (unchanged.status, unchanged.text, unchanged.headers["etag"]) == (304, "", known["If-None-Match"])
    assert site.ask(f"{path}?snapshots=refs", headers=known).status == 200
    site.db.run("INSERT INTO tagged.t VALUES (2)", "CALL system.publish('tagged.t')")
    changed = site.ask(path, headers=known)
    assert changed.status == 200
    assert changed.headers["etag"] != known["If-None-Match"]


def test_snapshots_refs_leaves_out_those_with_no_name(site):
    plain, every, named = (
        json.loads(site.ask(PAY + query).text)["metadata"] for query in ("", "?snapshots=all", "?snapshots=refs")
    )
    assert plain == every
    assert set(named["refs"]) == {"main", "first"}
    ids = {snapshot["snapshot-id"] for snapshot in named["snapshots"]}
    assert ids == {ref["snapshot-id"] for ref in named["refs"].values()}
    assert len(ids) < len(every["snapshots"])

    options = {"uri": f"{site.server.http}/iceberg", "token": site.server.token, "snapshot-loading-mode": "refs"}
    assert RestCatalog("asofdb", **options).load_table("public.pay").scan().to_arrow().num_rows == 3


@pytest.mark.parametrize(
    ("path", "status", "kind"),
    [
        (f"{PAY}?snapshots=some", 400, "BadRequestException"),
        (f"{PAY}?snapshots=all&snapshots=refs", 400, "BadRequestException"),
        ("/namespaces/%FF", 400, "BadRequestException"),
        ("/namespaces/public%1Finner", 404, "NoSuchNamespaceException"),
        ("/namespaces/public/views", 404, "NotFoundException"),
    ],
)
def test_a_wrong_request_gets_the_protocols_error(site, path, status, kind):
    assert error_of(site.ask(path), status, kind)


def test_it_names_no_column_that_was_gone_before_the_grant(server, db):
    state = "CREATE OR REPLACE STATE TABLE s PRIMARY KEY (id) WITH ('expose' = 'iceberg') AS SELECT {} FROM t"
    tokens = {name: db.value(f"CREATE PERSON {name}") for name in ["early", "late"]}
    db.run("CREATE TABLE t AS SELECT 1 AS id, 'flu' AS diagnosis", state.format("id, diagnosis"))
    db.run("GRANT SELECT ON t, s TO early", "CALL system.create_tag('before')")
    db.run(state.format("id"), "ALTER TABLE t DROP diagnosis", "GRANT SELECT ON t, s TO late", "CALL system.publish()")
    site = Site(server, db, tokens)
    for table in "t", "s":
        assert "diagnosis" in site.ask(f"/namespaces/public/tables/{table}", "early").text
        assert "diagnosis" not in site.ask(f"/namespaces/public/tables/{table}", "late").text
        loaded = site.catalog("late").load_table(f"public.{table}")
        then = loaded.scan(snapshot_id=loaded.refs()["before"].snapshot_id).to_arrow()
        assert ([name for name in then.column_names if name[0] != "_"], then["id"].to_pylist()) == (["id"], [1])
