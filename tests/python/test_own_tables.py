"""What a person creates who is no admin. It never gives more than she may read."""

import pyarrow as pa
import pytest

from team import refusal


@pytest.fixture
def anna(team):
    team.db.run("CREATE SCHEMA box", "CREATE TABLE box.secret AS SELECT 'zz-secret' AS word")
    return team.add("PERSON anna", "CREATE ON SCHEMA box", "SELECT ON sales")


def test_she_creates_and_changes_her_own_tables_alone(team, anna):
    anna.run(
        "BEGIN; CREATE TABLE box.notes (id INT); INSERT INTO box.notes VALUES (1); COMMIT",
        "CREATE VIEW box.mine AS SELECT id FROM sales JOIN box.notes USING (id)",
        "CREATE MATERIALIZED VIEW box.total AS SELECT count(*) AS n FROM box.mine",
        "ALTER TABLE box.notes ADD COLUMN body VARCHAR",
        "COMMENT ON TABLE box.notes IS 'Mine.'",
        "CREATE OR REPLACE VIEW box.mine AS SELECT id FROM sales CASCADE",
    )
    assert anna.ingest("upload", pa.table({"n": [1, 2]}), db_schema_name="box") == 2
    assert anna.rows("SELECT n, (SELECT sum(n) FROM box.upload) FROM box.total") == [(3, 3)]
    team.db.run("CREATE VIEW box.admins AS SELECT * FROM box.upload")
    for sql, cause in {
        "CREATE VIEW outside AS SELECT 1": "no CREATE on the schema public",
        "CREATE VIEW box.peek AS SELECT * FROM box.secret": "has a right to",
        "CREATE OR REPLACE VIEW box.admins AS SELECT 1": "has a right to",
        "DROP VIEW box.secret": "has a right to",
        "ALTER TABLE box.secret DROP COLUMN nothing": "has a right to",
        "DROP TABLE sales": "not anna's own",
        "COMMENT ON TABLE sales IS 'x'": "not anna's own",
        "COMMENT ON SCHEMA box IS 'x'": "Only an admin",
        "DROP TABLE box.upload": "another table uses",
        "DROP TABLE box.upload CASCADE": "Only an admin",
        "ALTER TABLE box.notes SET ('record-reads' = 'all')": "Only an admin",
        "ALTER TABLE box.notes SET ('retain' = '1 day')": "Only an admin",
        "GRANT SELECT ON box.mine TO anna": "Only an admin",
        "CREATE MATERIALIZED VIEW box.all AS SELECT * FROM system.proposals": "needs SELECT",
        "CREATE MATERIALIZED VIEW box.me AS SELECT id, current_user AS me FROM sales": "current_user",
    }.items():
        assert cause in refusal(anna, sql), sql
    team.restart()
    anna = team.connect("anna")
    anna.run("DROP TABLE box.notes")
    team.db.run("REVOKE CREATE ON SCHEMA box FROM anna", "GRANT ALL ON SCHEMA public TO anna")
    assert "has a right to" in refusal(anna, "FROM box.upload")
    assert "Only an admin" in refusal(anna, "CREATE VIEW outside AS SELECT 1")


@pytest.mark.parametrize("loss", ["REVOKE SELECT ON sales FROM anna", "CREATE POLICY p ON sales USING (id = 1)"])
def test_her_state_closes_with_her_right(team, anna, loss):
    db, ben = team.db, team.add("PERSON ben", "SELECT ON SCHEMA box")
    anna.run(
        "CREATE TABLE box.notes (id INT)",
        "CREATE MATERIALIZED VIEW box.copy AS SELECT id FROM sales",
        "CREATE MATERIALIZED VIEW box.second AS SELECT id FROM box.copy",
        "CREATE STATE TABLE box.turned PRIMARY KEY (id) AS SELECT id FROM sales",
    )
    before = db.head()
    anna.run("CREATE OR REPLACE STATE TABLE box.turned PRIMARY KEY (id) AS SELECT id FROM box.notes")
    assert ben.value("SELECT count(*) FROM box.second") == 3
    db.run(loss)
    for reader in (anna, ben):
        for table in ("box.copy", "box.second", "changes('box.copy')", f"box.turned VERSION AS OF {before}"):
            assert "its creator can no longer read" in refusal(reader, f"FROM {table}")
    assert "UNAUTHORIZED" in refusal(anna, "CREATE MATERIALIZED VIEW box.again AS SELECT id FROM box.copy")
    anna.run("DROP TABLE box.second")
    db.run("CREATE OR REPLACE MATERIALIZED VIEW box.copy AS SELECT id FROM sales")
    assert ben.value("SELECT count(*) FROM box.copy") == 3


