"""Each committed record of a topic arrives once, or is kept whole in system.rejected."""

import datetime as dt
import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from broker import USER, Debezium, Topic
from harness import Server, wait_until
from origin import PASSWORD, catch_up, catch_up_in_the_end, refusal
from producers import decimal, field, record
from traces import traces

CLICKS = "CREATE TABLE t (id BIGINT NOT NULL, who VARCHAR, _partition INT, _offset BIGINT)"


@pytest.fixture
def topic(broker):
    return Topic(broker)


def clicks(*ids: int) -> list[dict]:
    return [{"id": number} for number in ids]


def ids(db) -> list[int]:
    catch_up_in_the_end(db)
    return [number for (number,) in db.rows("SELECT id FROM t ORDER BY _commit, _seq")]


def test_records_arrive_with_what_is_known_of_them(topic, db):
    db.run(
        """CREATE TABLE t (id UUID, amount DECIMAL(20,2), extra JSON, tags VARCHAR[],
                           _key VARCHAR, _partition INT, _offset BIGINT, _source_time TIMESTAMPTZ)"""
    )
    first = (
        """{"ID": "A0EEBC999C0B4EF8BB6D6BB9BD380A11", "amount": 123456789012345678.91, "extra": {"b": 1, "a": "x"}}"""
    )
    topic.send(first, key="k", timestamp=1_700_000_000_123)
    assert db.rows(topic.source()) == [(topic.name, "t", "following", None)]
    for codec in ["gzip", "snappy", "lz4", "zstd"]:
        topic.send({"tags": [codec * 100], "extra": codec}, producer=topic.broker.producer(compression_type=codec))
    catch_up(db)
    assert db.rows("SELECT id, amount, extra, _key, _partition, _source_time FROM t WHERE _offset = 0") == [
        (
            "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
            Decimal("123456789012345678.91"),
            '{"a": "x", "b": 1}',
            "k",
            0,
            dt.datetime(2023, 11, 14, 22, 13, 20, 123000, dt.UTC),
        )
    ]
    assert db.value("SELECT count(*) FROM t WHERE tags[1] = repeat(extra #>> '{}', 100)") == 4
    assert "DROP SOURCE erp" in refusal(db, "DROP TABLE t")
    db.run("ALTER TABLE t ADD later INT")
    topic.send({"later": 1})
    catch_up_in_the_end(db)
    assert db.rows("SELECT count(*), sum(later), (SELECT count(*) FROM system.rejected) FROM t") == [(6, 1, 0)]
    db.run("DROP SOURCE erp", topic.source(options="'start' = 'latest', 'unknown-fields' = 'ignore'"))
    topic.send({"later": 2, "unknown": 3})
    catch_up(db)
    assert db.rows("SELECT count(*), sum(later) FROM t") == [(7, 3)]
    db.rows("CALL system.verify()")


BAD = {
    b'{"id": ': "not one JSON object",
    b'{"id": 1} {"id": 2}': "not one JSON object",
    b'[{"id": 1}]': "not one JSON object",
    b'{"id": 1, "id": 2}': "twice",
    b'{"id": 1.5}': "column id",
    b'{"who": "nobody"}': "cannot be NULL",
    b'{"id": 1, "age": 7}': "no column age",
    b'{"id": 0, "who": "another"}': "event",
    b"\xff\x00\\": "UTF-8",
    b"\\x41": "not one JSON object",
    b"": "not one JSON object",
    None: "no value",
}


