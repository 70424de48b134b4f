"""JSON and UUID: PostgreSQL's answers, and every way in and out."""

import json
import uuid

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import Server, asofdb
from origin import Origin, refusal
from producers import request
from readers import read_with_deltalake, read_with_duckdb, read_with_pyiceberg, read_with_pypaimon, register_folder
from traces import traces

ID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
DOCUMENTS = [
    '{"name":"Åse","n":1.50,"tags":["a","b",null],"to":{"city":"Oslo","zip":null},"ok":true}',
    '{"ok":true,"to":{"zip":null,"city":"Oslo"},"tags":["a","b",null],"n":1.5,"name":"\\u00c5se"}',
    '{"n":10,"name":"tab\\t\\"","tags":[],"long key":{}}',
    '{"n":-2e2,"tags":["b"]}',
    '{"n":null}',
    '[1,"a",[2,3],{"n":9}]',
    '"a"',
    *["9", "10.0", "-0.5", "-0.25", "-0", "true", "false", "null"],
    *["[]", "[[3]]", "[0e5, 0.5e1, 1.50e1, -0.0e-1, 12e-3, 0.010E+2]"],
]
OBJECTS = "(SELECT * FROM t WHERE jsonb_typeof(doc) = 'object') AS o"
VALUES = [
    "doc",
    *(f"doc {arrow} {key}" for arrow in ["->", "->>"] for key in ["'name'", "'n'", "'to'", "'0'", "1", "-1", "9"]),
    "doc -> 'to' ->> 'city'",
    *("doc['tags'][0]", "doc['0']", "doc[0]", "doc#>'{tags}'", "doc#>>'{name}'"),
    *(f"doc {arrow} '{path}'" for arrow in ["#>", "#>>"] for path in ["{tags,1}", "{2,-1}", "{}", "{to,zip}"]),
    "jsonb_extract_path_text(doc, 'to', 'city')",
    "jsonb_typeof(doc)",
    "jsonb_strip_nulls(doc)",
    "jsonb_exists(doc, 'a')",
    "jsonb_exists(doc, 'to')",
    *(f"doc @> '{part}'" for part in ['{"n":1.500}', '{"tags":["b"]}', '"a"', "[[3]]", "[3]", "{}", "[]", "3"]),
    "'[1]' <@ doc",
    """doc || '{"n": 0}'""",
    "doc || doc",
    "doc = '10'",
    "doc IN ('9.0', 'true', '[]')",
    "doc -> 'n' > '2'",
    "coalesce(doc -> 'n', '[ 1 ]')",
    "CASE WHEN k % 2 = 0 THEN doc END = '9.00'",
    "(doc -> 'n')::DECIMAL(9,2)",
    "(doc -> 'n')::INT",
    "(doc -> 'ok')::BOOLEAN",
    "jsonb_build_object('k', k, 'doc', doc, 'id', id, 'none', NULL, k, ARRAY[k, NULL])",
    "jsonb_build_array(1.50, 'a', DATE '2026-01-02', TIMESTAMP '2026-01-02 03:04:05.5', 'NaN'::FLOAT8, doc)",
    "to_jsonb(TIMESTAMPTZ '2026-01-02 03:04:05+01')",
    "to_jsonb(ARRAY[doc])",
    "rank() OVER (ORDER BY doc)",
    "count(*) OVER (PARTITION BY doc)",
    "id",
    "id = '{A0EEBC99-9C0B4EF8-BB6D6BB9-BD380A11}'",
    f"coalesce(id, '{ID.upper()}')",
    "id < 'b0000000000000000000000000000000'",
    "id::TEXT || 'x'",
    "decode(md5(doc::TEXT), 'hex')",
]
QUERIES = [
    *(f"SELECT k, ({value})::TEXT FROM t" for value in VALUES),
    *(
        f"SELECT k, ({value})::TEXT FROM {OBJECTS}"
        for value in [
            "doc - 'n'",
            "doc - ARRAY['n', 'tags']",
            "(doc -> 'tags') - 0",
            "(doc -> 'tags') - 'a'",
            "doc #- '{to,zip}'",
            "jsonb_array_length(doc -> 'tags')",
            "jsonb_set(doc, '{to,zip}', '\"0150\"')",
            "jsonb_set(doc, '{tags,7}', '1')",
            "jsonb_set(doc, '{new}', '1', false)",
        ]
    ),
    f"SELECT k, jsonb_object_keys(doc) FROM {OBJECTS}",
    f"SELECT k, value::TEXT FROM {OBJECTS}, jsonb_array_elements(doc -> 'tags')",
    f"SELECT k, tag FROM {OBJECTS}, jsonb_array_elements_text(doc -> 'tags') AS tag",
    f"SELECT k, key, value::TEXT FROM {OBJECTS}, jsonb_each(doc)",
    f"SELECT k, e.key, e.value FROM {OBJECTS}, jsonb_each_text(doc) AS e",
    "SELECT jsonb_agg(doc ORDER BY k DESC)::TEXT, jsonb_object_agg(k, doc)::TEXT, count(DISTINCT doc) FROM t",
    "SELECT min(k), count(*), jsonb_typeof(doc) FROM t GROUP BY doc",
    "SELECT count(*) FROM (SELECT doc FROM t UNION SELECT '9.0') AS u",
    "SELECT a.k, b.k FROM t a JOIN t b ON a.doc = b.doc",
    "SELECT a.k, b.k FROM t a JOIN t b USING (id)",
    "SELECT k FROM t WHERE doc -> 'n' IN (SELECT doc FROM t)",
]