def test_her_view_has_her_policy_and_its_readers(team, anna):
    db, ben = team.db, team.add("PERSON ben", "SELECT ON SCHEMA box")
    db.run("CREATE POLICY hers ON sales TO anna USING (id <= 2)", "CREATE POLICY his ON sales TO ben USING (id >= 2)")
    anna.run("CREATE VIEW box.mine AS SELECT id FROM sales", "CREATE TABLE box.copy AS SELECT id FROM sales")
    assert anna.rows("FROM box.mine ORDER BY 1") == anna.rows("SELECT id FROM box.copy ORDER BY 1") == [(1,), (2,)]
    assert ben.rows("FROM box.mine") == ben.rows(f"AS OF VERSION {db.head()} FROM box.mine") == [(2,)]
    assert db.rows("FROM box.mine ORDER BY 1") == [(1,), (2,)]
    assert "take it over" in refusal(db, "CREATE MATERIALIZED VIEW wider AS SELECT id FROM box.mine")
    for source in ("sales", "box.mine"):
        assert "A policy limits" in refusal(anna, f"CREATE MATERIALIZED VIEW box.kept AS SELECT id FROM {source}")
    assert "policy" in refusal(anna, "CREATE STATE TABLE box.kept PRIMARY KEY (id) AS SELECT id FROM sales")


def test_no_view_over_her_state_gets_round_a_readers_policy(team, anna):
    db, ben = team.db, team.add("PERSON ben", "SELECT ON SCHEMA box")
    db.run("CREATE POLICY hers ON sales TO anna USING (true)", "CREATE POLICY his ON sales TO ben USING (id = 1)")
    anna.run("CREATE MATERIALIZED VIEW box.kept AS SELECT id FROM sales", "CREATE VIEW box.hers AS FROM box.kept")
    db.run("CREATE VIEW box.admins AS FROM box.kept")
    assert anna.value("SELECT count(*) FROM box.hers") == 3
    for table in ("kept", "hers", "admins"):
        assert "UNAUTHORIZED" in refusal(ben, f"FROM box.{table}")


def test_her_view_opens_no_past_that_an_admins_view_closes(team, anna):
    db = team.db
    db.run("CREATE VIEW wide AS SELECT * FROM latest", "CREATE TABLE gate AS SELECT 2 AS id")
    db.run("CREATE MATERIALIZED VIEW last_gate AS SELECT max(id) AS id FROM gate")
    db.run("CREATE VIEW gated AS SELECT note FROM latest WHERE id IN (SELECT id FROM last_gate)")
    db.run("GRANT SELECT ON wide, gated TO anna")
    early = db.head()
    db.run("CREATE OR REPLACE VIEW wide AS SELECT * FROM latest WHERE id = 1", "INSERT INTO gate VALUES (3)")
    for view in ("wide", "gated"):
        assert "UNAUTHORIZED" in refusal(anna, f"CREATE VIEW box.old AS SELECT * FROM {view} VERSION AS OF {early}")
        assert "needs SELECT" in refusal(anna, f"CREATE MATERIALIZED VIEW box.old AS SELECT note FROM {view}")
    anna.run("CREATE VIEW box.around WITH ('past' = 'open') AS SELECT * FROM gated")
    assert anna.rows("FROM box.around") == [("zz-far",)]
    assert "UNAUTHORIZED" in refusal(anna, f"AS OF VERSION {early} FROM box.around")
