"""`asofdb export` leaves with all history, which DuckDB then reads with no server."""

import pytest

from harness import asofdb
from readers import open_duckdb
from team import HOLD, propose, status_after
from traces import traces


def read(folder, file: str, columns: str = "*", rest: str = "") -> list[tuple]:
    with open_duckdb() as duck:
        return duck.execute(
            f"SELECT {columns} FROM read_parquet(?) {rest} ORDER BY ALL", [str(folder / file)]
        ).fetchall()


def test_state_at_every_commit_the_trail_and_its_evidence_can_be_read_from_it(team, tmp_path):
    db, folder = team.db, tmp_path / "history"
    db.run(HOLD, "CREATE MATERIALIZED VIEW totals AS SELECT region, sum(amount) AS amount FROM latest GROUP BY region")
    agent = team.add("AGENT scout", "SELECT ON latest", "PROPOSE ON PROPOSAL 'hold'")
    anna = team.add("PERSON anna", "APPROVE ON PROPOSAL 'hold'", "SELECT ON latest")
    number = propose(agent, "SELECT id, amount FROM latest WHERE id < 3", "SELECT region FROM latest WHERE id = 2")
    db.run("INSERT INTO sales VALUES (1, 'south', 'moved', 12)", "INSERT INTO sales VALUES (4, 'east', NULL, 1)")
    assert status_after(anna, f"approve({number}, note => 'seen', accept_changed => true)") == "approved"
    propose(agent, "SELECT note FROM latest WHERE id = 3", amount=2)
    db.run("CALL system.erase('sales', 'id = 3', 'asked')", "CALL system.create_tag('close')")
    commits = db.rows("SELECT commit, committed_at FROM system.commits WHERE commit >= 2")
    expected = {
        (table, time): db.rows(f"FROM {table} VERSION AS OF {commit} ORDER BY ALL")
        for commit, time in commits
        for table in ["latest", "totals"]
    }
    team.server.stop()

    assert "up to commit" in asofdb("export", folder, "--data", team.server.data).stdout
    for (table, time), found in expected.items():
        held = f"WHERE _system_from <= '{time}' AND (_system_to IS NULL OR _system_to > '{time}')"
        assert read(folder, f"public/{table}.parquet", "* EXCLUDE (_system_from, _system_to)", held) == found
    assert read(folder, "public/sales.parquet", "id, amount") == [(1, 10), (1, 12), (2, 20), (4, 1)]
    assert read(folder, "system/decisions.parquet", "proposal_id, decided_by, note") == [(number, "anna", "seen")]
    assert read(folder, f"system/evidence/{number}-1.parquet") == [(1, 10), (2, 20)]
    assert read(folder, f"system/evidence/{number}-2.parquet") == [("south",)]
    assert read(folder, "system/tags.parquet", "name") == [("close",)]
    assert len(read(folder, "system/commits.parquet", "hash")) > len(commits)
    assert traces(folder, "zz-far") == []
    assert folder.stat().st_mode & 0o077 == 0
    asofdb("apply", folder / "schema.sql", "--data", tmp_path / "new")


def test_what_was_dropped_converted_or_reverted_is_in_it_too(server, db, tmp_path):
    folder = tmp_path / "history"
    db.run(
        "CREATE TABLE t (k INT, gone VARCHAR, at TIME, id UUID)",
        "CREATE STATE TABLE s PRIMARY KEY (k) AS SELECT k, gone FROM t",
        "INSERT INTO t (k, gone, at) VALUES (1, 'kept', '09:14:00.000001')",
        "INSERT INTO t (k, gone) VALUES (2, 'mistaken')",
        "CALL system.revert(4, 'wrong')",
        "CREATE OR REPLACE STATE TABLE s PRIMARY KEY (k) AS SELECT k, at FROM t",
        "ALTER TABLE t DROP gone",
        'BEGIN; CREATE TABLE "../T" AS SELECT 5 AS n; CREATE TABLE "___t" AS SELECT 6 AS n; COMMIT',
        "DROP TABLE s",
    )
    asofdb("export", folder, "--url", server.url, "--token", server.token)
    names = ["___T", "___t.2", "s.until-5", "s.until-8", "t", "t.reverted-4", "t.until-6"]
    assert sorted(path.name for path in (folder / "public").iterdir()) == sorted(f"{name}.parquet" for name in names)
    assert read(folder, "public/t.until-6.parquet", "k, gone") == [(1, "kept")]
    assert read(folder, "public/t.reverted-4.parquet", "k, gone") == [(2, "mistaken")]
    assert read(folder, "public/s.until-5.parquet", "k, gone") == [(1, "kept"), (2, "mistaken")]
    assert read(folder, "public/t.parquet", '"at"::VARCHAR') == [("09:14:00.000001",)]
    assert '"../T"' in dict(read(folder, "contents.parquet"))["public/___T.parquet"]
    assert "is not empty" in asofdb("export", folder, "--data", server.data, status=1).stderr


def test_it_needs_an_admin_and_names_what_it_could_not_write(team, tmp_path):
    team.add("PERSON anna", "SELECT ON sales")
    refused = asofdb("export", tmp_path / "hers", "--url", team.server.url, "--token", team.tokens["anna"], status=1)
    assert "anna" in refused.stderr
    assert not (tmp_path / "hers").exists()

    team.db.run("CREATE STATE TABLE numbers PRIMARY KEY (id) AS SELECT id, note::INT AS note FROM sales WHERE id > 3")
    team.db.run("INSERT INTO sales VALUES (4, 'east', 'four', 4)")
    printed = asofdb("export", tmp_path / "most", "--data", team.server.data, status=1).stderr
    assert "public/numbers.parquet was not written: numbers could not process" in printed
    assert "lacks 1 file" in printed
    assert len(read(tmp_path / "most", "public/sales.parquet")) == 4


@pytest.mark.parametrize(
    "definition",
    [
        "MATERIALIZED VIEW f AS SELECT k, 100 / sum(v) AS p FROM z GROUP BY k",
        "STATE TABLE f PRIMARY KEY (k) AS SELECT k, 200 / (v + 1) AS p FROM z",
    ],
)
def test_state_that_was_dropped_while_it_failed_is_written_up_to_then(server, db, tmp_path, definition):
    db.run("CREATE TABLE z (k INT, v INT)", f"CREATE {definition}", "INSERT INTO z VALUES (1, 1)")
    db.run("INSERT INTO z VALUES (1, -1)", "DROP MATERIALIZED VIEW f" if "VIEW" in definition else "DROP TABLE f")
    asofdb("export", tmp_path / "all", "--data", server.data)
    assert read(tmp_path / "all", "public/f.until-3.parquet", "k, p") == [(1, 100)]
