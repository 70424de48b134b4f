"""system.erase: what is left in the files, in the trail and for other engines."""

import base64
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from adbc_driver_manager import Error

from harness import INLINE_BYTES_MAX, Server, asofdb, rows
from readers import READERS, open_catalog, open_duckdb, read_with_pypaimon
from traces import traces

# They sort last, so that statistics hold them, and are too short to be cut off there.
NAME, NOTE = "zz-quirina", "zz-her-note"
HERS = f"customer = '{NAME}'"
SUM = "'merge-engine' = 'aggregation', 'fields.amount.aggregate-function' = 'sum'"
PAY = "CREATE TABLE pay (id BIGINT NOT NULL, customer VARCHAR, note VARCHAR, amount INT) WITH ('event-id' = 'id')"
OWED = f"CREATE STATE TABLE owed PRIMARY KEY (customer) WITH ({SUM}) AS SELECT customer, note, amount FROM pay"


def erase(db, register="pay", predicate=HERS, **more) -> dict:
    arguments = {"register": register, "predicate": predicate, "reason": "request 17"} | more
    arguments = {name: value for name, value in arguments.items() if value is not None}
    call = f"CALL system.erase({', '.join(f'{name} => ?' for name in arguments)})"
    [result] = db.arrow(call, tuple(arguments.values())).to_pylist()
    return result


def check_erased(server, *values: str) -> None:
    assert traces(server.data, *values) == []
    assert not any(value in server.log.read_text() for value in values)
    asofdb("verify", "--data", server.data)


def new_agent(server, db):
    token = db.value("CREATE AGENT clerk")
    db.run("GRANT SELECT ON SCHEMA public TO clerk")
    return server.connect(server.bearer(token))


def cite(agent, sql: str, parameters=None) -> int:
    agent.rows(sql, parameters)
    return agent.value("CALL system.propose(kind => 'remind', subject => 'a customer')")


@pytest.fixture
def pay(db):
    db.run(PAY, OWED, f"INSERT INTO pay VALUES (1, '{NAME}', '{NOTE}', 10), (2, 'ben', 'his note', 20)")


def test_the_search_sees_through_compression_and_base64(tmp_path):
    text = f"{'x' * 200}{NAME}{'x' * 200}"
    nested = pa.table({"a": [[{"b": text.encode()}]]})
    pq.write_table(nested, tmp_path / "parquet", compression="gzip", write_statistics=False)
    with (tmp_path / "avro").open("wb") as file:
        fastavro.writer(file, {"type": "map", "values": "string"}, [{text: ""}], codec="deflate")
    for skip in range(3):
        (tmp_path / f"base64-{skip}").write_bytes(base64.b64encode(text[skip:].encode()))
    assert traces(tmp_path, NAME) == ["avro", "base64-0", "base64-1", "base64-2", "parquet"]
    assert traces(tmp_path, NOTE) == []


@pytest.mark.usefixtures("pay")
def test_a_dry_run_tells_what_the_erasure_of_the_tail_then_does(server, db):
    new_agent(server, db).rows("SELECT * FROM owed")
    before, planned = db.last_write(), erase(db, dry_run=True)
    reached = {"row_count": 1, "files": 0, "state_tables": ["owed"], "reads": 1, "proposals": 0}
    assert planned == {"commit": None, "bases": [], "also_in": []} | reached
    assert db.last_write() == before
    assert db.value(f"SELECT amount FROM owed WHERE {HERS}") == 10
    assert any(path.startswith("catalog.db") for path in traces(server.data, NAME))

    done = erase(db)
    assert done | {"commit": None} == planned
    check_erased(server, NAME, NOTE)
    record = "SELECT commit, row_count, reason, is_finished FROM system.erasures WHERE table_name = 'pay'"
    assert db.rows(record) == [(done["commit"], 1, "request 17", True)]