@pytest.fixture(scope="module")
def both(tmp_path_factory, clusters):
    rows = ", ".join(f"({k}, '{doc}', '{uuid.UUID(int=k % 5 << 125) if k else ID}')" for k, doc in enumerate(DOCUMENTS))
    script = ["CREATE TABLE t (k INT, doc JSONB, id UUID)", f"INSERT INTO t VALUES {rows}, (99, NULL, NULL)"]
    origin = Origin(clusters("postgresql-18"))
    origin.run(*script)
    with Server(tmp_path_factory.mktemp("json") / "data") as server:
        db = server.start().connect()
        db.run(*script)
        yield db, origin


@pytest.mark.parametrize("sql", QUERIES)
def test_the_answer_is_postgresql_s(both, sql):
    ours, theirs = (sorted(side.rows(sql), key=repr) for side in both)
    assert ours == theirs


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("INSERT INTO t (doc) VALUES ('{a: 1}')", "is not JSON"),
        ("""INSERT INTO t (doc) VALUES ('{"a": 1, "a": 2}')""", "key twice"),
        ("INSERT INTO t (doc) VALUES (1)", "cannot take a value of type BIGINT"),
        ("INSERT INTO t (id) VALUES ('a0eebc99')", "does not fit"),
        ("SELECT k FROM t WHERE id = 'nobody'", "Cannot cast 'nobody' to UUID"),
        ("SELECT {'a': 'x'}::STRUCT<a UUID>", "Cannot cast 'x' to UUID"),
        ("SELECT '[1e999]'::JSON", "Cannot cast"),
        ("SELECT id::VARBINARY FROM t", "cannot be cast"),
        ("SELECT max(doc) FROM t", "no least or greatest"),
        ("SELECT k -> 'a' FROM t", "is not JSON"),
        ("SELECT jsonb_array_length(doc) FROM t", "needs an array"),
        ("CREATE STATE TABLE s PRIMARY KEY (doc) AS SELECT doc FROM t", "cannot be part of a key"),
        (
            "CREATE STATE TABLE s PRIMARY KEY (k) WITH ('sequence.field' = 'doc') AS SELECT k, doc FROM t",
            "cannot be a sequence",
        ),
        ("ALTER TABLE t ALTER doc TYPE DATE", "USING"),
    ],
)
def test_what_does_not_fit_is_refused(both, sql, cause):
    assert cause in refusal(both[0], sql)


TABLE = "(id UUID, doc JSON, ids UUID[], box STRUCT<doc JSON>)"
TYPES = ["UUID", "JSON", "UUID[]", "STRUCT<doc JSON>"]
ROWS = [(ID, '{"a": [1.50], "b": "é"}', [ID], {"doc": "[1]"}), (str(uuid.UUID(int=1)), '"text"', [], {"doc": "2"})]


