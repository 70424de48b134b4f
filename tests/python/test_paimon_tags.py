"""A Paimon tag has the rows of its commit, at a cost that follows what changed."""

import random

from readers import PaimonFolder, read_with_pypaimon

ROWS = 5_000


def define(db) -> PaimonFolder:
    db.run(
        f"CREATE TABLE e AS SELECT value AS id, value AS qty, '+I' AS op FROM range({ROWS})",
        "CREATE STATE TABLE t PRIMARY KEY (id) WITH ('freshness' = '1 day', 'rowkind.field' = 'op', 'bucket' = '2')"
        " AS SELECT * FROM e",
        "CALL system.publish()",
    )
    return PaimonFolder(db.about("t", "location"))


def check_tags(db, folder: PaimonFolder, names: list[str]) -> None:
    assert sorted(folder.tags()) == sorted(names)
    for name, commit in db.rows("SELECT name, commit FROM system.tags"):
        served = db.arrow(f"SELECT * FROM t VERSION AS OF {commit} ORDER BY id")
        assert read_with_pypaimon(folder.path, tag=name).sort_by("id").to_pylist() == served.to_pylist(), name
        assert folder.tags()[name]["properties"]["asofdb.commit"] == str(commit)
    db.run("CALL system.verify()")


def test_a_tag_of_a_quiet_table_is_one_file(server, db):
    folder, names = define(db), [f"day_{day}" for day in range(6)]
    db.run("CALL system.create_tag('day_0')")
    files, snapshots = folder.stored_files(), folder.snapshots()
    db.run(*[f"CALL system.create_tag('{name}')" for name in names[1:]])
    assert (folder.stored_files(), folder.snapshots()) == (files, snapshots)
    check_tags(db, folder, names)

    # The others keep the files of the first.
    db.run("CALL system.delete_tag('day_0')", "INSERT INTO e VALUES (1, -1, '+I')", "CALL system.compact()")
    db.run("CALL system.create_tag('day_0')")
    server.kill()
    check_tags(server.start().connect(), folder, names)


def test_tags_that_an_erasure_makes_again_share_the_rows_that_did_not_change(db):
    folder, dice, names = define(db), random.Random(5), [f"day_{day}" for day in range(14)]
    for day, name in enumerate(names):
        changes = [f"({dice.randrange(30)}, {-day}, '{dice.choice(['+I', '-D'])}')" for _ in range(day % 4 * 5)]
        db.run(*[f"INSERT INTO e VALUES {', '.join(changes)}"] * bool(changes), f"CALL system.create_tag('{name}')")
    db.run("INSERT INTO e VALUES (0, 1, '+I')", "CALL system.erase('e', 'id = 7', 'asked')", "CALL system.publish()")
    check_tags(db, folder, names)
    files = {path: entry for tag in folder.tags().values() for path, entry in folder.data_files(tag).items()}
    assert sum(entry["_FILE"]["_ROW_COUNT"] for entry in files.values()) < ROWS * 1.2
    assert max(len(folder.data_files(tag)) for tag in folder.tags().values()) <= 5 * 2
