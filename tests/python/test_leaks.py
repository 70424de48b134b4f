"""Under default settings, nobody sees more than they were granted."""

import stat
import tarfile
from pathlib import Path

import pytest
from adbc_driver_manager import Error

from harness import ROOT, Client, Server, asofdb


def mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def analyst(server, db) -> Client:
    return server.connect(server.bearer(db.value("CREATE PERSON analyst")))


def test_folders_are_closed_to_other_users(server, tmp_path):
    backup, restored, imported, warehouse = (tmp_path / name for name in ["backup", "restored", "imported", "files"])
    backup.mkdir(mode=0o755)
    asofdb("backup", backup, "--data", server.data)
    asofdb("restore", backup, "--data", restored)
    (events := tmp_path / "events.csv").write_text("at,n\n2020-01-01 10:00,1\n")
    asofdb("import", "--data", imported, f"events:at={events}")
    asofdb("sql", "--data", tmp_path / "apart", "--warehouse", warehouse, "-c", "SELECT 1")
    assert [mode(path) for path in [server.data, backup, restored, imported, warehouse]] == [0o700] * 5


def test_an_upgrade_closes_the_folder_and_its_owner_can_open_it_again(data):
    with tarfile.open(ROOT / "tests/fixtures/format-1-answers.tar.gz") as archive:
        archive.extractall(data.parent, filter="data")
    data.chmod(0o755)
    with Server(data) as server:
        server.start().stop()
        assert mode(data) == 0o700
        data.chmod(0o750)
        server.start()
        assert mode(data) == 0o750


def test_mcp_never_takes_the_admins_token(server):
    assert "--token" in asofdb("mcp", "--data", server.data, status=2).stderr


def test_a_grant_does_not_reach_a_column_that_was_gone_before_it(server, db, analyst):
    earlier = server.connect(server.bearer(db.value("CREATE PERSON earlier")))
    db.run(
        "CREATE TABLE staff (id INT, pay INT, team VARCHAR)",
        "CREATE STATE TABLE people PRIMARY KEY (id) AS SELECT * FROM staff",
        "INSERT INTO staff VALUES (1, 90000, 'north')",
        "CALL system.create_tag('before')",
        "GRANT SELECT ON staff, people TO earlier",
        "CREATE OR REPLACE STATE TABLE people PRIMARY KEY (id) AS SELECT id, team FROM staff",
        "ALTER TABLE staff DROP COLUMN pay",
        "ALTER TABLE staff ADD COLUMN pay INT",
        "GRANT SELECT ON SCHEMA public TO analyst",
    )
    for source in ["staff", "people", "changes('staff')", "changes('people')", "people FOR SYSTEM_TIME ALL"]:
        assert earlier.rows(f"AS OF VERSION 'before' SELECT pay FROM {source}") == [(90000,)]
        assert analyst.rows(f"AS OF VERSION 'before' SELECT id, team FROM {source}") == [(1, "north")]
        assert "pay" not in analyst.arrow(f"AS OF VERSION 'before' SELECT * FROM {source}").column_names
        with pytest.raises(Error, match="pay"):
            analyst.rows(f"AS OF VERSION 'before' SELECT id FROM {source} WHERE pay > 0")
    assert analyst.rows("SELECT id, team FROM people VERSION AS OF 'before' WHERE id = 1") == [(1, "north")]
    assert analyst.rows("SELECT pay FROM staff") == [(None,)]
    lookup = "SELECT p.* FROM staff s JOIN people VERSION AS OF s._commit p ON p.id = s.id"
    assert analyst.rows(lookup) == [(1, "north")]
    with pytest.raises(Error, match="gone before analyst"):
        analyst.rows(f"AS OF VERSION 'before' {lookup}")