@pytest.mark.usefixtures("pay")
def test_published_compacted_and_staged_files_are_reached_and_other_engines_agree(server, db):
    tags = ["first", "second", "third"]
    for number, tag in enumerate(tags, 1):
        db.run(
            f"INSERT INTO pay VALUES ({number}0, '{NAME}', '{NOTE}', 1), ({number}1, 'cleo', '{tag}', 2)",
            f"CALL system.create_tag('{tag}')",
            "CALL system.publish()",
        )
    db.run("CALL system.compact()")
    load = {"id": [100, 101], "customer": [NAME, "dora"], "note": [NOTE, "x" * 2 * INLINE_BYTES_MAX], "amount": [1, 2]}
    db.ingest("pay", pa.table(load), "append")
    others = {
        (table, tag): sorted(db.rows(f"SELECT * FROM {table} VERSION AS OF '{tag}' WHERE NOT {HERS}"))
        for table in ("pay", "owed")
        for tag in tags
    }
    found = traces(server.data, NAME)
    for place in ("/data/", "/metadata/", "/changelog-", "/manifest/"):
        assert any(place in path for path in found), place

    assert erase(db)["row_count"] == 5
    check_erased(server, NAME, NOTE)
    iceberg, paimon = db.about("pay", "location"), db.about("owed", "location")
    for read in READERS.values():
        assert sorted(rows(read(iceberg))) == sorted(db.rows("SELECT * FROM pay"))
    assert sorted(rows(read_with_pypaimon(paimon))) == sorted(db.rows("SELECT * FROM owed"))
    table = open_catalog(server.data).load_table("public.pay")
    with open_duckdb("avro", "iceberg") as duck:
        for tag in tags:
            for name in ("pay", "owed"):
                assert sorted(db.rows(f"SELECT * FROM {name} VERSION AS OF '{tag}'")) == others[name, tag]
            scan = f"SELECT * FROM iceberg_scan(?, snapshot_from_id = {table.refs()[tag].snapshot_id})"
            assert sorted(rows(duck.execute(scan, [iceberg]).to_arrow_table())) == others["pay", tag]
            assert sorted(rows(table.scan().use_ref(tag).to_arrow())) == others["pay", tag]
            assert sorted(rows(read_with_pypaimon(paimon, tag=tag))) == others["owed", tag]


def test_all_state_is_as_if_the_events_had_never_come(data):
    """The schema `twin` gets the same commits without her."""
    definitions = [
        PAY.replace("pay", "{0}.pay"),
        "CREATE TABLE {0}.visits (id BIGINT, amount INT)",
        OWED.replace("owed", "{0}.owed").replace("pay", "{0}.pay"),
        "CREATE STATE TABLE {0}.by_amount PRIMARY KEY (amount) AS SELECT amount, customer, note FROM {0}.pay",
        f"CREATE STATE TABLE {{0}}.total PRIMARY KEY (one) WITH ({SUM}, 'rowkind.field' = '_kind') AS "
        "SELECT 1 AS one, amount, _kind FROM changes('{0}.owed')",
        "CREATE STATE TABLE {0}.met PRIMARY KEY (id) AS SELECT v.id, b.customer FROM {0}.visits v "
        "JOIN {0}.by_amount VERSION AS OF v._commit AS b ON b.amount = v.amount",
        "CREATE STATE TABLE {0}.gone PRIMARY KEY (note) AS SELECT note, id FROM {0}.pay",
    ]
    later = {
        6: "CREATE OR REPLACE STATE TABLE {0}.gone PRIMARY KEY (id) AS SELECT id, customer FROM {0}.pay",
        9: "DROP TABLE {0}.gone",
    }

    with Server(data) as server:
        db = server.start(env={"ASOFDB_TEST_SHRINK_LIMITS": "1"}).connect()
        db.run("CREATE SCHEMA twin", *(sql.format(schema) for sql in definitions for schema in ("public", "twin")))
        commits = []
        for step in range(12):
            events = [
                (step * 10 + n, *((NAME, NOTE) if (step + n) % 4 == 0 else (f"c{n % 3}", f"n{n}")), (step * n) % 5)
                for n in range(7)
            ]
            script = [
                f"INSERT INTO {schema}.pay VALUES {str(own)[1:-1]}; "
                f"INSERT INTO {schema}.visits VALUES ({step % 4}, {step % 5});"
                for schema, own in (("public", events), ("twin", [event for event in events if NAME not in event]))
            ]
            db.run(f"BEGIN; {' '.join(script)} COMMIT")
            commits.append(db.head())
            if step in later:
                db.run(f"BEGIN; {later[step].format('public')}; {later[step].format('twin')}; COMMIT")
            if step % 4 == 1:
                db.run("CALL system.publish()")
        assert any("history/" in path for path in traces(data, NAME))

        assert erase(db)["state_tables"] == ["by_amount", "gone", "met", "owed", "total"]
        check_erased(server, NAME, NOTE)
        server.kill()
        db = server.start(env={"ASOFDB_TEST_SHRINK_LIMITS": "1"}).connect()
        sources = [f"changes('{{}}.{table}')" for table in ("owed", "by_amount", "total", "met")]
        sources += [f"{{}}.gone VERSION AS OF {commits[step]}" for step in (5, 8)]
        for source in sources:
            own, twin = (db.rows(f"SELECT * FROM {source.format(schema)}") for schema in ("public", "twin"))
            assert twin
            assert sorted(own) == sorted(twin), source


