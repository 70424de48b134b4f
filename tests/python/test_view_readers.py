"""The Paimon files of materialized views, as another engine reads them."""

from collections import Counter

import pyarrow.parquet as pq

from harness import Client, Server, rows
from readers import PaimonFolder, read_with_pypaimon
from test_paimon import KINDS
from test_verify import problems
from test_view_table import MORE, SHARE, VIEWS, bag, changes, create, each_limit, open_shop, writes


def published(db: Client, name: str, **options) -> Counter:
    table = read_with_pypaimon(db.about(name, "location"), **options)
    return Counter(rows(table.select([column for column in table.column_names if column != "_row_key"])))


def check_published(db: Client, names=VIEWS, tag=None) -> None:
    db.run("CALL system.publish()")
    for name in names:
        assert published(db, name, tag=tag) == bag(db, f"FROM {name}" + (f" VERSION AS OF '{tag}'" if tag else "")), (
            name
        )


@each_limit
def test_snapshots_tags_and_changelogs(data, env):
    with Server(data) as server:
        db = open_shop(server.start(env=env).connect(), {f"{n} WITH ('bucket' = '3')": VIEWS[n] for n in VIEWS})
        db.run(f"CALL system.create_tag('early', {writes(db)[1]})", "CALL system.publish()")
        head = db.head()
        db.run(MORE)
        check_published(db)
        check_published(db, tag="early")
        for name in VIEWS:
            folder, columns = PaimonFolder(db.about(name, "location")), db.arrow(f"FROM {name}").column_names
            # Outside its key, any column of a state table or a view can be NULL.
            hidden = ["_row_key"] if name not in ("totals", "best") else []
            assert read_with_pypaimon(folder.path).column_names == columns + hidden
            last = [one for one in folder.snapshots() if int(one["properties"]["asofdb.commit"]) > head]
            logs = [pq.read_table(path) for snapshot in last for path in folder.changelog_files(snapshot)]
            logged = [row for log in logs for row in rows(log.select([*columns, "_VALUE_KIND", "_SEQUENCE_NUMBER"]))]
            assert Counter((*row, KINDS[kind], commit) for *row, kind, commit in logged) == bag(db, changes(name, head))
        server.kill()
        db = server.start(env=env).connect()
        db.run("INSERT INTO pay VALUES ('ben', NULL, 5)", "CALL system.compact()")
        check_published(db)
        assert problems(db) == []


def test_the_files_follow_a_replacement_with_another_kind_of_key(db):
    open_shop(db, {"v": VIEWS["totals"]})
    for sql in [
        VIEWS["keyless"],
        "SELECT note, amount FROM pay",
        VIEWS["by_note"],
        "SELECT coalesce(note, '') AS note, sum(amount) AS amount FROM pay GROUP BY 1",
        VIEWS["by_note"],
        VIEWS["overall"],
    ]:
        db.run("CALL system.publish()", *create({"v": sql}, "CREATE OR REPLACE"))
        db.run("INSERT INTO pay VALUES ('ben', NULL, 5)", "CALL system.publish()")
        assert published(db, "v") == bag(db, sql), sql
    assert problems(db) == []


def test_the_files_stand_still_while_it_fails_and_go_on_once_it_is_mended(db):
    open_shop(db, {}).run(SHARE, "CALL system.publish()")
    others = [("anna", 0), ("cleo", 2), ("dora", 15)]
    db.run("INSERT INTO pay VALUES ('ben', NULL, -15), ('emil', NULL, 6)", "CALL system.publish()")
    assert published(db, "share") == Counter([*others, ("ben", 4)])
    db.run("INSERT INTO pay VALUES ('ben', NULL, 2)", "CALL system.publish()")
    assert published(db, "share") == Counter([*others, ("ben", 30), ("emil", 10)])
    assert db.about("share", "late_because") is None
    assert problems(db) == []
