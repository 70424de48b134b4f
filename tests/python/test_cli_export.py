"""`asofdb export` leaves with all history, which DuckDB then reads with no server."""

from harness import asofdb
from producers import assert_refused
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


def test_a_view_has_no_rows_while_it_fails(server, db, tmp_path):
    view = "CREATE MATERIALIZED VIEW f AS SELECT k, 100 / sum(v) AS p FROM z GROUP BY k"
    db.run("CREATE TABLE z (k INT, v INT)", view, "INSERT INTO z VALUES (1, 1), (2, 2)")
    db.run(
        *[f"INSERT INTO z VALUES {rows}" for rows in ["(1, -1)", "(3, 4)", "(1, 5)", "(1, -5)", "(1, 5)", "(1, -5)"]]
    )
    db.run("DROP MATERIALIZED VIEW f")
    asofdb("export", tmp_path / "all", "--data", server.data)
    shown = {3: [(1, 100), (2, 50)], 6: [(1, 20), (2, 50), (3, 25)], 8: [(1, 20), (2, 50), (3, 25)]}
    for commit, time in db.rows("SELECT commit, committed_at FROM system.commits WHERE commit <= 8"):
        held = f"WHERE _system_from <= '{time}' AND (_system_to IS NULL OR _system_to > '{time}')"
        assert read(tmp_path / "all", "public/f.until-8.parquet", "k, p", held) == shown.get(commit, []), commit


def test_dropped_state_is_written_whole_once_its_skipped_event_is_accepted(server, db, tmp_path):
    db.run("CREATE TABLE z (k INT, v INT)", "CREATE STATE TABLE f PRIMARY KEY (k) AS SELECT k, 200 / v AS p FROM z")
    db.run(*[f"INSERT INTO z VALUES {row}" for row in [(1, 2), (1, 0), (2, 4)]], "DROP TABLE f")
    assert "accept_skipped('f')" in asofdb("export", tmp_path / "most", "--data", server.data, status=1).stderr
    db.run("CALL system.accept_skipped('f')")
    asofdb("export", tmp_path / "all", "--data", server.data)
    assert read(tmp_path / "all", "public/f.until-5.parquet", "k, p") == [(1, 100), (2, 50)]


def test_what_one_transaction_wrote_and_dropped_is_in_it(team, tmp_path):
    db, folder = team.db, tmp_path / "all"
    db.run("CREATE TABLE t (k INT, gone VARCHAR)", "INSERT INTO t VALUES (1, 'shown')")
    db.run("BEGIN; INSERT INTO t VALUES (2, 'never shown'), (3, 'zz-secret'); ALTER TABLE t DROP gone; COMMIT")
    altered = db.head()
    db.run("CALL system.erase('t', 'k = 3', 'asked')", "BEGIN; INSERT INTO t VALUES (4); DROP TABLE t; COMMIT")
    dropped = db.head()
    db.run("BEGIN; CREATE TABLE brief (n INT); INSERT INTO brief VALUES (5); DROP TABLE brief; COMMIT")
    brief = db.head()
    asofdb("export", folder, "--data", team.server.data)
    assert read(folder, f"public/t.until-{altered}.parquet", "k, gone") == [(1, "shown"), (2, "never shown")]
    assert read(folder, f"public/t.until-{dropped}.parquet", "k") == [(1,), (2,), (4,)]
    assert read(folder, f"public/brief.until-{brief}.parquet", "n") == [(5,)]
    assert traces(folder, "zz-secret") == []
    query = dict(read(folder, "contents.parquet"))[f"public/t.until-{altered}.parquet"]
    assert_refused(team.add("PERSON anna", "SELECT ON SCHEMA public"), query, "Only an admin")
