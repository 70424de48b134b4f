"""flightsql-dbapi and SQLAlchemy 1.4, which Superset connects through. The URIs are those in the manual."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa
from pyarrow import ArrowException
from pyarrow.flight import FlightError, FlightUnauthenticatedError, FlightUnauthorizedError

from harness import Server, blocks

# The driver cannot move to SQLAlchemy 2, so neither can these calls.
pytestmark = pytest.mark.filterwarnings("ignore::sqlalchemy.exc.RemovedIn20Warning")

PLAIN, TLS, PAST = [
    line for block in blocks("docs/connecting.md", "text") for line in block.split() if line.startswith("datafusion")
]
PREPARED = "&feature-sqlalchemy-prepared-statements=on"
TYPES = {
    "BOOLEAN": ("true", sa.BOOLEAN, True),
    "INT": ("-7", sa.INTEGER, -7),
    "BIGINT": ("9007199254740993", sa.BIGINT, 9007199254740993),
    "DOUBLE": ("1.5", sa.FLOAT, 1.5),
    "DECIMAL(9,2)": ("0.10", sa.DECIMAL, Decimal("0.10")),
    "VARCHAR": ("'né'", sa.TEXT, "né"),
    "BYTEA": ("X'00ff'", sa.BINARY, b"\x00\xff"),
    # The driver turns a date into its midnight.
    "DATE": ("'2026-10-21'", sa.DATE, datetime(2026, 10, 21)),
    "TIMESTAMP": ("'2026-10-21 09:14'", sa.TIMESTAMP, datetime(2026, 10, 21, 9, 14)),
    "TIMESTAMPTZ": ("'2026-10-21 09:14+02:00'", sa.TIMESTAMP, datetime(2026, 10, 21, 7, 14, tzinfo=UTC)),
}


@pytest.fixture(scope="module", autouse=True)
def trust(certificate):
    """The dialect has no setting for an authority. gRPC reads this one once for each process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", str(certificate.ca))
        yield


@pytest.fixture(scope="module", params=["plain", "tls"])
def server(request, tmp_path_factory, certificate):
    data = tmp_path_factory.mktemp(request.param) / "data"
    with Server(data, certificate if request.param == "tls" else None) as server:
        columns = ", ".join(f"c{place} {kind}" for place, kind in enumerate(TYPES))
        server.start().connect().run(
            "CREATE TABLE sales (sku VARCHAR NOT NULL, qty BIGINT)",
            "INSERT INTO sales VALUES ('bolt', 100)",
            "CALL system.create_tag(name => 'q3_close')",
            "INSERT INTO sales VALUES ('hinge', 12), ('o''ring', 3)",
            "CREATE STATE TABLE latest PRIMARY KEY (sku) AS SELECT sku, qty FROM sales",
            "CREATE VIEW large AS SELECT upper(sku) AS sku, qty FROM sales WHERE qty > 50",
            "CREATE TABLE notes (id BIGINT, body VARCHAR)",
            "CREATE SCHEMA lab",
            f'CREATE TABLE lab."Every Type" ({columns})',
            f'INSERT INTO lab."Every Type" VALUES ({", ".join(literal for literal, *_ in TYPES.values())})',
        )
        yield server


@pytest.fixture(scope="module")
def agent(server):
    """The token of an agent that can read one view."""
    db = server.connect()
    token = db.value("CREATE AGENT reader")
    db.run("GRANT SELECT ON large TO reader")
    return token


def engine(server: Server, token: str | None = None, more: str = "") -> sa.engine.Engine:
    url = sa.engine.make_url((TLS if server.certificate else PLAIN).replace("TOKEN", token or server.token) + more)
    return sa.create_engine(url.set(host="127.0.0.1", port=int(server.url.rpartition(":")[2])))


def by_password(server: Server) -> sa.engine.Engine:
    url = engine(server).url.difference_update_query(["token"])
    return sa.create_engine(url.set(username="anyone", password=server.token))


def test_the_token_logs_in_by_itself_or_as_a_password(server):
    for each in engine(server), by_password(server):
        # This is Superset's Test Connection.
        assert each.dialect.do_ping(each.raw_connection())
        assert each.execute("SELECT count(*) FROM sales").scalar() == 3
    with pytest.raises(FlightUnauthenticatedError, match="token is not valid"):
        engine(server, "wrong").connect()


def test_schemas_tables_and_views_are_reflected(server):
    inspector = sa.inspect(engine(server))
    assert {"lab", "public", "system"} <= set(inspector.get_schema_names())
    # The dialect never asks for views apart, so they come with the tables.
    assert sorted(inspector.get_table_names("public")) == ["large", "latest", "notes", "sales"]
    assert inspector.get_table_names("lab") == ["Every Type"]
    assert [inspector.has_table(name, "public") for name in ("sales", "nothing")] == [True, False]

    def columns(table: str) -> list[tuple]:
        return [(column["name"], type(column["type"])) for column in inspector.get_columns(table, "public")]

    own = [("sku", sa.TEXT), ("qty", sa.BIGINT)]
    assert columns("large") == own
    assert columns("sales") == [*own, ("_commit", sa.BIGINT), ("_seq", sa.BIGINT), ("_recorded_at", sa.TIMESTAMP)]
    keys = [inspector.get_pk_constraint(table, "public")["constrained_columns"] for table in ("latest", "sales")]
    assert keys == [["sku"], []]