def test_a_record_that_cannot_be_read_is_kept_whole_and_holds_up_no_other(topic, server, db):
    db.run("CREATE TABLE t (id BIGINT NOT NULL, who VARCHAR) WITH ('event-id' = 'id')")
    for number, value in enumerate(BAD):
        topic.send({"id": number}, {"id": number}, value, key=b"\x80", headers=[("trace", b"7")])
    db.run(topic.source())
    assert ids(db) == list(range(len(BAD)))
    found = db.rows(
        "SELECT value::VARBINARY, cause, _offset, _key::VARBINARY, headers FROM system.rejected ORDER BY _commit, _seq"
    )
    for number, (row, (value, cause)) in enumerate(zip(found, BAD.items(), strict=True)):
        assert cause in row[1]
        assert (row[0], *row[2:]) == (value, 3 * number + 2, b"\x80", '[["trace","7"]]')

    person = server.connect(server.password(db.value("CREATE PERSON anna")))
    db.run("GRANT SELECT ON t TO anna", "GRANT SELECT ON SCHEMA system TO anna")
    assert "no table" in refusal(person, "FROM system.rejected")
    assert person.rows("SELECT name, state, url FROM system.sources") == [("erp", "following", None)]
    db.run("GRANT SELECT ON system.rejected TO anna")
    assert person.value("SELECT count(*) FROM system.rejected") == len(BAD)


def test_an_erasure_reaches_rejected_records(topic, server, db):
    db.run(CLICKS, topic.source())
    name = "Åslaug Vinterbo"
    topic.send(
        {"id": 1, "who": name}, {"id": "x", "who": name}, b"\0A" + name.encode(), {"id": "y", "who": "Ola Nordby"}
    )
    catch_up(db)
    db.run(f"CALL system.erase('t', 'who = ''{name}''', 'asked')")
    assert db.rows("SELECT _offset, value IS NULL FROM system.rejected ORDER BY 1") == [
        (1, True),
        (2, True),
        (3, False),
    ]
    assert traces(server.data, "Vinterbo", name.encode().hex()) == []
    db.run("CALL system.erase('system.rejected', '_offset = 3', 'asked')")
    assert (db.value("SELECT count(*) FROM system.rejected"), traces(server.data, "Nordby")) == (2, [])
    db.rows("CALL system.verify()")


def test_an_erasure_finds_any_spelling_in_rejected_records(topic, db):
    db.run("CREATE TABLE t (id UUID NOT NULL, who VARCHAR, n INT)", topic.source())
    key, name = uuid.UUID("7d444840-9dc0-11d1-b245-5ffdce74fad2"), "Åslaug 𠮷"
    once = json.dumps({"who": name})
    topic.send({"id": str(key), "who": name}, {"id": key.hex.upper(), "n": "x"}, b"\0" + key.bytes)
    topic.send({"n": json.dumps({"inner": once})}, once[:-1].encode(), b"\0\xff" + once.encode(), {"n": "Åslaug"})
    catch_up(db)
    db.run(f"CALL system.erase('t', 'id = ''{key}''', 'asked')")
    assert db.rows("SELECT _offset FROM system.rejected WHERE value IS NOT NULL") == [(6,)]


def test_only_committed_records_count(topic, db):
    db.run(CLICKS, topic.source())
    catch_up(db)
    producer = topic.broker.producer(transactional_id=topic.name)
    producer.init_transactions()
    for number, end in enumerate([producer.commit_transaction, producer.abort_transaction] * 2):
        producer.begin_transaction()
        topic.send(*clicks(number), producer=producer)
        if number == 0:
            topic.send(*clicks(9))
            wait_until(lambda: db.value("SELECT lag_seconds > 2 FROM system.sources"), "what it holds back is lag")
        assert (number,) not in db.rows("SELECT id FROM t")
        end()
    wait_until(lambda: '"next":9' in db.value("SELECT position FROM system.sources"), "the last abort is passed")
    # The ends of transactions that are deleted were no records.
    db.run("ALTER SOURCE erp PAUSE")
    topic.delete_before(9)
    topic.send(*clicks(4))
    db.run("ALTER SOURCE erp RESUME")
    assert ids(db) == [0, 9, 2, 4]