@pytest.mark.usefixtures("pay")
def test_the_error_of_a_skipped_event_goes(server, db):
    db.run(
        "CREATE STATE TABLE numbers PRIMARY KEY (id) AS SELECT id, CAST(note AS INT) AS n FROM pay WHERE id > 2",
        f"INSERT INTO pay VALUES (3, '{NAME}', '{NOTE}', 1), (4, 'ben', 'four', 1)",
        "CALL system.accept_skipped('numbers')",
    )
    assert db.rows("SELECT * FROM numbers") == []
    assert NOTE in db.value("SELECT error FROM system.skipped WHERE seq = 0")
    erase(db)
    check_erased(server, NAME, NOTE)
    assert "four" in db.value("SELECT error FROM system.skipped")


def test_nested_renamed_and_dropped_columns_lose_their_values(server, db):
    db.run(
        "CREATE TABLE people (id INT, tags VARCHAR[], home STRUCT<street VARCHAR> NOT NULL, photo BYTEA, old TEXT)",
        f"INSERT INTO people VALUES (1, ['{NAME}'], named_struct('street', '{NAME}'), CAST('{NAME}' AS BYTEA), "
        f"'{NOTE}'), (2, ['b'], named_struct('street', 'b'), NULL, 'b')",
        "CREATE STATE TABLE homes PRIMARY KEY (id) AS SELECT id, tags, home FROM people",
        "CALL system.publish()",
        "ALTER TABLE people DROP COLUMN old",
        "ALTER TABLE people RENAME COLUMN photo TO picture",
    )
    assert traces(server.data, NAME)
    assert traces(server.data, NOTE)
    erase(db, "people", "id = 1", columns="tags, home, picture, old", replace_with='{"home": {"street": "erased"}}')
    check_erased(server, NAME, NOTE)
    expected = [(1, None, {"street": "erased"}), (2, ["b"], {"street": "b"})]
    assert db.rows("SELECT * FROM homes ORDER BY id") == expected
    for read in READERS.values():
        assert sorted(row[:3] for row in rows(read(db.about("people", "location")))) == expected


@pytest.mark.usefixtures("pay")
def test_evidence_that_shows_her_goes_and_that_of_others_stays(server, db):
    db.run("CREATE TABLE other AS SELECT 'x' AS word", "CREATE VIEW loud AS SELECT upper(customer) AS name FROM owed")
    agent = new_agent(server, db)
    hers = [
        cite(agent, "SELECT * FROM owed"),
        cite(agent, "SELECT * FROM loud"),
        cite(agent, "SELECT sum(amount) FROM pay"),
        cite(agent, "SELECT * FROM changes('owed')"),
        cite(agent, f"SELECT * FROM other WHERE word = '{NOTE}'"),
        cite(agent, "SELECT * FROM other WHERE word <> ?", (NAME,)),
        cite(agent, "SELECT sql FROM system.reads"),
    ]
    hers.append(cite(agent, f"SELECT * FROM evidence_rows({hers[0]}, 1)"))
    his = cite(agent, "SELECT customer, amount FROM owed WHERE customer = ?", ("ben",))
    unrelated = cite(agent, "SELECT word FROM other")
    db.run("CALL system.publish()")
    agent.rows("SELECT note, repeat('x', 3000000) FROM pay")
    agent.rows(f"SELECT count(*) FROM other -- for {NAME}")
    assert any("kept_reads" in path for path in traces(server.data, NOTE))

    erase(db)
    check_erased(server, NAME, NOTE, NAME.upper())
    for proposal in hers:
        assert db.rows(f"SELECT erased FROM evidence({proposal})") == [(True,)], proposal
    assert db.rows(f"SELECT * FROM evidence_rows({hers[0]}, 1)") == [("ben", "his note", 20)]
    assert db.rows(f"SELECT * FROM evidence_rows({hers[1]}, 1)") == [("BEN",)]
    assert db.rows(f"SELECT sql, parameters FROM evidence({hers[2]})") == [(None, None)]
    with pytest.raises(Error, match="erased"):
        db.rows(f"SELECT * FROM evidence_rows({hers[2]}, 1)")
    with pytest.raises(Error):
        db.run(f"CALL system.approve({hers[0]})")
    for proposal, sent in ((his, [("ben", 20)]), (unrelated, [("x",)])):
        assert db.rows(f"SELECT erased, reproduced, changed_since FROM evidence({proposal})") == [(False, True, False)]
        assert db.rows(f"SELECT * FROM evidence_rows({proposal}, 1)") == sent
    db.run(f"CALL system.approve({his})")
    with pytest.raises(Error, match="again"):
        agent.run("CALL system.propose(kind => 'remind', subject => 'from reads before the erasure')")


