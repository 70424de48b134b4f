"""No statement, feed or subscriber takes the server beyond twice --memory plus 200 MiB."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from adbc_driver_manager import Error

from harness import Server, wait_until

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="This reads Linux's count of memory.")

CAP_MIB = 2 * 256 + 200
EXHAUSTED = "ResourceExhausted"


class CappedServer(Server):
    """Kills the process at the cap, as a container would. The kernel's peak also shows what fell between two looks."""

    def start(self, *flags):
        self.launch("serve", "--memory", "256MiB", *flags)
        threading.Thread(target=self._enforce, args=(self.process,), daemon=True).start()
        self.peak_mib = 0
        return self.listening()

    def _look(self, process) -> bool:
        with suppress(OSError, TypeError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            self.peak_mib = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10
            return True
        return False

    def _enforce(self, process) -> None:
        while process.returncode is None and self._look(process):
            if self.peak_mib >= CAP_MIB:
                process.kill()
            threading.Event().wait(0.01)

    def _end(self, send_signal):
        self._look(self.process)
        peak, status = self.peak_mib, super()._end(send_signal)
        print(f"The peak was {peak} MiB.")
        assert 0 < peak < CAP_MIB
        return status


@pytest.fixture
def server(data):
    with CappedServer(data) as server:
        yield server.start()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with CappedServer(tmp_path_factory.mktemp("memory") / "data") as server:
        # So that memory decides, also on a busy machine.
        db = server.start("--limit", "agent-run-time=5min").connect()
        db.run("CREATE TABLE t AS SELECT value AS k, repeat('a', 100) AS t FROM range(30000)")
        agent = server.connect(server.password(db.value("CREATE AGENT scout")))
        db.run("GRANT SELECT ON t TO scout")
        yield {"admin": db, "agent": agent}


def nested(call: str, depth: int) -> str:
    text = "t"
    for _ in range(depth):
        text = call.format(text)
    return text


def chain(length: int) -> str:
    steps = "".join(f", c{n + 1} AS (SELECT x + x AS x FROM c{n})" for n in range(length))
    return f"WITH c0 AS (SELECT k::DOUBLE AS x FROM t WHERE k = 1){steps} SELECT x FROM c{length} WHERE x > 0"


TEN = "'aaaaaaaaaa'"
GREEDY = {
    "array_agg": ("SELECT min(cardinality(a)) FROM (SELECT array_agg(k) OVER () AS a FROM t)", 30_000),
    "string_agg": ("SELECT max(length(a)) FROM (SELECT string_agg(t, '') OVER (ORDER BY k) AS a FROM t)", 3_000_000),
    "array_has": ("SELECT count(*) FROM t, (SELECT array_agg(k) AS a FROM t) WHERE array_has(a, k + 1)", 29_999),
    "cube": (f"SELECT count(*) FROM (SELECT 1 FROM t GROUP BY CUBE({', '.join(f'k + {n}' for n in range(26))}))", None),
    "replace": (f"SELECT max(length({nested('replace({}, chr(97), ' + TEN + ')', 5)})) FROM t", 10**7),
    "regexp": ("SELECT max(length(regexp_replace(t, 'a', repeat('b', 10000), 'g'))) FROM t", 10**6),
    "array_to_string": ("SELECT max(length(array_to_string(range(k), repeat(t, 100)))) FROM t", None),
    "concat": ("SELECT max(length(t || repeat('x', 1000000))) FROM t", 1_000_100),
    "repeat": ("SELECT length(repeat(t, 20000000)) FROM t LIMIT 1", 2 * 10**9),
    "series": ("SELECT cardinality(range(k + 1000000000)) FROM t", None),
    "times": ("SELECT generate_series(TIMESTAMP '2000-01-01', TIMESTAMP '2100-01-01', INTERVAL '1 second')", None),
    "lpad": ("SELECT count(*) FROM range(8000) WHERE lpad(value::VARCHAR, 1000000) = ''", 0),
    "in": (f"SELECT count(*) FROM t WHERE k IN ({','.join('1' for _ in range(500_000))})", 1),
    "values": (f"SELECT count(*) FROM (VALUES {','.join('(1,2)' for _ in range(2_500_000))})", 2_500_000),
}


@pytest.mark.parametrize("who", ["admin", "agent"])
@pytest.mark.parametrize("name", GREEDY)
def test_a_greedy_statement_is_answered_or_refused(shared, who, name):
    sql, expected = GREEDY[name]
    try:
        outcome = shared[who].value(sql)
    except Error as error:
        outcome = EXHAUSTED if EXHAUSTED in str(error) else str(error)[:500]
    assert outcome in (expected, EXHAUSTED)
    assert shared[who].value("SELECT count(DISTINCT k) FROM t") == 30_000


def test_a_share_of_the_total_works_on_more_rows_than_fit(db):
    db.run(
        "CREATE TABLE sales AS SELECT value AS k, value % 1000 + 1.0 AS v, md5(value::VARCHAR) AS t FROM range(5000000)"
    )
    shares = """SELECT t, v / sum(v) OVER () AS share, count(*) OVER () AS n, max(k) OVER (PARTITION BY k % 2) AS top
        FROM (SELECT k, v::DOUBLE AS v, t FROM sales)"""
    [found] = db.rows(f"SELECT round(sum(share), 6), min(n), min(top), count(t) FROM ({shares})")
    assert found == (1, 5_000_000, 4_999_998, 5_000_000)


def test_planning_ends_with_the_run_time_or_a_cancel(data):
    with CappedServer(data) as server, ThreadPoolExecutor() as pool:
        db = server.start("--limit", "agent-run-time=1s").connect()
        db.run("CREATE TABLE t AS SELECT 1 AS k")
        token = db.value("CREATE AGENT scout")
        db.run("GRANT SELECT ON t TO scout")
        agents = [server.connect(server.password(token)) for _ in range(4)]
        for ended in [pool.submit(agent.value, chain(40)) for agent in agents]:
            assert re.search(f"DeadlineExceeded|{EXHAUSTED}", str(ended.exception()))
        assert agents[0].value(chain(4)) == 16

        ended, running = pool.submit(server.connect().value, chain(40)), "FROM system.queries WHERE sql LIKE 'WITH c0%'"
        wait_until(lambda: db.value(f"SELECT count(*) {running}"), "it is being planned")
        db.run(f"CALL system.cancel({db.value(f'SELECT query_id {running}')})")
        assert re.search(f"Cancel|{EXHAUSTED}", str(ended.exception()))
        wait_until(lambda: not db.value(f"SELECT count(*) {running}"), "it has ended")


def test_a_join_on_long_texts_ends_within_its_batch(server, db):
    """To the end of one batch, it would take hours."""
    db.run("CREATE TABLE t AS SELECT value AS k, repeat('a', 100) AS t FROM range(30000)")
    slow = """WITH w AS (SELECT string_agg(t, '') AS a FROM t) SELECT count(*) FROM t, w
        WHERE levenshtein(a, k || 'b') = 0"""
    running = "FROM system.queries WHERE sql LIKE 'WITH w%'"
    with ThreadPoolExecutor() as pool:
        ended = pool.submit(server.connect().value, slow)
        wait_until(lambda: db.value(f"SELECT count(*) {running} AND now() - started_at > '2 seconds'"), "it joins")
        db.run(f"CALL system.cancel({db.value(f'SELECT query_id {running}')})")
        assert "Cancel" in str(ended.exception())
    wait_until(lambda: is_idle(server), "its work has ended")


def is_idle(server: Server) -> bool:
    def ticks() -> int:
        return int(Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()[11])

    before = ticks()
    threading.Event().wait(1)
    return ticks() - before < 5


def test_small_updates_of_wide_rows(server, db):
    db.run(
        "CREATE TABLE edits (id BIGINT, body VARCHAR, views BIGINT)",
        "CREATE STATE TABLE pages PRIMARY KEY (id) WITH ('merge-engine' = 'partial-update') AS SELECT * FROM edits",
        "INSERT INTO edits SELECT value, repeat(md5(value::VARCHAR), 320), 0 FROM range(60000)",
        "SELECT count(*) FROM pages",
        "INSERT INTO edits (id, views) SELECT value, 1 FROM range(60000)",
    )
    question = "SELECT sum(views), sum(octet_length(body)) FROM pages"
    server.kill()
    assert server.start().connect().rows(question) == [(60_000, 60_000 * 10_240)]


def test_a_hot_key_whose_versions_fill_more_than_an_arrow_array(server, db):
    db.run(
        "CREATE TABLE edits (id BIGINT, body VARCHAR, views BIGINT)",
        "INSERT INTO edits VALUES (1, repeat('x', 1000000), 0), (2, repeat('y', 1000000), 0)",
        *(f"INSERT INTO edits (id, views) VALUES (1, {views + 1})" for views in range(2200)),
        "CALL system.erase('edits', 'id = 2', 'asked')",
        """CREATE STATE TABLE pages PRIMARY KEY (id) WITH ('merge-engine' = 'partial-update')
           AS SELECT id, body, views FROM edits""",
    )
    question = "SELECT id, length(body), views FROM pages"
    assert (db.rows(question), db.rows(f"AS OF VERSION 12 {question}")) == ([(1, 10**6, 2200)], [(1, 10**6, 10)])


def test_an_event_that_a_feed_blows_up_is_skipped_alone(db):
    db.run(
        "CREATE TABLE t (id BIGINT, times BIGINT)",
        """CREATE STATE TABLE s PRIMARY KEY (id) WITH ('on-error' = 'skip')
           AS SELECT id, length(repeat('ab', times)) AS n FROM t""",
        "INSERT INTO t SELECT value, CASE value WHEN 7 THEN 900000000 ELSE 100000 END FROM range(5000)",
    )
    assert db.rows("SELECT count(*), min(n) FROM s") == [(4999, 200_000)]
    assert "take more than 256 MiB" in db.value("SELECT error FROM system.skipped")


def test_subscribers_that_stop_reading(server, db):
    db.run("CREATE TABLE t AS SELECT value AS k, repeat(md5(value::VARCHAR), 32) AS t FROM range(60000)")
    subscribe = "SUBSCRIBE SELECT k, t FROM changes('t', 0, 1)"
    with ExitStack() as stack:
        readers = []
        for _ in range(60):
            cursor = stack.enter_context(server.connect().adbc.cursor())
            with suppress(Error):
                cursor.execute(subscribe)
                readers.append(cursor.fetch_record_batch())
        assert len(readers) > 10
        assert db.arrow(subscribe).num_rows == 60_000


def test_open_proposals_have_a_limit(data):
    with Server(data) as server:
        db = server.start("serve", "--limit", "agent-proposals=2").connect()
        agent = server.connect(server.password(db.value("CREATE AGENT scout")))
        propose = "CALL system.propose(kind => 'note', subject => '{}', payload => '{{}}', evidence => [])"
        first, _ = (agent.value(propose.format(subject)) for subject in "ab")
        with pytest.raises(Error, match="2 open proposals, which is the limit"):
            agent.value(propose.format("c"))
        agent.run(f"CALL system.withdraw({first})", propose.format("c"))
