"""Bulk ingest: its modes, and that it commits everything or nothing."""

import multiprocessing
import threading

import pyarrow as pa
import pytest
from adbc_driver_manager import AdbcStatusCode as Code
from adbc_driver_manager import Error

from harness import INLINE_BYTES_MAX, Client, wait_until

ONE, TWO = pa.table({"id": [1]}), pa.table({"id": [2]})
LARGE = pa.record_batch({"id": range(2 * INLINE_BYTES_MAX // 8)})


@pytest.mark.parametrize("mode", ["create", "create_append", "replace"])
def test_a_missing_register_is_created_in_the_same_commit(db, mode):
    assert db.ingest("t", ONE, mode) == 1
    assert db.rows("SELECT id, _commit FROM t") == [(1, 1)]


def test_append_needs_the_register(db):
    with pytest.raises(Error, match="absent") as refusal:
        db.ingest("absent", ONE, "append")
    assert refusal.value.status_code == Code.NOT_FOUND


@pytest.mark.parametrize("mode", ["append", "create_append"])
def test_an_existing_register_is_appended_to(db, mode):
    db.ingest("t", ONE)
    assert db.ingest("t", TWO, mode) == 1
    assert db.rows("SELECT id, _commit FROM t ORDER BY id") == [(1, 1), (2, 2)]


@pytest.mark.parametrize(("mode", "code"), [("create", Code.ALREADY_EXISTS), ("replace", Code.INVALID_ARGUMENT)])
def test_an_existing_register_is_never_replaced(db, mode, code):
    db.ingest("t", ONE)
    with pytest.raises(Error, match="Append to it") as refusal:
        db.ingest("t", TWO, mode)
    assert refusal.value.status_code == code
    assert db.rows("SELECT id, current_commit() FROM t") == [(1, 1)]


def test_names_keep_their_case_and_match_without_it(db):
    db.ingest("Sales", pa.table({"StockCode": ["a"], "Quantity": [1]}))
    db.ingest("Sales", pa.table({"QUANTITY": [2], "stockcode": ["b"]}))
    found = db.arrow('SELECT * FROM "Sales" ORDER BY _commit').select([0, 1])
    assert found.to_pydict() == {"StockCode": ["a", "b"], "Quantity": [1, 2]}


def test_a_schema_may_be_named(db):
    db.run("CREATE SCHEMA shop")
    db.ingest("t", ONE, db_schema_name="shop")
    assert db.rows("SELECT id FROM shop.t") == [(1,)]


def test_the_servers_own_columns_cannot_be_set(db):
    db.ingest("t", pa.table({"id": [1], "_commit": [99]}))
    assert db.rows("SELECT id, _commit FROM t") == [(1, 1)]


def test_rows_that_do_not_fit_commit_nothing(db):
    db.run("CREATE TABLE t (id INT NOT NULL)", "CREATE STATE TABLE s PRIMARY KEY (id) AS SELECT id FROM t")
    late = pa.Table.from_batches([LARGE, pa.record_batch({"id": [2**40]})])
    for table, sent, cause in [
        ("t", pa.table({"id": [1], "extra": [1]}), "extra"),
        ("t", pa.table({"id": [1, None]}), "NULL"),
        ("t", late, str(2**40)),
        ("s", ONE, "state table"),
        ("new", pa.table({"wait": pa.array([1], pa.duration("s"))}), "wait"),
    ]:
        with pytest.raises(Error, match=cause):
            db.ingest(table, sent)
        assert db.head() == 2, cause


def assert_only_the_first_commit_remains(server):
    # A clean stop waits for running requests, so no commit can still be on its way.
    server.stop()
    db = server.start().connect()
    assert db.rows("SELECT id, current_commit() FROM t") == [(1, 1)]


@pytest.mark.parametrize("batch", [LARGE.slice(0, 10), LARGE], ids=["small", "staged"])
def test_a_reader_that_fails_half_way_commits_nothing(server, db, batch):
    def batches():
        yield from [batch, batch]
        raise RuntimeError("the source broke")

    db.ingest("t", ONE)
    with pytest.raises(Error, match="the source broke"):
        db.ingest("t", pa.RecordBatchReader.from_batches(batch.schema, batches()))
    assert_only_the_first_commit_remains(server)


def ingest_and_hang(url, login):
    def batches():
        yield from [LARGE, LARGE]
        threading.Event().wait()

    Client(url, login).ingest("t", pa.RecordBatchReader.from_batches(LARGE.schema, batches()))


@pytest.fixture
def writer(server, db):
    """Another process, whose ingest has reached the server's disk and will never end."""
    db.ingest("t", ONE)
    process = multiprocessing.get_context("spawn").Process(target=ingest_and_hang, args=(server.url, server.bearer()))
    process.start()
    try:
        wait_until(lambda: staged_files(server) or not process.is_alive(), "rows are staged")
        assert process.is_alive()
        yield process
    finally:
        process.kill()
        process.join()


def staged_files(server):
    return list(server.data.glob("warehouse/staging/*.parquet"))


def test_a_client_killed_half_way_commits_nothing(server, writer):
    writer.kill()
    wait_until(lambda: not staged_files(server), "the staged rows are removed")
    assert_only_the_first_commit_remains(server)


def test_a_server_killed_half_way_commits_nothing(server, writer):
    server.kill()
    db = server.start().connect()
    assert db.rows("SELECT id, current_commit() FROM t") == [(1, 1)]
    assert staged_files(server) == []


def test_an_unfinished_ingest_is_unseen_and_holds_up_no_writer(db, writer):
    db.ingest("t", TWO)
    assert db.rows("SELECT id, _commit FROM t ORDER BY id") == [(1, 1), (2, 2)]