def test_each_record_counts_once_while_either_side_is_killed_and_partitions_are_added(broker, server):
    topic, choose, count = Topic(broker, 2), random.Random(1), 0
    server.connect().run(CLICKS, topic.source())
    with ThreadPoolExecutor() as pool:
        for step in range(6):
            if step == 2:
                topic.grow_to(4)
            sent = pool.submit(
                topic.send, *clicks(*range(count, count + 3000)), partition=step % (4 if step > 1 else 2)
            )
            count += 3000
            time.sleep(choose.uniform(0, 0.3))
            server.kill()
            server.start()
            sent.result()
    db = server.connect()
    broker.kill()
    assert "Cannot read the topic" in refusal(db, "CALL system.await_source('erp')")
    assert db.value("SELECT state FROM system.sources") == "failing"
    broker.start()
    topic.send(*clicks(count))
    assert sorted(ids(db)) == list(range(count + 1))
    assert db.rows("SELECT count(DISTINCT (_partition, _offset)), count(DISTINCT _partition) FROM t") == [
        (count + 1, 4)
    ]
    assert db.value("SELECT error FROM system.sources") is None


def test_deleted_offsets_are_an_error_with_a_way_out(topic, db):
    db.run(CLICKS, topic.source())
    for first in [0, 4]:
        topic.send(*clicks(first))
        assert first in ids(db)
        db.run("ALTER SOURCE erp PAUSE")
        topic.send(*clicks(first + 1, first + 2, first + 3))
        topic.delete_before(first + 3)
        db.run("ALTER SOURCE erp RESUME")
        assert f"Offsets {first + 1} to {first + 2}" in refusal(db, "CALL system.await_source('erp')")
        db.run("ALTER SOURCE erp COPY AGAIN")
    assert ids(db) == [0, 3, 4, 7]
    assert db.rows("SELECT _offset FROM system.rejected WHERE cause LIKE '%deleted%' ORDER BY 1") == [(1,), (5,)]


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_topic_that_was_made_anew_is_not_taken_for_the_old_one(topic, db, count):
    db.run(CLICKS, topic.source())
    moment = int(time.time() * 1000)
    topic.send(*clicks(0, 1), timestamp=moment)
    catch_up(db)
    db.run("ALTER SOURCE erp PAUSE")
    topic.delete()
    topic.create(1)
    topic.send(*clicks(*range(10, 10 + count)), timestamp=moment)
    db.run("ALTER SOURCE erp RESUME")
    wait_until(lambda: "made anew" in (db.value("SELECT error FROM system.sources") or ""), "it is noticed")
    assert db.rows("SELECT id FROM t") == [(0,), (1,)]


@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-512", "plain"])
def test_sasl_over_tls(topic, server, db, certificate, mechanism):
    db.run(CLICKS)
    topic.send(*clicks(1))

    def create(options: str, password: str = PASSWORD) -> str:
        login = f"'user' = '{USER}', 'password' = '{password}', 'sasl-mechanism' = '{mechanism}'"
        return topic.source(options=f"{login}, {options}", address=topic.broker.secured)

    trusting = f"'tls-ca' = '{certificate.ca}'"
    assert "certificate verify failed" in refusal(db, create("'tls' = 'on'"))
    assert "uthentication failed" in refusal(db, create(trusting, "wrong"))
    db.run(create(trusting))
    assert ids(db) == [1]
    assert [
        path.suffix for path in server.data.parent.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()
    ] == [".password"]


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("'127.0.0.1' TOPIC 'a' INTO t", "host:9092"),
        ("'u:hunter@127.0.0.1:9' TOPIC 'a' INTO t", "host:9092"),
        ("'127.0.0.1:9' INTO t", "TOPIC"),
        ("'127.0.0.1:9' TOPIC '^a.*' INTO t", "topic's name"),
        ("'127.0.0.1:9' TOPIC 'a' INTO nothing", "no table"),
        ("'127.0.0.1:9' TOPIC 'a' INTO t WITH ('format' = 'xml')", "'debezium-json'"),
        ("'127.0.0.1:9' TOPIC 'a' INTO t WITH ('format' = 'debezium-json')", "_op VARCHAR"),
        ("'127.0.0.1:9' TOPIC 'a' INTO t WITH ('sasl.password' = 'hunter')", "not an option"),
        ("'127.0.0.1:9' TOPIC 'a' INTO t WITH ('password' = 'hunter')", "go together"),
        ("'127.0.0.1:9' TOPIC 'a' INTO t WITH ('registry' = 'http://u:hunter@127.0.0.1')", "registry-password-env"),
    ],
)
def test_a_wrong_statement_is_refused_without_its_password(db, rest, cause):
    db.run(CLICKS)
    said = refusal(db, f"CREATE SOURCE erp FROM KAFKA {rest}")
    assert (cause in said, "hunter" in said) == (True, False), said