@pytest.mark.usefixtures("pay")
def test_a_name_within_another_word_costs_nobody_their_evidence(server, db):
    db.run("INSERT INTO pay VALUES (3, 'Tom', NULL, 1)")
    his = cite(new_agent(server, db), "SELECT amount FROM owed WHERE customer = 'ben'")
    erase(db, predicate="customer = 'Tom'")
    assert db.value(f"SELECT erased FROM evidence({his})") is False


@pytest.mark.usefixtures("pay")
def test_a_read_that_names_a_value_of_a_dropped_column_is_blanked(server, db):
    db.run("CREATE TABLE other AS SELECT 'x' AS word", "DROP TABLE owed", "ALTER TABLE pay DROP COLUMN note")
    new_agent(server, db).rows(f"SELECT * FROM other WHERE word = '{NOTE}'")
    erase(db)
    check_erased(server, NAME, NOTE)


def test_calls_in_one_script_reach_a_text_that_their_rows_share(server, db):
    db.run(PAY, OWED, f"INSERT INTO pay VALUES (1, '{NAME}', NULL, 1), (3, '{NAME}', NULL, 1)")
    db.run("CREATE TABLE other AS SELECT 'x' AS word")
    new_agent(server, db).rows(f"SELECT * FROM other WHERE word = '{NAME}'")
    db.run("BEGIN; CALL system.erase('pay', 'id = 1', 'asked'); CALL system.erase('pay', 'id = 3', 'asked'); COMMIT")
    for read in READERS.values():
        assert read(db.about("pay", "location")).num_rows == 0
    check_erased(server, NAME)


def test_free_text_and_single_reads_are_erased_by_their_own_calls(server, db):
    db.run("CREATE TABLE other AS SELECT 1 AS id")
    agent = new_agent(server, db)
    agent.rows("SELECT id FROM other WHERE id <> 4915550123")
    read = agent.value("SELECT last_read_id()")
    proposal = agent.value(f"CALL system.propose(kind => 'remind', subject => '{NAME}', reason => 'ask {NAME}')")
    db.run(f"CALL system.approve({proposal}, note => '{NOTE}')", "CALL system.publish()")
    assert all(traces(server.data, value) for value in (NAME, NOTE, "4915550123"))

    own = f"proposal_id = {proposal}"
    erase(db, "system.proposals", own, columns="subject, reason", replace_with='{"subject": "erased"}')
    erase(db, "system.decisions", own, columns="note")
    assert db.value(f"SELECT erased FROM evidence({proposal})") is False
    erase(db, "system.reads", f"read_id = {read}")
    check_erased(server, NAME, NOTE, "4915550123")
    log = db.rows("SELECT subject, reason, note, decision FROM system.decision_log")
    assert log == [("erased", None, None, "approved")]
    assert db.value(f"SELECT erased FROM evidence({proposal})") is True