def types(db, table: str) -> list[str]:
    return [kind for name, kind, *_ in db.rows(f"DESCRIBE {table}") if not name.startswith("_")]


def stored(db, table: str) -> list[tuple]:
    return db.rows(f"SELECT id, doc, ids, box FROM {table} ORDER BY id DESC")


@pytest.fixture
def filled(db):
    db.run(f"CREATE TABLE t {TABLE} WITH ('expose' = 'delta')")
    db.run(f"""INSERT INTO t VALUES ('{ID.upper()}', '{{"b":"é", "a":[1.50]}}', ['{ID.upper()}'], {{'doc': '[ 1]'}})""")
    db.rows("INSERT INTO t VALUES (?, ?, [], {'doc': '2'})", (uuid.UUID(int=1).bytes, '"text"'))
    assert stored(db, "t") == ROWS
    return db


def test_they_keep_their_types_through_tables_views_and_changes(filled, server):
    db = filled
    db.run(
        "ALTER TABLE t ADD more INT",
        "ALTER TABLE t DROP more",
        "CREATE TABLE copied AS FROM t",
        "CREATE STATE TABLE latest PRIMARY KEY (id) AS SELECT id, doc, ids, box FROM t",
        "CREATE MATERIALIZED VIEW joined AS SELECT id, a.doc, b.ids, b.box FROM t a JOIN latest b USING (id)",
        "CREATE MATERIALIZED VIEW counted AS SELECT doc, count(*) AS n, jsonb_agg(id) AS all_ids FROM t GROUP BY doc",
    )
    for _ in range(2):
        for table in ["t", "copied", "latest", "joined"]:
            assert (types(db, table), stored(db, table)) == (TYPES, ROWS)
            assert db.value(f"SELECT doc -> 'a' ->> 0 FROM {table} WHERE id = ?", (ID.upper(),)) == "1.50"
        assert db.value(f"SELECT doc FROM latest WHERE id = '{ID}'") == ROWS[0][1]
        assert db.rows("FROM counted ORDER BY doc DESC") == [(doc, 1, f'["{own}"]') for own, doc, *_ in ROWS]
        assert stored(db, "changes('latest')") == stored(db, "latest FOR SYSTEM_TIME ALL") == ROWS
        looked_up = (
            "SELECT l.* FROM copied c JOIN latest FOR SYSTEM_TIME AS OF c._recorded_at + INTERVAL '1 day' l USING (id)"
        )
        assert stored(db, f"({looked_up})") == ROWS
        db.run("CALL system.publish()")
        server.stop()
        db = server.start().connect()
    db.rows("CALL system.verify()")


@pytest.mark.filterwarnings("ignore:Extension type 'arrow.json'")
def test_clients_get_text_that_says_its_type(filled):
    result = filled.arrow("SELECT id, doc, ids, box FROM t")
    assert result.schema.field("doc").type == pa.json_()
    assert result.schema.field("id").metadata[b"ARROW:FLIGHT:SQL:TYPE_NAME"] == b"UUID"
    plain = result.select(["id", "doc"])
    assert pl.from_arrow(plain).rows() == list(plain.to_pandas().itertuples(index=False)) == [row[:2] for row in ROWS]
    assert duckdb.from_arrow(plain).select("doc ->> 'b'").fetchall() == [("é",), (None,)]
    filled.ingest("again", result)
    assert (types(filled, "again"), stored(filled, "again")) == (TYPES, ROWS)


