"""What a materialized view costs others: no wait for writers, and no more memory than the server was given."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest
from adbc_driver_manager import Error

from harness import DEADLINE_SECONDS, Server, wait_until
from test_verify import problems
from test_view_table import SHRUNK

# Every pair of rows is tried, so with 100,000 of them it never ends. By then the first step has written a file.
PAIRS = """CREATE MATERIALIZED VIEW pairs AS WITH d AS (SELECT DISTINCT k FROM t)
    SELECT count(*) AS n FROM d a JOIN d b ON a.k % 2 = b.k % 2 AND a.k + b.k < 3"""
BUILDING = "FROM system.queries WHERE sql LIKE 'CREATE%'"
MEMORY_MIB = 64


def own_files(data: Path) -> set[Path]:
    paths = [*data.glob("warehouse/history/*"), *data.glob("spill/**/*")]
    return {path for path in paths if path.is_file() and "-other-" not in path.name}


@pytest.mark.parametrize("end", ["cancel", "kill"])
def test_a_backfill_holds_up_no_writer_and_leaves_nothing_if_it_is_ended(data, end):
    with ThreadPoolExecutor() as pool, Server(data) as server:
        db = server.start("serve", "--memory", "64MiB", "--limit", "grace-period=100ms").connect()
        db.run("CREATE TABLE t AS SELECT value AS k FROM range(100000)")
        creating = pool.submit(server.connect().run, PAIRS)
        wait_until(lambda: db.rows(f"SELECT 1 {BUILDING} AND progress > 0") and own_files(data), "it is under way")
        db.run("INSERT INTO t VALUES (-1)", "CREATE MATERIALIZED VIEW other AS SELECT 1 AS n FROM t WHERE k < 0")
        assert db.rows("FROM other") == [(1,)]
        [(query, progress)] = db.rows(f"SELECT query_id, progress {BUILDING}")
        assert 0 < progress < 1
        if end == "cancel":
            db.run(f"CALL system.cancel({query})")
            assert "Cancel" in str(creating.exception())
        else:
            server.process.kill()
            assert creating.exception()
            server.kill()
            db = server.start("serve", "--limit", "grace-period=100ms").connect()
        wait_until(lambda: db.run("CALL system.expire_snapshots()") or not own_files(data), "its files are gone")
        assert db.rows(f"SELECT 1 {BUILDING}") == []
        with pytest.raises(Error, match="no table"):
            db.rows("FROM pairs")
        assert problems(db) == []


def test_a_view_that_lags_holds_up_no_writer_no_other_view_and_no_read_of_its_past(data):
    with Server(data) as server:
        db = server.start("serve", "--limit", f"run-time={DEADLINE_SECONDS}s").connect()
        db.run("CREATE TABLE t AS SELECT 0 AS k", PAIRS)
        db.run("CREATE MATERIALIZED VIEW other AS SELECT count(*) AS n FROM t")
        before = db.head()
        assert (db.rows("FROM pairs"), db.about("pairs", "lag_commits")) == ([(1,)], 0)
        db.run("INSERT INTO t SELECT value FROM range(100000)", "INSERT INTO t VALUES (1)")
        assert db.rows("FROM other") == [(100_002,)]
        assert [db.about(name, "lag_commits") for name in ("pairs", "other", "t")] == [2, 0, None]
        assert db.rows(f"FROM pairs VERSION AS OF {before}") == [(1,)]
        db.run("DROP MATERIALIZED VIEW pairs")
        server.stop()


def test_its_size_counts_the_memory_of_its_steps(data):
    with Server(data) as server:
        db = server.start(env=SHRUNK).connect()
        db.ingest("t", pa.table({"body": [os.urandom(1000) for _ in range(300)]}))
        db.run(
            "CREATE MATERIALIZED VIEW small AS SELECT count(body) AS n FROM t",
            "CREATE MATERIALIZED VIEW large AS SELECT count(DISTINCT body) AS n FROM t",
        )
        assert db.rows("FROM small") == db.rows("FROM large") == [(300,)]
        assert 0 < db.about("small", "size_bytes") < 30_000
        assert 300_000 < db.about("large", "size_bytes") < 1_500_000


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="This reads Linux's count of memory.")
def test_memory_stays_bounded_with_steps_of_ten_times_its_size(data):
    def load(start: int, end: int) -> None:
        for first in range(start, end, 500):
            bodies = [os.urandom(16 << 10) for _ in range(500)]
            db.ingest("pages", pa.table({"id": range(first, first + 500), "body": bodies}))

    def peak() -> int:
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) >> 10

    command = ["serve", "--memory", f"{MEMORY_MIB}MiB"]
    with Server(data) as server:
        db = server.start(*command).connect()
        db.run("CREATE TABLE links (id BIGINT, site BIGINT, body BYTEA)")
        load(0, 3_500)
        # The join keeps eleven copies of each body, too far apart to be compressed.
        db.run("""CREATE MATERIALIZED VIEW sites AS
            SELECT site, count(*) FILTER (WHERE p.body <> l.body) AS n
            FROM (SELECT id + unnest(range(0, 44000, 4000)) AS id, body FROM pages) p JOIN links l USING (id)
            GROUP BY site""")
        load(3_500, 4_000)
        db.run("INSERT INTO links SELECT value, value % 2, 'a'::BYTEA FROM range(24000, 44000)")
        assert db.rows("FROM sites ORDER BY 1") == [(0, 10_000), (1, 10_000)]
        assert db.about("sites", "size_bytes") > 10 * MEMORY_MIB << 20
        peaks = [peak()]
        server.kill()
        db = server.start(*command).connect()
        db.run("INSERT INTO links SELECT value, 2, 'a'::BYTEA FROM range(0, 44000, 44)")
        assert db.rows("SELECT n FROM sites WHERE site = 2") == [(1_000,)]
        peaks.append(peak())
    assert max(peaks) < 2 * MEMORY_MIB + 200, peaks