def test_an_error_within_a_view_names_the_view_and_no_value(db, analyst):
    db.run(
        "CREATE TABLE staff (id INT, note VARCHAR)",
        "INSERT INTO staff VALUES (1, 'earns 90000')",
        "CREATE VIEW grades AS SELECT id, CAST(note AS INT) AS grade FROM staff",
        "CREATE VIEW graded AS SELECT id FROM staff WHERE CAST(note AS INT) > 0",
        "GRANT SELECT ON grades, graded TO analyst",
    )
    for view, sql in [
        ("grades", "SELECT * FROM grades"),
        ("grades", "SELECT sum(grade) FROM grades WHERE id = 1"),
        ("grades", "SELECT id FROM grades WHERE grade > 0 LIMIT 1"),
        ("graded", "SELECT * FROM range(3) WHERE value IN (SELECT id FROM graded)"),
    ]:
        with pytest.raises(Error, match=f"the view {view} failed") as refusal:
            analyst.rows(sql)
        assert "90000" not in str(refusal.value)
        with pytest.raises(Error, match="earns 90000"):
            db.rows(sql)
    with pytest.raises(Error, match="Division by zero"):
        analyst.rows("SELECT 1 / (id - 1) FROM grades")


def test_the_listing_tells_a_right_to_a_dropped_table_from_one_to_its_namesake(db, analyst):
    listed = "SELECT object_kind, object FROM system.grants WHERE principal = 'analyst'"
    db.run("CREATE TABLE t (n INT)", "GRANT SELECT ON t TO analyst", "CALL system.create_tag('granted')")
    db.run("DROP TABLE t", "CREATE TABLE t (n INT)")
    assert db.rows(listed) == [("dropped_table", "t")]
    assert db.rows(f"AS OF VERSION 'granted' {listed}") == [("table", "t")]
    assert analyst.rows("SELECT n FROM t VERSION AS OF 'granted'") == []
    with pytest.raises(Error, match="no table t"):
        analyst.rows("SELECT n FROM t")


LIMITED = [
    "SELECT amount FROM sales WHERE day > now() - INTERVAL '30 days'",
    "SELECT CASE WHEN day > current_date - 30 THEN amount END AS amount FROM sales",
    "SELECT amount FROM (SELECT amount, now() - day AS age FROM sales) WHERE age < INTERVAL '30 days'",
    "SELECT s.amount FROM sales s JOIN entitled e USING (region)",
    "SELECT sum(amount) FROM sales WHERE region IN (SELECT region FROM entitled WHERE person = 'analyst')",
    "SELECT amount FROM sales s WHERE NOT EXISTS (SELECT 1 FROM entitled e WHERE e.region = s.region)",
    "SELECT amount FROM own_sales",
    "SELECT region, amount FROM entitled JOIN sales USING (region)",
    "SELECT region FROM sales EXCEPT SELECT region FROM entitled",
    "SELECT region FROM sales INTERSECT SELECT region FROM entitled",
    "SELECT CASE WHEN person = 'analyst' THEN amount END AS amount FROM sales LEFT JOIN entitled USING (region)",
]
UNLIMITED = [
    "SELECT count(*) FROM sales WHERE region = 'north'",
    "SELECT amount, now() - day AS waited FROM sales",
    "SELECT amount, person FROM sales JOIN entitled USING (region)",
    "SELECT amount, (SELECT max(person) FROM entitled e WHERE e.region = s.region) AS who FROM sales s",
    "SELECT region FROM sales UNION SELECT region FROM entitled",
]


@pytest.mark.parametrize("query", LIMITED + UNLIMITED)
def test_the_past_cannot_undo_the_limit_of_a_view(server, db, analyst, query):
    db.run(
        "CREATE TABLE sales AS SELECT 'north' AS region, now() AS day, 5 AS amount",
        "CREATE TABLE rights AS SELECT 'analyst' AS person, 'north' AS region",
        "CREATE STATE TABLE entitled PRIMARY KEY (person) AS SELECT * FROM rights",
        "CREATE VIEW own_sales AS SELECT sales.* FROM sales JOIN entitled USING (region)",
        f"CREATE VIEW v AS {query}",
        "GRANT SELECT ON v TO analyst",
    )
    then = db.head()
    db.run("INSERT INTO rights VALUES ('analyst', 'south')")
    analyst.rows("FROM v")
    analyst.rows("AS OF now() FROM v")
    past = f"FROM v VERSION AS OF {then}"
    if query in LIMITED:
        for sql in [past, f"AS OF VERSION {then} FROM v"]:
            with pytest.raises(Error, match="its past could show"):
                analyst.rows(sql)
        db.run("ALTER VIEW v SET ('past' = 'open')")
        assert "'past' = 'open'" in db.rows("SHOW CREATE VIEW v")[0][-1]
    assert analyst.rows(past) == db.rows(past)