def test_a_missing_topic_is_refused_and_a_late_one_blinds_the_check_of_evidence(topic, server, db):
    db.run(CLICKS, "CREATE MATERIALIZED VIEW total AS SELECT count(*) AS n FROM t")
    assert "Unknown topic" in refusal(db, topic.source().replace(topic.name, "nothing"))
    agent = server.connect(server.password(db.value("CREATE AGENT scout")))
    db.run("GRANT SELECT ON total TO scout", "GRANT SELECT ON t TO scout")
    db.run(f"CALL system.approve({agent.rows('CALL system.propose_change(?, ?)', (topic.source(), 'why'))[0][0]})")
    catch_up(agent)
    agent.rows("FROM total")
    proposal = agent.value("CALL system.propose('remind', 'all')")
    db.run("ALTER SOURCE erp PAUSE", "ALTER SOURCE erp SET ('freshness' = '1 millisecond')")
    assert "seconds behind" in refusal(db, f"CALL system.approve({proposal})")


FIELDS = [field("id", "long"), field("amount", decimal(12, 2))]


def serializer(registry: Server, topic: Topic, *fields: dict):
    login = {"url": f"{registry.http}/registry", "basic.auth.user.info": f"anyone:{registry.token}"}
    write = AvroSerializer(SchemaRegistryClient(login), json.dumps(record(*fields)))
    return lambda **row: write(row, SerializationContext(topic.name, MessageField.VALUE))


def test_avro_under_our_registry_follows_its_contract(topic, server, db):
    first = serializer(server, topic, *FIELDS)(id=1, amount=Decimal("6000.05"))
    db.run(f"CREATE TABLE t WITH ('contract' = '{topic.name}-value')", topic.source(options="'format' = 'avro'"))
    second = serializer(server, topic, *FIELDS, field("currency", "string", default="EUR"))
    # The two halves of one message would be whole if they were read together.
    bad = [first[:6], first[6:], first + first, b"\0\0\0\0\x63\x02", b"{}"]
    topic.send(first, *bad, second(id=2, amount=Decimal(1), currency="NOK"))
    assert ids(db) == [1, 2]
    assert db.rows("SELECT amount, currency FROM t ORDER BY id") == [(Decimal("6000.05"), "EUR"), (1, "NOK")]
    assert db.rows("SELECT value::VARBINARY FROM system.rejected ORDER BY _offset") == [(own,) for own in bad]


def test_avro_under_another_registry_waits_while_that_is_down(topic, data, tmp_path):
    with Server(tmp_path / "registry") as other, Server(data) as server:
        other.start()
        db = server.start(env={"ASOFDB_SECRET_REGISTRY": other.token}).connect()
        db.run("CREATE TABLE t (id BIGINT, amount DECIMAL(12,2), note VARCHAR, _offset BIGINT)")
        url = f"{other.http.replace('://', '://anyone@')}/registry"
        assert "401" in refusal(db, topic.source(options=f"'format' = 'avro', 'registry' = '{url}'"))
        login = "'registry-password-env' = 'ASOFDB_SECRET_REGISTRY'"
        db.run(topic.source(options=f"'format' = 'avro', 'registry' = '{url}', {login}"))
        topic.send(serializer(other, topic, *FIELDS)(id=1, amount=Decimal(5)), b"\0\0\0\0\x63\x02")
        assert ids(db) == [1]
        later = serializer(other, topic, *FIELDS, field("note", "string", default=""))(
            id=2, amount=Decimal(1), note="n"
        )
        other.stop()
        topic.send(later)
        assert "Cannot ask the registry" in refusal(db, "CALL system.await_source('erp')")
        url = f"{other.start().http.replace('://', '://anyone@')}/registry"
        db.run(f"ALTER SOURCE erp SET ('registry' = '{url}')")
        assert ids(db) == [1, 2]
        assert db.rows("SELECT _offset, cause FROM system.rejected") == [
            (1, "The registry has no schema with the id 99.")
        ]


