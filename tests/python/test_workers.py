"""Queries that are spread over two worker processes. test_queries.py also asks its random ones that way."""

import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from adbc_driver_manager import Error

from deployment import SECRET, Worker, fallbacks, start_with_workers
from harness import ANY_PORTS, Server, asofdb, wait_until
from readers import open_duckdb

SALES = [
    "CREATE TABLE sales (id BIGINT, item BIGINT, price DECIMAL(9,2), sold_at TIMESTAMPTZ) WITH ('freshness' = '1 day')",
    "CREATE STATE TABLE prices PRIMARY KEY (item) AS SELECT item, price FROM sales",
]
TOTAL = "SELECT count(*), sum(id) FROM sales WHERE item < 50"


def sell(db, start: int, end: int, columns="id, item, price, sold_at") -> int:
    values = f"value, value % 97, value % 1000 + {start % 7}.25, to_timestamp(value * 600)"
    db.run(f"INSERT INTO sales ({columns}) SELECT {values} FROM range({start}, {end})")
    return db.head()


def plan(db, sql: str) -> str:
    return dict(db.rows(f"EXPLAIN {sql}"))["physical_plan"]


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack:
        yield start_with_workers(stack, tmp_path)


def without_workers(server: Server, *questions: str, setup=()) -> list:
    """Their answers, once the server has been started again by itself."""
    server.stop()
    db = server.start("serve", "--warehouse", server.data.parent / "warehouse").connect()
    db.run(*setup)
    assert not any("Stage" in plan(db, sql) for sql in questions)
    return [db.rows(sql) for sql in questions]


def test_tpch_gives_the_same_answers_as_with_no_workers(cluster, tmp_path):
    (server, _), program = cluster, Path(sys.executable).with_name("tpchgen-cli")
    subprocess.run([program, "parquet", "--quiet", "-s", "0.03", "-o", tmp_path / "tpch"], check=True)
    db = server.connect()
    for path in (tmp_path / "tpch").glob("*.parquet"):
        db.ingest(path.stem, pq.read_table(path).to_reader(20_000))
    db.run("CALL system.publish('orders')")
    with open_duckdb("tpch") as duck:
        queries = [sql for (sql,) in duck.execute("SELECT query FROM tpch_queries() ORDER BY query_nr").fetchall()]
    assert [number for number, sql in enumerate(queries, 1) if "[Stage 1]" not in plan(db, sql)] == []
    answers = [db.rows(sql) for sql in queries]
    assert fallbacks(server) == 0
    assert answers == without_workers(server, *queries)


def test_the_tail_the_past_renames_zones_and_lookups_hold(cluster):
    server, workers = cluster
    db = server.connect()
    db.run(*SALES)
    first = sell(db, 0, 150_000)
    db.run(
        "CALL system.publish()",
        "ALTER TABLE sales RENAME COLUMN id TO number",
        "ALTER TABLE sales ADD COLUMN note VARCHAR",
    )
    renamed = "number, item, price, sold_at"
    sell(db, 150_000, 200_000, renamed)
    middle = sell(db, 200_000, 200_100, renamed)
    sell(db, 200_100, 200_200, renamed)
    lookup = (
        "SELECT s.item, sum(s.price - p.price) FROM sales s JOIN prices VERSION AS OF s._commit - 1 AS p USING (item)"
    )
    questions = [
        "SELECT count(*), sum(number), count(note), max(_commit) FROM sales WHERE item > 3",
        f"AS OF VERSION {first} SELECT item, sum(id), sum(CAST(price AS INT)) FROM sales GROUP BY 1 ORDER BY 1",
        f"AS OF VERSION {middle} {lookup} WHERE s.item < 9 GROUP BY 1 ORDER BY 1",
        "SELECT CAST(sold_at AS DATE), date_trunc('day', sold_at), count(*) FROM sales GROUP BY 1, 2 ORDER BY 1",
        "SELECT number FROM sales ORDER BY price DESC, number LIMIT 4",
        "SELECT count(*) FROM sales a JOIN sales b ON a.number = b.number + 1 WHERE a.item <> b.item",
        "SELECT item, count(*) FROM (SELECT item FROM sales UNION ALL SELECT number FROM sales) "
        "GROUP BY 1 ORDER BY 1 LIMIT 2",
    ]
    db.run(zone := "SET TIME ZONE 'America/New_York'")
    assert [sql for sql in questions if "[Stage 1]" not in plan(db, sql)] == []
    assert "LookupJoinExec" in plan(db, questions[2])
    assert "Stage" not in plan(db, "SELECT price FROM prices WHERE item = 3") + plan(db, "SELECT * FROM sales LIMIT 5")
    answers = [db.rows(sql) for sql in questions]
    assert fallbacks(server) == 0
    assert all(list(worker.scratch.glob("cache/*/*")) for worker in workers)
    with pytest.raises(Error, match=r"InvalidArgument.*overflow|overflow.*InvalidArgument"):
        db.rows("SELECT max(number * 4611686018427387904) FROM sales")
    assert answers == without_workers(server, *questions, setup=[zone])