@pytest.mark.usefixtures("pay")
def test_only_subscriptions_to_what_changed_end(server, db):
    db.run("CREATE TABLE other AS SELECT 1 AS id")
    with server.connect().adbc.cursor() as affected, server.connect().adbc.cursor() as unrelated:
        affected.execute("SUBSCRIBE SELECT customer FROM changes('owed')")
        unrelated.execute("SUBSCRIBE SELECT id FROM changes('other')")
        ending, lasting = affected.fetch_record_batch(), unrelated.fetch_record_batch()
        erase(db)
        with pytest.raises((Error, pa.ArrowException, OSError), match="eras"):
            ending.read_all()
        db.run("INSERT INTO other VALUES (2)")
        assert any((2,) in rows(batch) for batch in lasting)


@pytest.mark.usefixtures("pay")
def test_writers_and_readers_go_on_during_erasures(server, db):
    writer, is_over = server.connect(), Event()

    def write() -> int:
        count = 0
        while not is_over.is_set():
            count += 1
            writer.run(f"INSERT INTO pay VALUES ({count + 100}, 'cleo', NULL, 1)")
            try:
                assert writer.value("SELECT amount FROM owed WHERE customer = 'cleo'") == count
            except Error as error:
                if "eras" not in str(error):
                    raise
        return count

    with ThreadPoolExecutor() as pool:
        written = pool.submit(write)
        try:
            for number in range(3, 6):
                db.run(f"INSERT INTO pay VALUES ({number}, '{NAME}', '{NOTE}', 1)", "CALL system.compact()")
                erase(db)
        finally:
            is_over.set()
    assert db.rows("SELECT customer, amount FROM owed ORDER BY 1") == [("ben", 20), ("cleo", written.result())]
    server.stop()
    check_erased(server, NAME, NOTE)


WRITE = f"INSERT INTO w VALUES ('{NAME}', 2), ('ben', 3)"


@pytest.mark.parametrize(
    ("steps", "needs_commit", "count"),
    [
        (f"{WRITE}; DROP TABLE w", False, 2),
        (f"{WRITE}; DROP TABLE w; CREATE TABLE w (n INT)", True, 2),
        (f"{WRITE}; ALTER TABLE w DROP customer", True, 2),
        (f"{WRITE}; ALTER TABLE w ADD other INT; ALTER TABLE w DROP customer", True, 2),
        (f"ALTER TABLE w RENAME TO v; CREATE TABLE w (customer VARCHAR, n INT); {WRITE}; DROP TABLE w", False, 1),
    ],
)
def test_it_reaches_what_the_dropping_transaction_wrote(server, db, steps, needs_commit, count):
    first = NAME if count == 2 else "cleo"
    db.run("CREATE TABLE w (customer VARCHAR, n INT)", f"INSERT INTO w VALUES ('{first}', 1)")
    before = db.head()
    db.run(f"BEGIN; {steps}; COMMIT", f"CREATE TABLE pay AS SELECT '{NAME}' AS customer")
    assert erase(db)["also_in"] == ["w"]
    assert erase(db, "w", at_commit=before if needs_commit else None)["row_count"] == count
    server.stop()
    assert (traces(server.data, NAME), traces(server.data, "ben") != []) == ([], True)
    asofdb("verify", "--data", server.data)


def test_a_query_sees_all_its_tables_on_one_side_of_an_erasure(server, db):
    db.run("CREATE TABLE pay AS SELECT 'all' AS customer, '' AS note, value::INT AS amount FROM range(1, 40)", OWED)
    is_over, totals = Event(), "SELECT (SELECT sum(amount) FROM pay), (SELECT sum(amount) FROM owed)"

    def read(reader) -> set:
        seen = set()
        while not is_over.is_set():
            try:
                seen.update(reader.rows(totals))
            except Error as error:
                if "were erased" not in str(error):
                    raise
        return seen

    with ThreadPoolExecutor(5) as pool:
        reads = [pool.submit(read, server.connect()) for _ in range(3)]
        try:
            erasers = [server.connect(), server.connect()]
            each = pool.map(
                lambda own: [erase(erasers[own], "pay", f"amount = {n}") for n in range(1 + own, 21, 2)], [0, 1]
            )
            assert sum(result["row_count"] for results in each for result in results) == 20
        finally:
            is_over.set()
    seen = set().union(*(own.result() for own in reads))
    assert seen
    assert [pair for pair in seen if pair[0] != pair[1]] == []