COLUMNS = """id INT, price NUMERIC(12,2), ratio NUMERIC, day DATE, clock TIME, seen TIMESTAMP(3), fine TIMESTAMP,
             paid TIMESTAMPTZ, scan BYTEA, doc JSONB, ref UUID, sizes INT[], note TEXT"""
ROW = r"""-0.05, 1234.5, '1969-12-31', '23:59:59.000001', '2026-01-02 03:04:05.678', '1901-01-02 03:04:05.678901',
          '2026-06-30 02:00+02', '\x00ff', '{"a": [1.50, null]}', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '{1,2}',
          'Łódź'"""


def test_the_real_debezium_s_changes_give_the_source_s_table(broker, origin, db):
    origin.run(
        f"CREATE TABLE orders ({COLUMNS}, PRIMARY KEY (id)); INSERT INTO orders VALUES (1, {ROW}), (2, {ROW})",
    )
    # Debezium misreads the other form.
    origin.run(f"ALTER DATABASE {origin.database} SET bytea_output = hex")
    names = "id, price, ratio, day, clock, seen, fine, paid, scan, doc, ref, sizes, note"
    rich, bare = (Topic(broker, name=f"{prefix}.public.orders") for prefix in ["with", "without"])
    db.run(
        f"CREATE TABLE t ({COLUMNS}, _op VARCHAR, _source_time TIMESTAMPTZ)",
        "CREATE TABLE bare AS FROM t",
        f"""CREATE STATE TABLE orders PRIMARY KEY (id) WITH ('rowkind.field' = '_kind')
            AS SELECT {names}, CASE _op WHEN 'delete' THEN '-D' ELSE '+I' END AS _kind FROM t""",
        rich.source(options="'format' = 'debezium-json'"),
        bare.source("bare", "'format' = 'debezium-json'").replace("SOURCE erp", "SOURCE bare"),
    )
    rejected = "SELECT cause FROM system.rejected WHERE source = '{}' ORDER BY _offset"
    with Debezium(broker, origin):
        wait_until(lambda: db.value("SELECT count(*) FROM t") == 2, "the snapshot has come")
        wait_until(lambda: len(db.rows(rejected.format("bare"))) == 2, "the other snapshot has come")
        large = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 200) n)"
        origin.run(
            r"""INSERT INTO orders (id, day, scan, doc) VALUES (3, '2026-01-01', '\x01', '"text"')""",
            "UPDATE orders SET id = 4, price = 9999999999.99 WHERE id = 1",
            f"DELETE FROM orders WHERE id = 2; UPDATE orders SET note = {large} WHERE id = 4",
        )
        wait_until(lambda: db.value("SELECT count(*) FROM t") == 7, "the changes have come")
        theirs = origin.rows(f"SELECT {names.replace('doc, ref', 'doc::text, ref::text')} FROM orders ORDER BY id")
        assert db.rows("FROM orders ORDER BY id") == theirs
        origin.run("UPDATE orders SET price = 1 WHERE id = 4", "TRUNCATE orders")
        wait_until(lambda: len(db.rows(rejected.format("erp"))) == 2, "the last two are rejected")
        wait_until(lambda: db.value("SELECT count(*) FROM bare WHERE id = 3"), "a row needs no schema")
    operations = [operation for (operation,) in db.rows("SELECT _op FROM t ORDER BY _commit, _seq")]
    assert operations == ["copy", "copy", "insert", "delete", "insert", "delete", "update"]
    assert db.value("SELECT bool_and(_source_time BETWEEN _recorded_at - INTERVAL '9 minutes' AND _recorded_at) FROM t")
    [(unsent,), (truncated,)] = db.rows(rejected.format("erp"))
    assert ("REPLICA IDENTITY FULL" in unsent, "TRUNCATE" in truncated) == (True, True)
    assert "schemas.enable" in db.rows(rejected.format("bare"))[0][0]
    assert db.rows("SELECT day, scan, doc FROM bare WHERE id = 3") == [(dt.date(2026, 1, 1), b"\x01", '"text"')]