def test_arrow_s_own_types_are_taken_and_other_bytes_stay_bytes(db, data, tmp_path):
    rows = pa.table(
        {
            "id": pa.array([uuid.UUID(ID).bytes], pa.uuid()),
            "doc": pa.array(["[ 1 ]"], pa.json_()),
            "large": pa.array([b"\xff"], pa.large_binary()),
        }
    )
    db.ingest("ingested", rows)
    pq.write_table(rows, tmp_path / "rows.parquet")
    asofdb("load", "--data", data, "loaded", tmp_path / "rows.parquet")
    for table in ["ingested", "loaded"]:
        assert types(db, table) == ["UUID", "JSON", "VARBINARY"]
        assert db.rows(f"SELECT id, doc, large FROM {table}") == [(ID, "[1]", b"\xff")]
    assert db.rows("SELECT count(*) FROM loaded WHERE id = ? AND doc = ? AND large = ?", rows.to_batches()[0]) == [(1,)]


def test_what_the_command_line_prints_loads_again(filled, server, data, tmp_path):
    for form in ["csv", "json"]:
        printed = asofdb("sql", "--data", data, "--format", form, "-c", "SELECT id, doc, ids, box FROM t").stdout
        (tmp_path / f"t.{form}").write_text(printed)
        filled.run(f"CREATE TABLE from_{form} {TABLE}")
        asofdb("load", "--data", data, f"from_{form}", tmp_path / f"t.{form}")
        assert stored(filled, f"from_{form}") == ROWS
    assert json.loads(printed)[0]["doc"] == {"a": [1.5], "b": "é"}
    filled.run(f"CREATE TABLE posted {TABLE}")
    request(server, "POST", "/v1/events/posted", printed.encode())
    assert stored(filled, "posted") == ROWS


def test_it_is_printed_as_itself_at_any_depth(db, data):
    sql = """SELECT ['[1]'::JSON, NULL] AS a, MAP {'k': '{"b":2}'::JSON} AS m, ['[1]'] AS t"""
    printed = asofdb("sql", "--data", data, "--format", "json", "-c", sql).stdout
    assert json.loads(printed) == [{"a": [[1], None], "m": {"k": {"b": 2}}, "t": ["[1]"]}]


def test_a_proposal_s_payload_can_have_it(db):
    db.run(
        "CREATE PROPOSAL KIND fix (doc JSON)",
        """CALL system.propose('fix', 'a', payload => '{"doc": {"b": [1]}}', evidence => [])""",
    )
    assert json.loads(db.value("SELECT payload FROM system.proposals")) == {"doc": {"b": [1]}}


def test_the_open_formats_have_them_as_text(filled, data):
    filled.run("CREATE STATE TABLE latest PRIMARY KEY (id) AS SELECT id, doc FROM t", "CALL system.publish()")
    iceberg = filled.about("t", "location")
    for rows in [
        read_with_duckdb(iceberg),
        read_with_pyiceberg(iceberg),
        read_with_deltalake(register_folder(data, "t")),
        read_with_pypaimon(filled.about("latest", "location")),
    ]:
        assert sorted(zip(rows["id"].to_pylist(), rows["doc"].to_pylist(), strict=True)) == sorted(r[:2] for r in ROWS)


def test_evidence_shows_them_and_an_erasure_finds_the_texts_within(server, db):
    db.run(
        "CREATE TABLE people (id UUID, doc JSON)",
        f"""INSERT INTO people VALUES ('{ID}', '{{"names": ["Åslaug Vinterbo"]}}'), (gen_random_uuid(), '{{}}')""",
        "CREATE TABLE letters AS SELECT doc FROM people",
    )
    agent = server.connect(server.password(db.value("CREATE AGENT scout")))
    db.run("GRANT SELECT ON people TO scout")
    agent.rows("SELECT id, doc FROM people WHERE doc <> '{}'")
    proposal = agent.value("CALL system.propose('call', 'Åslaug Vinterbo')")
    assert db.rows(f"SELECT id, doc -> 'names' ->> 0 FROM evidence_rows({proposal}, 1)") == [(ID, "Åslaug Vinterbo")]
    said = db.arrow(f"CALL system.erase('people', 'id = ''{ID}''', 'asked')").to_pylist()
    assert "letters" in str(said[0]["also_in"])
    assert db.value(f"SELECT subject FROM system.inbox WHERE proposal_id = {proposal}") == "erased"
    db.run("CALL system.erase('letters', 'doc <> ''{}''', 'asked')")
    assert traces(server.data, "Vinterbo", ID) == []
