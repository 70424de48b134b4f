"""A connection's point in time, and the catalog listings that follow it."""

import pyarrow as pa
import pytest
from adbc_driver_flightsql import ConnectionOptions
from adbc_driver_manager import Error
from pyarrow import flight

from harness import statement_command
from relay import Relay

AS_OF_OPTION = ConnectionOptions.OPTION_SESSION_OPTION_PREFIX.value + "as_of"
ERASE_AS_OF_OPTION = ConnectionOptions.OPTION_ERASE_SESSION_OPTION_PREFIX.value + "as_of"
LATEST = "SELECT max(id) FROM t"


@pytest.fixture(autouse=True)
def history(db):
    """At commit 3, the tag 'before', t holds 1 and `gone` exists. Now t holds 2 as well."""
    db.run(
        "CREATE TABLE t (id BIGINT)",
        "CREATE TABLE gone (id BIGINT)",
        "INSERT INTO t VALUES (1)",
        "INSERT INTO t VALUES (2)",
        "CALL system.create_tag(name => 'before', at_commit => 3)",
        "DROP TABLE gone",
        "CREATE STATE TABLE keyed PRIMARY KEY (id) AS SELECT id FROM t",
        "CREATE VIEW shown AS SELECT id FROM t",
    )


@pytest.fixture
def points(db):
    return ["3", "before", db.value("SELECT _recorded_at FROM t WHERE id = 1").isoformat()]


def listing(db):
    [catalog] = db.adbc.adbc_get_objects().read_all().to_pylist()
    assert catalog["catalog_name"] == "asofdb"
    [public] = [schema for schema in catalog["catalog_db_schemas"] if schema["db_schema_name"] == "public"]
    return {table["table_name"]: table for table in public["db_schema_tables"]}


@pytest.mark.parametrize("way", ["bearer", "password"])
def test_set_stays_on_its_own_connection(server, way):
    login = getattr(server, way)()
    past, other = server.connect(login), server.connect(login)
    past.run("SET as_of = 3")
    assert [client.value(LATEST) for client in (past, other, server.connect(login), past)] == [1, 2, 2, 1]
    past.run("RESET as_of")
    assert past.value(LATEST) == 2


def test_writes_are_refused_in_the_past(db):
    head = db.head()
    db.run("SET as_of = 'before'")
    with pytest.raises(Error, match="as_of"):
        db.run("INSERT INTO t VALUES (3)")
    with pytest.raises(Error, match="as_of"):
        db.ingest("t", pa.table({"id": [3]}))
    db.run("RESET as_of")
    assert db.head() == head


def test_the_header(server, points):
    assert [server.connect(as_of=point).value(LATEST) for point in points] == [1, 1, 1]
    with pytest.raises(Error, match="nonsense"):
        server.connect(as_of="nonsense").value(LATEST)


def test_the_session_option(server, db, points):
    past = server.connect()
    for point in points:
        past.adbc.adbc_connection.set_options(**{AS_OF_OPTION: point})
        assert (past.value(LATEST), db.value(LATEST)) == (1, 2), point
        with pytest.raises(Error, match="list"):
            past.adbc.adbc_connection.set_options(**{AS_OF_OPTION.replace("option.", "optionstringlist."): '["1"]'})
        assert past.value(LATEST) == 1, point
        past.adbc.adbc_connection.set_options(**{ERASE_AS_OF_OPTION: ""})
        assert past.value(LATEST) == 2, point


def test_a_bad_point_leaves_the_setting_as_it_was(db):
    db.run("SET as_of = 3")
    with pytest.raises(Error, match="99"):
        db.run("SET as_of = 99")
    with pytest.raises(Error, match="nonsense"):
        db.adbc.adbc_connection.set_options(**{AS_OF_OPTION: "nonsense"})
    assert db.value(LATEST) == 1


def test_listings_give_kinds_and_columns(db):
    tables = listing(db)
    kinds = {name: table["table_type"] for name, table in tables.items()}
    assert kinds == {"t": "TABLE", "keyed": "TABLE", "shown": "VIEW"}
    columns = ["id", "_commit", "_seq", "_recorded_at"]
    assert [column["column_name"] for column in tables["t"]["table_columns"]] == columns
    assert db.adbc.adbc_get_table_schema("t").names == columns
    assert {"TABLE", "VIEW"} <= set(db.adbc.adbc_get_table_types())
    assert db.adbc.adbc_get_info()["vendor_name"] == "asofdb"


def test_listings_follow_the_point(server, db):
    by_set, by_header = server.connect(), server.connect(as_of="before")
    by_set.run("SET as_of = 'before'")
    for past in by_set, by_header:
        # A first definition reaches back, so only registers come and go for certain.
        assert {"t", "gone"} <= set(listing(past))
        assert past.adbc.adbc_get_table_schema("gone").names[0] == "id"
    assert "gone" not in listing(db)
    assert "gone" not in listing(server.connect(as_of="1"))


@pytest.mark.parametrize("header", ["asof", "as-of", "x-as-of", "timezone"])
def test_a_header_that_nearly_names_a_setting_is_refused(server, header):
    with pytest.raises(Error, match=f"The header {header} sets nothing"):
        server.connect(**{header: "3"}).value(LATEST)


def test_an_empty_point_is_refused(server, db):
    with pytest.raises(Error, match="as_of is empty"):
        server.connect(as_of="").value(LATEST)
    with pytest.raises(Error, match="as_of is empty"):
        db.run("SET as_of = ''")


def test_a_connection_outlives_its_socket(server, db):
    token = db.value("CREATE AGENT scout")
    db.run("GRANT SELECT ON t TO scout")
    with Relay(server) as relay:
        past, agent = relay.connect(server.token), relay.connect(token)
        past.run("SET as_of = 3")
        agent.rows(LATEST)
        relay.cut()
        assert relay.ask(past, LATEST) == 1
        relay.ask(agent, "CALL system.propose('hold', 'acme')")
    assert db.rows("SELECT sql FROM evidence(1)") == [(LATEST,)]


def test_after_a_restart_only_a_connection_with_nothing_to_lose_goes_on(server, db):
    token = db.value("CREATE AGENT scout")
    db.run("GRANT SELECT ON t TO scout")
    with Relay(server) as relay:
        plain, past, agent = (relay.connect(own) for own in [server.token, server.token, token])
        past.run("SET as_of = 3")
        agent.rows(LATEST)
        server.kill()
        server.start()
        relay.cut()
        assert relay.ask(plain, LATEST) == relay.ask(agent, LATEST) == 2
        with pytest.raises(Error, match="has ended"):
            relay.ask(past, LATEST)
        with pytest.raises(Error, match="lost some of this connection's reads"):
            agent.rows("CALL system.propose('hold', 'acme')")
        assert agent.value("CALL system.propose('hold', 'acme')") == 1


def test_a_client_that_keeps_no_connection_cannot_rely_on_one(server, db):
    token = db.value("CREATE AGENT scout")
    options = flight.FlightCallOptions(headers=[(b"authorization", f"Bearer {token}".encode())])
    proposals = [f"CALL system.propose('hold', 'acme'{rest})" for rest in ["", ", evidence => [last_read_id()]"]]
    with flight.connect(server.url) as client:
        for sql in ["SET as_of = 3", *proposals]:
            with pytest.raises(pa.ArrowException, match="cannot tell its connections apart"):
                client.get_flight_info(flight.FlightDescriptor.for_command(statement_command(sql)), options)