def test_every_type_is_reflected_and_read(server):
    db = engine(server)
    table = sa.Table("Every Type", sa.MetaData(), schema="lab", autoload_with=db)
    columns = list(table.columns)[: len(TYPES)]
    assert [type(column.type) for column in columns] == [kind for _, kind, _ in TYPES.values()]
    # Superset compiles with SQLAlchemy, and fetches from the driver's own cursor.
    cursor = db.raw_connection().cursor().execute(str(sa.select(columns).limit(10).compile(db)))
    assert cursor.fetchall() == [[value for *_, value in TYPES.values()]]


def test_reflection_shows_only_what_was_granted(server, agent):
    db = engine(server, agent)
    inspector = sa.inspect(db)
    assert "lab" not in inspector.get_schema_names()
    assert [inspector.get_table_names(schema) for schema in ("public", "lab")] == [["large"], []]
    assert [column["name"] for column in inspector.get_columns("large", "public")] == ["sku", "qty"]
    assert inspector.get_pk_constraint("latest", "public")["constrained_columns"] == []
    # The driver takes the first table of the answer without looking.
    with pytest.raises(IndexError):
        inspector.get_columns("sales", "public")
    assert db.execute("SELECT * FROM large").fetchall() == [("BOLT", 100)]
    with pytest.raises((ArrowException, FlightError), match="sales"):
        db.execute("SELECT * FROM sales")
    with pytest.raises(FlightUnauthorizedError, match="can only read"):
        db.execute("INSERT INTO notes VALUES (0, 'refused')")


@pytest.mark.parametrize("more", ["", PREPARED], ids=["literals", "prepared"])
def test_a_reflected_table_is_queried_with_parameters(server, more):
    db = engine(server, more=more)
    sales = sa.Table("sales", sa.MetaData(), schema="public", autoload_with=db)
    total = sa.func.sum(sales.c.qty).label("SUM(qty)")
    chart = sa.select(sales.c.sku, total).where(sales.c.qty < 50.5, sales.c.sku != "o'ring").group_by(sales.c.sku)
    assert db.execute(chart.order_by(total.desc()).limit(10)).fetchall() == [("hinge", 12)]


def test_the_drivers_unions_bind_by_position(server):
    db = engine(server, more=PREPARED)
    sql = 'SELECT count(*) FROM lab."Every Type" WHERE c0 = ? AND c2 = ? AND c3 = ? AND c5 = ? AND c6 = ? AND c7 = ?'
    assert db.execute(sql, (True, 9007199254740993, 1.5, "né", b"\x00\xff", "2026-10-21")).scalar() == 1
    assert db.execute(sql, (True, 9007199254740992, 1.5, "né", b"\x00\xff", "2026-10-21")).scalar() == 0
    past = sa.text("SELECT count(*) FROM sales VERSION AS OF :point")
    assert [db.execute(past, point=point).scalar() for point in (1, "q3_close")] == [0, 1]


def test_each_write_happens_once(server, db):
    head, writer = db.head(), engine(server, more=PREPARED)
    notes = sa.Table("notes", sa.MetaData(), schema="public", autoload_with=writer)
    writer.execute("INSERT INTO notes VALUES (1, 'plain')")
    writer.execute(notes.insert(), {"id": 2, "body": "bound"})
    # The driver sends these one at a time.
    writer.execute(notes.insert(), [{"id": 3, "body": "many"}, {"id": 4, "body": "more"}])
    assert db.rows("SELECT id, body FROM notes ORDER BY id") == [(1, "plain"), (2, "bound"), (3, "many"), (4, "more")]
    assert db.value(f"SELECT count(*) FROM system.commits WHERE commit > {head} AND array_has(tables, 'notes')") == 4


def test_one_property_points_the_connection_at_the_past(server):
    past = engine(server, more=f"&as_of={sa.engine.make_url(PAST).query['as_of']}")
    assert past.execute("SELECT sku FROM sales").fetchall() == [("bolt",)]
    inspector = sa.inspect(past)
    assert "lab" not in inspector.get_schema_names()
    assert [inspector.has_table(name, "public") for name in ("sales", "notes")] == [True, False]
    assert engine(server).execute("SELECT count(*) FROM sales").scalar() == 3


def test_set_does_not_reach_another_engine_with_the_same_token(server):
    with pytest.raises(ArrowException, match="only its token"):
        engine(server).execute("SET as_of = 'q3_close'")
    first, second = by_password(server), by_password(server)
    assert second.execute("SELECT count(*) FROM sales").scalar() == 3
    first.execute("SET as_of = 'q3_close'")
    try:
        assert [each.execute("SELECT count(*) FROM sales").scalar() for each in (first, second)] == [1, 3]
    finally:
        first.execute("RESET as_of")