def test_a_view_hides_as_much_and_an_agent_stays_on_the_server(cluster):
    server, workers = cluster
    db = server.connect()
    db.run(*SALES)
    sell(db, 0, 50_000)
    agent, person = (server.connect(server.bearer(db.value(f"CREATE {who}"))) for who in ["AGENT scout", "PERSON anna"])
    db.run(
        "CREATE VIEW few AS SELECT id, item FROM sales WHERE item > 90",
        "GRANT SELECT ON few TO anna",
        "GRANT SELECT ON sales TO scout",
    )
    assert agent.value("SELECT count(*) FROM sales WHERE item > 90") == 3090
    assert not any(list(worker.scratch.glob("cache/*/*")) for worker in workers)
    # It would divide by zero on a hidden row.
    assert person.value("SELECT count(*) FROM few WHERE 100 / item = 1") == 3090
    assert any(list(worker.scratch.glob("cache/*/*")) for worker in workers)
    assert fallbacks(server) == 0
    with pytest.raises(Error, match="has a right to"):
        person.rows(TOTAL)


@pytest.mark.parametrize("loss", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_a_lost_worker_gives_a_retry_or_an_error_and_never_a_short_result(cluster, loss):
    server, (first, second) = cluster
    db = server.connect()
    db.run(SALES[0])
    sell(db, 0, 300_000)
    expected = db.rows(TOTAL)
    with db.adbc.cursor() as cursor:
        # More than all the buffers on the way hold.
        cursor.execute("SELECT a.id, b.id AS other, a.sold_at, b.price FROM sales a JOIN sales b USING (item)")
        batches = cursor.fetch_record_batch()
        batches.read_next_batch()
        first.process.send_signal(loss)
        with pytest.raises((Error, pa.ArrowException, OSError), match="A worker failed"):
            for _ in batches:
                pass
    assert db.rows(TOTAL) == expected
    wait_until(lambda: f"{first.url} is left out" in server.log.read_text(), "the server has noticed")
    before = fallbacks(server)
    assert db.rows(TOTAL) == expected
    assert fallbacks(server) == before

    second.process.kill()
    assert db.rows(TOTAL) == expected
    first.__exit__()
    first.__enter__()
    wait_until(lambda: server.log.read_text().count(f"{first.url} is in use") == 2, "the worker is taken back")


def test_they_read_from_s3_for_a_replica(deployment):
    db = deployment.start("writer").connect()
    db.run(*SALES)
    sell(db, 0, 100_000)
    sell(db, 100_000, 100_010)
    server, _ = start_with_workers(deployment, deployment.folder, ASOFDB_READ_ONLY="true", **deployment.env)
    replica = server.connect()
    assert "[Stage 1]" in plan(replica, TOTAL)
    assert replica.rows(TOTAL) == db.rows(TOTAL)
    assert fallbacks(server) == 0


def test_a_worker_needs_the_secret_and_can_use_tls(tmp_path, data, certificate):
    (warehouse := tmp_path / "warehouse").mkdir()
    assert "shared secret" in asofdb("worker", "--warehouse", warehouse, "--worker-secret", "short", status=1).stderr
    assert (
        "shared secret"
        in asofdb("serve", "--data", data, *ANY_PORTS, "--workers", "grpc://127.0.0.1:9", status=1).stderr
    )
    tls = ["--tls-cert", certificate.chain, "--tls-key", certificate.key, "--worker-ca", certificate.ca]
    with Worker(tmp_path / "worker", warehouse, *tls) as worker, Server(data) as server:
        flags = [
            "serve",
            "--warehouse",
            warehouse,
            "--workers",
            worker.url,
            "--worker-ca",
            certificate.ca,
            "--limit",
            "spread-rows=1",
        ]
        db = server.start(*flags, "--worker-secret", SECRET[::-1]).connect()
        db.run(SALES[0])
        sell(db, 0, 50_000)
        assert "left out: the secret is not this worker's" in server.log.read_text()
        assert "Stage" not in plan(db, TOTAL)
        expected = db.rows(TOTAL)
        server.stop()
        db = server.start(*flags, "--worker-secret", SECRET).connect()
        assert "[Stage 1]" in plan(db, TOTAL)
        assert db.rows(TOTAL) == expected
        assert fallbacks(server) == 0
